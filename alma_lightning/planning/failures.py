"""How much surer a case must be after a measurement has failed.

The thresholds were set on rows that got all they asked for, and what is left after a failure may not bear them. So the
calibration rows walk again with one modality withheld, and its margin grows until failures cause abstentions instead
of errors. This is a precaution and no guarantee: measurements seldom fail at random.
"""

import math

import torch
from torch import Tensor

from alma_lightning.conformal.routes import Outcome
from alma_lightning.guarantees import Guarantee
from alma_lightning.policy import Cohort, Policy, Reading, walk

_MARGINS = (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
_MOST_ROWS = 10_000
_MOST_STEPS = 40_000  # walks times modalities
_MOST_WALKS = 6000
_FEWEST_WALKS_A_MODALITY = 40


def failure_margins(policy: Policy, guarantee: Guarantee, thresholds: Tensor, calibration: Cohort) -> Tensor:
    """Find what to take off a case's offsets (modalities,) once that modality has failed."""
    modalities = len(policy.prices)
    if not guarantee.promises:
        return torch.zeros(modalities, dtype=torch.float64)
    calibration = calibration.first(_MOST_ROWS)
    usual = walk(calibration, policy, guarantee, thresholds)
    walks_a_modality = max(min(_MOST_WALKS, _MOST_STEPS // modalities) // modalities, _FEWEST_WALKS_A_MODALITY)
    rows, withheld = (usual.bought & (usual.bought.cumsum(0) <= walks_a_modality)).nonzero().T

    def read(walkers: Tensor, asked: Tensor) -> Tensor:
        return torch.where(asked == withheld[walkers], Reading.FAILED, Reading.PRESENT)

    routes = walk(calibration.take(rows), policy, guarantee, read=read)
    parts = guarantee.parts(routes.labels)

    def wrong_answers(end: Outcome) -> Tensor:
        counts = torch.zeros(modalities, int(parts.max()) + 1)
        return counts.index_put_((withheld, parts), end.wrong.float(), accumulate=True)

    allowed = wrong_answers(guarantee.outcome(usual, thresholds).take(rows))
    margins = torch.full((modalities,), math.inf, dtype=torch.float64)
    for margin in reversed(_MARGINS):
        end = guarantee.outcome(routes.with_offsets(routes.offsets - margin), thresholds)
        margins[(wrong_answers(end) <= allowed).all(1)] = margin
    return margins
