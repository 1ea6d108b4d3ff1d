"""What a calibrated policy can be expected to do, as far as can be said without test rows."""

from typing import Any

import torch
from torch import Tensor

from alma_lightning.policy.backtest import Backtest, Outcome, outcome
from alma_lightning.policy.base import Policy
from alma_lightning.policy.calibration import answers_thresholds, self_calibrated
from alma_lightning.policy.terms import Terms

_ALPHAS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5)


def forecast(
    policy: Policy, thresholds: Tensor, terms: Terms, classes: list[str], tuning: Backtest, calibration: Backtest
) -> dict[str, Any]:
    rows = calibration.labels.bincount(minlength=len(classes))
    group_and_class = torch.stack([calibration.groups, calibration.labels]).unique(dim=1)
    figures: dict[str, Any] = {
        "terms": terms.describe(),
        "calibration_rows": dict(zip(classes, rows.tolist(), strict=True)),
        "calibration_groups": len(calibration.groups.unique()),
        "class_groups": dict(zip(classes, group_and_class[1].bincount(minlength=len(classes)).tolist(), strict=True)),
        "validation_rows": len(tuning),
    }
    if not len(tuning):
        return figures | {"frontier": [], "expected": None}
    routes = tuning.routes(policy)
    expected = _point(terms.alpha, end := outcome(routes, thresholds))
    if terms.error_costs:
        expected["error_cost"] = (terms.error_prices[tuning.labels] * (end.answered & ~end.covered)).mean().item()
    if terms.guarantee == "none":
        return figures | {"frontier": [], "expected": expected}
    alphas = sorted({terms.alpha, *(alpha for alpha in _ALPHAS if alpha * (len(tuning) + 1) >= 1)})
    # The frontier is drawn from tuning rows, so that choosing alpha from it spends no calibration or test row.
    if terms.guarantee == "answers":
        independent = tuning.one_of_each_group().routes(policy)
        limits = {alpha: answers_thresholds(policy, independent, routes, alpha, terms.delta) for alpha in alphas}
        frontier = [_point(alpha, outcome(routes, own)) for alpha, own in (limits | {terms.alpha: thresholds}).items()]
    else:
        frontier = [_point(alpha, self_calibrated(policy, routes, alpha)) for alpha in alphas]
    return figures | {"frontier": frontier, "expected": expected}


def _point(alpha: float, end: Outcome) -> dict[str, float]:
    figures = {"error": ~end.covered, "answered": end.answered, "mean_cost": end.cost}
    return {"alpha": float(alpha)} | {name: values.double().mean().item() for name, values in figures.items()}
