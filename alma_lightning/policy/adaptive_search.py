"""The adaptive order's choice, on tuning rows: a fixed panel, a fixed order, or the learnt policy.

A learnt policy can fit noise, so the simplest candidate whose bill is within a standard error of the best wins.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import Routes, cascade_scores
from alma_lightning.conformal.scores import threshold
from alma_lightning.errors import require
from alma_lightning.policy.backtest import Backtest
from alma_lightning.policy.base import Policy
from alma_lightning.policy.bills import bills, clearly_cheaper, marginal_error_price
from alma_lightning.policy.fixed import FixedPolicy
from alma_lightning.policy.learnt import LearntPolicy
from alma_lightning.policy.panels import candidate_panels, greedy_order
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.policy.value_iteration import learn_policies
from alma_lightning.policy.widening import widened

_ERROR_PRICES = torch.linspace(-1.5, 4.5, 9).exp()  # as shares of buying everything
_FLOORS = (-1.5, -1, -0.5, 0, 0.5, 1)  # around the confidence at which cases answer
_MOST_STEPS_WALKED = 60_000  # rows times modalities
_FEWEST_ROWS_WALKED = 1500
_MOST_REMEMBERED = 20_000_000  # probabilities


class Candidate(NamedTuple):
    policy: Policy
    routes: Routes
    bill: float


def choose_adaptive_policy(terms: Terms, prices: Prices, tuning: Backtest) -> Policy:
    require(len(tuning) > 1, "The adaptive order needs training rows with a label and every modality. Add some.")
    if 2 ** len(prices) * len(tuning) * tuning.classes <= _MOST_REMEMBERED and len(prices) <= 8:
        tuning = tuning.tabulated(len(prices))
    weights, abstaining = _class_weights(terms, tuning), terms.price_of_abstaining(prices.full)
    sample = tuning.take(torch.arange(min(len(tuning), max(_MOST_STEPS_WALKED // len(prices), _FEWEST_ROWS_WALKED))))
    order = greedy_order(prices, sample)

    def fixed(order: Tensor, panel: Tensor | None = None) -> FixedPolicy:
        return FixedPolicy(terms.guarantee, prices, order, panel, abstaining, weights=weights)

    panels = [fixed(order, panel) for panel in candidate_panels(prices, order)]
    candidates = [_cheapest([_tried(terms, policy, _panel_routes(policy, sample)) for policy in panels])]
    if len(prices) > 1:
        orders = [fixed(torch.arange(len(prices))), fixed(order)]
        candidates += [_floored(terms, _tried(terms, policy, sample.routes(policy))) for policy in orders]
        learnt = learn_policies(terms.guarantee, prices, weights, abstaining, _ERROR_PRICES, tuning)
        candidates.append(_best_learnt(terms, learnt, sample, _answering_confidence(terms, candidates[-1].routes)))
    best = _cheapest(candidates)
    error_price = marginal_error_price(terms, best.policy, best.routes)
    priced = [bills(terms, each.policy, each.routes, error_price) for each in candidates]
    lowest = min(priced, key=lambda own: own.mean())
    winner = next(each for each, own in zip(candidates, priced, strict=True) if not clearly_cheaper(lowest, own))
    return widened(terms, winner.policy, winner.routes)[0]


def _class_weights(terms: Terms, tuning: Backtest) -> Tensor | None:
    """Under `classwise`, an error counts the more, the rarer its class."""
    if terms.guarantee != "classwise":
        return None
    counts = tuning.labels.bincount(minlength=tuning.classes).double() + 1
    return counts.mean() / counts


def _tried(terms: Terms, policy: Policy, routes: Routes) -> Candidate:
    """With the widest sets, so that a long tail of classes counts against none. The winner's are narrowed."""
    if terms.guarantee == "cascade":
        routes = replace(routes, widening=math.inf)
    return Candidate(policy, routes, bills(terms, policy, routes).mean().item())


def _cheapest(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.bill)


def _panel_routes(policy: FixedPolicy, rows: Backtest) -> Routes:
    """A panel answers only at its end, so one step stands for the whole route."""
    assert policy.panel is not None
    scores = policy.scores(rows.believe_all(policy.panel).probabilities)[None]
    ones = torch.ones(1, len(rows), dtype=torch.float64)
    spent, offsets = ones * policy.prices.total(policy.panel[None]), ones * math.log(policy.abstaining)
    return Routes.of(rows.labels, rows.groups, torch.zeros_like(ones).long(), spent, offsets, scores)


def _answering_confidence(terms: Terms, routes: Routes) -> float:
    """About where the threshold will lie: the log of the price that the terms put on an error."""
    scores, finite = cascade_scores(replace(routes, widening=math.inf)), routes.confidence[routes.confidence.isfinite()]
    parts = [scores[routes.labels == k] for k in routes.labels.unique()] if terms.guarantee == "classwise" else [scores]
    limits = torch.tensor([threshold(own, max(terms.alpha, 1 / (len(own) + 0.999))) for own in parts])
    return max(limits.quantile(0.5, interpolation="higher").item(), finite.min().item() if len(finite) else 0)


def _floored(terms: Terms, candidate: Candidate) -> Candidate:
    """Under `classwise` a row scores as at its worst step. Steps too unsure for anyone to answer need not count."""
    if terms.guarantee != "classwise":
        return candidate
    policy, routes, tried = candidate.policy, candidate.routes, [candidate]
    for floor in (_answering_confidence(terms, routes) + shift for shift in _FLOORS):
        offsets = routes.offsets.masked_fill(routes.confidence < floor, -math.inf)
        tried.append(_tried(terms, replace(policy, floor=floor), replace(routes, offsets=offsets)))
    return _cheapest(tried)


def _best_learnt(terms: Terms, policies: list[LearntPolicy], rows: Backtest, confidence: float) -> Candidate:
    """Of the error prices around the one that the terms imply."""
    unit = policies[0].prices.full or 1.0
    nearest = sorted(policies, key=lambda policy: abs(math.log(policy.error_price * unit) - confidence - 0.5))
    return _cheapest([_floored(terms, _tried(terms, policy, rows.routes(policy))) for policy in nearest[:4]])
