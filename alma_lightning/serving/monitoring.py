"""The monitor on the log. The log keeps each case's features, so no photo or cell is read again."""

import pickle
import signal
import warnings
import zlib
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from multiprocessing import get_context
from multiprocessing.process import BaseProcess
from pathlib import Path
from sqlite3 import Error
from threading import Lock
from typing import Any

import numpy as np
import pandas as pd
import torch

from alma_lightning import seeds
from alma_lightning.files.cells import positions
from alma_lightning.files.log import Log
from alma_lightning.inference.deciding import Decided
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.metrics import Monitor, json_object
from alma_lightning.judging.monitor import monitor
from alma_lightning.policy import Cohort
from alma_lightning.predictors.base import CompleteRows
from alma_lightning.report.findings import monitoring

MOST_CHECKED_QUICKLY = 2000  # cases
_NO_CASES = Monitor(0, 0, 0, 0, [], False, "unknown", [])
Check = dict[str, Any]


def encoded(decided: Decided) -> list[bytes]:
    """For each case, as float32: its stratum, its order, what it found of each modality, and its features."""
    cohort, readings = decided.cohort, decided.measured.readings
    strata = torch.zeros(len(cohort)) if cohort.strata is None else cohort.strata
    parts = [strata, torch.ones_like(readings) if cohort.available is None else cohort.available, readings]
    return [zlib.compress(row.tobytes(), 1) for row in torch.column_stack([*parts, *cohort.features]).float().numpy()]


class LogMonitor:
    """Checks one at a time, apart from the requests. A large log gets a process of its own, since a thread would take
    turns with every decision.
    """

    def __init__(self, model: FittedModel, path: Path) -> None:
        self.model, self._path = model, path
        self._worker, self._asking = ThreadPoolExecutor(1), Lock()
        self._next: Future[Check] | None = None
        self._process: BaseProcess | None = None

    def check(self) -> Future[Check]:
        """Of the log as it is now, or later. All who ask before it begins share one."""
        with self._asking:
            if not self._next or self._next.running() or self._next.done():
                self._next = self._worker.submit(self._checked)
            return self._next

    def last_of_a_large_log(self) -> Check | None:
        with closing(Log(self._path)) as log:
            return self._last(log) if log.size > MOST_CHECKED_QUICKLY else None

    def keep_up(self) -> None:
        """After new outcomes. The check of a small log is waited for, so that the next decision knows of an alarm."""
        check = self.check()
        if not self.last_of_a_large_log():
            wait([check])

    def close(self) -> None:
        self._worker.shutdown(wait=False, cancel_futures=True)
        if process := self._process:
            process.kill()
        self._worker.shutdown()

    def _last(self, log: Log) -> Check:
        last = log.last_check(self.model.fingerprint) or _described(_NO_CASES, ["It has not been checked yet."])
        return last | {"current": last.get("changes") == log.changes}

    def _checked(self) -> Check:
        with closing(Log(self._path)) as log:
            if (last := self._last(log))["current"]:
                return last
            if log.size <= MOST_CHECKED_QUICKLY:
                return _check(self.model, log) | {"current": True}
            process = get_context("spawn").Process(target=_check_apart, args=(pickle.dumps(self.model), self._path))
            process.start()
            self._process = process
            process.join()
            return self._last(log)


def _check_apart(model: bytes, path: Path) -> None:
    """The model comes from the service itself."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with closing(Log(path)) as log:
        _check(pickle.loads(model), log)


def _check(model: FittedModel, log: Log) -> Check:
    changes, found = log.changes, _monitor(model, log)
    check = _described(found, monitoring(found) if found.cases else ["This model has decided no case yet."])
    check |= {"changes": changes, "time": datetime.now(UTC).isoformat(timespec="seconds")}
    with suppress(Error):  # on a full disk it is still worth reading
        log.keep_check(model.fingerprint, check)
    return check


@torch.no_grad()
def _monitor(model: FittedModel, log: Log) -> Monitor:
    parts = []
    for chunk in filter(None, log.encoded_cases(model.fingerprint)):
        groups, outcomes, packed = zip(*chunk, strict=True)
        numbers = np.frombuffer(b"".join(map(zlib.decompress, packed)), np.float32).reshape(len(chunk), -1)
        labels = positions(pd.Series(outcomes, dtype="str"), model.classes)
        is_known = (labels >= 0) | (np.array(outcomes, object) == "")  # nothing is guaranteed of a new class
        parts.append([array[is_known] for array in (seeds.keys_of(pd.Series(groups)), labels, numbers)])
    if not sum(len(part[0]) for part in parts):
        return _NO_CASES
    keys, labelled, columns = (torch.from_numpy(np.concatenate(arrays)) for arrays in zip(*parts, strict=True))
    count = len(model.names)
    strata, ordered, readings, *features = columns.split([1, count, count, *model.predictor.widths], 1)
    orders = ordered.bool() if model.layout.within_orders else None
    cohort = Cohort.of(model.predictor, CompleteRows(features, labelled, keys, ordered=orders))
    cohort.strata = strata[:, 0].long()
    routes, end = model.decider().walk(cohort, lambda rows, asked: readings[rows, asked].long())
    return monitor(model, routes, end, features)


def _described(found: Monitor, summary: list[str]) -> Check:
    return asdict(found, dict_factory=json_object) | {"summary": summary}
