"""serve, which needs a checkpoint and no Lightning."""

import os
import socket
import warnings
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

from alma_lightning.cli.options import add_device_option, checkpoint_parser, prepared
from alma_lightning.devices import device_named
from alma_lightning.errors import InputError, require, require_extra
from alma_lightning.serving.reloading import Checkpoint
from alma_lightning.serving.service import Service
from alma_lightning.serving.tokens import token_beside

_USUAL_LOG = "log.sqlite"


def serve(arguments: list[str]) -> None:
    parser = checkpoint_parser("serve")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free.")
    parser.add_argument("--host", type=str, default="127.0.0.1", help="On any other address, put TLS in front of it.")
    parser.add_argument("--no_token", action="store_true", help="Let in every user of this machine, and nobody else.")
    parser.add_argument(
        "--log", type=Path | None, help=f"The SQLite log. Null means {_USUAL_LOG}, beside the checkpoint."
    )
    add_device_option(parser)
    given = parser.parse_args(prepared(arguments))
    uvicorn, _ = (require_extra(name, "serve") for name in ("uvicorn", "fastapi"))
    from alma_lightning.serving.guard import is_loopback  # these need the extra
    from alma_lightning.serving.routes import application

    chosen = os.environ.get("ALMA_TOKEN", "").strip()
    require(not given.no_token or is_loopback(given.host), f"Others can reach {given.host}. Leave out --no_token.")
    require(not (given.no_token and chosen), "ALMA_TOKEN is set. Unset it, or leave out --no_token.")
    require(chosen.isascii() and chosen.isprintable(), "ALMA_TOKEN must be plain ASCII, as a header is.")
    checkpoint = Checkpoint(given.ckpt_path, given.trust, device_named(given.device))
    model, log = checkpoint.first_model, given.log or given.ckpt_path.with_name(_USUAL_LOG)
    warnings.simplefilter("ignore")  # a warning may quote a cell. What concerns a case is in its note
    with _listening(given.host, given.port) as listener, closing(Service(model, log)) as service:
        with service.writing():  # so that two services that start at once make one
            made = "" if chosen or given.no_token else token_beside(log)
        host = f"[{given.host}]" if ":" in given.host else given.host
        link = f"http://{host}:{listener.getsockname()[1]}/" + f"?token={quote(made)}" * bool(made)
        print(f"Model {model.fingerprint} is at {link} and logs to {log}. Ctrl-C stops it.", flush=True)
        app = application(service, chosen or made or None, checkpoint)
        settings = {"log_level": "error", "access_log": False, "lifespan": "off", "ws": "none", "server_header": False}
        uvicorn.Server(uvicorn.Config(app, timeout_graceful_shutdown=10, **settings)).run([listener])


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].rstrip(".")
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits for a delayed acknowledgement
    return listener
