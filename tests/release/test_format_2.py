"""What release 1.1.0 stored still opens, decides alike, and can be calibrated again."""

import pandas as pd
import pytest

from alma_lightning import Cascade, load
from tests import own_parts  # noqa: F401  a checkpoint names its classes
from tests.support import ROOT


@pytest.mark.parametrize("name", ["adaptive-strata", "species", "own-parts"])
def test_a_checkpoint_decides_as_it_did(name):
    folder = ROOT / "tests" / "format-2" / name
    cases, decided = (pd.read_parquet(folder / f"{part}.parquet") for part in ("cases", "decisions"))
    for model in (load(folder / "alma.ckpt"), cascade := Cascade.load_from_checkpoint(folder / "alma.ckpt")):
        pd.testing.assert_frame_equal(model.decide(cases)[list(decided)], decided, atol=1e-4)
    assert cascade.recalibrate(guarantee="cascade", alpha=0.2).decide(cases).decision.eq("answer").any()
