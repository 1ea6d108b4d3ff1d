"""The adaptive order's choice, on tuning rows: a fixed panel, a fixed order, or the learnt policy.

A learnt policy can fit noise, so the simplest candidate whose bill is within a standard error of the best wins.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import Routes, cascade_scores
from alma_lightning.conformal.scores import threshold
from alma_lightning.errors import require
from alma_lightning.policy.backtest import Backtest
from alma_lightning.policy.base import Policy
from alma_lightning.policy.bills import bills, clearly_cheaper, marginal_error_price
from alma_lightning.policy.fixed import FixedPolicy
from alma_lightning.policy.panels import candidate_panels, greedy_order
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.policy.value_iteration import learn_policies
from alma_lightning.policy.widening import widened
from alma_lightning.predictors.opinions import places_for

_ERROR_PRICES = (0.2, 60)  # the least and the most that are implied, as shares of buying everything
_AROUND = torch.tensor([-0.5, 0.25, 1, 1.75]).exp()  # the error prices tried, as multiples of the one implied
_DISCOUNTS = (None, 0, 5, 10, 15)
_SHARE_OF_ERROR_PRICE = 0.3  # in full, a single row would hide a clear saving on a small table
_SHIFTS = (-2, -1.5, -1, -0.5, 0.5)
_FLOORS = (-1, -0.5, 0, 0.25, 1, 1.5, 2)  # around the confidence at which cases answer
_MOST_STEPS_WALKED = 60_000  # rows times modalities
_FEWEST_ROWS_WALKED = 1500
_MOST_REMEMBERED = 20_000_000  # probabilities


class Candidate(NamedTuple):
    policy: Policy
    routes: Routes
    bill: float


def choose_adaptive_policy(terms: Terms, prices: Prices, tuning: Backtest) -> Policy:
    require(len(tuning) > 1, "The adaptive order needs training rows with a label and every modality. Add some.")
    if 2 ** len(prices) * len(tuning) * places_for(tuning.classes) <= _MOST_REMEMBERED and len(prices) <= 8:
        tuning = tuning.tabulated(len(prices))
    settings, abstaining = _settings(terms, tuning), terms.price_of_abstaining(prices.full)
    sample = _sample(prices, tuning)
    order = greedy_order(prices, sample)
    candidates = []
    if len(prices) == 1 or not terms.mean_cost:  # a panel cannot spend a budget on the hard cases
        candidates.append(_best_panel(terms, prices, order, sample))
    if len(prices) > 1:
        for each in (torch.arange(len(prices)), order):
            policy = FixedPolicy(terms.guarantee, prices, each, None, abstaining, **settings)
            candidates.append(_tuned(terms, _tried(terms, policy, sample.routes(policy))))
        price = _price_of_an_error(terms, candidates[-1]) / (prices.full or 1.0)
        learnt = learn_policies(terms.guarantee, prices, settings, abstaining, price * _AROUND, tuning)
        candidates.append(_cheapest([_tuned(terms, _tried(terms, each, sample.routes(each))) for each in learnt]))
    best = _cheapest(candidates)
    error_price = _SHARE_OF_ERROR_PRICE * marginal_error_price(terms, best.policy, best.routes)
    priced = [bills(terms, each.policy, each.routes, error_price) for each in candidates]
    lowest = min(priced, key=lambda own: own.mean())
    winner = next(each for each, own in zip(candidates, priced, strict=True) if not clearly_cheaper(lowest, own))
    return widened(terms, winner.policy, winner.routes)[0]


def rival_panels(terms: Terms, prices: Prices, tuning: Backtest) -> dict[str, FixedPolicy]:
    """What a lab might do instead: buy everything, the best fixed panel, or the cheapest modality."""
    prices, sample = prices.without_cap(), _sample(prices, tuning)
    order = greedy_order(prices, sample)
    best = _best_panel(terms, prices, order, sample).policy
    assert isinstance(best, FixedPolicy)
    panels = {"everything": torch.ones(len(prices), dtype=torch.bool), "cheapest": candidate_panels(prices, order)[0]}
    rivals = {"panel": best} | {name: replace(best, panel=panel) for name, panel in panels.items()}
    return {
        name: replace(policy, widening=math.inf if terms.guarantee == "cascade" else 0)
        for name, policy in rivals.items()
    }


def _sample(prices: Prices, tuning: Backtest) -> Backtest:
    return tuning.first(max(_MOST_STEPS_WALKED // len(prices), _FEWEST_ROWS_WALKED))


def _settings(terms: Terms, tuning: Backtest) -> dict[str, Any]:
    """Under `classwise`, an error counts the more, the fewer of them its class is allowed."""
    settings = terms.policy_settings()
    if terms.guarantee == "classwise" and "weights" not in settings:
        counts = tuning.labels.bincount(minlength=tuning.classes).double() + 1
        allowed = counts * torch.tensor(settings.get("leniency", 1.0)).nan_to_num(posinf=1)
        settings["weights"] = allowed.mean() / allowed
    return settings


def _best_panel(terms: Terms, prices: Prices, order: Tensor, rows: Backtest) -> Candidate:
    settings, abstaining = _settings(terms, rows), terms.price_of_abstaining(prices.full)
    best = None
    for panel in candidate_panels(prices, order):
        if best and prices.total(panel[None]) >= best.bill:  # they come cheapest first
            break
        policy = FixedPolicy(terms.guarantee, prices, order, panel, abstaining, **settings)
        candidate = _tried(terms, policy, rows.routes(policy))
        best = candidate if best is None or candidate.bill < best.bill else best
    assert best
    return best


def _tried(terms: Terms, policy: Policy, routes: Routes) -> Candidate:
    """With the widest sets, so that a long tail of classes counts against none. The winner's are narrowed."""
    if terms.guarantee == "cascade":
        routes = replace(routes, widening=math.inf)
    return Candidate(policy, routes, bills(terms, policy, routes).mean().item())


