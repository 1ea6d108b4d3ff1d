import socket
from contextlib import ExitStack, chdir, closing, contextmanager
from pathlib import Path
from threading import Thread

import pytest
import uvicorn

from alma_lightning.serving.reloading import Checkpoint
from alma_lightning.serving.routes import application
from alma_lightning.serving.service import Service
from benchmarks.service import Client
from tests.defaults.clinic import TESTS, default_job
from tests.serving.bench import visits
from tests.support import succeeds


@contextmanager
def in_a_thread(checkpoint, token=None, log="log.sqlite", port=0):
    watched = Checkpoint(Path(checkpoint), trust=False, device="cpu")
    service, listener = Service(watched.first_model, Path(log)), socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    settings = {"lifespan": "off", "log_config": None, "timeout_keep_alive": 300}
    server = uvicorn.Server(uvicorn.Config(application(service, token, watched), **settings))
    with closing(service), closing(Client(listener.getsockname()[1])) as client:
        client.service = service
        (thread := Thread(target=server.run, args=[[listener]])).start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def serve():
    """Starts the service in this process, and returns a client. `serve.stop()` ends those that run."""
    with ExitStack() as running:

        def start(*arguments, **settings):
            return running.enter_context(in_a_thread(*arguments, **settings))

        start.stop = running.close
        yield start


@pytest.fixture
def client(serve, run):
    return serve(run / "alma.ckpt")


@pytest.fixture(scope="session")
def orders(tmp_path_factory):
    """The checkpoint of a model that buys only what was ordered, and has strata."""
    folder = tmp_path_factory.mktemp("orders")
    with chdir(folder):
        table = visits(1500)
        table.loc[::3, "glucose"] = table.loc[::5, ["marker", "pulse"]] = float("nan")
        modalities = [TESTS[0] | {"given": True}, *TESTS[1:]]
        job = default_job(table, {"within_orders": True}, modalities=modalities, strata="ward", calibration=0.4)
        succeeds("fit", "--config", job)
        Path(job).rename("orders.yaml")
    return folder / "out" / "alma.ckpt"
