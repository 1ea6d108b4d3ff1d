"""What each modality costs, and which of them a case may buy."""

import math
from collections.abc import Sequence
from copy import copy
from graphlib import CycleError, TopologicalSorter
from typing import Self

import torch
from torch import Tensor

from alma_lightning.errors import InputError, quote, require, suggest
from alma_lightning.modalities import Modality

_ROUNDING = 1e-9


class Prices:
    """`bought` and its like are masks (rows, modalities). A test that was run is `paid` for, even if it failed."""

    def __init__(
        self, modalities: Sequence[Modality], max_cost: float | None = None, max_requests: int | None = None
    ) -> None:
        _require_sound_prerequisites(modalities)
        fees, self.names = _fees(modalities), [modality.name for modality in modalities]
        self.costs = torch.tensor([modality.cost for modality in modalities], dtype=torch.float64)
        self.given = torch.tensor([modality.given for modality in modalities])
        self.max_cost, self.max_requests = float(max_cost or math.inf), max_requests
        self._fees = torch.tensor(list(fees.values()), dtype=torch.float64)
        self._charges = torch.tensor([[fee in modality.fees for fee in fees] for modality in modalities]).double()
        self._needs = torch.tensor(
            [[other.name in modality.after for modality in modalities] for other in modalities]
        ).double()
        self.any_given, self._any_needed = bool(self.given.any()), bool(self._needs.any())
        self.full = self.costs.sum().item() + self._fees.sum().item()  # the price of buying everything
        self.negligible = self.full / 10_000 or 1e-6  # stands in for a price of 0, where its logarithm is needed

    def __len__(self) -> int:
        return len(self.costs)

    def without_cap(self) -> Self:
        prices = copy(self)
        prices.max_cost = math.inf
        return prices

    def total(self, bought: Tensor) -> Tensor:
        """(rows,)"""
        costs = bought.double() @ self.costs
        return costs + self._paid(bought).double() @ self._fees if len(self._fees) else costs

    def marginal(self, bought: Tensor) -> Tensor:
        """What each modality would add to the cost (rows, modalities)."""
        if not len(self._fees):
            return self.costs.expand_as(bought)
        return self.costs + (~self._paid(bought) * self._fees) @ self._charges.T

    def itemised(self, bought: Tensor, asked: Tensor) -> Tensor:
        """What each modality that a row has `asked` for adds (rows, modalities). A fee falls on the first with it."""
        items, bought = torch.zeros(asked.shape, dtype=torch.float64), bought.clone()
        for modality in asked.any(0).nonzero()[:, 0].tolist():
            items[:, modality] = self.marginal(bought)[:, modality] * asked[:, modality]
            bought[:, modality] |= asked[:, modality]
        return items

    def of_requests(self, menu: Tensor, bought: Tensor, untried: Tensor) -> Tensor:
        """What each row would pay (rows, items) for all that is `untried` of each item of a `menu` (items, modalities).

        It is infinite where that is nothing, or passes the cap.
        """
        items = menu.double().T
        added = (untried * self.costs) @ items
        for fee, charges, paid in zip(self._fees, self._charges.T, self._paid(bought).T, strict=True):
            added += fee * (((untried * charges) @ items > 0) & ~paid[:, None])
        too_dear = self.total(bought)[:, None] + added > self.max_cost + _ROUNDING
        return added.masked_fill(too_dear | (untried.double() @ items == 0), math.inf)

    def allowed(self, paid: Tensor, unordered: Tensor, requests: Tensor | None = None) -> Tensor:
        """What each row may buy next (rows, modalities), after so many `requests` (rows,)."""
        allowed = untried = ~(paid | unordered)
        if self.max_requests and requests is not None:
            allowed = allowed & (requests < self.max_requests)[:, None]
        if self.max_cost < math.inf:
            allowed = allowed & (self.total(paid)[:, None] + self.marginal(paid) <= self.max_cost + _ROUNDING)
        if self._any_needed:
            allowed = allowed & (untried.double() @ self._needs == 0)
        if self.any_given:
            allowed = allowed & (self.given | ~(untried & self.given).any(1, keepdim=True))
        return allowed

    def lacking(self, needs: Tensor | None, bought: Tensor) -> Tensor | None:
        """Does each row lack any (rows, sets) of these sets of modalities (sets, modalities)?"""
        return None if needs is None else (~bought).double() @ needs.double().T > 0

    def can_buy(self, panels: Tensor) -> Tensor:
        """(panels,) Is each something that a case could end with?"""
        has_given = (panels | ~self.given).all(1)
        lacks_a_prerequisite = (panels & ((~panels).double() @ self._needs > 0)).any(1)
        return panels.any(1) & has_given & ~lacks_a_prerequisite & self.within_cap(panels)

    def within_cap(self, bought: Tensor) -> Tensor:
        """(rows,)"""
        return self.total(bought) <= self.max_cost + _ROUNDING

    def with_prerequisites(self, modalities: Tensor) -> Tensor:
        """These (rows, modalities), and all that must come before them."""
        while not torch.equal(more := modalities | (modalities.double() @ self._needs.T > 0), modalities):
            modalities = more
        return modalities

    def orderable(self, ordered: Tensor) -> Tensor:
        """Those of these (rows, modalities) whose prerequisites were ordered too."""
        while not torch.equal(fewer := ordered & ((~ordered).double() @ self._needs == 0), ordered):
            ordered = fewer
        return ordered

    def in_turn(self, modalities: Tensor) -> list[int]:
        """These (modalities,), in the order in which a case that always takes the first one allowed would buy them."""
        left, turn = modalities.clone(), []
        while left.any():
            turn.append(int((left & (left.double() @ self._needs == 0)).byte().argmax()))
            left[turn[-1]] = False
        return turn

    def require_a_start(self) -> None:
        nothing = torch.zeros(1, len(self), dtype=torch.bool)
        least, what = self.total(self.given[None]).item(), "what is `given`"
        if not self.any_given:
            possible = self.without_cap().allowed(nothing, nothing)
            least, what = self.marginal(nothing)[possible].min().item(), "the cheapest modality to start from"
        affordable = least <= self.max_cost + _ROUNDING
        require(affordable, f"max_cost is {self.max_cost:g}, but {what} costs {least:g}. Raise it.")

    def _paid(self, bought: Tensor) -> Tensor:
        """(rows, fees)"""
        return bought.double() @ self._charges > 0


def _fees(modalities: Sequence[Modality]) -> dict[str, float]:
    fees: dict[str, tuple[float, str]] = {}
    for modality in modalities:
        for fee, price in modality.fees.items():
            first_price, first_owner = fees.setdefault(fee, (price, modality.name))
            prices = f"{first_price:g} for {quote(first_owner)} and {price:g} for {quote(modality.name)}"
            require(price == first_price, f"The fee {quote(fee)} is {prices}. Give it one price, or two names.")
    return {fee: price for fee, (price, _) in fees.items()}


def _require_sound_prerequisites(modalities: Sequence[Modality]) -> None:
    given = {modality.name: modality.given for modality in modalities}
    for modality in modalities:
        for name in modality.after:
            found = f"Modality {quote(modality.name)} comes after {quote(name)}"
            require(name in given, f"{found}, and there is no such modality.{suggest(name, given)}")
            require(given[name] or not modality.given, f"{found}, yet is `given`. Make both given, or neither.")
    try:
        TopologicalSorter({modality.name: modality.after for modality in modalities}).prepare()
    except CycleError as error:
        circle = " after ".join(map(quote, reversed(error.args[1])))
        raise InputError(f"`after` runs in a circle: {circle}. Remove one of these.") from None
