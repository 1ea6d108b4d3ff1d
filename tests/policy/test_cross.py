"""`calibration: cross`, on generated data."""

import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from alma_lightning import ALMAController, RandomForest
from alma_lightning.policy import Cohort, walk
from benchmarks.common import without_verdict
from benchmarks.cross import world
from tests.support import MODALITIES, config, fit, refusal, source, specimens, succeeds


@pytest.mark.parametrize("order", ["listed", "adaptive"])
def test_all_but_the_test_rows_train_and_calibrate_and_every_page_says_what_that_is(order):
    out = succeeds("fit", "--config", config(specimens(100), {"order": order}, calibration="cross")).out
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert metrics["rounds"][0]["labels"] == sum(metrics["calibration_rows"].values()) == 85
    looser = succeeds("calibrate", "--ckpt_path", "out/alma.ckpt", "--alpha", 0.1, "--output", "new.ckpt").out
    pages = [Path("out", name).read_text() for name in ("report.html", "protocol.html")]
    assert all("measured, not proven" in text for text in (out, looser, *pages))
    assert "nothing has learnt from" in refusal(
        "calibrate", "--ckpt_path", "new.ckpt", "--guarantee", "answers", "--output", "b.ckpt"
    )


@pytest.mark.parametrize(("rows", "alpha", "misses"), [(119, 0.1, 8), (39, 0.025, 0)])
def test_the_thresholds_keep_a_margin_as_far_as_the_rows_allow(rows, alpha, misses):
    """Of 119 scores, the 111th serves 12 misses less 0.8 times their root. Of 39, only the last serves 0.025."""
    model = fit(source(specimens(rows), calibration="cross", test=0), alpha=alpha).fitted
    guarantee, thresholds = model.calibrated.guarantee, model.calibrated.thresholds
    routes = walk(Cohort.of(model.predictor, model.held_out.calibration, True), model.calibrated.policy, guarantee)
    assert thresholds.isfinite().all() and (~guarantee.outcome(routes, thresholds).covered).sum() == misses


def test_labels_that_were_chosen_never_calibrate():
    table, controller = specimens(300), ALMAController(rounds=1, oracle=lambda rows: truth[rows.specimen].tolist())
    truth = table.set_index("specimen").kind
    table.loc[150:, "kind"] = None
    model = fit(source(table, calibration="cross"), controller=controller)
    bought = table.specimen.isin(list(model.record.ledger))
    assert bought.sum() == 50 and (model.fitted.held_out.calibration.positions < 150).all()
    table.loc[bought, "kind"] = truth[table.specimen[bought]].tolist()  # typed into the table afterwards
    again = fit(source(table, calibration="cross"))
    assert again.metrics["rounds"][0]["labels"] == 178 and len(again.fitted.held_out.calibration.labels) == 128


@pytest.mark.parametrize(
    "model, data",
    [
        ({"guarantee": "answers"}, {}),
        ({"reorder": True}, {}),
        ({"estimator": ["DeepEnsemble"] * 3}, {}),
        ({}, {"modalities": [MODALITIES[0], MODALITIES[1] | {"alone": True}]}),
    ],
)
def test_what_cannot_leave_a_fold_out_is_refused(model, data):
    assert "`calibration: cross`" in refusal("fit", "--config", config(model=model, calibration="cross", **data))


@pytest.mark.slow
def test_the_promise_holds_on_noise_where_scoring_within_the_fold_breaks_it():
    def coverage(splits):
        with without_verdict():
            fits = [
                fit(world("wide and weak", seed), seed=seed, alpha=0.1, estimator=RandomForest(20))
                for seed in range(splits)
            ]
        return np.mean([each.results.test.coverage for each in fits])

    assert coverage(20) > 0.885
    honest = Cohort.of.__func__
    with patch.object(
        Cohort, "of", classmethod(lambda cls, predictor, rows, tuning=False: honest(cls, predictor, rows))
    ):
        assert coverage(5) < 0.85
