"""Under `max_requests`: where to cut one order into batches, and the requests that a learnt policy chooses among."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from alma_lightning.planning.panels import PANEL_SIZES
from alma_lightning.policy import BatchedPolicy, Policy, Prices
from alma_lightning.predictors.masks import subsets_of

_PASSES = 2
_IN_ANY_COMBINATION, _ALONE = 4, 12  # of the first modalities of the order


def best_batches(prices: Prices, order: Tensor, abstaining: float, bill: Callable[[Policy], float]) -> BatchedPolicy:
    """Move one batch's end at a time to where the cost is lowest."""
    given, sizes = int(prices.given.sum()), _sizes(prices)
    place = order.argsort() + 1 - given  # (modalities,) from 1, among those that are not given

    def policy(ends: tuple[int, ...]) -> BatchedPolicy:
        """Each modality past the last end is a batch of its own, for a case whose order left it a request."""
        batches = (place[:, None] > torch.tensor([0, *ends[:-1]])).sum(1) + (place - ends[-1]).clamp_min(0)
        return BatchedPolicy(prices, order, batches, abstaining)

    @cache
    def bill_of(ends: tuple[int, ...]) -> float:
        return bill(policy(ends)) if prices.within_cap((place <= ends[0])[None]) else torch.inf

    ends = tuple(sizes[: prices.max_requests])
    for _ in range(_PASSES):
        for moved in reversed(range(len(ends))):
            others = ends[:moved] + ends[moved + 1 :]
            ends = min((tuple(sorted([*others, size])) for size in sizes if size not in others), key=bill_of)
    return policy(ends)


def menu_of(prices: Prices, order: Tensor) -> Tensor:
    """(items, modalities) Any combination of the most telling few, some more alone, and the starts of the order."""
    free = order[~prices.given[order]]
    alone, few = torch.eye(len(prices))[free], min(_IN_ANY_COMBINATION, len(free))
    combinations = subsets_of(torch.arange(1, 2**few), few).float() @ alone[:few]
    starts = alone.cumsum(0)[torch.tensor(_sizes(prices)) - 1]
    return prices.with_prerequisites(torch.cat([combinations, alone[:_ALONE], starts]).bool()).unique(dim=0)


def _sizes(prices: Prices) -> list[int]:
    free = int((~prices.given).sum())
    return [size for size in PANEL_SIZES if size < free] + [free]
