"""What the search finds, on generated cases."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import HistGradientBoostingClassifier

from alma_lightning import Cascade, DeepEnsemble, InputError, Modality, TableDataModule, load
from alma_lightning.guarantees import guarantee_for
from alma_lightning.planning.adaptive_search import choose_adaptive_policy
from alma_lightning.planning.candidates import Trials, cheapest
from alma_lightning.planning.forward import branching_policies, forward_policy, greedy_order
from alma_lightning.planning.panels import candidate_panels
from alma_lightning.policy import FixedPolicy, Prices, ReflexPolicy, Terms, walk
from alma_lightning.predictors import boosting
from alma_lightning.predictors.masks import distinct_subsets
from benchmarks.common import without_verdict
from tests.planning.worlds import evidence, signals
from tests.support import QUICK, fit


def priced(*costs):
    return Prices([Modality(f"m{number}", cost, [f"m{number}"]) for number, cost in enumerate(costs)])


def guarantee(**terms):
    return guarantee_for(Terms(**{"guarantee": "cascade"} | terms).aimed(["a", "b"]))


def test_forward_selection_ranks_by_what_each_adds_for_its_price():
    strengths = torch.tensor([0.1, 0.9, 0, 0.5, 0.9, 0.3, 0, 0.7])
    order = greedy_order(priced(1, 1, 1, 1, 50, 1, 1, 1), signals(3000, strengths))
    assert order[:4].tolist() == [1, 7, 3, 5]


def test_going_on_is_priced_past_a_step_that_tells_nothing():
    rows = signals(600, torch.tensor([0.3, 0, 5]))
    onward = forward_policy(priced(1, 1, 10), torch.arange(3), 100, rows).onward
    assert onward[1:].tolist() == pytest.approx([11, 10], rel=0.02)  # the last one removes all doubt


@pytest.mark.parametrize("has_context", [True, False])
def test_a_modality_that_says_only_where_to_look_becomes_a_switch(has_context):
    labels, context = torch.randint(2, (1500,)), torch.randint(9, (1500, 1)) % 3
    results = torch.randn(1500, 9) + 2 * (2 * labels[:, None] - 1) * (torch.arange(9) == 4 * context)
    results = results if has_context else torch.randn(1500, 9) + 0.4 * (2 * labels[:, None] - 1)

    def log_odds(rows, bought):
        told = results[rows] * bought[:, 1:]
        return 4 * told.gather(1, 4 * context[rows])[:, 0] * bought[:, 0] if has_context else 0.8 * told.sum(1)

    rows = evidence(labels, log_odds, [context.float(), *results.split(1, 1)])
    found = branching_policies(priced(*[1] * 10), 20, rows)
    assert len(found) == has_context
    for policy in found:
        assert torch.equal(
            walk(rows, policy, guarantee()).purchases[:, :2], torch.cat([0 * context, 4 * context + 1], 1)
        )


def test_a_reflex_rule_buys_one_panel_and_then_the_other():
    first, second = torch.tensor([[False, True, True, False], [True, True, True, False]])
    rule = ReflexPolicy(priced(4, 1, 2, 8), torch.arange(4), second, 30, first=first, reflexing=8)
    routes = walk(signals(5, torch.ones(4)), rule, guarantee())
    assert routes.spent[:, 0].tolist() == [3, 7] and routes.offsets[:, 0].exp().tolist() == pytest.approx([8, 30])


def test_the_margin_covers_the_misses_that_a_choice_among_equals_hides():
    """Eight equal tests. The winner's threshold is lucky, so new cases are missed more often than alpha."""
    prices, terms, hidden, margins = priced(*[1] * 8), guarantee(alpha=0.1), [], []
    panels = [FixedPolicy(prices, torch.arange(8), panel, 16) for panel in torch.eye(8, dtype=torch.bool)]
    new = walk(signals(20_000, torch.full((8,), 0.5)), panels[0], terms)
    for _ in range(60):
        trials = Trials(signals(199, torch.full((8,), 0.5)))
        winner = trials.with_optimism(cheapest([trials.walked(panel, terms) for panel in panels]))
        missed = ~terms.outcome(new, terms.calibrate(winner.routes, None)).covered
        hidden.append(200 * missed.double().mean().item() - 20)
        margins.append(winner.guarantee.optimism * 20**0.5)
    assert np.mean(hidden) > 3 and np.mean(margins) == pytest.approx(np.mean(hidden), abs=1.7)
    clear = signals(199, torch.tensor([0.1, 2]))
    assert choose_adaptive_policy(terms, priced(1, 1), clear)[1].optimism < np.mean(margins) / 20**0.5 / 2


