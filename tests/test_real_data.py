"""The guarantee and the cost on real data. The benchmarks repeat these over more splits."""

import numpy as np
import pandas as pd
import pytest
import torch

from alma_lightning import TableDataModule, WineDataModule
from alma_lightning.cases import Split
from alma_lightning.conformal.scores import group_weights
from alma_lightning.report.summary import summarise
from alma_lightning.study.cell import run_cell
from alma_lightning.study.plan import Method, Study
from alma_lightning.training.features import FeatureStore
from benchmarks import common
from tests.support import fit


@pytest.mark.slow
def test_on_wine_cascade_keeps_the_promise_that_stage_breaks(tmp_path):
    study = Study([Method("ensemble", "DeepEnsemble", {"hidden": [100, 20], "epochs": 60})], [85], repeats=100)
    rows = pd.DataFrame(
        run_cell(study, study.cells(178, None)[0], WineDataModule(validation=0), 0, "cpu", tmp_path)["cascades"]
    )
    cascade, stage = (rows[rows.guarantee == name] for name in ("cascade", "stage"))
    assert cascade.coverage.mean() > 0.95 - 2 * cascade.coverage.sem()
    assert stage.coverage.mean() < 0.95 - 4 * stage.coverage.sem()
    assert cascade.mean_cost.mean() < 7.5 and cascade.answered.mean() > 0.88


@pytest.mark.slow
def test_mfeat_with_defaults_only(real):
    test = fit(real.mfeat(), estimator="DeepEnsemble").metrics["test"]
    assert test["coverage_interval"][1] > 0.95 and test["answered"] >= 0.97
    assert test["mean_cost"] < test["full_cost"] / 8


@pytest.mark.slow
def test_thyroid_classwise_protects_what_cascade_neglects(real):
    data = real.thyroid()
    model = fit(data, estimator="DeepEnsemble")
    assert "badly covered" in summarise(model.results)
    end, labels = common.on_test(model, FeatureStore(data.cases, model.fitted.encoders), guarantee="classwise")
    assert (labels.bincount(end.covered.double()) / labels.bincount()).min() > 0.88
    assert end.cost.mean() < 0.65 * model.fitted.prices.costs.sum()


@pytest.mark.slow
def test_barcodes_latitude_then_dna(real):
    metrics = fit(real.barcodes(place=True, k=4)).metrics
    assert metrics["stages"][0]["accuracy"] < 0.6 < 0.9 < metrics["stages"][1]["accuracy"]
    assert metrics["test"]["coverage"] == pytest.approx(0.95, abs=0.025)


@pytest.mark.slow
def test_photos_on_frozen_features(real):
    photo = {"name": "photo", "cost": 1, "kind": "image", "columns": ["file"], "size": 112}
    data = TableDataModule(real.folder() / "bioscan-photos" / "photos.csv", "quality", [photo], id="id", cache="cache")
    accuracy = [
        fit(data, f"out{seed}", seed=seed, estimator="DeepEnsemble").metrics["stages"][0]["accuracy"]
        for seed in range(3)
    ]
    assert np.mean(accuracy) > 0.7  # 90 test rows a split; the commonest class is half


@pytest.mark.slow
def test_mfeat_pictures_beside_another_view(real, tmp_path):
    picture = {"name": "picture", "cost": 240, "kind": "image", "columns": ["file"], "size": 64}
    modalities = [{"name": "mor", "cost": 6, "columns": ["mor_*"]}, picture]
    stages = fit(TableDataModule(real.mfeat_pictures(tmp_path, 600), "digit", modalities, cache="cache")).metrics[
        "stages"
    ]
    assert stages[1]["accuracy"] > max(0.8, stages[0]["accuracy"])


@pytest.mark.slow
def test_barcodes_families_answer_the_easy_cases(real):
    """Calibration and test groups are dealt anew, forty times."""
    cascade, store = common.fit(real.families(), 0)
    model, rows = cascade.fitted, torch.cat([store.held_out(Split.CALIBRATION), store.held_out(Split.TEST)])
    pool, guarantee, figures = common.routes_of(model, store.encoded(rows)), model.calibrated.guarantee, []
    groups, count = pool.groups.unique(), len(model.held_out.calibration.groups.unique())
    for _ in range(40):
        drawn = torch.isin(pool.groups, groups[torch.randperm(len(groups))[:count]])
        end = guarantee.outcome(pool, guarantee.calibrate(pool.take(drawn), None)).take(~drawn)
        weights = group_weights(pool.groups[~drawn])
        figures.append([weights[end.covered].sum() / weights.sum(), end.answered.double().mean()])
    covered, answered = np.mean(figures, 0)
    assert answered > 0.5 and covered > 0.94


@pytest.mark.slow
def test_thyroid_without_tsh_loses_answers_and_gains_no_errors(real):
    data = real.thyroid(test=0.3)
    model = fit(data, estimator="DeepEnsemble")
    sick = data.cases.table.iloc[data.cases.rows(Split.TEST).numpy()].query("`class` != '3'")
    measured, failed = (model.decide(cases, read_all=False) for cases in (sick, sick.assign(TSH="failed")))
    assert (failed.label == "3").sum() <= (measured.label == "3").sum() + 0.08 * len(sick)
    assert (failed.promised == "no").equals(measured.bought.str.contains("TSH"))
