"""A policy's thresholds. Tuning rows choose the policy; calibration rows only set its thresholds."""

from collections.abc import Callable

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
    have = len(groups) if terms.guarantee == "stage" else len(groups.unique())
    needed = guarantees.calibration_rows_needed(terms.guarantee, terms.alpha, terms.delta)
    grouped = have < len(groups)
    remedy = "Rows of one group count once. Add groups" if grouped else "Label and measure more rows in full"
    require(
        have >= needed,
        f"The {terms.guarantee} guarantee at alpha = {terms.alpha} needs at least {needed:,} calibration "
        f"{'groups' if grouped else 'rows'} and has {have:,}. {remedy}, or raise `calibration` or `alpha`.",
    )


def certify(policy: Policy, terms: Terms, tuning: Backtest, calibration: Backtest) -> Tensor:
    """The thresholds (modalities, classes or 1) under which the policy keeps the promise."""
    require_enough_rows(terms, calibration.groups)
    if terms.guarantee != "answers":
        return _thresholds(policy, calibration.routes(policy), lambda groups: terms.alpha)
    require(len(tuning), "The answers guarantee needs validation rows. Raise `validation`.")
    independent = calibration.one_of_each_group().routes(policy)
    return answers_thresholds(policy, independent, tuning.routes(policy), terms.alpha, terms.delta)


def answers_thresholds(policy: Policy, independent: Routes, tuning: Routes, alpha: float, delta: float) -> Tensor:
    common = guarantees.answers_threshold(independent, tuning, alpha, delta)
    return torch.full((len(policy.prices), 1), common, dtype=torch.float64)


def self_calibrated(policy: Policy, routes: Routes, alpha: float) -> Outcome:
    """What the policy would do to tuning rows if they set its thresholds, as strictly as their number allows.

    A class that has no tuning rows then gets an alpha above 1, and stands in no other class's way.
    """
    return outcome(routes, _thresholds(policy, routes, lambda groups: max(alpha, 1 / (groups + 0.999))))


def _thresholds(policy: Policy, routes: Routes, alpha_for: Callable[[int], float]) -> Tensor:
    modalities, classes = len(policy.prices), routes.scores.shape[2]
    if policy.guarantee == "stage":
        thresholds = guarantees.stage_thresholds(routes, modalities, alpha_for(len(routes.labels)))[:, None]
    elif policy.guarantee == "classwise":
        groups = routes.labels.bincount(routes.weights_in_class, minlength=classes).round().long()
        alphas = list(map(alpha_for, groups.tolist()))
        thresholds = guarantees.classwise_thresholds(routes, alphas).expand(modalities, classes)
    else:
        common = guarantees.cascade_threshold(routes, alpha_for(round(routes.weights.sum().item())))
        thresholds = torch.full((modalities, 1), common, dtype=torch.float64)
    return thresholds + _ROUNDING
