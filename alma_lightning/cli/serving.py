"""serve, which needs a checkpoint and no Lightning."""

import os
import socket
import warnings
from pathlib import Path

from alma_lightning.cli.options import checkpoint_parser, prepared
from alma_lightning.errors import InputError, require, require_extra
from alma_lightning.inference.loading import load
from alma_lightning.serving.service import Service

_USUAL_LOG = "log.sqlite"


def serve(arguments: list[str]) -> None:
    parser = checkpoint_parser("serve")
    parser.add_argument("--port", type=int, default=8000, help="0 takes any that is free.")
    parser.add_argument("--host", type=str, default="127.0.0.1", help="Any other address needs a token in ALMA_TOKEN.")
    parser.add_argument(
        "--log", type=Path | None, help=f"The SQLite log. Null means {_USUAL_LOG}, beside the checkpoint."
    )
    given = parser.parse_args(prepared(arguments))
    uvicorn, _ = (require_extra(name, "serve") for name in ("uvicorn", "fastapi"))
    from alma_lightning.serving.guard import is_loopback  # these need the extra
    from alma_lightning.serving.routes import application

    token = os.environ.get("ALMA_TOKEN", "").strip()
    remedy = "Put a long random one in ALMA_TOKEN, and TLS in front of the service."
    require(token or is_loopback(given.host), f"Others can reach {given.host}, so it needs a token. {remedy}")
    require(token.isascii() and token.isprintable(), "ALMA_TOKEN must be plain ASCII, as a header is.")
    model = load(given.ckpt_path, given.trust)
    with _listening(given.host, given.port) as listener:
        service = Service(model, given.log or given.ckpt_path.with_name(_USUAL_LOG))
        warnings.simplefilter("ignore")  # a warning may quote a cell. What concerns a case is in its note
        host = f"[{given.host}]" if ":" in given.host else given.host
        address = f"http://{host}:{listener.getsockname()[1]}/"
        print(f"Model {model.fingerprint} is at {address} and logs to {service.log.path}. Ctrl-C stops it.", flush=True)
        settings = {"log_level": "error", "access_log": False, "lifespan": "off", "ws": "none", "server_header": False}
        try:
            uvicorn.Server(uvicorn.Config(application(service, token), timeout_graceful_shutdown=10, **settings)).run(
                [listener]
            )
        finally:
            service.log.close()


def _listening(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].rstrip(".")
        raise InputError(f"Cannot listen on {host}, port {port}: {cause}. Choose another --port or --host.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits for a delayed acknowledgement
    return listener
