"""Do two sets of cases look alike? The promise holds only for cases like the calibration rows."""

import math

import torch
from torch import Tensor

MOST_ROWS = 2000
_FALSE_ALARMS = 0.001
_SMALLEST_GAP = 0.15  # with many rows, differences too small to matter become significant


def look_unlike(first: Tensor, second: Tensor) -> bool:
    """A Kolmogorov-Smirnov test on each feature of two (cases, width) samples, corrected for their number."""
    if min(len(first), len(second)) < 10:
        return False
    first, second = (part[:: math.ceil(len(part) / MOST_ROWS)].T.sort().values.contiguous() for part in (first, second))
    values = torch.cat([first, second], 1) + 1e-4  # past rounding, so that equal values count as equal
    below, others = (torch.searchsorted(part, values) / part.shape[1] for part in (first, second))
    pairs = 1 / (1 / first.shape[1] + 1 / second.shape[1])
    critical = math.sqrt(math.log(2 * len(first) / _FALSE_ALARMS) / (2 * pairs))
    return bool((below - others).abs().max() > max(critical, _SMALLEST_GAP))
