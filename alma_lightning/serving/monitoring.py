"""The monitor on the log. The log keeps each case's features, so no photo or cell is read again."""

import zlib
from contextlib import closing, suppress
from dataclasses import asdict
from datetime import UTC, datetime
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


def encoded(decided: Decided) -> list[bytes]:
    """For each case, as float32: its stratum, its order, what it found of each modality, and its features."""
    cohort, readings = decided.cohort, decided.measured.readings
    strata = torch.zeros(len(cohort)) if cohort.strata is None else cohort.strata
    parts = [strata, torch.ones_like(readings) if cohort.available is None else cohort.available, readings]
    return [zlib.compress(row.tobytes(), 1) for row in torch.column_stack([*parts, *cohort.features]).float().numpy()]


class LogMonitor:
    def __init__(self, model: FittedModel, path: Path) -> None:
        self._model, self._path, self._checking = model, path, Lock()

    def state(self, quick: bool) -> dict[str, Any]:
        """With `quick`, a large log is not checked anew, and `current` says whether it has changed since."""
        with closing(Log(self._path)) as log:
            if not (quick and log.size > MOST_CHECKED_QUICKLY):
                with self._checking:
                    return self._checked(log) | {"current": True}
            last = log.last_check(self._model.fingerprint) or _described(_NO_CASES, ["It has not been checked yet."])
            return last | {"current": last.get("changes") == log.changes}

    def _checked(self, log: Log) -> dict[str, Any]:
        last, changes = log.last_check(self._model.fingerprint), log.changes
        if last and last["changes"] == changes:
            return last
        found = self._monitor(log)
        check = _described(found, monitoring(found) if found.cases else ["This model has decided no case yet."])
        check |= {"changes": changes, "time": datetime.now(UTC).isoformat(timespec="seconds")}
        with suppress(Error):  # on a full disk it is still worth reading
            log.keep_check(self._model.fingerprint, check)
        return check

    @torch.no_grad()
    def _monitor(self, log: Log) -> Monitor:
        model, parts = self._model, []
        for chunk in filter(None, log.encoded_cases(model.fingerprint)):
            groups, outcomes, packed = zip(*chunk, strict=True)
            numbers = np.frombuffer(b"".join(map(zlib.decompress, packed)), np.float32).reshape(len(chunk), -1)
            labels = positions(pd.Series(outcomes, dtype="str"), model.classes)
            is_known = (labels >= 0) | (np.array(outcomes, object) == "")  # nothing is promised of a new class
            parts.append([own[is_known] for own in (seeds.keys_of(pd.Series(groups)), labels, numbers)])
        if not sum(len(part[0]) for part in parts):
            return _NO_CASES
        keys, labelled, columns = (torch.from_numpy(np.concatenate(own)) for own in zip(*parts, strict=True))
        count = len(model.names)
        strata, ordered, readings, *features = columns.split([1, count, count, *model.predictor.widths], 1)
        orders = ordered.bool() if model.layout.within_orders else None
        cohort = Cohort.of(model.predictor, CompleteRows(features, labelled, keys, ordered=orders))
        cohort.strata = strata[:, 0].long()
        routes, end = model.decider().walk(cohort, lambda rows, asked: readings[rows, asked].long())
        return monitor(model, routes, end, features)


def _described(found: Monitor, summary: list[str]) -> dict[str, Any]:
    return asdict(found, dict_factory=json_object) | {"summary": summary}
