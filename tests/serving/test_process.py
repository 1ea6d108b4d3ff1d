"""`alma serve` as a process: what it imports and prints, and what a kill loses."""

import random
import shutil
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
from alma_lightning.serving.tokens import token_beside
from benchmarks.service import Client, served
from tests.serving.bench import saved
from tests.support import refusal, succeeds


@pytest.mark.slow
def test_it_imports_no_lightning_and_prints_no_value(run):
    cases = [{"length": 31415.9, "colour": "mauve"}, {"length": "Smith", "colour": "red"}]
    with (
        Path("errors").open("w") as errors,
        served(run / "alma.ckpt", "--log", "log.sqlite", python=["-X", "importtime"], stderr=errors) as (
            process,
            connect,
        ),
    ):
        client = connect()
        client.decide(*cases)
        assert client.send("/decide", {"cases": [{"Smith": 1}]}).status == 400
        saved(client, "Smith", cases[0])
        assert client.ask("/monitor")["cases"] == 3
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=30)[0] == ""
    lines = Path("errors").read_text().splitlines()
    assert all(line.startswith("import time:") for line in lines)
    imported = {line.split("|")[-1].strip().split(".")[0] for line in lines}
    assert "fastapi" in imported and not imported & {"lightning", "pytorch_lightning"}


def test_it_needs_a_token_that_only_its_owner_can_read(run):
    command = "serve", "--ckpt_path", run / "alma.ckpt", "--log", "log.sqlite", "--port", 0
    with served(run / "alma.ckpt", "--log", "log.sqlite") as (_, connect):
        assert connect().send("/log").status == 200 and Client(connect().port).send("/log").status == 401
    file = Path("log.sqlite.token")
    assert connect.keywords["Authorization"] == f"Bearer {token_beside(Path('log.sqlite'))}"
    assert file.stat().st_mode & 0o777 == 0o600 and len(file.read_text()) > 32
    file.chmod(0o644)
    assert "Other users can open" in refusal(*command)


def answered_until_it_dies(connect, name):
    """Each case's cells that were acknowledged: a post, and then a form."""
    client, answered = connect(), {}
    with suppress(OSError, HTTPException):
        for number in count():
            case, chart = f"{name}-{number}", {"length": str(4.25 + number % 4), "colour": "red"}
            client.decide({"specimen": case} | chart)
            answered[case] = chart
            saved(client, case, {"weight": "0.5"})
            answered[case] = chart | {"weight": "0.5"}
    return answered


def keeps(file, answered):
    with closing(Log(Path(file))) as log:
        cases = pd.concat(log.cases()).set_index("specimen")
        decided = set(pd.concat(log.decisions()).id)
        assert log._one("PRAGMA integrity_check") == "ok" and decided == set(cases.index)
        for name, cells in answered.items():
            history = {column: str(value) for column, value in log.case(name).values.items()}
            assert cells.items() <= cases.loc[name].to_dict().items() and cells.items() <= history.items()
    return True


@pytest.mark.slow
def test_a_backup_under_load_is_whole_and_so_is_the_log_after_sigterm(run):
    options = "--log", "log.sqlite", "--no_token"
    with ThreadPoolExecutor(4) as pool, served(run / "alma.ckpt", *options) as (process, connect):
        Client(connect().port).decide({"specimen": "first", "weight": 1})
        clients = [pool.submit(answered_until_it_dies, connect, name) for name in range(4)]
        while connect().ask("/monitor")["cases"] < 20:
            time.sleep(0.1)
        succeeds("backup", "--log", "log.sqlite", "--output", "copy.sqlite")
        process.terminate()
        assert process.wait(30) == 128 + signal.SIGTERM
    assert keeps("copy.sqlite", {"first": {"weight": "1"}}) and Path("copy.sqlite").stat().st_mode & 0o777 == 0o600
    shutil.copy("log.sqlite", "plain.sqlite")
    assert all(keeps("plain.sqlite", client.result()) for client in clients)
    assert "exists already" in refusal("backup", "--log", "log.sqlite", "--output", "copy.sqlite")
    assert "no log of ALMA's" in refusal("backup", "--log", Path("empty").touch() or "empty", "--output", "other")


@pytest.mark.slow
def test_twenty_kills_under_load_lose_nothing_that_was_answered(run):
    answered, moments = {}, random.Random(0)
    for life in range(20):
        with (
            ThreadPoolExecutor(8) as pool,
            served(run / "alma.ckpt", "--log", "log.sqlite", stderr=subprocess.DEVNULL) as (process, connect),
        ):
            connect().ask("/health")
            clients = [pool.submit(answered_until_it_dies, connect, f"{life}-{each}") for each in range(8)]
            time.sleep(moments.uniform(0.2, 0.6))
            process.kill()
            for client in clients:
                answered |= client.result()
    assert len(answered) > 100 and keeps("log.sqlite", answered)
