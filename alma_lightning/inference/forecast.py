"""What a calibrated policy can be expected to do, as far as can be said without test rows."""

from dataclasses import asdict
from typing import Any

from alma_lightning.checkpoint.storage import plain_data
from alma_lightning.policy.backtest import Backtest
from alma_lightning.policy.base import Policy
from alma_lightning.policy.calibration import self_calibrated
from alma_lightning.policy.terms import Terms

_ALPHAS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5)


def forecast(
    policy: Policy, terms: Terms, classes: list[str], tuning: Backtest, calibration: Backtest
) -> dict[str, Any]:
    counts = calibration.labels.bincount(minlength=len(classes)).tolist()
    return {
        "terms": plain_data(asdict(terms)),
        "calibration_rows": dict(zip(classes, counts, strict=True)),
        "calibration_groups": len(calibration.groups.unique()),
        "validation_rows": len(tuning),
        "frontier": _frontier(policy, terms, tuning),
    }


def _frontier(policy: Policy, terms: Terms, tuning: Backtest) -> list[dict[str, Any]]:
    """Cost against error on tuning rows, so that choosing alpha from it spends no calibration or test row."""
    if not len(tuning):
        return []
    routes, points = tuning.routes(policy), []
    for alpha in sorted({terms.alpha, *(alpha for alpha in _ALPHAS if alpha * (len(tuning) + 1) >= 1)}):
        end = self_calibrated(policy, routes, alpha)
        figures = {"error": ~end.covered, "answered": end.answered, "mean_cost": end.cost}
        points.append(
            {"alpha": float(alpha)} | {name: values.double().mean().item() for name, values in figures.items()}
        )
    return points
