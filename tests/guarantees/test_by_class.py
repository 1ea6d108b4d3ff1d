"""The two ways to cover each class, on generated cases."""

import pytest
import torch

from alma_lightning.conformal.scores import thresholds_by_class
from alma_lightning.guarantees import guarantee_for
from alma_lightning.guarantees.base import spread
from alma_lightning.policy import FixedPolicy, Terms, walk
from tests.planning.test_search import priced
from tests.planning.worlds import evidence


def walked(count, name="classwise", is_shared=False, **terms):
    terms = Terms(guarantee=name).changed(alpha={"a": 0.1, "b": 0.2}, **terms).aimed(["a", "b"])
    guarantee = guarantee_for(terms, is_shared=is_shared, weights=torch.tensor([1.2, 0.8]).double())
    policy = FixedPolicy(priced(1, 1, 1, 1), torch.arange(4), None, 1)
    labels = torch.randint(2, (count,))
    # The last modality only misleads, so a row that has stopped with the right answer may be wrong there.
    told = torch.randn(count, 4) * torch.tensor([1.4, 1, 1, 5]) + (2 * labels[:, None] - 1) * torch.tensor(
        [1, 0.5, 0.5, 0]
    )
    return guarantee, walk(evidence(labels, lambda rows, bought: (told[rows] * bought).sum(1)), policy, guarantee)


def misses(guarantee, pool, thresholds_of):
    """The mean share of each class over many calibrations, and its standard error."""
    ends = [guarantee.outcome(pool, thresholds_of(pool.take(torch.randperm(8000)[:200]))) for _ in range(200)]
    shares = torch.stack([pool.labels.bincount((~end.covered).double()) / pool.labels.bincount() for end in ends])
    return shares.mean(0), shares.std(0) / len(shares) ** 0.5


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("terms", [{}, {"min_probability": {"b": 0.7}, "confirm": {"a": "m1"}}], ids=str)
@pytest.mark.parametrize("name", ["classwise", "balanced"])
def test_each_way_keeps_each_alpha(name, terms, is_shared):
    guarantee, pool = walked(8000, name, is_shared, **terms)
    missed, noise = misses(guarantee, pool, lambda rows: guarantee.calibrate(rows, None))
    assert (missed <= torch.tensor([0.1, 0.2]) + 3 * noise).all()


def test_tightening_spends_the_error_and_counting_first_steps_alone_overspends_it():
    guarantee, pool = walked(8000)

    def from_steps(steps):
        def thresholds(rows):
            worst = (rows.label_score + rows.offsets)[:steps].amax(0)
            return spread(thresholds_by_class(worst, rows.labels, [0.1, 0.2], rows.weights)[None], rows)

        return misses(guarantee, pool, thresholds)[0]

    tight = misses(guarantee, pool, lambda rows: guarantee.calibrate(rows, None))[0]
    assert tight[0] > from_steps(4)[0] + 0.008 and tight.tolist() == pytest.approx([0.095, 0.195], abs=0.012)
    assert from_steps(1)[0] > 0.11


def test_rows_in_groups_count_every_step():
    guarantee, rows = walked(400)
    tight = guarantee.calibrate(rows, None)
    twice = rows.take(torch.arange(400).repeat(2))
    worst = thresholds_by_class((rows.label_score + rows.offsets).amax(0), rows.labels, [0.1, 0.2], rows.weights)
    assert torch.allclose(guarantee.calibrate(twice, None)[0], worst) and (tight[0] < worst).any()
