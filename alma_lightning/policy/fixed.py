"""The obvious policies: one panel for every case, or one order."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from alma_lightning.policy.base import Advice, Policy, Situation


@dataclass
class FixedPolicy(Policy):
    order: Tensor  # (modalities,) all of them, each after its prerequisites
    panel: Tensor | None  # (modalities,) what every case buys before it answers. None: it may answer at any step
    abstaining: float  # the price of going on when nothing is left
    onward: Tensor | None = None  # (modalities,) the price of going on when each comes next. None: its own price

    def advise(self, situation: Situation) -> Advice:
        allowed = situation.allowed
        if self.panel is not None:
            # What lies outside it is bought only to make up for a failure, or for nothing at all.
            allowed = allowed & (situation.failed.any(1, keepdim=True) | ~situation.bought.any(1, keepdim=True))
        request = self.request_by(situation._replace(allowed=allowed), self.order.argsort().expand_as(allowed))
        price = (self.prices.marginal(situation.paid) * request).sum(1) + self.prices.negligible
        if self.onward is not None:
            price = self.onward.where(request, math.inf).amin(1)
        offset = price.where(request.any(1), self.abstaining).log()
        if self.panel is None:
            return Advice(request, offset)
        lacking = self._lacking(situation)
        unfinished = lacking.any(1)
        return Advice(lacking.where(unfinished[:, None], request), offset.masked_fill(unfinished, -math.inf))

    def _lacking(self, situation: Situation) -> Tensor:
        assert self.panel is not None
        return situation.untried & (self.panel if self.idle is None else self.panel & ~self.idle)

    @property
    def addable(self) -> Tensor:
        return super().addable if self.panel is None else self.panel

    @property
    def sequence(self) -> Tensor:
        return self.order

    def describe_choice(self) -> tuple[str, list[int]]:
        used = torch.ones(len(self.prices), dtype=torch.bool) if self.idle is None else ~self.idle
        if self.panel is not None:
            return "panel", (self.panel & used).nonzero()[:, 0].tolist()
        order = self.order[used[self.order]]
        return "listed" if torch.equal(order, torch.arange(len(self.order))) else "order", order.tolist()
