"""Nonconformity scores and the split-conformal threshold. A set holds the classes that score at most the threshold."""

import math
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_SUM_ROUNDING = 1e-8
_HIGHEST_SCORE = 15  # makes a probability of 0 finite, tied with all that rounding cannot tell from it


def aps(probabilities: Tensor) -> Tensor:
    """For each class, the probability of the classes ranked strictly above it. Tied classes score alike."""
    ranked, order = probabilities.double().sort(-1, descending=True)
    above = ranked.cumsum(-1).roll(1, -1)
    above[..., 0] = 0
    above[..., 1:].masked_fill_(ranked[..., 1:] == ranked[..., :-1], 0)
    return torch.empty_like(above).scatter_(-1, order, above.cummax(-1).values.clamp_max(1))


def lac(probabilities: Tensor) -> Tensor:
    """One minus each class's probability; 0 for the likeliest, so that no set is empty."""
    probabilities = probabilities.double()
    return (1 - probabilities).masked_fill_(probabilities == probabilities.amax(-1, keepdim=True), 0)


def on_log_scale(scores: Tensor) -> Tensor:
    """Turn scores into -log(1 - score): the same order, on a scale where steps differ by an offset."""
    # The likeliest class scores minus infinity, so that it is in the set whatever the offset.
    return (-(-scores).log1p()).clamp_max(_HIGHEST_SCORE).masked_fill(scores == 0, -math.inf)


def threshold(scores: Tensor, alpha: float, weights: Tensor | None = None) -> float:
    """The ceil((n + 1)(1 - alpha))-th smallest of n scores; infinite if there are too few.

    With `weights` from `group_weights`, n counts groups, and the guarantee is about a random row of a new group (Lee,
    Barber and Willett, 2023).
    """
    count = len(scores) if weights is None else round(weights.sum().item())
    needed = (count + 1) * (1 - _exact(alpha))
    if not 0 < needed <= count:
        return math.inf if needed > 0 else -math.inf
    if weights is None or count == len(scores):
        return scores.kthvalue(math.ceil(needed)).values.item()
    ranked, order = scores.sort()
    place = torch.searchsorted(weights[order].cumsum(0), float(needed) - _SUM_ROUNDING)
    return ranked[place.clamp_max(len(scores) - 1)].item()  # a resample's weights need not sum to a whole number


def thresholds_by_class(scores: Tensor, labels: Tensor, alphas: list[float], weights: Tensor) -> Tensor:
    """Each class's `threshold` (classes,), from its own rows and alpha. Among hundreds, a loop takes too long."""
    order = scores.argsort()
    order = order[labels[order].argsort(stable=True)]
    rows = labels.bincount(minlength=len(alphas))
    counts = labels.bincount(weights, minlength=len(alphas)).round()
    needed = (counts + 1) * (1 - torch.tensor(alphas, dtype=torch.float64)) - _SUM_ROUNDING
    totals = pad(weights.masked_fill((counts == rows)[labels], 1)[order].cumsum(0), (1, 0))
    ends = rows.cumsum(0)
    places = torch.searchsorted(totals, totals[ends - rows] + needed).minimum(ends)
    found = pad(scores[order], (1, 0))[places]
    return found.masked_fill(needed > counts, math.inf).masked_fill(needed <= 0, -math.inf)


def group_weights(groups: Tensor) -> Tensor:
    """One over the size of each row's group (rows,), so that every group counts once."""
    _, group, sizes = groups.unique(return_inverse=True, return_counts=True)
    return 1 / sizes[group].double()


def first_of_each(groups: Tensor) -> Tensor:
    """The position of each group's first row."""
    return torch.from_numpy(np.unique(groups.numpy(), return_index=True)[1])


def reachable(alpha: float, rows: int) -> float:
    """Alpha, or the least above it for which so few rows give a finite threshold."""
    return max(alpha, 1 / (rows + 0.999))


def rows_needed(alpha: float) -> int:
    """The fewest calibration rows that give a finite threshold."""
    return math.ceil(1 / _exact(alpha)) - 1


def _exact(alpha: float) -> Fraction:
    return Fraction(alpha).limit_denominator(10**9)  # in floating point, 10 * (1 - 0.7) rounds up to 4


def groups_in_classes(labels: Tensor, groups: Tensor, classes: int) -> Tensor:
    """(classes,) How many groups each has. torch's `unique` of pairs makes a tensor of each."""
    pairs = (groups.unique(return_inverse=True)[1] * classes + labels).unique()
    return (pairs % classes).bincount(minlength=classes)
