"""What each modality costs, and which of them a case may buy."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from alma_lightning.modalities import Modality

_ROUNDING = 1e-9


class Prices:
    """`bought` and `failed` are masks (rows, modalities)."""

    def __init__(self, modalities: Sequence[Modality], max_cost: float | None = None) -> None:
        self.costs = torch.tensor([modality.cost for modality in modalities], dtype=torch.float64)
        self.max_cost = float(max_cost or math.inf)

    def __len__(self) -> int:
        return len(self.costs)

    @property
    def full(self) -> float:
        """The price of buying everything."""
        return self.costs.sum().item()

    def total(self, bought: Tensor) -> Tensor:
        """(rows,)"""
        return bought.double() @ self.costs

    def marginal(self, bought: Tensor) -> Tensor:
        """What each modality would add to the bill (rows, modalities)."""
        return self.costs.expand_as(bought)

    def allowed(self, bought: Tensor, failed: Tensor) -> Tensor:
        """What each row may buy next (rows, modalities)."""
        affordable = self.total(bought)[:, None] + self.marginal(bought) <= self.max_cost + _ROUNDING
        return affordable & ~bought & ~failed
