from pathlib import Path

import pandas as pd

from tests.support import refusal, succeeds


def test_the_demo_generates_only_its_own_table_and_keeps_a_tray_that_was_filled_in():
    assert "There is no file" in refusal("prepare", "--config", "demo", "--data.path", "typo.csv")
    Path("generated-tray.csv").write_text("mine")
    succeeds("prepare", "--config", "demo", "--data.path", "generated-catch.csv", "--data.cache", "cache")
    catch, truth = pd.read_csv("generated-catch.csv"), pd.read_csv("generated-truth.csv")
    assert Path("generated-tray.csv").read_text() == "mine" and len(set(truth.species) - set(catch.species)) == 5