@pytest.mark.parametrize("classes", [2, 3])
def test_trees_against_scikit_learn(classes, monkeypatch):
    inputs, grown, real_fit = torch.randn(600, 4), [], HistGradientBoostingClassifier.fit
    labels = (inputs[:, 0] * inputs[:, 1] > 0).long() + (inputs[:, 2] > 1) * (classes - 2)
    inputs[torch.rand(inputs.shape) < 0.2 + 0.3 * labels[:, None]] = torch.nan
    monkeypatch.setattr(
        HistGradientBoostingClassifier, "fit", lambda *fitting: grown.append(real_fit(*fitting)) or grown[0]
    )
    trees = boosting.BoostedTrees.fit(inputs[:400], labels[:400], classes)
    assert trees.log_probabilities(inputs).exp().numpy() == pytest.approx(grown[0].predict_proba(inputs.numpy()))


@pytest.mark.parametrize("is_sharp", [True, False])
def test_trees_join_the_blend_where_they_earn_it(is_sharp):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(1600, 40))).add_prefix("x")
    table["kind"] = (table.x0.abs() > 0.7) if is_sharp else (table.sum(axis=1) > 0)
    data = TableDataModule(table, "kind", [{"name": "all", "cost": 1, "columns": ["x*"]}])
    assert (fit(data).metrics["chosen"]["predictor"] == "trees") == is_sharp
    assert (load("out/alma.ckpt").decide(table).label == table.kind.astype(str)).mean() > (0.97 if is_sharp else 0.8)


def test_trees_learn_from_all_of_a_table_that_is_sorted_by_class(monkeypatch):
    monkeypatch.setattr("alma_lightning.predictors.subset._BOOSTED_ROWS", 600)
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(1800, 40))).add_prefix("x")
    table = table.assign(kind=table.x0.abs() > 0.7).sort_values("kind")
    data = TableDataModule(table, "kind", [{"name": "all", "cost": 1, "columns": ["x*"]}], test=50, calibration=50)
    assert fit(data).metrics["chosen"]["predictor"] == "trees"


def test_subsets_of_256_modalities_are_told_apart():
    bought = torch.eye(256, dtype=torch.bool).cumsum(0).bool().repeat(2, 1)
    subsets, which = distinct_subsets(bought)
    assert len(subsets) == 256 and torch.equal(subsets[which], bought)
    with pytest.raises(InputError, match="256 modalities"):
        Cascade(modalities=[{"name": str(number), "cost": 1} for number in range(257)])


@pytest.mark.slow
def test_the_few_genes_that_matter_are_bought_among_256():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(2700, 256))).add_prefix("g")
    table["kind"] = table.index % 2
    table[["g100", "g255"]] += 2.5 * table[["kind"]].to_numpy()
    known, new = table[:700], table[700:]
    data = TableDataModule(known, "kind", [{"name": name, "cost": 1, "columns": [name]} for name in table.columns[:-1]])
    with without_verdict():
        fit(data, estimator=DeepEnsemble(**QUICK), order="adaptive", abstention_cost=20)
    decided = load("out/alma.ckpt").decide(new, read_all=False)
    assert np.mean([str(kind) in own for kind, own in zip(new.kind, decided["set"], strict=True)]) > 0.9
    assert (decided.decision == "answer").mean() > 0.9 and decided.cost.mean() < 4
    assert decided.bought.str.match("g100|g255").all()


def test_some_panel_is_found_when_the_cheapest_modality_is_out_of_reach():
    costs = [9, 1, 4, 9, 9, 9, 9, 9]
    modalities = [Modality(f"m{n}", cost, [f"m{n}"], after=["m0"] * (n == 1)) for n, cost in enumerate(costs)]
    assert candidate_panels(Prices(modalities, 5), torch.arange(8)).nonzero().tolist() == [[0, 2]]
