import socket
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from threading import Thread

import pytest
import uvicorn

from alma_lightning import load
from alma_lightning.serving.routes import application
from alma_lightning.serving.service import Service
from benchmarks.service import Client


@contextmanager
def in_a_thread(checkpoint, token=None, log="log.sqlite", port=0):
    service, listener = Service(load(checkpoint), Path(log)), socket.create_server(("127.0.0.1", port))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(uvicorn.Config(application(service, token), lifespan="off", log_config=None))
    with closing(service.log), closing(Client(listener.getsockname()[1])) as client:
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
