"""A policy's thresholds. Tuning rows choose the policy; calibration rows only set its thresholds."""

import math

import torch
from torch import Tensor

from alma_lightning.conformal import guarantees
from alma_lightning.conformal.guarantees import Routes
from alma_lightning.errors import require
from alma_lightning.policy.backtest import Backtest, Outcome, outcome
from alma_lightning.policy.base import Policy
from alma_lightning.policy.terms import Terms

_ROUNDING = 1e-9  # a score that ties with the threshold is in the set, whatever batch it was computed in


def require_enough_rows(terms: Terms, groups: Tensor, where: str = "") -> None:
    have = len(groups) if terms.guarantee == "stage" else len(groups.unique())
    alpha = max(terms.class_alphas.values()) if terms.class_alphas else terms.alpha
    needed = guarantees.calibration_rows_needed(terms.guarantee, alpha, terms.delta)
    grouped = have < len(groups)
    remedy = "Rows of one group count once. Add groups" if grouped else "Label and measure more rows in full"
    require(
        have >= needed,
        f"The {terms.guarantee} guarantee at alpha = {alpha} needs at least {needed:,} calibration "
        f"{'groups' if grouped else 'rows'}{where} and has {have:,}. {remedy}, or raise `calibration` or `alpha`.",
    )


def certify(policy: Policy, terms: Terms, tuning: Backtest, calibration: Backtest) -> Tensor:
    """The thresholds (modalities, classes or 1) under which the policy keeps the promise."""
    require_enough_rows(terms, calibration.groups)
    if terms.guarantee == "none":
        return torch.full((len(policy.prices), 1), policy.threshold + _ROUNDING, dtype=torch.float64)
    if terms.guarantee != "answers":
        return _thresholds(policy, calibration.routes(policy), terms.alpha, strictly=True)
    require(len(tuning), "The answers guarantee needs validation rows. Raise `validation`.")
    independent = calibration.one_of_each_group().routes(policy)
    return answers_thresholds(policy, independent, tuning.routes(policy), terms.alpha, terms.delta)


def certify_strata(policy: Policy, terms: Terms, tuning: Backtest, calibration: Backtest, count: int) -> Tensor:
    """(strata + 1, modalities, classes or 1) The last, for a case of no known stratum, are the strictest of all."""
    assert calibration.strata is not None
    terms = terms.within_strata(count)
    parts = [calibration.take((calibration.strata == stratum).nonzero()[:, 0]) for stratum in range(count)]
    thresholds = torch.stack([certify(policy, terms, tuning, part) for part in parts])
    return torch.cat([thresholds, thresholds.amax(0, keepdim=True)])


def answers_thresholds(policy: Policy, independent: Routes, tuning: Routes, alpha: float, delta: float) -> Tensor:
    common = guarantees.answers_threshold(independent, tuning, alpha, delta)
    return torch.full((len(policy.prices), 1), common, dtype=torch.float64)


def self_calibrated(policy: Policy, routes: Routes, alpha: float, rows: Tensor | slice = slice(None)) -> Outcome:
    """What the policy would do to tuning rows if they set its thresholds, as strictly as their number allows.

    A class that has no tuning rows then gets an alpha above 1, and stands in no other class's way. Under `classwise`,
    `rows` may name those that set the thresholds.
    """
    return outcome(routes, _thresholds(policy, routes, alpha, strictly=False, rows=rows))


def _thresholds(
    policy: Policy, routes: Routes, alpha: float, strictly: bool, rows: Tensor | slice = slice(None)
) -> Tensor:
    def possible(alpha: float, groups: int) -> float:
        return alpha if strictly else max(alpha, 1 / (groups + 0.999))

    modalities, classes = len(policy.prices), routes.scores.shape[2]
    if policy.guarantee == "stage":
        thresholds = guarantees.stage_thresholds(routes, modalities, possible(alpha, len(routes.labels)))[:, None]
    elif policy.guarantee == "classwise":
        groups = routes.labels[rows].bincount(routes.weights_in_class[rows], minlength=classes).round().long()
        # Rounded, so that a multiple gives back the very alpha that the user wrote.
        own = (
            [1 if times == math.inf else min(round(alpha * times, 12), 0.99) for times in policy.leniency]
            if policy.leniency
            else None
        )
        alphas = list(map(possible, own or [alpha] * classes, groups.tolist()))
        thresholds = guarantees.classwise_thresholds(routes, alphas, rows).expand(modalities, classes)
    elif policy.guarantee == "none":
        thresholds = torch.full((modalities, 1), policy.threshold, dtype=torch.float64)
    else:
        common = guarantees.cascade_threshold(routes, possible(alpha, round(routes.weights.sum().item())))
        thresholds = torch.full((modalities, 1), common, dtype=torch.float64)
    return thresholds + _ROUNDING
