"""What was stored in format 3 still opens, decides alike, and can be calibrated again."""

import pandas as pd
import pytest

from alma_lightning import Cascade, load
from tests import own_parts  # noqa: F401  a checkpoint names its classes
from tests.support import ROOT, comparable, specimens, succeeds

FORMAT_3 = ROOT / "tests" / "format-3"


@pytest.mark.parametrize("name", ["flowchart", "requests", "orders-cross", "joint", "grown-references"])
def test_a_checkpoint_decides_as_it_did_and_can_be_calibrated_again(name):
    cases, decided = (pd.read_parquet(FORMAT_3 / name / f"{part}.parquet") for part in ("cases", "decisions"))
    checkpoint = FORMAT_3 / name / "alma.ckpt"
    now, then = comparable(load(checkpoint).decide(cases, read_all=False), decided)
    pd.testing.assert_frame_equal(now[list(then)], then, atol=1e-4)
    looser = Cascade.load_from_checkpoint(checkpoint).recalibrate(alpha=0.2).decide(cases)
    assert looser.decision.eq("answer").any() and set(looser.model) != set(decided.model)


def test_a_config_that_the_release_saved_keeps_its_settings():
    specimens().to_csv("specimens.csv", index=False)
    succeeds("fit", "--config", FORMAT_3 / "saved-config.yaml")
    model = load("out/alma.ckpt")
    settings = model.order, model.terms.guarantee, model.layout.cross, model.calibrated.guarantee.least_probability
    assert settings == ("listed", "cascade", False, 0)
