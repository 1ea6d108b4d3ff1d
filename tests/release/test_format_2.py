"""What release 1.1.0 stored still opens, decides alike, and can be calibrated again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import sklearn
import torch

from alma_lightning import Cascade, ScikitClassifier, load
from tests import own_parts  # noqa: F401  a checkpoint names its classes
from tests.support import EVERY_KIND, ROOT, decides_alike, succeeds

FORMAT_2 = ROOT / "tests" / "format-2"
MODELS = [EVERY_KIND, *sorted({file.parent.name for file in FORMAT_2.glob("*/alma.ckpt")} - {"every-kind"})]


def decides_as_the_release(model):
    decided = pd.read_parquet("decisions.parquet")
    now = model.decide(pd.read_parquet("cases.parquet"), read_all=False)
    decides_alike(now, decided)


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_decides_as_it_did(name):
    shutil.copytree(FORMAT_2 / name, ".", dirs_exist_ok=True)
    decides_as_the_release(load("alma.ckpt"))
    decides_as_the_release(Cascade.load_from_checkpoint("alma.ckpt"))
    succeeds("export", "--ckpt_path", "alma.ckpt", "--output", "again.ckpt")
    decides_as_the_release(load("again.ckpt"))


@pytest.mark.parametrize("name", [name for name in MODELS if name != "exported"])
def test_a_checkpoint_can_be_calibrated_again(name):
    shutil.copytree(FORMAT_2 / name, ".", dirs_exist_ok=True)
    cascade = Cascade.load_from_checkpoint("alma.ckpt").recalibrate(guarantee="cascade", alpha=0.2)
    assert cascade.decide(pd.read_parquet("cases.parquet"), read_all=False).decision.eq("answer").any()


def test_a_job_killed_in_mid_round_ends_as_the_unbroken_one_did():
    shutil.copytree(FORMAT_2 / "killed-job", ".", dirs_exist_ok=True)
    saved = Path("out/config.yaml")  # `fit` writes the table's whole path there
    saved.write_text(saved.read_text().replace("specimens.csv", str(Path("specimens.csv").absolute())))
    assert "Going on from" in succeeds("fit", "--config", "job.yaml").out
    assert [each["labels"] for each in json.loads(Path("out/metrics.json").read_text())["rounds"]] == [40, 60]
    # The policy is learnt anew, which another processor's rounding can tip for a few cases.
    now = load("out/alma.ckpt").decide(pd.read_parquet("cases.parquet"), read_all=False)
    assert (now.label == pd.read_parquet("decisions.parquet").label).mean() >= 0.85


@pytest.mark.skipif(not sklearn.__version__.startswith("1.9."), reason="only scikit-learn 1.9 can read all of them")
def test_ordinary_classifiers_open_unasked_and_believe_as_they_did():
    shutil.unpack_archive(FORMAT_2 / "classifiers.tar.gz")
    stored = torch.load("classifiers.pt")
    assert len(stored["classifiers"]) == 74
    for name, saved in stored["classifiers"].items():
        estimator = ScikitClassifier(**saved["settings"]).shape(3, saved["probabilities"].shape[1])
        estimator.load_state_dict(saved["weights"])
        believed = estimator.predict(stored["features"]).probabilities
        torch.testing.assert_close(believed, saved["probabilities"], msg=name)
