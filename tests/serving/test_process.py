"""`alma serve` as a process: what it imports and prints, and what a kill loses."""

import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPException
from itertools import count
from pathlib import Path

import pandas as pd
import pytest

from alma_lightning.files.log import Log
from benchmarks.service import Client, served


def test_it_imports_no_lightning_and_prints_no_value(run):
    cases = [{"length": 31415.9, "colour": "mauve"}, {"length": "Smith", "colour": "red"}]
    with (
        Path("errors").open("w") as errors,
        served(run / "alma.ckpt", "--log", "log.sqlite", python=["-X", "importtime"], stderr=errors) as (process, port),
    ):
        client = Client(port)
        client.decide(*cases)
        assert client.send("/decide", {"cases": [{"Smith": 1}]}).status == 400
        client.ask("/bench/case", {"id": "Smith", "cells": cases[0], "start": True})
        assert client.ask("/monitor")["cases"] == 3
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[0] == ""
    lines = Path("errors").read_text().splitlines()
    assert all(line.startswith("import time:") for line in lines)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in lines}
    assert "fastapi" in imported and not imported & {"lightning", "pytorch_lightning"}


def answered_until_it_dies(port, name):
    client, answered = Client(port), {}
    with suppress(OSError, HTTPException):
        for number in count():
            decision = client.decide({"specimen": f"{name}-{number}", "length": 4 + number % 40 / 10, "colour": "red"})[
                0
            ]
            answered[decision["id"]] = decision["decision"]
    return answered


@pytest.mark.slow
def test_twenty_kills_under_load_lose_no_answered_decision(run):
    answered, moments = {}, random.Random(0)
    for life in range(20):
        with (
            ThreadPoolExecutor(8) as pool,
            served(run / "alma.ckpt", "--log", "log.sqlite", stderr=subprocess.DEVNULL) as (process, port),
        ):
            Client(port).ask("/health")
            clients = [pool.submit(answered_until_it_dies, port, f"{life}-{each}") for each in range(8)]
            time.sleep(moments.uniform(0.2, 0.6))
            process.kill()
            for client in clients:
                answered |= client.result()
    with closing(Log(Path("log.sqlite"))) as log:
        assert log._one("PRAGMA integrity_check") == "ok"
        kept = pd.concat(log.decisions()).set_index("id").decision.to_dict()
        assert len(answered) > 100 and answered.items() <= kept.items() and log.size == len(kept)
