"""Lower and upper entropy over the credal set: every mixture of the members."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from alma_lightning.uncertainty.measures import Uncertainty, bits

_TOLERANCE = 1e-6  # nats
_MOST_STEPS = 300
_STRIDE = 7


def credal(members: Tensor) -> Uncertainty:
    """AU is the lower entropy and EU the upper minus the lower. `members` is (members, cases, classes)."""
    lower = bits(members).amin(0)  # entropy is concave, so its minimum lies at a member
    return Uncertainty(lower, epistemic=(_upper_entropy(members.transpose(0, 1)) - lower).clamp_min(0))


def _upper_entropy(members: Tensor) -> Tensor:
    """Pairwise Frank-Wolfe: move weight from the member that helps least to the one that helps most.

    `members` is (cases, members, classes). Each case stops alone, so its result does not depend on the others.
    """
    weights = torch.zeros_like(members[..., 0]).scatter_(1, bits(members).argmax(1, keepdim=True), 1.0)
    rows, earlier = torch.arange(len(members), device=members.device), weights.clone()
    for number in range(1, _MOST_STEPS):
        slopes = -(members[rows] @ _log(_mix(weights[rows], members[rows]))[..., None]).squeeze(-1)  # (open, members)
        most, best = slopes.max(1)
        least, worst = slopes.masked_fill(weights[rows] <= 1e-9, torch.inf).min(1)
        improvable = most - least > _TOLERANCE
        rows, best, worst = rows[improvable], best[improvable], worst[improvable]
        if not len(rows):
            break
        current = weights[rows]
        if number % _STRIDE:
            move = (one_hot(best, current.shape[1]) - one_hot(worst, current.shape[1])).to(current)
        else:  # onward along the last steps' net direction, which cuts across their zigzag
            move, earlier[rows] = current - earlier[rows], current
        longest = (current / -move).masked_fill(move >= 0, 1e3).amin(1)
        step = _line_search(_mix(current, members[rows]), _mix(move, members[rows]), longest)
        weights[rows] = (current + step[:, None] * move).clamp_min(0)
    return bits(_mix(weights / weights.sum(1, keepdim=True), members))


def _mix(weights: Tensor, members: Tensor) -> Tensor:
    return (weights[:, None] @ members)[:, 0]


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
