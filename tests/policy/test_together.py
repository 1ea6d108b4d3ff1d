"""Settings that are each sound, and once went wrong together. Generated data, but for the heart's."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from alma_lightning import Cascade, InputError, TableDataModule
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy import walk
from alma_lightning.study.cell import run_cell
from alma_lightning.study.plan import Method, Study
from tests.support import config, fit, refusal, source, specimens, succeeds, trainer


@pytest.mark.parametrize("guarantee", ["classwise", "answers"])
@pytest.mark.slow
def test_a_budget_that_a_looser_alpha_affords_is_met(real, guarantee):
    model = fit(real.heart(calibration=0.2), order="adaptive", estimator="DeepEnsemble")
    model.recalibrate(guarantee=guarantee, mean_cost=60)
    guarantee, held_out = model.fitted.calibrated.guarantee, HeldOutCohorts.of(model.fitted, None)
    routes = walk(held_out.tuning, model.fitted.calibrated.policy, guarantee)
    assert guarantee.foresee(routes, guarantee.terms.alpha, len(held_out.calibration)).cost.mean() <= 60


def test_a_budget_without_calibration_rows_is_refused_in_one_line():
    terms = {"guarantee": "none", "error_costs": {"1": 30, "NA": 10, "bee": 5}}
    succeeds("fit", "--config", config(model=terms, calibration=0))
    command = ["calibrate", "--ckpt_path", "out/alma.ckpt", "--output", "new.ckpt", "--guarantee", "cascade"]
    assert "needs calibration rows" in refusal(*command, "--mean_cost", 3)


def test_answers_that_novelty_removes_do_not_count_towards_the_certificate():
    """Far out, the class is plain, and those cases are the novel ones. The rest are often wrong."""
    random = np.random.default_rng(0)
    sick = random.random(6000) < 0.5
    far = random.random(6000) < 0.4
    marker = np.where(far, (2 * sick - 1) * random.uniform(6, 9, 6000), random.normal(2 * sick - 1))
    noise = {f"noise{n}": random.normal(0, np.where(far, 5, 0.01)) for n in range(4)}
    table = pd.DataFrame({"sick": sick, "marker": marker} | noise)
    modalities = [{"name": "all", "cost": 1, "columns": ["marker", "noise*"], "encoding": "standard"}]
    model = fit(TableDataModule(table[:4000], "sick", modalities), guarantee="answers", alpha=0.12, novelty=0.4)

    def error(decided):
        answers = decided[decided.decision == "answer"]
        return (answers.label != table.sick[answers.index].astype(str)).mean()

    assert error(model.decide(table[4000:])) <= 0.12
    calibrated, rows = model.fitted.calibrated, HeldOutCohorts.of(model.fitted, None)
    calibrated.thresholds = rows.thresholds(calibrated.policy, calibrated.guarantee)  # the control: as if none were
    assert error(model.decide(table[4000:])) > 0.12


def test_the_table_of_other_alphas_is_what_calibrate_gives():
    model = fit(
        source(specimens(3000)), guarantee="classwise", alpha={"1": 0.02, "NA": 0.3, "bee": 0.3}, economise=False
    )
    (shown,) = [point for point in model.metrics["frontier"] if point["alpha"] == 0.1]
    given = untested_metrics(model.recalibrate(alpha=0.1).fitted).forecast.expected
    assert shown["mean_cost"] == pytest.approx(given["mean_cost"], rel=0.15)
    assert shown["error"] == pytest.approx(given["error"], abs=0.03)


def test_the_limit_on_memory_counts_the_network():
    table = pd.DataFrame({"kind": ["a", "b"] * 60, "signal": [np.zeros(1_000_000, np.float32)] * 120})
    data = TableDataModule(table, "kind", [{"name": "signal", "cost": 1, "kind": "array", "columns": ["signal"]}])
    with pytest.raises(InputError, match="and a network for them"):
        trainer().fit(Cascade(), datamodule=data)


def test_an_export_says_when_it_holds_rows():
    fit(source(specimens()), estimator="EvidentialKNN", order="adaptive")
    said = succeeds("export", "--ckpt_path", "out/alma.ckpt", "--output", "shared.ckpt")
    assert (
        "holds their features and labels" in said.err
        and Path("shared.ckpt").stat().st_mode == Path("specimens.csv").stat().st_mode
    )


def test_a_study_takes_nearest_references(tmp_path):
    study = Study([Method("nearest", "NearestReference")], [100], repeats=1)
    stages = run_cell(study, study.cells(400, None)[0], source(specimens()), 0, "cpu", tmp_path)["stages"]
    assert stages[-1]["right"] > 0.8 * stages[-1]["rows"]
