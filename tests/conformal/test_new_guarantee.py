"""The architecture page's toy guarantee, added as it says: one new file."""

import json
import re
import sys
from pathlib import Path

import pytest

from alma_lightning import guarantees, load
from tests.support import ROOT, config, specimens, succeeds

PROMISE = "every set on the way holds the true class"


@pytest.fixture(autouse=True)
def throughout(monkeypatch):
    page = (ROOT / "docs" / "architecture.md").read_text()
    Path("more").mkdir()
    Path("more/throughout.py").write_text(re.search(r"(?s)```python\n(# alma_lightning/guarantees/.*?)```", page)[1])
    monkeypatch.setattr(guarantees, "__path__", [*guarantees.__path__, str(Path("more").absolute())])
    yield
    sys.modules.pop("alma_lightning.guarantees.throughout", None)


@pytest.mark.parametrize("order", ["listed", "adaptive"])
def test_a_new_guarantee_takes_one_file(order):
    job = ["--config", config(specimens(1000)), "--model.guarantee", "throughout", "--model.order", order]
    assert PROMISE in succeeds("fit", *job, "--model.novelty", 0.02).out
    assert all(PROMISE in Path("out", page).read_text() for page in ("report.html", "protocol.html"))
    new = specimens(2000, 1)
    sets = load("out/alma.ckpt").decide(new).set.str.split("|")
    assert sum(kind in own for kind, own in zip(new.kind, sets, strict=True)) > 0.92 * len(new)

    new.to_csv("later.csv", index=False)
    succeeds("test", *job, "--ckpt_path", "out/alma.ckpt", "--data.path", "later.csv")
    assert json.loads(Path("out/metrics.json").read_text())["monitor"]["tests"][0]["cases"] == len(new)
    assert PROMISE in succeeds("calibrate", "--ckpt_path", "out/alma.ckpt", "--output", "b.ckpt", "--mean_cost", 30).out
