"""`alma serve` on the loopback address, with a model of real thyroid records. The long log repeats those."""

import shutil
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pandas as pd
from lightning.pytorch import Trainer, seed_everything

from alma_lightning import ALMAController, Cascade, load
from benchmarks import data
from benchmarks.service import served


def prepared():
    """The patients, as a table and as requests."""
    seed_everything(0, verbose=False)
    source, quiet = data.thyroid(), {"logger": False, "enable_progress_bar": False, "default_root_dir": "."}
    Trainer(callbacks=ALMAController(), **quiet).fit(Cascade(order="adaptive", alpha=0.015), datamodule=source)
    patients = pd.read_csv(source.path)[["id", *(name for modality in source.modalities for name in modality.columns)]]
    return patients, patients.to_dict("records")


def milliseconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return 1000 * (time.perf_counter() - start)


def beside_decide(client, patients, cases):
    """Medians in ms of `decide` and of a request, in turns. Each request starts a new case."""
    model, times = load("alma.ckpt"), []
    for row, case in enumerate(cases[:300]):
        new = case | {"id": f"new {time.monotonic()}"}
        times.append([milliseconds(model.decide, patients.iloc[[row]]), milliseconds(client.decide, new)])
    return np.median(times, 0)


def repeat_cases(file, times):
    """Each copy has a new id."""
    copies = f"WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {times - 1})"
    with closing(sqlite3.connect(file)) as log, log:
        log.execute(f"""{copies} INSERT INTO decisions SELECT number + 100 * n, time, n || '-' || id, model, cells,
            json_set(decision, '$.id', n || '-' || id), post FROM copies, decisions WHERE number <= 100""")
        log.execute(f"""{copies} INSERT INTO history SELECT NULL, time, n || '-' || id, name, value, source
            FROM copies CROSS JOIN history""")
        log.execute(f"""{copies} INSERT INTO cases SELECT number + 100 * n, n || '-' || id, latest + 100 * n, model,
            is_open, cells, n || group_name, encoded, outcome FROM copies, cases""")


def service(_):
    """With half of the cases open."""
    patients, cases = prepared()
    with served("alma.ckpt", "--log", "100.sqlite") as (process, connect):
        connect().decide(*cases[:50], *({"id": case["id"]} for case in cases[50:100]))
        process.terminate()
        process.wait()
    repeat_cases(shutil.copy("100.sqlite", "1000000.sqlite"), 10_000)
    rows = []
    for size in (100, 1_000_000):
        with served("alma.ckpt", "--log", f"{size}.sqlite") as (_, connect), ThreadPoolExecutor(45) as pool:
            connect().ask("/monitor")  # the check at its start
            alone, request = beside_decide(client := connect(), patients, cases)
            asked = ["cases?which=open", "cases?which=found&search=77-1", f"case?id={cases[0]['id']}"]
            page = [np.median([milliseconds(client.ask, f"/bench/{route}") for _ in range(9)]) for route in asked]
            checks, meanwhile = [pool.submit(milliseconds, connect().ask, "/monitor") for _ in range(45)], []
            while not (meanwhile and checks[0].done()):
                meanwhile.append(milliseconds(client.decide, cases[0] | {"id": f"meanwhile {len(meanwhile)}"}))
            times = alone, request, *page, checks[0].result(), np.median(meanwhile)
            titles = "`decide`", "a request", "a list", "a search", "a case", "a check", "a request beside 45 checks"
            rows.append(
                {"cases in the log": f"{size:,}"}
                | {title: f"{ms:,.0f} ms" for title, ms in zip(titles, times, strict=True)}
            )
    return rows
