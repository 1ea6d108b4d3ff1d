"""The interface between an order of buying and the walk that follows it."""

import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from torch import Tensor

from alma_lightning.conformal.guarantees import Guarantee, class_scores
from alma_lightning.policy.prices import Prices

_HIGHEST_SCORE = 60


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
    # Past the floor, the offset is then minus this times the share of the full price spent, whatever going on costs.
    discount: float | None = field(default=None, kw_only=True)
    weights: Tensor | None = field(default=None, kw_only=True)  # (classes,) how much an error on each counts
    leniency: list[float] | None = field(default=None, kw_only=True)  # each class's alpha, as a multiple of the least
    threshold: float = field(default=0.0, kw_only=True)  # where nothing is promised, it stands in for a calibrated one
    closing: float = field(default=-math.inf, kw_only=True)  # the least offset at a route's end

    def advise(self, probabilities: Tensor, bought: Tensor, failed: Tensor) -> Advice:
        """From beliefs (rows, classes) and masks (rows, modalities). Before the first purchase, beliefs are even."""
        raise NotImplementedError

    def scores(self, probabilities: Tensor) -> Tensor:
        """(rows, classes) The lower a class's score, the sooner it is in the set."""
        if self.weights is None:
            return class_scores(probabilities, self.guarantee)
        weighted = probabilities * self.weights
        if self.guarantee == "classwise":  # with the far tail, where one class's threshold may come to lie
            return (
                (-weighted.log()).clamp_max(_HIGHEST_SCORE).masked_fill(weighted == weighted.amax(1, True), -math.inf)
            )
        total = weighted.sum(1, keepdim=True)
        return class_scores(weighted / total, self.guarantee) - total.log()

    @property
    def only_panel(self) -> Tensor | None:
        """(modalities,) if every case buys just these."""
        return None

    def floored(self, offsets: Tensor, runner_up: Tensor, spent: Tensor) -> Tensor:
        """The offsets that the sets are drawn with. All three have one shape."""
        kept = offsets if self.discount is None else -self.discount * spent / (self.prices.full or 1.0)
        return kept.masked_fill(~(runner_up + offsets >= self.floor), -math.inf)

    def describe_choice(self) -> dict[str, object]:
        """For the summary: the kind of `policy`, and the `modalities` that define it."""
        return {"policy": "listed", "modalities": list(range(len(self.prices)))}

    def describe(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.name != "prices"}
