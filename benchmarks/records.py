"""Records as they were ordered: real thyroid records, and a control on generated ones."""

import sys
from unittest.mock import patch

import numpy as np
import pandas as pd

from alma_lightning import TableDataModule
from alma_lightning.datamodules.splitting import HeldBack
from benchmarks import data
from benchmarks.common import fit, spread, table, without_verdict

SPLITS = range(20)
ORDERS = {"order": "adaptive", "within_orders": True}
PRICED = {"guarantee": "none", "error_costs": {0: 500, 1: 5000}}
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


def control():
    ways = {"every record, within its order": ORDERS, "complete rows": {"order": "adaptive"}}
    rows = [[name, spread([coverage_of_new_patients(seed, **own) for seed in SPLITS])] for name, own in ways.items()]
    table("Generated records, at alpha = 0.05", ["calibrated on", "coverage of new patients"], rows)


def priced():
    totals = []
    for seed in SPLITS:
        savings = fit(data.thyroid_orders(ill=True, calibration=0, test=0.25), seed, **ORDERS, **PRICED)[
            0
        ].results.savings
        ordered = min(own.total for own in savings.baselines.values() if own.kind == "everything")
        totals.append(
            [savings.cascade.mean_cost, savings.cascade.total, savings.ranked()[0].total, ordered, savings.spent]
        )
    header = ["ALMA's tests", "with errors", "best panel, with errors", "all ordered, with errors", "its tests"]
    table("Errors at 5,000 and 500", header, [[spread(own, 1) for own in np.transpose(totals)]])


def figures(source, seed):
    with without_verdict():
        test = fit(source, seed, alpha=0.02, **ORDERS)[0].results.test
    return [test.coverage, test.answered, test.mean_cost / test.full_cost]


def promised():
    found = [figures(data.thyroid_orders(), seed) for seed in SPLITS]
    table("alpha = 0.02", ["coverage", "answered", "bill"], [list(map(spread, np.transpose(found)))])


def later():
    found = []
    for seed in SPLITS:
        source = data.thyroid_orders()
        source.held_back = HeldBack(tested=(source.read_columns(["year"])["year"] > "1985").to_numpy())
        found.append(figures(source, seed))
    table(
        "Fitted on 1984 and 1985, tested later",
        ["coverage", "answered", "bill"],
        [list(map(spread, np.transpose(found)))],
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["priced", "promised", "later", "control"]:
        globals()[part]()
