"""What was stored in format 3 still opens, decides alike, and can be calibrated again."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from alma_lightning import Cascade, load
from tests import own_parts  # noqa: F401  a checkpoint names its classes
from tests.support import ROOT, comparable, specimens, succeeds

FORMAT_3 = ROOT / "tests" / "format-3"


@pytest.mark.parametrize("name", ["flowchart", "requests", "orders-cross", "joint", "grown-references"])
def test_a_checkpoint_decides_as_it_did_and_can_be_calibrated_again(name):
    cases, decided = (pd.read_parquet(FORMAT_3 / name / f"{part}.parquet") for part in ("cases", "decisions"))
    checkpoint = FORMAT_3 / name / "alma.ckpt"
    now, then = comparable(load(checkpoint).decide(cases, read_all=False), decided)
    then["note"] = then.note.str.replace("no promise", "no guarantee")
    pd.testing.assert_frame_equal(now[list(then)], then, atol=1e-4)
    looser = Cascade.load_from_checkpoint(checkpoint).recalibrate(alpha=0.2).decide(cases)
    assert looser.decision.eq("answer").any() and set(looser.model) != set(decided.model)


def test_a_config_that_the_release_saved_keeps_its_settings():
    specimens().to_csv("specimens.csv", index=False)
    succeeds("fit", "--config", FORMAT_3 / "saved-config.yaml")
    model = load("out/alma.ckpt")
    settings = model.order, model.terms.guarantee, model.layout.cross, model.calibrated.guarantee.least_probability
    assert settings == ("listed", "cascade", False, 0)


def test_a_stored_model_still_takes_the_first_result_unless_that_was_withdrawn():
    Path("new.csv").write_text("visit,seen\nN1,2025-06-01 08:00\nN2,2025-06-01 08:00\n")
    Path("lab.csv").write_text(
        "visit,test,value,time,status\n"
        "N1,TSH,9,2025-06-01 09:00,final\nN1,TSH,15,2025-06-01 11:00,final\n"
        "N2,TSH,9,2025-06-01 09:00,entered-in-error\nN2,TSH,15,2025-06-01 11:00,final\n"
    )
    files = "--input", "new.csv", "--results", "lab.csv", "--output", "out.csv"
    succeeds("predict", "--ckpt_path", FORMAT_3 / "results" / "alma.ckpt", *files)
    assert pd.read_csv("out.csv").label.tolist() == [0, 1]


def test_a_job_that_was_killed_while_an_encoder_learnt_keeps_its_labels_and_its_split():
    shutil.copytree(FORMAT_3 / "killed-job", ".", dirs_exist_ok=True)
    saved = Path("out/config.yaml")  # `fit` writes the table's whole path there
    saved.write_text(saved.read_text().replace("specimens.csv", str(Path("specimens.csv").absolute())))
    before = torch.load("out/last.ckpt")["alma"]["record"]
    assert "Going on from" in succeeds("fit", "--config", "job.yaml").out
    after = Cascade.load_from_checkpoint("out/alma.ckpt").record
    assert after.ledger == before["ledger"] and len(after.ledger) == 20
    assert torch.equal(after.split["split"], before["split"]["split"])
