"""What release 1.0.0 stored still opens, whole. `format-1/make.py` says how each file was made."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from alma_lightning import Cascade, DeepEnsemble, TableDataModule
from alma_lightning.estimators.network import Network
from tests.support import ROOT, comparable, succeeds

FORMAT_1 = ROOT / "tests" / "format-1"
UNREAD = ("--read_all", "false")
MODELS = ["every-estimator", "default-ensemble", "inherited-defaults", "own-estimator", "photo-place-dna"]


def unpack(name):
    shutil.copytree(FORMAT_1 / name, ".", dirs_exist_ok=True)


def decides_as_the_release(checkpoint, rows=slice(None), tolerance=1e-4):
    options = ["--import", "own_estimators"] if Path("own_estimators.py").exists() else []
    succeeds("predict", "--ckpt_path", checkpoint, "--input", "cases.csv", "--output", "now.csv", *options, *UNREAD)
    now, then = comparable(pd.read_csv("now.csv", dtype={"note": str})[rows], pd.read_csv("decisions.csv")[rows])
    pd.testing.assert_frame_equal(now.iloc[:, : then.shape[1]], then, atol=tolerance, check_dtype=False)


@pytest.fixture(params=MODELS)
def stored(request):
    unpack(request.param)
    if request.param == "own-estimator":
        shutil.copy(FORMAT_1 / "own_estimators.py", ".")


@pytest.mark.usefixtures("stored")
def test_a_checkpoint_gives_its_decisions_and_can_be_recalibrated():
    decides_as_the_release("alma.ckpt")
    succeeds("calibrate", "--ckpt_path", "alma.ckpt", "--alpha", 0.3, "--output", "looser.ckpt")
    succeeds("predict", "--ckpt_path", "looser.ckpt", "--input", "cases.csv", "--output", "looser.csv")
    assert pd.read_csv("looser.csv").cost.sum() < pd.read_csv("now.csv").cost.sum()


def test_an_estimator_saved_alone_believes_as_it_did():
    saved = torch.load(FORMAT_1 / "estimator-alone" / "beliefs.pt")
    ensemble = DeepEnsemble.load_from_checkpoint(FORMAT_1 / "estimator-alone" / "ensemble.ckpt", weights_only=True)
    torch.testing.assert_close(ensemble.predict(saved["features"]).probabilities, saved["probabilities"])


def test_a_saved_config_parses():
    config = FORMAT_1 / "every-estimator" / "config.yaml"
    assert "TableDataModule" in succeeds("fit", "--config", config, "--print_config").out


@pytest.mark.parametrize("job", ["killed-job", "waiting-job"])
def test_an_unfinished_job_finishes_with_every_label(job):
    unpack(job)
    saved = Path("out/config.yaml")  # `fit` writes the table's whole path there
    saved.write_text(saved.read_text().replace("table.csv", str(Path("table.csv").absolute())))
    if job == "waiting-job":
        shutil.copy("answers.csv", "out/labels")
    assert "Going on from" in succeeds("fit", "--config", "job.yaml").out
    first, second = json.loads(Path("out/metrics.json").read_text())["rounds"]
    assert (second["labels"] - first["labels"], second["spent"]) == (20, 280)
    # The last ten cases have a failed measurement, which a new calibration treats with more care.
    decides_as_the_release("out/alma.ckpt", slice(30), tolerance=1e-2)


def test_a_shard_is_read_as_it_is():
    unpack("photo-place-dna")
    photo = {"name": "photo", "cost": 1, "kind": "image", "columns": ["file"], "size": 32}

    def stream():
        return TableDataModule("cases.csv", "kind", [photo], id="specimen", cache="cache").read_cases().streams["photo"]

    (shard,) = stream().shards  # its name depends on where the photos are
    shutil.copy("shard.tar", shard)
    shutil.copy("shard.json", shard.with_suffix(".json"))
    copied = shard.stat().st_mtime_ns
    (images,) = stream().in_batches([torch.arange(16)])
    colours = [np.asarray(Image.open(f"photos/{number}.png"))[0, 0] for number in range(16)]
    np.testing.assert_allclose(images.float().mean((2, 3)), colours, atol=2)
    assert shard.stat().st_mtime_ns == copied


@pytest.mark.parametrize("name", ["default-ensemble", "inherited-defaults", "own-estimator"])
def test_a_changed_default_changes_no_old_model(name, monkeypatch):
    monkeypatch.setattr(Network.__init__, "__defaults__", ((7,), 1, 2, 0.5, 0.5, None, None))
    unpack(name)
    shutil.copy(FORMAT_1 / "own_estimators.py", ".")
    decides_as_the_release("alma.ckpt")
    stages = Cascade.load_from_checkpoint("alma.ckpt").fitted.predictor.estimators
    assert {(*each.hidden, each.batch_size) for each in stages if isinstance(each, Network)} == {(200, 50, 256)}
    test_an_estimator_saved_alone_believes_as_it_did()
