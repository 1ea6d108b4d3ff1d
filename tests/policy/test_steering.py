"""Calibration rows set the thresholds and the margins, and steer nothing else. Test rows steer nothing at all."""

import numpy as np
import pytest
import torch

from alma_lightning import ALMAController
from alma_lightning.cases import Split
from alma_lightning.planning import calibrating
from tests.support import fit, source, specimens

ERROR_COSTS = {"1": 20, "NA": 20, "bee": 90}
TERMS = {
    "cascade": {},
    "cascade with a budget": {"mean_cost": 6},
    "classwise": {"guarantee": "classwise", "alpha": 0.1},
    "answers": {"guarantee": "answers", "alpha": 0.15},
    "stage": {"guarantee": "stage"},
    "none": {"guarantee": "none", "error_costs": ERROR_COSTS},
}
PLANS = [
    pytest.param(order, terms, marks=[pytest.mark.slow] * (order == "adaptive" and terms != "cascade"))
    for order in ("listed", "adaptive")
    for terms in TERMS
    if (order, terms) != ("adaptive", "stage")
]


def fitted_twice(order, terms, split):
    """The second time, the rows of this split have other labels and other values."""

    def run(table, folder):
        data = source(table, initial_labels=60, validation=0.25)
        controller = ALMAController(rounds=1, labels_per_round=20)
        return fit(data, folder, controller, order=order, **TERMS[terms]), data.cases.split

    first, splits = run(specimens(), "first")
    table, changed = specimens(), np.isin(splits, split)
    table.loc[changed, "kind":] = specimens(seed=5).loc[changed, "kind":]
    table.loc[changed, ["length", "weight", "gene_a", "gene_b"]] += 0.005  # so that no score equals an earlier one
    return first, run(table, "second")[0]


def chosen(cascade, *more):
    """All that was learnt or tuned, as tensors."""
    saved = cascade.fitted.describe()
    saved["terms"]["alpha"] *= not saved["terms"]["mean_cost"]  # under a budget, it is what the thresholds keep
    tuned = [saved["calibrated"][name] for name in ("policy", "guarantee", *more)]
    return numbers_in([cascade.state_dict(), saved["encoders"], saved["predictor"], saved["terms"], *tuned])


def numbers_in(value):
    if isinstance(value, dict | list):
        return [each for part in (value.values() if isinstance(value, dict) else value) for each in numbers_in(part)]
    return [
        torch.tensor(list(repr(value).encode())) if value is None or isinstance(value, str) else torch.as_tensor(value)
    ]


def alike(first, second):
    return len(first) == len(second) and all(map(torch.equal, first, second))


@pytest.mark.parametrize(("order", "terms"), PLANS)
@pytest.mark.slow
def test_calibration_and_test_rows_steer_nothing_but_thresholds(order, terms):
    first, second = fitted_twice(order, terms, [Split.CALIBRATION, Split.TEST])
    assert alike(chosen(first), chosen(second)) and first.record.ledger == second.record.ledger
    unmoved = torch.equal(first.fitted.calibrated.thresholds, second.fitted.calibrated.thresholds)
    assert unmoved == (terms == "none") or terms == "answers"  # which picks among few candidates


@pytest.mark.parametrize("order", ["listed", "adaptive"])
@pytest.mark.slow
def test_test_rows_set_no_threshold(order):
    first, second = fitted_twice(order, "cascade", [Split.TEST])
    assert alike(chosen(first, "thresholds", "margins"), chosen(second, "thresholds", "margins"))


@pytest.mark.parametrize("order", ["listed", "adaptive"])
@pytest.mark.slow
def test_the_control_that_tunes_on_calibration_rows_is_noticed(order, monkeypatch):
    honest = calibrating.HeldOutCohorts.of

    def peeking(model, column):
        held_out = honest(model, column)
        return held_out._replace(tuning=held_out.calibration)

    monkeypatch.setattr(calibrating.HeldOutCohorts, "of", peeking)
    first, second = fitted_twice(order, "classwise", [Split.CALIBRATION])
    assert not alike(chosen(first), chosen(second))
