"""The error that a budget buys. Tuning rows choose alpha, and the calibration rows then keep it as any other."""

from collections.abc import Callable

import numpy as np
import torch

from alma_lightning.conformal.routes import Routes
from alma_lightning.errors import require
from alma_lightning.guarantees import Guarantee
from alma_lightning.policy import USUAL_ALPHA, Cohort, Policy, walk

_HIGHEST_ALPHA = 0.7
_ALPHAS_TRIED = 80
_TURNS = 2  # the best policy depends on alpha, and alpha on the policy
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
    alpha = USUAL_ALPHA
    for _ in range(_TURNS):
        policy, tuned = choose(guarantee.under(alpha=alpha))
        alpha = _least_alpha(tuned, walk(tuning, policy, tuned), alphas, guarantee.terms.calibration_groups)
    return policy, tuned.under(alpha=alpha)


def _least_alpha(guarantee: Guarantee, routes: Routes, alphas: list[float], calibration_groups: int) -> float:
    budget = guarantee.terms.mean_cost or 0
    ends = (guarantee.foresee(routes, alpha, calibration_groups) for alpha in alphas)
    costs, answered = torch.tensor([[end.cost.mean(), end.answered.double().mean()] for end in ends]).T
    least = costs.min().item()
    require(least <= budget, f"mean_cost is {budget:g}, but the cheapest plan costs {least:.3g} a case. Raise it.")
    affordable = costs <= budget
    worthwhile = affordable & (answered >= _SHARE_ANSWERED * answered[affordable].max())
    return alphas[int(worthwhile.byte().argmax())]
