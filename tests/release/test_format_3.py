"""What was stored in format 3 still opens, decides alike, and can be calibrated again."""

import pandas as pd
import pytest

from alma_lightning import Cascade, load
from tests import own_parts  # noqa: F401  a checkpoint names its classes
from tests.support import ROOT

FORMAT_3 = ROOT / "tests" / "format-3"


@pytest.mark.parametrize("name", ["flowchart", "requests", "orders-cross", "joint", "grown-references"])
def test_a_checkpoint_decides_as_it_did_and_can_be_calibrated_again(name):
    cases, decided = (pd.read_parquet(FORMAT_3 / name / f"{part}.parquet") for part in ("cases", "decisions"))
    checkpoint = FORMAT_3 / name / "alma.ckpt"
    pd.testing.assert_frame_equal(load(checkpoint).decide(cases)[list(decided)], decided, atol=1e-4)
    looser = Cascade.load_from_checkpoint(checkpoint).recalibrate(alpha=0.2).decide(cases)
    assert looser.decision.eq("answer").any() and set(looser.model) != set(decided.model)
