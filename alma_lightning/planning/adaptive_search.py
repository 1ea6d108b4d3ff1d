"""The adaptive order's choice, on tuning rows: a panel, a reflex rule, an order, or a policy that is learnt.

A learnt policy can fit noise, so the simplest candidate whose cost is within a standard error of the best wins.
"""

from dataclasses import replace

import torch
from torch import Tensor

from alma_lightning.beliefs import places_for
from alma_lightning.errors import require
from alma_lightning.guarantees import Guarantee
from alma_lightning.planning.baselines import best_reflex_rules, tried_panels
from alma_lightning.planning.batching import best_batches, menu_of
from alma_lightning.planning.candidates import Candidate, Trials, cheapest
from alma_lightning.planning.forward import branching_policies, forward_policy, greedy_order
from alma_lightning.planning.listed_search import clearly_cheaper
from alma_lightning.planning.value_iteration import learn_policies
from alma_lightning.policy import Cohort, FixedPolicy, Policy, Prices, walk
from alma_lightning.policy.storing import own_candidates

_AROUND = torch.tensor([-0.5, 0.25, 1, 1.75]).exp()  # the error prices tried, as multiples of the one implied
_SHARE_OF_ERROR_PRICE = 0.3  # in full, a single row would hide a clear saving on a small table
_MOST_STEPS_WALKED = 60_000  # rows times modalities
_FEWEST_ROWS_WALKED = 1500
_MOST_REMEMBERED = 20_000_000  # probabilities
_FEW, _MANY = 8, 16  # modalities
_STRIDE = 0.2  # among many modalities, a look after each would take long and save little
_FINALISTS = 2
_FEWEST_REFERRALS = 30  # among fewer, a test may have settled none by chance


def choose_adaptive_policy(guarantee: Guarantee, prices: Prices, tuning: Cohort) -> tuple[Policy, Guarantee]:
    require(len(tuning) > 1, "The adaptive order needs training rows with a label and every modality. Add some.")
    tuning, guarantee = ready_to_search(prices, tuning), guarantee.for_comparing(tuning.labels)
    trials, order = Trials(sample_of(prices, tuning)), greedy_order(prices, tuning)
    panels = tried_panels(trials, guarantee, prices, order)
    candidates = panels[:1] if len(prices) == 1 or not guarantee.terms.mean_cost else []  # a panel cannot ration
    if len(prices) > 1:
        candidates += _stepwise(trials, guarantee, order, panels, tuning)
    if not prices.max_requests:
        candidates = [plan for plan in candidates if not _refers_too_soon(plan, trials.rows)] or candidates
    finalists = sorted(candidates, key=lambda candidate: candidate.bill)[:_FINALISTS]
    candidates = [
        _refined(plan, trials) if any(plan is finalist for finalist in finalists) else plan for plan in candidates
    ]
    best = cheapest(candidates)
    error_price = _SHARE_OF_ERROR_PRICE * best.guarantee.saving_of_an_error(best.routes)
    bills = [plan.trial.with_errors_at(error_price) for plan in candidates]
    lowest = min(bills, key=lambda costs: costs.mean())
    winner = next(plan for plan, costs in zip(candidates, bills, strict=True) if not clearly_cheaper(lowest, costs))
    return winner.policy, trials.with_optimism(winner).with_sets()


def ready_to_search(prices: Prices, tuning: Cohort) -> Cohort:
    is_small = 2 ** len(prices) * len(tuning) * places_for(tuning.classes) <= _MOST_REMEMBERED
    return tuning.tabulated(len(prices)) if is_small and len(prices) <= _FEW else tuning


def striding(policy: Policy) -> Policy:
    return replace(policy, stride=_STRIDE) if len(policy.prices) > _MANY else policy


def _refined(plan: Candidate, trials: Trials) -> Candidate:
    plan, prices = trials.rescored(plan.policy, plan.guarantee), plan.policy.prices
    if len(prices) <= _FEW and plan.guarantee.refers_last and not prices.max_requests:
        plan = _without_idle_tests(plan, trials)
    return trials.tuned(plan)


