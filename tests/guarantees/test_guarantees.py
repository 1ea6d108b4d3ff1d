"""Each guarantee over many generated splits, beside a control that breaks it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from alma_lightning import Modality
from alma_lightning.beliefs import Belief
from alma_lightning.conformal.routes import NOTHING, cascade_scores
from alma_lightning.guarantees import guarantee_for
from alma_lightning.planning.listed_search import choose_listed_policy
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.listed import ListedPolicy
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.policy.walking import walk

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
        return Belief(probabilities, probabilities[:, 0], probabilities[:, 0])

    return Cohort(believe, labels, torch.arange(rows).repeat(repeated), 3)


def chosen(tuning, prices, *terms, **more):
    """The listed policy for these terms, and the guarantee as it is tuned."""
    guarantee = guarantee_for(Terms(*terms, **more).aimed(list(map(str, range(tuning.classes)))))
    return choose_listed_policy(guarantee, prices, tuning)


def ends_of(policy, guarantee, test, calibrations, tuning=None):
    routes, tuning = walk(test, policy, guarantee), tuning and walk(tuning, policy, guarantee)
    limits = (guarantee.calibrate(walk(each, policy, guarantee), tuning) for each in calibrations)
    return [guarantee.outcome(routes, each) for each in limits]


def trials(name, rows, tied=False, splits=150, max_cost=None, repeated=1):
    validation, test = sample(1000, tied), sample(10_000, tied)
    alpha = 0.05 if name == "answers" else 0.1
    policy, guarantee = chosen(validation, Prices(MODALITIES, max_cost), alpha, name, 0.1, max_cost)
    calibrations = (sample(rows, tied, repeated) for _ in range(splits))
    return policy, ends_of(policy, guarantee, test, calibrations, validation), test.labels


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
    policy, guarantee = ListedPolicy.plain(Prices(MODALITIES), 3), guarantee_for(Terms(0.05, "cascade"))
    ends = ends_of(policy, guarantee, sample(10_000), (sample(300) for _ in range(60)))
    assert np.mean([(end.answered & ~end.covered).sum() / end.answered.sum() > 0.05 for end in ends]) > 0.25


@given(st.integers(0, 10**6), st.floats(-2, 8), st.sampled_from([0, 1.5, math.inf]))
def test_a_row_whose_score_is_within_the_threshold_is_covered(seed, common, widening):
    torch.manual_seed(seed)
    counts = torch.randint(4, (4, 50, 3)).double() + torch.tensor([1e-9, 0, 0])
    chances = counts / counts.sum(2, keepdim=True)

    def believe(rows, bought):
        return Belief(chances[bought.sum(1) - 1, rows], *torch.zeros(2, len(rows)).double())

    available = torch.arange(4) <= torch.randint(4, (50, 1))
    cohort = Cohort(believe, torch.randint(3, (50,)), torch.arange(50), 3, available=available)
    policy = ListedPolicy.plain(Prices([Modality(name, 1, [name]) for name in "abcd"]), 3)
    routes = walk(cohort, policy, guarantee_for(Terms()))
    assert torch.equal(routes.stage != NOTHING, available.T)
    routes = routes.with_offsets(torch.randn(4, 50).double())
    end = routes.outcome(torch.full((4, 1), common, dtype=torch.float64), widening)
    assert end.covered[cascade_scores(routes, widening) <= common - 1e-9].all()
    assert torch.equal(end.sets, routes.outcome(torch.full((4, 3), common, dtype=torch.float64), widening).sets)
    assert end.sets.any(1).all()


@pytest.mark.parametrize("guarantee", ["cascade", "classwise"])
def test_groups_of_equal_rows_count_once(guarantee):
    """With 25 groups of ten, the control that counts 250 rows takes the 24th score of 25, and covers 24/26."""
    plan = ListedPolicy.plain(Prices(MODALITIES[:1]), 2), guarantee_for(Terms(0.05, guarantee).aimed(["a", "b"]))

    def one_class(groups, repeated):
        chances = torch.rand(groups).double().repeat(repeated) / 2

        def believe(rows, bought):
            return Belief(torch.stack([chances, 1 - chances], 1)[rows], chances[rows], chances[rows])

        return Cohort(believe, torch.zeros(groups * repeated).long(), torch.arange(groups).repeat(repeated), 2)

    test, calibrations = one_class(5000, 1), [one_class(25, 10) for _ in range(400)]
    grouped = ends_of(*plan, test, calibrations)
    control = ends_of(*plan, test, (replace(each, groups=torch.arange(250)) for each in calibrations))
    assert covered(grouped) == pytest.approx(25 / 26, abs=0.008)
    if guarantee == "cascade":
        assert covered(control) == pytest.approx(24 / 26, abs=0.01)


def test_with_a_long_tail_the_error_is_spent_on_answers():
    """Six cases in ten are easy. The rest are lost among forty classes, with a wrong one well ahead."""

    def long_tail(rows):
        labels, easy = torch.randint(40, (rows,)), torch.rand(rows, 1) < 0.6
        ahead = torch.eye(40)[labels].where(easy, torch.eye(40)[torch.randint(40, (rows,))])
        chances = (ahead * (5 + 2 * easy) + torch.randn(rows, 40) / 2).double().softmax(1)
        return Cohort(lambda own, _: Belief(chances[own], *chances[own, :2].T), labels, torch.arange(rows), 40)

    tuning, test = long_tail(1000), long_tail(4000)
    policy, guarantee = chosen(tuning, Prices(MODALITIES[:1]), 0.05, "cascade")
    ends = ends_of(policy, guarantee, test, (long_tail(300) for _ in range(60)))
    assert 0.94 < covered(ends) < 0.96 and np.mean([end.answered.double().mean() for end in ends]) > 0.55
    (narrow,) = ends_of(policy, replace(guarantee, widening=0), test, [long_tail(3000)])
    assert narrow.answered.double().mean() < 0.45
