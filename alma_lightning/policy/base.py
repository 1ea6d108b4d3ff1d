"""The interface between an order of buying and the walk that follows it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from alma_lightning import plugins
from alma_lightning.conformal.routes import NOTHING
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.prices import Prices


class Situation(NamedTuple):
    """What is known of some cases. The masks are (rows, modalities)."""

    probabilities: Tensor  # (rows, places), even before the first purchase
    measured: Callable[[int], Tensor]  # a modality's features (rows, width), zero for a row that has not bought it
    bought: Tensor
    failed: Tensor
    untried: Tensor  # what is left of all that each case may buy
    allowed: Tensor  # those of them that it may buy next, under the prerequisites, the cap and `max_requests`
    requests: Tensor  # (rows,) how many it has made

    @property
    def paid(self) -> Tensor:
        return self.bought | self.failed


class Advice(NamedTuple):
    request: Tensor  # (rows, modalities) what to buy next. An empty request ends the route
    offset: Tensor  # (rows,) the log of the price of going on, up to a constant. The higher, the readier to answer


@dataclass
class Policy:
    """What to buy next. A policy never sees the thresholds, so one calibration covers whatever it does.

    A subclass is a dataclass whose further fields are numbers and tensors: they are what a checkpoint stores.
    """

    prices: Prices
    idle: Tensor | None = field(default=None, kw_only=True)  # (modalities,) bought only after a failure

    def advise(self, situation: Situation) -> Advice:
        raise NotImplementedError

    @classmethod
    def candidates(cls, prices: Prices, tuning: Cohort, abstaining: float) -> Iterable["Policy"]:
        """Those of its kind that the adaptive order is to try beside its own. `abstaining` is an abstention's cost."""
        return ()

    @staticmethod
    def kinds() -> dict[str, type["Policy"]]:
        """By the names that checkpoints store."""
        return {kind.__name__: kind for kind in plugins.classes_in(str(__package__), Policy)}

    def beyond_the_order(self, situation: Situation) -> Tensor:
        """Of what was not ordered for these cases, what they would buy first (rows,); or NOTHING."""
        allowed = self.prices.allowed(situation.paid, torch.zeros_like(situation.failed))
        untried = ~situation.paid
        request, _ = self.advise(situation._replace(untried=untried, allowed=allowed))
        allowed = allowed & ~situation.untried
        request = request & allowed
        choices = request.where(request.any(1, keepdim=True), allowed)[:, self.sequence]  # a panel asks for no more
        return self.sequence[choices.byte().argmax(1)].where(choices.any(1), NOTHING)

    @property
    def sequence(self) -> Tensor:
        """The order (modalities,) in which those of one request are read."""
        return torch.arange(len(self.prices))

    def describe_choice(self) -> tuple[str, list[int]]:
        """The kind of policy and the modalities that define it, for the summary."""
        return type(self).__name__, []


def first_of(modalities: Tensor) -> Tensor:
    """Keep only the first of each row's modalities (rows, modalities)."""
    return modalities & (modalities.cumsum(1) == 1)
