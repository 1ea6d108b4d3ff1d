"""Which requests are worth most, and those that a budget buys."""

import math
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.errors import require
from alma_lightning.inference.output import WAIT
from alma_lightning.policy import Cohort, Prices

_USUAL = torch.tensor([0, 0.5], dtype=torch.float64)  # where rows are few: the surer a case is, the sooner it settles
_PULL_TO_USUAL = 2  # in rows
_KNOWN_TO_NEW = math.log(4)  # among the cases that ask. Nothing measures it, and it hardly changes their order
_NEWTON_STEPS = 12
_ROUNDING = 1e-9
_LEAST_PRICE = 1e-3  # of buying everything, so that a free request has a finite priority


def fit_settling(routes: Routes, thresholds: Tensor) -> Tensor:
    """Logistic weights (modalities, 2) for the chance that a request which ends with that modality settles a case."""
    stops = routes.stops(thresholds)
    is_taken = (stops.cumsum(0) == stops) & (routes.stage != NOTHING)
    before = routes.beliefs.probabilities.amax(2).roll(1, 0)
    before[0] = 0.5
    evidence, asked, settled = _evidence(before[is_taken]), routes.stage[is_taken], stops[is_taken].double()
    weights = _USUAL.repeat(routes.bought.shape[1], 1)
    for _ in range(_NEWTON_STEPS):
        chances = (evidence * weights[asked]).sum(1).sigmoid()
        slopes = (_PULL_TO_USUAL * (weights - _USUAL)).index_add(0, asked, evidence * (chances - settled)[:, None])
        spreads = evidence[:, None] * evidence[..., None] * (chances * (1 - chances))[:, None, None]
        curvatures = (_PULL_TO_USUAL * torch.eye(2).double()).repeat(len(weights), 1, 1).index_add(0, asked, spreads)
        weights -= torch.linalg.solve(curvatures, slopes).clamp(-1, 1)
    return weights


def priorities(settling: Tensor | None, prices: Prices, cohort: Cohort, routes: Routes, end: Outcome) -> Tensor:
    """(rows,) The chance that each case's request settles it, over its price. It is NaN where there is none."""
    found = torch.full_like(end.cost, math.nan)
    if settling is not None and len(rows := (routes.awaiting != NOTHING).nonzero()[:, 0]):
        likeliest = routes.beliefs.probabilities[end.step[rows], rows].amax(1)
        evidence = _evidence(likeliest.where(routes.bought[rows].any(1), 0.5))
        price = prices.itemised(routes.bought[rows] | routes.failed[rows], routes.awaited[rows]).sum(1)
        chance = (evidence * settling[routes.awaiting[rows]]).sum(1).sigmoid()
        if cohort.recognise:  # no measurement names a species that the model lacks
            chance *= (cohort.recognise(rows, routes.bought[rows], routes.failed[rows])[1] + _KNOWN_TO_NEW).sigmoid()
        found[rows] = chance / price.clamp_min(_LEAST_PRICE * (prices.full or 1))
    return found


def _evidence(likeliest: Tensor) -> Tensor:
    return torch.stack([torch.ones_like(likeliest), likeliest.logit(1e-4)], 1)


class Bill:
    """What is still to be measured, chunk by chunk. Under a budget, the requests that it does not cover wait."""

    def __init__(self, prices: Prices, budget: float | None) -> None:
        sound = budget is None or 0 <= budget < math.inf
        require(sound, f"The budget is a sum in the prices' unit, of 0 or more. It cannot be {budget}.")
        self.prices, self.budget = prices, budget
        self.counts, self.costs = torch.zeros(len(prices)).long(), torch.zeros(len(prices)).double()  # (modalities,)
        self._requests: list[tuple[Tensor, Tensor, Tensor]] = []  # their modalities, items and priorities
        self._handed_out = 0

    def add(self, routes: Routes, pending: Tensor, priority: Tensor) -> None:
        """A result that is `pending` (rows, modalities) has been paid for."""
        asking, under_way = routes.awaiting != NOTHING, routes.awaited & pending
        wanted = routes.awaited & ~under_way
        items = self.prices.itemised(routes.bought | routes.failed | under_way, wanted)
        if self.budget is None:
            self._charge(wanted, items)
            return
        remedy = "Run `alma calibrate` on the one that `fit` wrote."
        require(not priority[asking].isnan().any(), f"This checkpoint is older than priorities. {remedy}")
        self._requests.append((wanted[asking], items[asking], priority[asking]))

    def items(self) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor, Tensor]]]:
        return self.counts, self.costs, self._requests

    def add_items(self, counts: Tensor, costs: Tensor, requests: list[tuple[Tensor, Tensor, Tensor]]) -> None:
        self.counts, self.costs = self.counts + counts, self.costs + costs
        self._requests += requests

    def rationed(self, decisions: pd.DataFrame) -> pd.DataFrame:
        """Once all were added, they come again in the same order."""
        if self.budget is None:
            return decisions
        waits = (decisions.decision == "acquire").to_numpy(copy=True)
        first, self._handed_out = self._handed_out, self._handed_out + waits.sum()
        waits[waits] = ~self._granted[first : self._handed_out]
        return decisions.assign(decision=decisions.decision.mask(waits, WAIT))

    @cached_property
    def _granted(self) -> np.ndarray:
        """(requests,) By falling priority, each that the rest of the budget covers."""
        wanted, items, priority = map(torch.cat, zip(*self._requests, strict=True))
        granted, prices, left = np.zeros(len(items), bool), items.sum(1).tolist(), (self.budget or 0) + _ROUNDING
        for request in priority.argsort(descending=True, stable=True).tolist():
            if prices[request] <= left:
                granted[request], left = True, left - prices[request]
        self._charge(wanted[granted], items[granted])
        return granted

    def _charge(self, wanted: Tensor, items: Tensor) -> None:
        self.counts += wanted.sum(0)
        self.costs += items.sum(0)
