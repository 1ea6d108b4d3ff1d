"""A few numbers for each modality, by which a learnt policy follows the results themselves.

Beliefs alone miss a result that says which test is worth buying, and nothing of the class.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_MOST_NUMBERS = 64
_ROWS_A_NUMBER = 25  # with fewer, the policy would learn its rows by heart
_MOST_ROWS = 2000
_FARTHEST = 3  # standard deviations


def fit_projections(features: Sequence[Tensor], available: Tensor | None) -> list[Tensor]:
    """One for each modality, from the rows to which it is `available` (rows, modalities). Too few rows give none."""
    count = min(len(features[0]) // _ROWS_A_NUMBER, _MOST_NUMBERS) // len(features) if features else 0
    measured = [block if available is None else block[available[:, place]] for place, block in enumerate(features)]
    return [_main_components(block[:_MOST_ROWS].double(), count) for block in measured] if count else []


def _main_components(features: Tensor, count: int) -> Tensor:
    """Weights and then a bias (width + 1, components), scaled so that the first component has a spread of 1."""
    if len(features) < _ROWS_A_NUMBER:
        return features.new_zeros(features.shape[1] + 1, 0)
    centre = features.mean(0)
    _, lengths, directions = torch.svd_lowrank(features - centre, min(count, *features.shape))
    weights = directions * len(features) ** 0.5 / lengths[0].clamp_min(1e-6)
    return torch.cat([weights, -centre[None] @ weights])


def digest(projections: Sequence[Tensor], measured: Callable[[int], Tensor], bought: Tensor) -> Tensor:
    """(rows, numbers) Zero for what a row has not `bought` (rows, modalities)."""
    numbers = torch.zeros(len(bought), sum(projection.shape[1] for projection in projections), dtype=torch.float64)
    first = 0
    for modality, (projection, is_bought) in enumerate(zip(projections, bought.any(0).tolist(), strict=False)):
        columns = slice(first, first := first + projection.shape[1])
        if is_bought:
            projected = torch.addmm(projection[-1], measured(modality).double(), projection[:-1])
            numbers[:, columns] = projected.where(bought[:, [modality]], 0)
    return numbers.clamp_(-_FARTHEST, _FARTHEST)
