"""Do two sets of cases look alike? The promise holds only for cases like the calibration rows."""

import math

import torch
from torch import Tensor

MOST_ROWS = 2000
FEWEST_ROWS = 10
_FALSE_ALARMS = 0.001
_SMALLEST_GAP = 0.15  # with many rows, differences too small to matter become significant
# Features are on a scale of about 1. No level is a round number, at which rounding would part equal values.
_LEVELS = torch.linspace(-3, 3, 49) + 0.01


def profile(features: Tensor) -> Tensor:
    """A histogram (width, bins) of each feature of (cases, width). It gives away no case, so it can be exported."""
    sample = features[:: max(math.ceil(len(features) / MOST_ROWS), 1)]
    bins = torch.bucketize(sample.T.contiguous(), _LEVELS)
    return torch.zeros(len(bins), len(_LEVELS) + 1).scatter_add_(1, bins, torch.ones(bins.shape))


def unlike_features(first: Tensor, second: Tensor) -> list[int]:
    """The most unlike first, by a Kolmogorov-Smirnov test on two profiles, corrected for the number of features."""
    rows, other_rows = first[0].sum().item(), second[0].sum().item()
    if min(rows, other_rows) < FEWEST_ROWS:
        return []
    gap = (first.cumsum(1) / rows - second.cumsum(1) / other_rows).abs().amax(1)
    critical = math.sqrt(math.log(2 * len(first) / _FALSE_ALARMS) * (1 / rows + 1 / other_rows) / 2)
    return gap.argsort(descending=True, stable=True)[: int((gap > max(critical, _SMALLEST_GAP)).sum())].tolist()