def _refers_too_soon(tried: Candidate, rows: Cohort) -> bool:
    """A panel that refers no tuning row would still refer some later case with tests left untried."""
    policy, guarantee = tried.policy, tried.guarantee
    if not isinstance(policy, FixedPolicy) or policy.panel is None or policy.panel.all():
        return False
    longer = walk(rows, replace(policy, panel=torch.ones_like(policy.panel)), guarantee)
    answers_all = guarantee.rehearse(tried.routes, guarantee.terms.alpha).answered.all()
    return guarantee.refers_too_soon(tried.routes, longer) or bool(guarantee.refers_last and answers_all)


def _without_idle_tests(plan: Candidate, trials: Trials) -> Candidate:
    """Leave out, dearest first, each test that the hard cases pay for and that hardly ever settles one."""
    prices, guarantee = plan.policy.prices, plan.guarantee
    for modality in prices.costs.argsort(descending=True, stable=True).tolist():
        referred = ~guarantee.rehearse(plan.routes, guarantee.terms.alpha).answered
        if prices.given[modality] or plan.routes.bought[referred, modality].sum() < _FEWEST_REFERRALS:
            continue
        idle = torch.arange(len(prices)) == modality
        policy = replace(plan.policy, idle=idle if plan.policy.idle is None else idle | plan.policy.idle)
        shorter = trials.walked(policy, guarantee)
        is_cheaper = clearly_cheaper(shorter.trial.bills, plan.trial.bills)
        if is_cheaper and not guarantee.refers_too_soon(shorter.routes, plan.routes):
            plan = shorter
    return plan


def sample_of(prices: Prices, tuning: Cohort) -> Cohort:
    return tuning.first(max(_MOST_STEPS_WALKED // len(prices), _FEWEST_ROWS_WALKED))


def _stepwise(
    trials: Trials, guarantee: Guarantee, order: Tensor, panels: list[Candidate], tuning: Cohort
) -> list[Candidate]:
    """The simplest first. The greedy order, or that in batches, finds the prices of errors for which the rest plan."""
    prices, menu = panels[0].policy.prices, None
    abstaining, is_batched = guarantee.price_of_abstaining(prices.full), prices.max_requests and not prices.given.all()
    if is_batched:
        rows, menu = trials.rows.remembering(), menu_of(prices, order)
        greedy: Policy = best_batches(
            prices, order, abstaining, lambda policy: trials.walked(policy, guarantee, rows).bill
        )
    else:
        greedy = striding(forward_policy(prices, order, abstaining, tuning))
    guarantee = (first := trials.rescored(greedy, guarantee)).guarantee
    simpler, others = list[Candidate](), list[Policy]()
    if not is_batched:
        simpler = best_reflex_rules(trials, guarantee, panels)
        if len(prices) <= _MANY and not torch.equal(listed := order.sort().values, order):
            simpler.append(trials.walked(forward_policy(prices, listed, abstaining, tuning), guarantee))
        others += map(striding, branching_policies(prices, abstaining, tuning) if len(prices) > _FEW else ())
    error_price = guarantee.price_of_an_error(first.routes) / (prices.full or 1.0)
    error_prices = error_price * (_AROUND[1::2] if len(prices) > _MANY else _AROUND)
    heads = learn_policies(prices, guarantee, error_prices, tuning, menu)
    learnt = [striding(replace(head, order=None if menu is None else order)) for head in heads]
    others += [
        policy
        for kind in Policy.kinds().values()
        if "candidates" in vars(kind)
        for policy in kind.candidates(prices, tuning)
    ]
    others += own_candidates(guarantee.terms.policy, prices, tuning)
    tried = [trials.walked(policy, guarantee) for policy in others]
    return [*simpler, first, *tried, cheapest(trials.walked(policy, guarantee) for policy in learnt)]
