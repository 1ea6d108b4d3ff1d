"""Thresholds that follow audits (Gibbs and Candes, 2021).

Each case adds an unbiased estimate of its wrong answers, less alpha, to a debt, and the thresholds rise with that.
Scores are bounded, so a high enough threshold refers every case. The debt is thus bounded, whatever the cases do.
"""

import math

import torch
from torch import Tensor

_GAIN = 0.2  # of the log scores, for each standard deviation that an audit adds to the debt
_MOST_LENIENT = 1.5  # how far below the calibrated thresholds errors that were saved may be spent
_TOLERATED = 1.5  # of a rise


def excess(wrong: Tensor, chance: Tensor, alpha: float) -> Tensor:
    """What each case (cases,) adds to the debt. One with a chance of 0 was not looked at."""
    return ((wrong.double() - alpha) / chance).where(chance > 0, 0)


def shift(excesses: Tensor, audit: float) -> float:
    """What is added to the thresholds after these cases, in their order. Good years save up for no bad ones."""
    levels = torch.cat([excesses.new_zeros(1), excesses * _GAIN * math.sqrt(audit)]).cumsum(0)
    return (levels[-1] - (levels.min() + _MOST_LENIENT).clamp_max(0)).item()


def beyond_chance(shift: float) -> float:
    """A wrong audit or two may be luck, and to follow each could double the cost of tests."""
    return min(shift, max(shift - _TOLERATED, 0))


def margin(alpha: float, audits: float) -> float:
    """How far the true share of wrong answers may lie from what so many audits show, 19 times in 20."""
    return 1.96 * math.sqrt(alpha * (1 - alpha) / audits)
