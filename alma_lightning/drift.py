"""Do some cases look like the calibration rows? The guarantee holds only for cases that do.

The calibration rows are kept as histograms of a few cells, such as the sick who needed a second test. Cases have
drifted if no mixture of those cells looks like them. So another mix of classes is no drift, and nor are the
abstentions alone.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

FEWEST_ROWS = 10
_FALSE_ALARMS = 0.01  # of one modality, roughly
SMALLEST_GAP = 0.15  # with many rows, differences too small to matter become significant
# Features are on a scale of about 1. No level is a round number, at which rounding would part equal values.
_LOWEST_LEVEL, _STEP, _LEVELS = -2.99, 0.125, 49


def histogram(features: Tensor) -> Tensor:
    """Count each feature of (cases, width) between the levels, as (width, bins)."""
    bins = ((features - _LOWEST_LEVEL) / _STEP).ceil_().nan_to_num_().clamp_(0, _LEVELS).long()
    width = features.shape[1]
    bins += torch.arange(width) * (_LEVELS + 1)
    return bins.flatten().bincount(minlength=width * (_LEVELS + 1)).view(width, _LEVELS + 1)


def unlike_features(
    counts: Tensor,
    groups: float,
    cells: Tensor,
    cell_groups: Tensor,
    smallest_gap: float = SMALLEST_GAP,
    by_chance: float = _FALSE_ALARMS,
) -> list[int]:
    """Those whose distribution lies far from the nearest mixture's at some level, beyond noise. The farthest first.

    `counts` (width, bins) come from so many independent `groups`, and the `cells` (cells, width, bins) from theirs.
    """
    if groups < FEWEST_ROWS:
        return []
    observed, usual = _distributions(counts), _distributions(cells)
    weights = _nearest_mixture(observed.flatten(), usual.flatten(1))
    expected = torch.tensordot(weights, usual, 1)
    gaps, between = (observed - expected).abs(), (observed + expected) / 2
    variance = between * (1 - between) * (1 / groups + (weights.square() / cell_groups).sum())
    is_clear = gaps.square() > 2 * math.log(len(counts) / by_chance) * variance
    gap = gaps.where(is_clear, 0).amax(1)
    return gap.argsort(descending=True, stable=True)[: int((gap > smallest_gap).sum())].tolist()


def _distributions(counts: Tensor) -> Tensor:
    totals = counts.double().cumsum(-1)
    return totals / totals[..., -1:]


def _nearest_mixture(observed: Tensor, usual: Tensor) -> Tensor:
    """The weights (cells,) by least squares. A last equation holds up their sum, which is then scaled to 1."""
    from scipy.optimize import nnls  # slow to import

    differences = pad(usual - observed, (0, 1), value=1)
    target = pad(torch.zeros_like(observed), (0, 1), value=1)
    weights = torch.from_numpy(nnls(differences.T.numpy(), target.numpy(), maxiter=100 * len(usual))[0])
    return weights / weights.sum()
