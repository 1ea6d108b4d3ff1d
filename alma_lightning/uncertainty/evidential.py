"""Dempster's rule when only single classes and the whole frame carry mass, which makes it linear in the classes."""

import math

from torch import Tensor

from alma_lightning.uncertainty.measures import Uncertainty


def dempster(support: Tensor, labels: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """Join witnesses that each give `support` (below 1) to their label and the rest to the frame.

    Both are (cases, witnesses). Returns the masses of the classes (cases, classes) and of the frame (cases,).
    """
    evidence = support.new_zeros(len(support), classes).scatter_add_(1, labels, -(-support).log1p())
    # Relative to the frame's, a class's mass is exp(evidence) - 1. The shift keeps that from overflowing.
    shift = evidence.amax(1, keepdim=True)
    frame = (-shift).exp()
    singles = (evidence - shift).exp() - frame
    total = singles.sum(1, keepdim=True) + frame
    return singles / total, (frame / total).squeeze(1)


def pignistic(singles: Tensor, frame: Tensor) -> Tensor:
    """BetP (cases, classes): the frame's mass shared evenly."""
    return singles + frame[:, None] / singles.shape[1]


def evidential(singles: Tensor, frame: Tensor) -> Uncertainty:
    """AU is the discord and EU the non-specificity."""
    discord = singles.xlogy(pignistic(singles, frame)).sum(1).abs() / math.log(2)
    return Uncertainty(discord, epistemic=frame * math.log2(singles.shape[1]))
