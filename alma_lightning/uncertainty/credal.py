"""Lower and upper entropy over the credal set: every mixture of the members."""

import torch
from torch import Tensor

from alma_lightning.uncertainty.measures import Uncertainty, bits

_TOLERANCE = 1e-7  # nats
_MOST_STEPS = 300


def credal(members: Tensor) -> Uncertainty:
    """AU is the lower entropy and EU the upper minus the lower. `members` is (members, cases, classes)."""
    lower = bits(members).amin(0)  # entropy is concave, so its minimum lies at a member
    return Uncertainty(lower, epistemic=(_upper_entropy(members.transpose(0, 1)) - lower).clamp_min(0))


def _upper_entropy(members: Tensor) -> Tensor:
    """Pairwise Frank-Wolfe: move weight from the member that helps least to the one that helps most.

    `members` is (cases, members, classes). Each case stops alone, so its result does not depend on the others.
    """
    weights = torch.zeros_like(members[..., 0]).scatter_(1, bits(members).argmax(1, keepdim=True), 1.0)
    mixture = (weights[..., None] * members).sum(1)  # (cases, classes)
    rows = torch.arange(len(members), device=members.device)
    for _ in range(_MOST_STEPS):
        slopes = -(members[rows] @ _log(mixture[rows])[..., None]).squeeze(-1)  # (open cases, members)
        most, best = slopes.max(1)
        least, worst = slopes.masked_fill(weights[rows] <= 0, torch.inf).min(1)
        improvable = most - least > _TOLERANCE
        rows, best, worst = rows[improvable], best[improvable], worst[improvable]
        if not len(rows):
            break
        direction = members[rows, best] - members[rows, worst]
        step = _line_search(mixture[rows], direction, longest=weights[rows, worst])
        weights[rows, best] += step
        weights[rows, worst] -= step
        mixture[rows] += step[:, None] * direction
    return bits(mixture.clamp_min(0))


def _line_search(start: Tensor, direction: Tensor, longest: Tensor) -> Tensor:
    """Bisect for the step, up to `longest`, at which entropy stops rising."""
    low, high = torch.zeros_like(longest), longest
    for _ in range(26):
        middle = (low + high) / 2
        rising = (direction * _log(start + middle[:, None] * direction)).sum(-1) < 0
        low, high = torch.where(rising, middle, low), torch.where(rising, high, middle)
    return high


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.clamp_min(1e-30).log()
