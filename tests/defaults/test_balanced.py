"""`balanced` on generated beliefs: its pools by hand, and its coverage over many calibrations beside `cascade`'s."""

import numpy as np
import pytest
import torch

from alma_lightning import Modality
from alma_lightning.beliefs import Belief
from alma_lightning.guarantees import Census, guarantee_for
from alma_lightning.policy import Cohort, FixedPolicy, Prices, Terms, walk

PRICES = Prices([Modality("a", 1, ["a"]), Modality("b", 9, ["b"])])
POLICY = FixedPolicy(PRICES, torch.arange(2), None, 20.0)


def sized(counts, calibrating=None, folds=False, **terms):
    """For classes with so many training rows, of which as many calibrate unless that is given too."""
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(calibrating or counts))
    groups = torch.arange(len(labels))
    census = Census(torch.tensor(counts), labels, groups, None, 1, groups % 5 if folds else None)
    return guarantee_for(Terms().changed(**terms).aimed([f"c{n}" for n in range(len(counts))])).sized_for(census)


def stated(guarantee):
    return [(part.classes, part.alpha) for part in guarantee.stated_parts()]


def test_a_class_with_enough_rows_is_alone_and_the_rare_ones_share_a_pool():
    guarantee = sized([500, 19, 12, 9])
    assert stated(guarantee) == [([0], 0.05), ([1], 0.05), ([2, 3], 0.05)]
    assert '95% of "c1", 95% of the pool of "c2" and "c3". A pool\'s guarantee says nothing' in guarantee.statement()
    assert sized([500, 19]).statement().endswith("at least 95% of every class.")


def test_a_rare_class_never_hides_in_a_common_one_and_gets_the_alpha_that_its_rows_certify():
    guarantee = sized([500, 9])
    assert stated(guarantee) == [([0], 0.05), ([1], 0.1)]
    assert '90% of "c1". There are too few calibration rows to certify more for "c1"' in guarantee.statement()
    assert 'too few rows to guarantee anything for "c1"' in sized([500, 9], [100, 0]).statement()


def test_the_calibration_rows_of_a_class_never_choose_its_pool():
    trained = [400, 200, 40, 40]
    assert sized(trained, [90, 50, 0, 30]).pools.equal(sized(trained, [110, 30, 29, 1]).pools)


def test_a_class_that_its_model_never_saw_does_not_calibrate():
    guarantee = sized([300, 10, 10, *[1] * 5], folds=True)
    assert stated(guarantee)[1] == (list(range(1, 8)), 0.05) and guarantee.pool_groups.tolist() == [300, 20, 5]


def test_only_classes_of_one_alpha_share_a_pool():
    guarantee = sized([500, 12, 9, 9], alpha={"c0": 0.2, "c1": 0.05, "c2": 0.05, "c3": 0.08})
    assert stated(guarantee) == [([0], 0.2), ([1, 2], 0.05), ([3], 0.1)]


@pytest.mark.parametrize(
    ("terms", "least"),
    [
        ({}, 0.8),
        ({"alpha": {"c0": 0.01, "c1": 0.1}}, 0.6),
        ({"alpha": 0.3}, 0.5),
        ({"guarantee": "stage"}, 0),
        ({"error_costs": {"c0": 1, "c1": 9}}, 0),
        ({"min_probability": 0}, 0),
        ({"min_probability": 0.95}, 0.95),
    ],
)
def test_the_least_probability_of_an_answer(terms, least):
    assert sized([50, 50], **{"min_probability": "auto"} | terms).least_probability == least


def cases(prior, rows, kind):
    """The model knows the prior, so it neglects the rare classes. In a group, the rows are equal."""
    labels = torch.multinomial(prior, rows, replacement=True)
    strength = torch.tensor([2.5, 3.0])[:, None, None]
    evidence = strength * (strength * (labels[:, None] == torch.arange(len(prior))) + torch.randn(2, rows, len(prior)))
    groups = torch.arange(rows).repeat_interleave(1 + torch.arange(rows) % 5 * (kind == "groups"))

    def believe(own, bought):
        chances = (2 * prior.log() + (evidence[:, groups[own]] * bought.T[..., None]).sum(0)).double().softmax(1)
        if kind == "ties":
            chances = (rounded := (chances * 10).round() + (chances == chances.amax(1, True))) / rounded.sum(1, True)
        return Belief(chances, chances[:, 0], chances[:, 0]).shortlisted()

    return Cohort(believe, labels[groups], groups, len(prior))


def shortfall(name, classes, kind, floor, draws=60):
    """By how many standard errors the worst class or pool is covered less than `balanced` states, and the answers."""
    prior = 1 / torch.arange(1.0, classes + 1) ** (3 if classes == 3 else 1.3)
    prior /= prior.sum()
    terms = Terms(0.1, min_probability=floor).aimed(list(map(str, range(classes))))
    rows, test = cases(prior, 900, kind), cases(prior, 6000, kind)
    census = Census((3000 * prior).ceil().long(), rows.labels, rows.groups, None, 1, None)
    balanced = guarantee_for(terms).sized_for(census)
    guarantee = balanced if name == "balanced" else guarantee_for(terms.changed(guarantee=name))
    guarantee = guarantee.for_comparing(rows.labels)
    routes, pools = walk(test, POLICY, guarantee), balanced.pools[test.labels]
    ends = []
    for _ in range(draws):
        drawn = torch.isin(test.groups, torch.randperm(6000)[:900])
        end, weights = guarantee.outcome(routes, guarantee.calibrate(routes.take(drawn), None)), routes.weights * ~drawn
        ends.append([*(pools.bincount(weights * ~end.covered) / pools.bincount(weights)), end.answered.double().mean()])
    *misses, answered = np.transpose(ends)
    return max((own.mean() - 0.1) / (own.std() / draws**0.5 + 1e-9) for own in misses), answered.mean()


@pytest.mark.parametrize("floor", [None, "auto"])
@pytest.mark.parametrize(("classes", "kind"), [(3, "plain"), (3, "groups"), (3, "ties"), (60, "plain"), (60, "groups")])
def test_each_class_and_pool_is_covered_where_cascade_neglects_the_rare(classes, kind, floor):
    errors, answered = shortfall("balanced", classes, kind, floor)
    assert errors < 3 and answered > 0.5
    assert shortfall("cascade", classes, kind, floor)[0] > 3


def test_it_serves_more_classes_than_a_set_has_places():
    errors, answered = shortfall("balanced", 1200, "plain", "auto", draws=20)
    assert errors < 3 and answered > 0.1
