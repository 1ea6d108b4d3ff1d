"""Generated records, with the tests as they were ordered."""

from unittest.mock import patch

import numpy as np
import pandas as pd

from alma_lightning import TableDataModule
from benchmarks.common import fit

ORDERS = {"order": "adaptive", "within_orders": True}
MODALITIES = [
    {"name": "chart", "cost": 0, "columns": ["chart"], "given": True},
    {"name": "screen", "cost": 5, "columns": ["screen"]},
    {"name": "assay", "cost": 20, "columns": ["assay"]},
    {"name": "scan", "cost": 50, "columns": ["scan"]},
]


def patients(count, seed):
    """Every patient's order and every result. Those who look very ill get all tests, and are easy to tell."""
    random = np.random.default_rng(seed)
    grave, sick = random.random(count) < 0.3, random.random(count) < 0.4
    signals = {"chart": 0.3 * sick, "screen": np.where(grave, 4, 1.2) * sick, "assay": 3 * sick, "scan": 3 * sick}
    ordered = np.where(grave, "screen|assay|scan", random.choice(["screen|assay", "screen|scan", "assay"], count))
    cases = pd.DataFrame({name: random.normal(signal).round(2) for name, signal in signals.items()})
    return cases.assign(
        id=[f"{seed}-{n}" for n in range(count)], status=np.where(sick, "sick", "well"), ordered=ordered
    )


def as_recorded(cases):
    return cases.assign(
        **{name: cases[name].where(cases.ordered.str.contains(name)) for name in ("screen", "assay", "scan")}
    )


def coverage_of_new_patients(seed, count=1500, **model):
    records = TableDataModule(as_recorded(patients(count, seed)), "status", MODALITIES, id="id", test=0)
    new = patients(3000, 1000 + seed)
    with patch("alma_lightning.training.fairness._differences", return_value=[]):  # `fit` would refuse the control
        sets = fit(records, seed, **model)[0].decide(new, read_all=False)["set"]
    return np.mean([status in own for status, own in zip(new.status, sets, strict=True)])
