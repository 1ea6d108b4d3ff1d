"""A policy's thresholds. Tuning rows choose the policy; calibration rows only set its thresholds."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from alma_lightning.conformal import guarantees
from alma_lightning.conformal.guarantees import Routes
from alma_lightning.errors import require
from alma_lightning.policy.backtest import Backtest, Outcome, outcome
from alma_lightning.policy.base import Policy
from alma_lightning.policy.terms import Terms

_ROUNDING = 1e-9  # a score that ties with the threshold is in the set, whatever batch it was computed in


def require_enough_rows(terms: Terms, groups: Tensor) -> None:
    have = len(groups.unique()) if terms.guarantee == "answers" else len(groups)
    needed = guarantees.calibration_rows_needed(terms.guarantee, terms.alpha, terms.delta)
    require(
        have >= needed,
        f"The {terms.guarantee} guarantee at alpha = {terms.alpha} needs at least {needed:,} calibration "
        f"{'rows' if have == len(groups) else 'groups'} and has {have:,}. Label and measure more rows in full, "
        "or raise `calibration` or `alpha`.",
    )


def certify(policy: Policy, terms: Terms, tuning: Backtest, calibration: Backtest) -> Tensor:
    """The thresholds (modalities, classes or 1) under which the policy keeps the promise."""
    require_enough_rows(terms, calibration.groups)
    routes = calibration.routes(policy)
    if terms.guarantee != "answers":
        return _thresholds(policy, routes, lambda rows: terms.alpha)
    require(len(tuning), "The answers guarantee needs validation rows. Raise `validation`.")
    # The rows come in random order, so a group's first is a random one.
    one_of_each_group = torch.from_numpy(np.unique(calibration.groups.numpy(), return_index=True)[1])
    independent = routes.take(one_of_each_group)
    common = guarantees.answers_threshold(independent, tuning.routes(policy), terms.alpha, terms.delta)
    return torch.full((len(policy.prices), 1), common, dtype=torch.float64)


def self_calibrated(policy: Policy, routes: Routes, alpha: float) -> Outcome:
    """What the policy would do to tuning rows if they set its thresholds, as strictly as their number allows."""
    return outcome(routes, _thresholds(policy, routes, lambda rows: max(alpha, 1 / (rows + 0.999))))


def _thresholds(policy: Policy, routes: Routes, alpha_for: Callable[[int], float]) -> Tensor:
    modalities, classes, alpha = len(policy.prices), routes.scores.shape[2], alpha_for(len(routes.labels))
    if policy.guarantee == "stage":
        thresholds = guarantees.stage_thresholds(routes, modalities, alpha)[:, None]
    elif policy.guarantee == "classwise":
        alphas = list(map(alpha_for, routes.labels.bincount(minlength=classes).tolist()))
        thresholds = guarantees.classwise_thresholds(routes, alphas).expand(modalities, classes)
    else:
        thresholds = torch.full((modalities, 1), guarantees.cascade_threshold(routes, alpha), dtype=torch.float64)
    return thresholds + _ROUNDING
