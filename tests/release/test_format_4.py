"""A checkpoint of format 4, with pools and a file of rows, still decides alike and can be calibrated again."""

import pandas as pd

from alma_lightning import Cascade, load
from tests.support import ROOT

FORMAT_4 = ROOT / "tests" / "format-4"


def test_a_checkpoint_decides_as_it_did_and_can_be_calibrated_again():
    cases, decided = (pd.read_parquet(FORMAT_4 / f"{part}.parquet") for part in ("cases", "decisions"))
    model = load(FORMAT_4 / "alma.ckpt")
    pd.testing.assert_frame_equal(model.decide(cases).drop(columns="priority"), decided, atol=1e-4)
    assert 'the pool of "rare" and "rarer"' in model.calibrated.guarantee.statement()
    looser = Cascade.load_from_checkpoint(FORMAT_4 / "alma.ckpt").recalibrate(alpha=0.2).decide(cases)
    assert looser.cost.mean() < decided.cost.mean()