def _cheapest(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.bill)


def _answering_confidence(terms: Terms, routes: Routes) -> float:
    """About where the threshold will lie: the log of the price that the terms put on an error."""
    scores, finite = cascade_scores(replace(routes, widening=math.inf)), routes.confidence[routes.confidence.isfinite()]
    parts = [scores[routes.labels == k] for k in routes.labels.unique()] if terms.guarantee == "classwise" else [scores]
    limits = torch.tensor([threshold(own, max(terms.alpha, 1 / (len(own) + 0.999))) for own in parts])
    return max(limits.quantile(0.5, interpolation="higher").item(), finite.min().item() if len(finite) else 0)


def _price_of_an_error(terms: Terms, candidate: Candidate) -> float:
    if terms.guarantee == "none":
        return terms.error_prices.mean().item()
    implied = math.exp(min(_answering_confidence(terms, candidate.routes), 30))
    unit = candidate.policy.prices.full or 1.0
    return min(max(implied, _ERROR_PRICES[0] * unit), _ERROR_PRICES[1] * unit)


def _tuned(terms: Terms, candidate: Candidate) -> Candidate:
    policy, routes = candidate.policy, candidate.routes
    if terms.guarantee == "classwise":
        return _floored(terms, candidate)
    if terms.guarantee != "none":
        return candidate
    # No calibration makes up for a policy that misjudges the price of going on.
    shifted = [_tried(terms, replace(policy, threshold=policy.threshold + shift), routes) for shift in _SHIFTS]
    return _cheapest([candidate, *shifted])


def _floored(terms: Terms, candidate: Candidate) -> Candidate:
    """Under `classwise` a row scores as at its worst step. Steps too unsure for anyone to answer need not count.

    Dear steps may count for less, or one row that is wrong with everything bought would block all cheap answers.
    """
    routes, usual = candidate.routes, _answering_confidence(terms, candidate.routes)

    def tried(floor: float, discount: float | None) -> Candidate:
        policy = replace(candidate.policy, floor=floor, discount=discount)
        offsets = policy.floored(routes.offsets, routes.runner_up, routes.spent)
        return _tried(terms, policy, replace(routes, offsets=offsets))

    best = _cheapest([tried(usual + 0.5, discount) for discount in _DISCOUNTS])
    return _cheapest([candidate, best, *(tried(usual + shift, best.policy.discount) for shift in _FLOORS)])
