"""Checkpoints of format 4, with their files of rows, still decide alike and can be calibrated and updated."""

import pandas as pd
import pytest

from alma_lightning import Cascade, load
from tests.support import ROOT
from tests.updating.use import drifted, track_of

FORMAT_4 = ROOT / "tests" / "format-4"


def stored(name):
    return FORMAT_4 / name / "alma.ckpt", *(
        pd.read_parquet(FORMAT_4 / name / f"{part}.parquet") for part in ("cases", "decisions")
    )


@pytest.mark.parametrize("name", ["pooled", "updated", "new-taxa"])
def test_a_checkpoint_decides_as_it_did(name):
    checkpoint, cases, decided = stored(name)
    pd.testing.assert_frame_equal(load(checkpoint).decide(cases), decided, atol=1e-4)


def test_its_pools_are_kept_and_it_can_be_calibrated_again():
    checkpoint, cases, decided = stored("pooled")
    model = Cascade.load_from_checkpoint(checkpoint)
    assert 'the pool of "rare" and "rarer"' in model.fitted.calibrated.guarantee.statement()
    assert model.recalibrate(alpha=0.2).decide(cases).cost.mean() < decided.cost.mean()


def test_audits_that_were_out_can_still_return():
    model = Cascade.load_from_checkpoint(stored("updated")[0])
    before = track_of(model).wrong.sum()
    model.update(drifted(200))
    assert track_of(model).wrong.sum() > before > 0


def test_new_species_still_get_no_known_name():
    checkpoint, cases, _ = stored("new-taxa")
    is_named = load(checkpoint).decide(cases, read_all=False)["rank"] == "species"
    assert is_named[:48].mean() > 0.7 and is_named[48:].mean() < 0.2
