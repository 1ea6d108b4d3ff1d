"""The architecture page's toy guarantee, kind, estimator and policy, added as it says: one new file each."""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

from alma_lightning import InputError, Modality, load
from alma_lightning.planning import adaptive_search
from tests.support import ROOT, config, specimens, succeeds

PROMISE = "every set on the way holds the true class"


@pytest.fixture
def add(monkeypatch):
    added = []

    def add(folder, edit=str):
        page = (ROOT / "docs" / "architecture.md").read_text()
        name, code = re.search(rf"(?s)```python\n# alma_lightning/{folder}/(\w+).py\n(.*?)```", page).groups()
        name, code = edit(name), edit(code)
        Path("more").mkdir()
        Path(f"more/{name}.py").write_text(code)
        package = import_module(f"alma_lightning.{folder}".replace("/", "."))
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(Path("more").absolute())])
        added.append(f"{package.__name__}.{name}")

    yield add
    sys.modules.pop(added[0], None)


def test_a_new_kind_which_may_store_numpys_numbers(add):
    add("modalities/kinds", lambda code: code.replace('{"width"', '{"rows": cells.count().to_numpy()[0], "width"'))
    letters = {"name": "name", "cost": 1, "kind": "letters", "columns": ["word"], "options": {"alphabet": "be1"}}
    table = specimens().assign(word=lambda table: "word " + table.kind)
    succeeds("fit", "--config", config(table, modalities=[letters]))
    assert load("out/alma.ckpt").decide(table).label.tolist() == table.kind.tolist()
    with pytest.raises(InputError, match='Did you mean "alphabet"'):
        Modality(**letters | {"options": {"alfabet": "x"}})


def test_a_new_estimator(add):
    add("estimators", lambda code: code.replace("NearestMean", "NearestAVG").replace("nearest_mean", "nearest_avg"))
    succeeds("fit", "--config", config(model={"estimator": "NearestAVG"}))
    model, new = load("out/alma.ckpt"), specimens(300, 1)
    assert type(model.predictor.estimators[0]).__name__ == "NearestAVG"
    assert (model.beliefs(new)[model.classes].idxmax(axis=1) == new.kind).mean() > 0.85


def test_a_new_policy_is_tried_and_stored(add, monkeypatch):
    add("policy")
    stepwise = adaptive_search._stepwise  # it stands before the learnt policy, which is the last
    monkeypatch.setattr(adaptive_search, "_stepwise", lambda *arguments: stepwise(*arguments)[-2:-1])
    assert (
        "Cases buy by DearestFirst"
        in succeeds("fit", "--config", config(model={"order": "adaptive", "mean_cost": 12})).out
    )
    assert load("out/alma.ckpt").decide(specimens(50, 1)).bought.str.startswith("lab").all()


@pytest.mark.parametrize("order", ["listed", "adaptive"])
@pytest.mark.slow
def test_a_new_guarantee(add, order):
    add("guarantees")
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
