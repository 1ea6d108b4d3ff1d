"""Each promise over many generated splits, beside a control that breaks it."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alma_lightning.acquisition.calibration import Sample, certify
from alma_lightning.acquisition.economy import choose_policy
from alma_lightning.acquisition.policy import Policy, Terms, outcome
from alma_lightning.conformal.guarantees import Routes, cascade_scores, class_scores
from alma_lightning.estimators import Belief

COSTS = torch.tensor([1.0, 20.0, 5.0], dtype=torch.float64)
PRIOR = torch.tensor([0.8, 0.14, 0.06])


def sample(rows, tied=False, repeated=1):
    """The middle modality is dear and tells little, so skipping it pays."""
    labels = torch.multinomial(PRIOR, rows, replacement=True)
    strength = torch.tensor([1.5, 0.7, 2.5])[:, None, None]
    evidence = strength * (strength * torch.eye(3)[labels] + torch.randn(3, rows, 3))
    labels, evidence = labels.repeat(repeated), evidence.repeat(1, repeated, 1)

    def believe(stage, rows, bought):
        probabilities = (PRIOR.log() + sum(evidence[m, rows] for m in range(3) if bought >> m & 1)).double().softmax(1)
        if tied:
            probabilities = (probabilities * 10).round() / (probabilities * 10).round().sum(1, keepdim=True)
        return Belief(probabilities, probabilities[:, 0], probabilities[:, 0])

    return Sample(believe, labels, torch.arange(rows).repeat(repeated))


def trials(guarantee, rows, tied=False, splits=150, max_cost=None, repeated=1):
    terms = Terms(0.1 if guarantee != "answers" else 0.05, guarantee, 0.1, max_cost, None, True)
    validation, test = sample(1000, tied), sample(10_000, tied)
    policy = choose_policy(terms, COSTS, 3, validation)
    routes = test.routes(policy)
    limits = [certify(policy, terms, validation, sample(rows, tied, repeated)).thresholds for _ in range(splits)]
    return policy, [outcome(routes, each, COSTS) for each in limits], test.labels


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
    terms, policy = Terms(0.05, "cascade", 0.1, None, None, False), Policy.plain("cascade", COSTS, 3)
    routes = sample(10_000).routes(policy)
    ends = [outcome(routes, certify(policy, terms, None, sample(300)).thresholds, COSTS) for _ in range(60)]
    assert np.mean([(end.answered & ~end.covered).sum() / end.answered.sum() > 0.05 for end in ends]) > 0.25


@given(st.integers(0, 10**6), st.floats(-2, 8))
def test_a_row_whose_score_is_within_the_threshold_is_covered(seed, common):
    torch.manual_seed(seed)
    counts = torch.randint(4, (4, 50, 3)).double() + torch.tensor([1e-9, 0, 0])
    visited, offsets = torch.rand(4, 50) < 0.7, torch.randn(4).double()
    visited[0] = True
    routes = Routes(class_scores(counts / counts.sum(2, keepdim=True), "cascade"), visited, torch.randint(3, (50,)))
    end = outcome(routes, (common - offsets)[:, None].expand(4, 3), torch.ones(4))
    assert end.covered[cascade_scores(routes, offsets) <= common - 1e-9].all()
    assert end.sets.any(1).all()
