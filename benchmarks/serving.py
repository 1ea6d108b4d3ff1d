"""`alma serve` on the loopback address, with a model of real thyroid records. The long log repeats those."""

import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, closing
from pathlib import Path

import numpy as np
import pandas as pd
from lightning.pytorch import Trainer, seed_everything

from alma_lightning import ALMAController, Cascade, load
from benchmarks import data
from benchmarks.common import table
from benchmarks.service import Client, served

CLIENTS, SECONDS = 32, 60


def prepared():
    """The patients, as a table and as requests."""
    seed_everything(0, verbose=False)
    source, quiet = data.thyroid(), {"logger": False, "enable_progress_bar": False, "default_root_dir": "."}
    Trainer(callbacks=ALMAController(), **quiet).fit(Cascade(order="adaptive", alpha=0.015), datamodule=source)
    patients = pd.read_csv(source.path)[["id", *(name for each in source.modalities for name in each.columns)]]
    return patients, patients.to_dict("records")


def milliseconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - start)


def one_request(patients, cases):
    model = load("alma.ckpt")
    with served("alma.ckpt", "--log", "one.sqlite") as (_, port):
        client, rows = Client(port), [patients.iloc[[row]] for row in range(500)]
        times = [
            [milliseconds(model.decide, row), milliseconds(client.decide, case)]
            for row, case in zip(rows, cases, strict=False)
        ]
    alone, request = np.median(times, 0)
    table(
        "One case, in ms",
        ["`decide`", "a request", "ratio"],
        [[f"{own:.2f}" for own in (alone, request, request / alone)]],
    )


def mebibytes(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 // 2**20


def many_clients(_, cases):
    def until(end, port, name):
        client, times = Client(port), []
        while time.monotonic() < end:
            case = cases[(97 * name + len(times)) % len(cases)] | {"id": f"{name}-{len(times)}"}
            times.append(milliseconds(client.decide, case))
        return times

    with served("alma.ckpt", "--log", "many.sqlite") as (process, port), ThreadPoolExecutor(CLIENTS) as pool:
        clients, memory = [pool.submit(until, time.monotonic() + SECONDS, port, name) for name in range(CLIENTS)], []
        for _ in range(6):
            time.sleep(SECONDS / 6)
            memory.append(mebibytes(process))
        times = np.concatenate([client.result() for client in clients])  # an error would be raised here
    with closing(sqlite3.connect("many.sqlite")) as log:
        (logged,) = log.execute("SELECT count(DISTINCT id) FROM decisions").fetchone()
    row = [len(times), logged, *np.percentile(times, [50, 99]).round(), memory]
    table(f"{CLIENTS} clients for {SECONDS} s", ["answered", "logged", "median ms", "99th percentile", "MiB"], [row])


def repeat_cases(file, times):
    """Each copy has a new id."""
    copies = f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {times - 1})"
    with closing(sqlite3.connect(file)) as log, log:
        log.execute(f"""{copies} INSERT INTO decisions SELECT number + 100 * n, time, n || '-' || id, model, cells,
            json_set(decision, '$.id', n || '-' || id) FROM copies, decisions""")
        log.execute(f"""{copies} INSERT INTO cases SELECT number + 100 * n, n || '-' || id, latest + 100 * n, model,
            is_open, cells, n || group_name, encoded, outcome FROM copies, cases""")


def long_log(_, cases):
    """What the page asks for, with half of the cases open."""
    rows = []
    for size in (100, 1_000_000):
        if size > 100:
            repeat_cases("long.sqlite", size // 100)
        with served("alma.ckpt", "--log", "long.sqlite") as (_, port):
            client = Client(port)
            if size == 100:
                client.decide(*cases[:50], *({"id": case["id"]} for case in cases[50:100]))
            one = {"id": cases[0]["id"], "cells": {}}
            asked = [("/bench/cases",), ("/monitor?quick=true",), ("/bench/case", one)]
            medians = [np.median([milliseconds(client.ask, *own) for _ in range(50)]) for own in asked]
            times = [*medians, milliseconds(client.ask, "/monitor")]
            rows.append([f"{size:,}", *(f"{own:.1f}" for own in times)])
    table("The page, in ms", ["cases in the log", "the lists", "the monitor's state", "a case", "a new check"], rows)


if __name__ == "__main__":
    with chdir(data.SCRATCH):
        asked = prepared()
        for part in sys.argv[1:] or ["one_request", "many_clients", "long_log"]:
            globals()[part](*asked)
