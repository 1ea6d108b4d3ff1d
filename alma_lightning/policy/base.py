"""The interface between an order of buying and the walk that follows it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from alma_lightning import plugins
from alma_lightning.conformal.routes import NOTHING
from alma_lightning.errors import InputError, require, some
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.prices import Prices

_LAST = 1e300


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
    stride: float = field(default=0, kw_only=True)  # a request may grow to this share of what a case has spent

    keeps_its_order: ClassVar[bool] = False  # or may the walk put a test that `confirm` names first?

    def advise(self, situation: Situation) -> Advice:
        raise NotImplementedError

    @property
    def addable(self) -> Tensor:
        """What the walk may add to a route (modalities,), for a specimen that is not yet recognised."""
        return torch.ones(len(self.prices), dtype=torch.bool)

    def checked_advice(self, situation: Situation) -> Advice:
        """A user's policy is held to the rules. ALMA's own may ask for a test together with its prerequisite."""
        if self.is_built_in():
            return self.advise(situation)
        advice, allowed, whose = self.advise(situation), situation.allowed, f"The policy {type(self).__name__}"
        shapes = [getattr(part, "shape", None) for part in advice] if isinstance(advice, tuple) else []
        is_sound = shapes == [allowed.shape, allowed.shape[:1]] and advice[0].dtype == torch.bool
        require(is_sound, f"{whose} must return a mask (rows, modalities) and an offset (rows,). Use `buy_best`.")
        request, offset = advice
        require((offset < math.inf).all(), f"{whose} gave an offset that is NaN or infinite. Use `buy_best`.")
        too_dear = request.any(1) & ~self.prices.within_cap(situation.paid | request)
        if forbidden := some(compress(self.prices.names, (request & (~allowed | too_dear[:, None])).any(0))):
            remedy = "Request only from `situation.allowed`, and within `max_cost`."
            raise InputError(f"{whose} asked for {forbidden}, which that case may not buy. {remedy}")
        return Advice(request, offset.double())

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith(f"{__package__}.")

    def buy_best(self, situation: Situation, worth: Tensor) -> Advice:
        """Request the allowed modality of the greatest `worth` (rows, modalities), whose price is that of going on."""
        request = self.request_by(situation, -worth.double().expand_as(situation.allowed))
        price = (self.prices.marginal(situation.paid) * request).sum(1) + self.prices.negligible
        return Advice(request, price.where(request.any(1), 2 * self.prices.full or 1.0).log())

    def request_by(self, situation: Situation, turn: Tensor) -> Tensor:
        """The allowed modality with the lowest `turn` (rows, modalities), and those after it that fit the `stride`."""
        turn, allowed = turn.double().clamp_max(_LAST).masked_fill(~situation.allowed, math.inf), situation.allowed
        first = torch.zeros_like(allowed).scatter_(1, turn.argmin(1, keepdim=True), True)
        if not self.stride:
            return first & allowed
        ranked, spent = turn.argsort(dim=1, stable=True), self.prices.total(situation.paid & ~self.prices.given)
        room = (self.stride * spent).minimum(self.prices.max_cost - self.prices.total(situation.paid))
        fits = self.prices.marginal(situation.paid).gather(1, ranked).cumsum(1) < room[:, None]
        return (first | torch.empty_like(fits).scatter_(1, ranked, fits)) & allowed

    @classmethod
    def candidates(cls, prices: Prices, tuning: Cohort, **settings: Any) -> Iterable["Policy"]:
        """Those of its kind that the adaptive order is to try. They may learn from the `tuning` rows."""
        return [cls(prices, **settings)]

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
