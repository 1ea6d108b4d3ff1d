"""How much surer a case must be after a measurement has failed.

The thresholds were set on rows that got all they asked for, and what is left after a failure may not bear them. So the
calibration rows walk again with one modality withheld, and its margin grows until a failure costs answers, not errors.
This is a precaution and no promise: measurements seldom fail at random.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from alma_lightning.policy.backtest import Backtest, Outcome, outcome
from alma_lightning.policy.base import Policy
from alma_lightning.policy.walk import Reading

_MARGINS = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
_MOST_ROWS = 10_000
_MOST_STEPS = 40_000  # walks times modalities
_MOST_WALKS = 6000
_FEWEST_WALKS_A_MODALITY = 40


def failure_margins(policy: Policy, thresholds: Tensor, calibration: Backtest) -> Tensor:
    """(modalities,) what to take off a case's offsets once that modality has failed."""
    modalities = len(policy.prices)
    if policy.guarantee in ("stage", "none"):
        return torch.zeros(modalities, dtype=torch.float64)
    calibration = calibration.first(_MOST_ROWS)
    steps = calibration.walk(policy, thresholds)
    usual = outcome(calibration.routes_of(steps), thresholds)
    bought = steps.bought
    sampled = bought & (
        bought.cumsum(0) <= max(min(_MOST_WALKS, _MOST_STEPS // modalities) // modalities, _FEWEST_WALKS_A_MODALITY)
    )
    rows, withheld = sampled.nonzero().T

    def read(walkers: Tensor, asked: Tensor) -> Tensor:
        return torch.where(asked == withheld[walkers], Reading.FAILED, Reading.PRESENT)

    again = calibration.take(rows)
    routes = again.routes_of(again.walk(policy, read=read))
    # Under `classwise`, one class's errors may not be traded for another's.
    kept_apart = again.labels if policy.guarantee == "classwise" else torch.zeros_like(again.labels)

    def wrong_answers(end: Outcome) -> Tensor:
        counts = torch.zeros(modalities, int(kept_apart.max()) + 1)
        return counts.index_put_((withheld, kept_apart), (end.answered & ~end.covered).float(), accumulate=True)

    allowed = wrong_answers(usual.take(rows))
    margins = torch.full((modalities,), math.inf, dtype=torch.float64)
    for margin in reversed(_MARGINS):
        end = outcome(replace(routes, offsets=routes.offsets - margin), thresholds)
        margins[(wrong_answers(end) <= allowed).all(1)] = margin
    return margins
