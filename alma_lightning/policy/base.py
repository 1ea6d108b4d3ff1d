"""The interface between an order of buying and the walk that follows it."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from torch import Tensor

from alma_lightning.conformal.guarantees import Guarantee, class_scores
from alma_lightning.policy.prices import Prices


class Advice(NamedTuple):
    modality: Tensor  # (rows,) what to buy next; NOTHING ends the route
    offset: Tensor  # (rows,) the log of the price of going on, up to a constant. The higher, the readier to answer


@dataclass
class Policy:
    """What to buy next. A policy never sees the thresholds, so one calibration covers whatever it does.

    A subclass is a dataclass whose further fields are numbers and tensors: they are what a checkpoint stores.
    """

    guarantee: Guarantee
    prices: Prices
    widening: float = field(default=0.0, kw_only=True)  # of the set of a case that abstains
    floor: float = field(default=-math.inf, kw_only=True)  # of confidence; below it, the set is every class
    weights: Tensor | None = field(default=None, kw_only=True)  # (classes,) how much an error on each counts

    def advise(self, probabilities: Tensor, bought: Tensor, failed: Tensor) -> Advice:
        """From beliefs (rows, classes) and masks (rows, modalities). Before the first purchase, beliefs are even."""
        raise NotImplementedError

    def scores(self, probabilities: Tensor) -> Tensor:
        """(rows, classes) The lower a class's score, the sooner it is in the set."""
        if self.weights is None:
            return class_scores(probabilities, self.guarantee)
        weighted = probabilities * self.weights
        total = weighted.sum(1, keepdim=True)
        return class_scores(weighted / total, self.guarantee) - total.log()

    def describe_choice(self) -> dict[str, object]:
        """For the summary: the kind of `policy`, and the `modalities` that define it."""
        return {"policy": "listed", "modalities": list(range(len(self.prices)))}

    def describe(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name != "prices"}
