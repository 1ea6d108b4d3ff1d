"""The obvious policies: one panel for every case, or one order."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import NOTHING
from alma_lightning.policy.base import Advice, Policy


@dataclass
class FixedPolicy(Policy):
    order: Tensor  # (modalities,) all of them
    panel: Tensor | None  # (modalities,) what every case buys before it answers. None: it may answer at any step
    abstaining: float  # the price of going on when nothing is left

    def advise(self, probabilities: Tensor, bought: Tensor, failed: Tensor) -> Advice:
        allowed = self.prices.allowed(bought, failed)
        unfinished = torch.zeros(len(bought), dtype=torch.bool)
        if self.panel is not None:  # what lies outside it is bought only to make up for a failure
            unfinished = (allowed & self.panel).any(1)
            allowed = allowed & torch.where(unfinished[:, None], self.panel, failed.any(1, keepdim=True))
        modality = self.order[allowed[:, self.order].byte().argmax(1)]
        price = self.prices.marginal(bought).gather(1, modality[:, None])[:, 0] + self.prices.negligible
        offset = price.where(allowed.any(1), self.abstaining).log()
        return Advice(modality.where(allowed.any(1), NOTHING), offset.masked_fill(unfinished, -math.inf))

    @property
    def only_panel(self) -> Tensor | None:
        return self.panel

    def describe_choice(self) -> dict[str, object]:
        if self.panel is not None:
            return {"policy": "panel", "modalities": self.panel.nonzero()[:, 0].tolist()}
        listed = torch.equal(self.order, torch.arange(len(self.order)))
        return {"policy": "listed" if listed else "order", "modalities": self.order.tolist()}
