"""The adaptive order's choice, on tuning rows: a fixed panel, a fixed order, or the learnt policy.

A learnt policy can fit noise, so the simplest candidate whose bill is within a standard error of the best wins.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from alma_lightning.beliefs import places_for
from alma_lightning.conformal.routes import Routes
from alma_lightning.errors import require
from alma_lightning.guarantees import Guarantee
from alma_lightning.planning.batching import best_batches, menu_of
from alma_lightning.planning.listed_search import clearly_cheaper
from alma_lightning.planning.panels import candidate_panels, greedy_order
from alma_lightning.planning.value_iteration import learn_policies
from alma_lightning.policy import Cohort, FixedPolicy, Policy, Prices, walk

_AROUND = torch.tensor([-0.5, 0.25, 1, 1.75]).exp()  # the error prices tried, as multiples of the one implied
_SHARE_OF_ERROR_PRICE = 0.3  # in full, a single row would hide a clear saving on a small table
_MOST_STEPS_WALKED = 60_000  # rows times modalities
_FEWEST_ROWS_WALKED = 1500
_MOST_REMEMBERED = 20_000_000  # probabilities
_FEW = 8  # modalities
_FEWEST_REFERRALS = 30  # among fewer, a test may have settled none by chance


@dataclass
class Candidate:
    """A policy that has been tried on tuning rows."""

    policy: Policy
    guarantee: Guarantee  # as it is tuned for this policy
    routes: Routes

    @classmethod
    def walked(cls, policy: Policy, guarantee: Guarantee, rows: Cohort) -> Self:
        return cls(policy, guarantee, walk(rows, policy, guarantee))

    @classmethod
    def tuned(cls, policy: Policy, guarantee: Guarantee, rows: Cohort) -> Self:
        routes = walk(rows, policy, guarantee)
        own = guarantee.tune_steps(routes)
        return cls(policy, own, own.readvised(routes, routes.offsets))

    def with_sets(self) -> Guarantee:
        return self.guarantee.tune_sets(self.routes)

    @cached_property
    def bill(self) -> float:
        return self.guarantee.bills(self.routes).mean().item()


def cheapest(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.bill)


def choose_adaptive_policy(guarantee: Guarantee, prices: Prices, tuning: Cohort) -> tuple[Policy, Guarantee]:
    require(len(tuning) > 1, "The adaptive order needs training rows with a label and every modality. Add some.")
    if 2 ** len(prices) * len(tuning) * places_for(tuning.classes) <= _MOST_REMEMBERED and len(prices) <= _FEW:
        tuning = tuning.tabulated(len(prices))
    sample = sample_of(prices, tuning)
    order = greedy_order(prices, sample)
    candidates = []
    if len(prices) == 1 or not guarantee.terms.mean_cost:  # a panel cannot spend a budget on the hard cases
        candidates.append(_best_panel(guarantee, prices, order, sample))
    if len(prices) > 1:
        candidates += _stepwise(guarantee.for_comparing(tuning.labels), prices, order, tuning, sample)
    if len(candidates) > 1 and not prices.max_requests and _refers_too_soon(candidates[0], sample):
        del candidates[0]
    best = cheapest(candidates)
    error_price = _SHARE_OF_ERROR_PRICE * best.guarantee.saving_of_an_error(best.routes)
    bills = [each.guarantee.bills(each.routes, error_price) for each in candidates]
    lowest = min(bills, key=lambda own: own.mean())
    winner = next(each for each, own in zip(candidates, bills, strict=True) if not clearly_cheaper(lowest, own))
    if len(prices) <= _FEW and guarantee.refers_last and not prices.max_requests:
        winner = _without_idle_tests(winner, sample)
    return winner.policy, winner.with_sets()


def best_panel(guarantee: Guarantee, prices: Prices, tuning: Cohort) -> FixedPolicy:
    """The fixed panel with the lowest bill on these rows."""
    sample = sample_of(prices, tuning)
    best = _best_panel(guarantee, prices, greedy_order(prices, sample), sample).policy
    assert isinstance(best, FixedPolicy)
    return best


def _refers_too_soon(tried: Candidate, rows: Cohort) -> bool:
    """A panel that refers no tuning row would still refer some later case with tests left untried."""
    policy, guarantee = tried.policy, tried.guarantee
    if not isinstance(policy, FixedPolicy) or policy.panel is None or policy.panel.all():
        return False
    longer = walk(rows, replace(policy, panel=torch.ones_like(policy.panel)), guarantee)
    answers_all = guarantee.rehearse(tried.routes, guarantee.terms.alpha).answered.all()
    return guarantee.refers_too_soon(tried.routes, longer) or bool(guarantee.refers_last and answers_all)


def _without_idle_tests(plan: Candidate, rows: Cohort) -> Candidate:
    """Leave out, dearest first, each test that the hard cases pay for and that hardly ever settles one."""
    prices, guarantee = plan.policy.prices, plan.guarantee
    for modality in prices.costs.argsort(descending=True, stable=True).tolist():
        referred = ~guarantee.rehearse(plan.routes, guarantee.terms.alpha).answered
        if prices.given[modality] or plan.routes.bought[referred, modality].sum() < _FEWEST_REFERRALS:
            continue
        idle = torch.arange(len(prices)) == modality
        policy = replace(plan.policy, idle=idle if plan.policy.idle is None else idle | plan.policy.idle)
        shorter = Candidate.walked(policy, guarantee, rows)
        is_cheaper = clearly_cheaper(guarantee.bills(shorter.routes), guarantee.bills(plan.routes))
        if is_cheaper and not guarantee.refers_too_soon(shorter.routes, plan.routes):
            plan = shorter
    return plan


def sample_of(prices: Prices, tuning: Cohort) -> Cohort:
    return tuning.first(max(_MOST_STEPS_WALKED // len(prices), _FEWEST_ROWS_WALKED))


def _best_panel(guarantee: Guarantee, prices: Prices, order: Tensor, rows: Cohort) -> Candidate:
    guarantee, abstaining = guarantee.for_comparing(rows.labels), guarantee.price_of_abstaining(prices.full)
    tried: list[Candidate] = []
    for panel in candidate_panels(prices, order):
        if tried and prices.total(rows.within_reach(panel)).mean() >= cheapest(tried).bill:
            continue
        tried = [cheapest([*tried, Candidate.walked(FixedPolicy(prices, order, panel, abstaining), guarantee, rows)])]
    return tried[0]


def _stepwise(guarantee: Guarantee, prices: Prices, order: Tensor, tuning: Cohort, sample: Cohort) -> list[Candidate]:
    """Try the listed order and the greedy one, or that one in batches; and the best of the learnt policies."""
    abstaining = guarantee.price_of_abstaining(prices.full)

    if prices.max_requests and not prices.given.all():
        remembered = sample.remembering()
        batched = best_batches(prices, order, abstaining, lambda own: Candidate.walked(own, guarantee, remembered).bill)
        fixed, menu = [Candidate.tuned(batched, guarantee, sample)], menu_of(prices, order)
    else:
        orders = (FixedPolicy(prices, each, None, abstaining) for each in (order.sort().values, order))
        fixed = [Candidate.tuned(each, guarantee, sample) for each in orders]
        menu = None
    error_price = guarantee.price_of_an_error(fixed[-1].routes) / (prices.full or 1.0)
    learnt = learn_policies(prices, guarantee.weights, abstaining, error_price * _AROUND, tuning, menu)
    learnt = [replace(each, order=None if menu is None else order) for each in learnt]
    others = [policy for kind in Policy.kinds().values() for policy in kind.candidates(prices, tuning, abstaining)]
    tried = [Candidate.tuned(policy, guarantee, sample) for policy in others]
    return [*fixed, *tried, cheapest([Candidate.tuned(policy, guarantee, sample) for policy in learnt])]
