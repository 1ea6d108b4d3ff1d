"""`alma serve` as a process of its own, and a client for it. The tests use these too."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from typing import NamedTuple
from urllib.parse import quote


class Reply(NamedTuple):
    status: int
    content: object  # parsed, if it is JSON
    headers: object


class Client:
    """One connection that is kept open."""

    def __init__(self, port, **headers):
        self.port, self.address = port, f"http://127.0.0.1:{port}/"
        self._connection = HTTPConnection("127.0.0.1", port, timeout=120)
        self._headers = {"Content-Type": "application/json"} | headers

    def send(self, route, body=None, **headers):
        """A GET without a body, and a POST with one. Bytes go as they are."""
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = self._headers | {name.replace("_", "-"): value for name, value in headers.items()}
        self._connection.request("GET" if body is None else "POST", route, content, headers)
        reply = self._connection.getresponse()
        text = reply.read().decode(errors="replace")
        return Reply(reply.status, json.loads(text) if "json" in reply.headers["Content-Type"] else text, reply.headers)

    def ask(self, route, body=None):
        reply = self.send(route, body)
        assert reply.status == 200, reply.content
        return reply.content

    def decide(self, *cases):
        return self.ask("/decide", {"cases": cases})["decisions"]

    def case(self, name):
        """As the page sees it."""
        return self.ask(f"/bench/case?id={quote(name, safe='')}")

    def close(self):
        self._connection.close()


@contextmanager
def served(checkpoint, *options, python=(), **settings):
    """Yields the process, and once it listens a function that makes a client with the printed token."""
    command = [sys.executable, *python, "-m", "alma_lightning", "serve", "--ckpt_path", checkpoint, "--port", 0]
    with subprocess.Popen(
        list(map(str, [*command, *options])), stdout=subprocess.PIPE, text=True, **settings
    ) as process:
        try:
            port, token = re.search(r":(\d+)/(?:\?token=(\w+))? ", process.stdout.readline()).groups()
            yield process, partial(Client, int(port), **({"Authorization": f"Bearer {token}"} if token else {}))
        finally:
            process.kill()
