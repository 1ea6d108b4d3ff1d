"""The error that a budget buys. Tuning rows choose alpha, and the calibration rows then keep it as any other."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from alma_lightning.conformal.guarantees import calibration_rows_needed
from alma_lightning.errors import require
from alma_lightning.policy.backtest import Backtest, outcome
from alma_lightning.policy.base import Policy
from alma_lightning.policy.calibration import answers_thresholds, self_calibrated
from alma_lightning.policy.terms import USUAL_ALPHA, Terms

_HIGHEST_ALPHA = 0.7
_ALPHAS_TRIED = 80
_TURNS = 2  # the best policy depends on alpha, and alpha on the policy
_SHARE_ANSWERED = 0.9  # a lower error that comes from answering less is none that a budget has bought


def within_budget(
    terms: Terms, tuning: Backtest, fewest_groups: int, choose: Callable[[Terms], Policy]
) -> tuple[Terms, Policy]:
    """`fewest_groups` is the least number of calibration groups that any one threshold rests on."""
    require(len(tuning) > 1, "`mean_cost` needs validation rows. Raise `validation`.")
    # Between two of these, a calibration is as strict as at the lower one.
    misses = np.unique(np.geomspace(1, max(_HIGHEST_ALPHA * (fewest_groups + 1), 1), _ALPHAS_TRIED).round())
    alphas = [min(np.ceil(1e5 * count / (fewest_groups + 1)).item() / 1e5, 0.99) for count in misses]
    alphas = [each for each in alphas if calibration_rows_needed(terms.guarantee, each, terms.delta) <= fewest_groups]
    require(alphas, "`mean_cost` needs more calibration rows. Raise `calibration`.")
    terms = replace(terms, alpha=USUAL_ALPHA)
    for _ in range(_TURNS):
        policy = choose(terms)
        terms = replace(terms, alpha=_least_alpha(terms, policy, tuning, alphas))
    return terms, policy


def _least_alpha(terms: Terms, policy: Policy, tuning: Backtest, alphas: list[float]) -> float:
    assert terms.mean_cost
    routes = tuning.routes(policy)
    if terms.guarantee == "answers":
        like = tuning.one_of_each_group().first(terms.calibration_groups).routes(policy)
        ends = (outcome(routes, answers_thresholds(policy, like, routes, alpha, terms.delta)) for alpha in alphas)
    else:
        ends = (self_calibrated(policy, routes, alpha) for alpha in alphas)
    costs, answered = torch.tensor([[end.cost.mean(), end.answered.double().mean()] for end in ends]).T
    least = costs.min().item()
    require(
        least <= terms.mean_cost,
        f"mean_cost is {terms.mean_cost:g}, but the cheapest plan costs {least:.3g} a case. Raise it.",
    )
    affordable = costs <= terms.mean_cost
    return alphas[int((affordable & (answered >= _SHARE_ANSWERED * answered[affordable].max())).byte().argmax())]
