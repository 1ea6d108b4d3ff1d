"""Each promise over many generated splits, beside a control that breaks it."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alma_lightning import Modality
from alma_lightning.conformal.guarantees import NOTHING, Routes, cascade_scores, class_scores
from alma_lightning.policy.backtest import Backtest, outcome
from alma_lightning.policy.calibration import certify
from alma_lightning.policy.listed import ListedPolicy
from alma_lightning.policy.listed_search import choose_listed_policy
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.predictors.opinions import Opinion

MODALITIES = [Modality(name, cost, [name]) for name, cost in {"a": 1, "b": 20, "c": 5}.items()]
PRIOR = torch.tensor([0.8, 0.14, 0.06])


def sample(rows, tied=False, repeated=1):
    """The middle modality is dear and tells little, so skipping it pays."""
    labels = torch.multinomial(PRIOR, rows, replacement=True)
    strength = torch.tensor([1.5, 0.7, 2.5])[:, None, None]
    evidence = strength * (strength * torch.eye(3)[labels] + torch.randn(3, rows, 3))
    labels, evidence = labels.repeat(repeated), evidence.repeat(1, repeated, 1)

    def believe(rows, bought):
        probabilities = (PRIOR.log() + (evidence[:, rows] * bought.T[..., None]).sum(0)).double().softmax(1)
        if tied:
            probabilities = (probabilities * 10).round() / (probabilities * 10).round().sum(1, keepdim=True)
        return Opinion(probabilities, probabilities[:, 0], probabilities[:, 0])

    return Backtest(believe, labels, torch.arange(rows).repeat(repeated), 3)


def trials(guarantee, rows, tied=False, splits=150, max_cost=None, repeated=1):
    terms = Terms(0.1 if guarantee != "answers" else 0.05, guarantee, 0.1, max_cost, None, True)
    validation, test = sample(1000, tied), sample(10_000, tied)
    policy = choose_listed_policy(terms, Prices(MODALITIES, max_cost), validation)
    routes = test.routes(policy)
    limits = [certify(policy, terms, validation, sample(rows, tied, repeated)) for _ in range(splits)]
    return policy, [outcome(routes, each) for each in limits], test.labels


def covered(ends, rows=slice(None)):
    return np.mean([end.covered[rows].double().mean() for end in ends])


@pytest.mark.parametrize("tied", [False, True])
def test_cascade_covers_with_skipping_on(tied):
    policy, ends, _ = trials("cascade", 200, tied)
    assert (policy.following[0] == 2).any() or tied
    assert 0.892 <= covered(ends) <= (1 if tied else 0.915)


def test_cascade_covers_under_a_cap_that_it_never_passes():
    _, ends, _ = trials("cascade", 200, max_cost=6)
    assert covered(ends) >= 0.892
    assert max(end.cost.max() for end in ends) <= 6


def test_the_control_stage_breaks_the_promise():
    assert covered(trials("stage", 200)[1]) < 0.892


@pytest.mark.parametrize("tied", [False, True])
def test_classwise_covers_the_rare_class_that_cascade_neglects(tied):
    _, ends, labels = trials("classwise", 600, tied, splits=60)
    assert min(covered(ends, labels == label) for label in range(3)) >= 0.885
    _, ends, labels = trials("cascade", 600, tied, splits=20)
    assert covered(ends, labels == 2) < 0.8


@pytest.mark.parametrize(("tied", "repeated"), [(False, 1), (True, 1), (False, 8)])
def test_answers_fails_in_at_most_delta_of_the_splits(tied, repeated):
    _, ends, _ = trials("answers", 300, tied, repeated=repeated)
    errors = np.array([(end.answered & ~end.covered).sum() / end.answered.sum().clamp_min(1) for end in ends])
    assert (errors > 0.05).mean() <= 0.1 + 2 * math.sqrt(0.1 * 0.9 / len(ends))
    assert np.mean([end.answered.double().mean() for end in ends]) > 0.7


def test_the_control_for_answers_fails_about_half_the_time():
    terms, policy = Terms(0.05, "cascade", 0.1, None, None, False), ListedPolicy.plain("cascade", Prices(MODALITIES), 3)
    routes = sample(10_000).routes(policy)
    ends = [outcome(routes, certify(policy, terms, None, sample(300))) for _ in range(60)]
    assert np.mean([(end.answered & ~end.covered).sum() / end.answered.sum() > 0.05 for end in ends]) > 0.25


@given(st.integers(0, 10**6), st.floats(-2, 8), st.sampled_from([0, 1.5, math.inf]))
def test_a_row_whose_score_is_within_the_threshold_is_covered(seed, common, widening):
    torch.manual_seed(seed)
    counts = torch.randint(4, (4, 50, 3)).double() + torch.tensor([1e-9, 0, 0])
    modality = torch.arange(4)[:, None].where(torch.arange(4)[:, None] <= torch.randint(4, (50,)), NOTHING)
    scores, offsets = class_scores(counts / counts.sum(2, keepdim=True), "cascade"), torch.randn(4, 50).double()
    routes = Routes.of(torch.randint(3, (50,)), torch.arange(50), modality, offsets.abs(), offsets, scores)
    routes.widening = widening
    end = outcome(routes, torch.full((4, 1), common, dtype=torch.float64))
    assert end.covered[cascade_scores(routes) <= common - 1e-9].all()
    assert torch.equal(end.sets, outcome(routes, torch.full((4, 3), common, dtype=torch.float64)).sets)
    assert end.sets.any(1).all()


@pytest.mark.parametrize("guarantee", ["cascade", "classwise"])
def test_groups_of_equal_rows_count_once(guarantee):
    """With 25 groups of ten, the control that counts 250 rows takes the 24th score of 25, and covers 24/26."""
    terms = Terms(0.05, guarantee, 0.1, None, None, False)
    policy = ListedPolicy.plain(guarantee, Prices(MODALITIES[:1]), 2)

    def one_class(groups, repeated):
        chances = torch.rand(groups).double().repeat(repeated) / 2

        def believe(rows, bought):
            return Opinion(torch.stack([chances, 1 - chances], 1)[rows], chances[rows], chances[rows])

        return Backtest(believe, torch.zeros(groups * repeated).long(), torch.arange(groups).repeat(repeated), 2)

    routes, grouped, control = one_class(5000, 1).routes(policy), [], []
    for _ in range(400):
        calibration = one_class(25, 10)
        grouped.append(outcome(routes, certify(policy, terms, None, calibration)))
        calibration.groups = torch.arange(250)
        control.append(outcome(routes, certify(policy, terms, None, calibration)))
    assert covered(grouped) == pytest.approx(25 / 26, abs=0.008)
    if guarantee == "cascade":
        assert covered(control) == pytest.approx(24 / 26, abs=0.01)


def test_with_a_long_tail_the_error_is_spent_on_answers():
    """Six cases in ten are easy. The rest are lost among forty classes, with a wrong one well ahead."""

    def long_tail(rows):
        labels, easy = torch.randint(40, (rows,)), torch.rand(rows, 1) < 0.6
        ahead = torch.eye(40)[labels].where(easy, torch.eye(40)[torch.randint(40, (rows,))])
        chances = (ahead * (5 + 2 * easy) + torch.randn(rows, 40) / 2).double().softmax(1)
        return Backtest(lambda own, _: Opinion(chances[own], *chances[own, :2].T), labels, torch.arange(rows), 40)

    terms, tuning, test = Terms(0.05, "cascade", 0.1, None, None, True), long_tail(1000), long_tail(4000)
    policy = choose_listed_policy(terms, Prices(MODALITIES[:1]), tuning)
    routes = test.routes(policy)
    ends = [outcome(routes, certify(policy, terms, tuning, long_tail(300))) for _ in range(60)]
    assert 0.94 < covered(ends) < 0.96 and np.mean([end.answered.double().mean() for end in ends]) > 0.55
    policy.widening = 0
    assert outcome(test.routes(policy), certify(policy, terms, tuning, long_tail(3000))).answered.double().mean() < 0.45
