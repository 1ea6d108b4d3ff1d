"""A lab's reflex rule: a first panel for every case, and a second for those that it leaves in doubt."""

import math
from dataclasses import dataclass

from torch import Tensor

from alma_lightning.policy.base import Advice, Situation
from alma_lightning.policy.fixed import FixedPolicy


@dataclass(kw_only=True)
class ReflexPolicy(FixedPolicy):
    """Its `panel` is the second one, which holds the first."""

    first: Tensor  # (modalities,)
    reflexing: float  # the price of going on after the first

    def advise(self, situation: Situation) -> Advice:
        request, offset = super().advise(situation)
        lacking = situation.untried & self.first
        unfinished, between = lacking.any(1), self._lacking(situation).any(1)
        offset = offset.masked_fill(between & ~unfinished, math.log(self.reflexing))
        return Advice(lacking.where(unfinished[:, None], request), offset)

    def describe_choice(self) -> tuple[str, list[int]]:
        return "reflex", self.first.nonzero()[:, 0].tolist()
