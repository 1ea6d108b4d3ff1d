"""The error that a budget buys. Tuning rows choose alpha, and the calibration rows then keep it as any other."""

from collections.abc import Callable

import numpy as np
import torch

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
    # Between two of these, a calibration is as strict as at the lower one.
    misses = np.unique(np.geomspace(1, max(_HIGHEST_ALPHA * (fewest_groups + 1), 1), _ALPHAS_TRIED).round())
    alphas = [min(np.ceil(1e5 * count / (fewest_groups + 1)).item() / 1e5, 0.99) for count in misses]
    alphas = [alpha for alpha in alphas if guarantee.rows_needed(alpha) <= fewest_groups]
    require(alphas, "`mean_cost` needs more calibration rows. Raise `calibration`.")
    budget, costs = guarantee.terms.mean_cost or 0, []

    def plan_from(alpha: float) -> tuple[Policy, Guarantee] | None:
        """Choose a policy for this alpha, and then the least alpha at which that policy is affordable."""
        policy, tuned = choose(guarantee.under(alpha=alpha))
        routes = walk(tuning, policy, tuned)
        ends = (tuned.foresee(routes, each, guarantee.terms.calibration_groups) for each in alphas)
        spent, answered = torch.tensor([[end.cost.mean(), end.answered.double().mean()] for end in ends]).T
        costs.append(spent.min().item())
        if not (affordable := spent <= budget).any():
            return None
        worthwhile = affordable & (answered >= _SHARE_ANSWERED * answered[affordable].max())
        return policy, tuned.under(alpha=alphas[int(worthwhile.byte().argmax())])

    for start in _STARTS:
        if first := plan_from(start):
            return plan_from(first[1].terms.alpha) or first  # the best policy depends on alpha, and the other way round
    raise InputError(f"mean_cost is {budget:g}, but the cheapest plan costs {min(costs):.3g} a case. Raise it.")
