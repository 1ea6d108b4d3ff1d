"""A user's Policy, the frontier, and probabilities for any masks. The cases are generated."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from alma_lightning import InputError, Policy, check_policy, load
from alma_lightning.planning import adaptive_search
from tests.support import config, program, refusal, specimens, succeeds

MINE = """
from dataclasses import dataclass
from alma_lightning import Policy

@dataclass
class Signed(Policy):
    sign: float = 1
    def advise(self, situation):
        return self.buy_best(situation, self.sign * self.prices.costs)

class Greedy(Policy):
    def advise(self, situation):
        return situation.untried | True, situation.probabilities[:, 0]
"""


@pytest.fixture(autouse=True)
def mine(monkeypatch):
    Path("mine.py").write_text(MINE)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    monkeypatch.syspath_prepend(".")


def test_a_policy_that_loses_is_in_the_verdict_beside_the_other_baselines():
    out = succeeds("fit", "--config", config(model={"order": "adaptive", "policy": "mine.Signed"})).out
    savings = json.loads(Path("out/metrics.json").read_text())["savings"]
    assert set(savings["stepwise"]) == {"reflex", "forward", "own"} and "your policy" in out
    assert savings["stepwise"]["own"]["mean_cost"] >= 10 > savings["stepwise"]["forward"]["mean_cost"] - 2
    assert all(name in Path("out/report.html").read_text() for name in ("The best reflex rule", "Your policy"))


@pytest.mark.slow
def test_a_policy_that_wins_is_stored_and_needs_its_class(run, monkeypatch):
    stepwise = adaptive_search._stepwise
    monkeypatch.setattr(adaptive_search, "_stepwise", lambda *arguments: stepwise(*arguments)[-2:-1])
    own = {"class_path": "mine.Signed", "init_args": {"sign": 2}}
    succeeds("fit", "--config", config(model={"order": "adaptive", "mean_cost": 12, "policy": own}))
    model = load("out/alma.ckpt")
    assert model.calibrated.policy.sign == 2 and model.decide(specimens(20, 1)).bought.str.startswith("lab").all()
    done = program("predict", "--ckpt_path", "out/alma.ckpt", "--input", "specimens.csv", "--output", "a.csv")
    assert done.returncode and "--import mine" in done.stderr


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"policy": "mine.Greedy"}, "which that case may not buy"),
        ({"policy": "mine.Gredy"}, 'no class "Gredy"'),
        ({"policy": {"class_path": "mine.Signed", "init_args": {"sing": 1}}}, "sing"),
        ({"policy": "mine.Signed", "order": "listed"}, "order: adaptive"),
    ],
)
def test_a_bad_policy_gets_one_line(model, words):
    assert words in refusal("fit", "--config", config(model={"order": "adaptive"} | model))


class Random(Policy):
    def advise(self, situation):
        return self.buy_best(situation, torch.rand(situation.allowed.shape))


class Sociable(Policy):
    def advise(self, situation):
        return self.buy_best(situation, self.prices.costs * (len(situation.allowed) - 20))


class Reckless(Policy):
    def advise(self, situation):
        return self.buy_best(situation._replace(allowed=situation.untried), self.prices.costs)


@dataclass
class Forgetful(Policy):
    def __post_init__(self):
        self.learnt = np.ones(4)

    def advise(self, situation):
        return self.buy_best(situation, self.prices.costs)


@pytest.mark.parametrize(
    ("kind", "rule"),
    [(Random, "same routes"), (Sociable, "no other row"), (Reckless, "may buy"), (Forgetful, "in its fields")],
)
def test_the_checks_name_the_rule_that_is_broken(kind, rule):
    with pytest.raises(AssertionError, match=rule):
        check_policy(kind)


def test_each_point_of_the_frontier_is_what_deciding_gives_at_that_alpha(model):
    new = specimens(300, 1)
    curve = model.frontier(new)
    assert curve.mean_cost.is_monotonic_increasing and curve.error.iloc[0] > curve.error.iloc[-1]
    assert set(model.frontier().alpha) == set(curve.alpha) and len(curve) > 5
    point = curve.set_index("alpha").loc[0.1]
    decided = model.recalibrate(alpha=0.1).decide(new, read_all=False)
    missed = np.mean([kind not in found.split("|") for kind, found in zip(new.kind, decided.set, strict=True)])
    assert [decided.cost.mean(), missed] == pytest.approx([point.mean_cost, point.error], abs=0.04)
    for table, words in [(new.drop(columns="kind"), "true classes"), (new.assign(weight=None), 'lack "scale"')]:
        with pytest.raises(InputError, match=words):
            model.frontier(table)


def test_each_case_may_have_its_own_mask(model):
    new, masks = specimens(4, 1), pd.DataFrame({"lab": [1, 0, 1, 0], "look": [0, 1, 1, 0]})
    found = model.beliefs(new, masks)
    for row, names in enumerate([["lab"], ["look"], ["look", "lab"]]):
        assert found.iloc[row].tolist() == pytest.approx(model.beliefs(new, names).iloc[row].tolist())
    assert found.iloc[3].isna().all()
    with pytest.raises(InputError, match="shape"):
        model.beliefs(new, np.ones((4, 2)))
