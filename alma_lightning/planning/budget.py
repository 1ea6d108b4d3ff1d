"""The error that a budget buys."""

from collections.abc import Callable

import numpy as np
import torch

from alma_lightning.conformal.routes import Outcome
from alma_lightning.errors import InputError, require
from alma_lightning.guarantees import Guarantee
from alma_lightning.policy import USUAL_ALPHA, Cohort, Policy, walk

_HIGHEST_ALPHA = 0.7
_ALPHAS_TRIED = 80
_STARTS = (USUAL_ALPHA, 0.15, 0.3, 0.6)  # a policy that is tuned for a strict alpha may be dear at any
_SHARE_ANSWERED = 0.9  # a lower error that comes from answering less is none that a budget has bought


def within_budget(
    guarantee: Guarantee, tuning: Cohort, fewest_groups: int, choose: Callable[[Guarantee], tuple[Policy, Guarantee]]
) -> tuple[Policy, Guarantee]:
    """`fewest_groups` is the least number of calibration groups that any one threshold rests on."""
    require(len(tuning) > 1, "`mean_cost` needs validation rows. Raise `validation`.")
    alphas = alphas_between(guarantee, fewest_groups, 0, _HIGHEST_ALPHA)
    require(alphas, "`mean_cost` needs more calibration rows. Raise `calibration`.")
    budget, costs = guarantee.terms.mean_cost or 0, []

    def plan_from(alpha: float) -> tuple[Policy, Guarantee] | None:
        """Choose a policy for this alpha, and then the least alpha at which that policy is affordable."""
        policy, tuned = choose(guarantee.under(alpha=alpha))
        routes = walk(tuning, policy, tuned)
        groups = guarantee.terms.calibration_groups
        least, cheapest = least_affordable(alphas, lambda alpha: [tuned.foresee(routes, alpha, groups)], budget)
        costs.append(cheapest)
        return (policy, tuned.under(alpha=least)) if least else None

    for start in _STARTS:
        if first := plan_from(start):
            return plan_from(first[1].terms.alpha) or first  # the best policy depends on alpha, and the other way round
    remedy = "Raise it, or raise or lift `alpha_new`." if tuning.recognition else "Raise it."
    raise InputError(f"mean_cost is {budget:g}, but the cheapest plan costs {min(costs):.3g} a case. {remedy}")


def alphas_between(guarantee: Guarantee, groups: int, low: float, high: float) -> list[float]:
    """Between two of these, a calibration on so many groups is as strict as at the lower one."""
    least, most = (max(min(alpha, _HIGHEST_ALPHA) * (groups + 1), 1) for alpha in (low, high))
    misses = np.unique(np.geomspace(least, most, _ALPHAS_TRIED).round())
    alphas = [min(np.ceil(1e5 * count / (groups + 1)).item() / 1e5, 0.99) for count in misses]
    return [alpha for alpha in alphas if guarantee.rows_needed(alpha) <= groups]


def least_affordable(
    alphas: list[float], outcome: Callable[[float], list[Outcome]], budget: float
) -> tuple[float | None, float]:
    """That alpha, if there is one, and the least cost at any."""
    figures = [[[end.cost.mean(), end.answered.double().mean()] for end in ends] for ends in map(outcome, alphas)]
    spent, answered = torch.tensor(figures).mean(1).T
    if not (affordable := spent <= budget).any():
        return None, spent.min().item()
    worthwhile = affordable & (answered >= _SHARE_ANSWERED * answered[affordable].max())
    return alphas[int(worthwhile.byte().argmax())], spent.min().item()
