"""What can be expected of a calibrated model, as far as its held-out rows tell."""

from typing import Any

import torch

from alma_lightning import drift
from alma_lightning.conformal.routes import Outcome
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.metrics import Forecast, Metrics, Stage
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy import walk

_ALPHAS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5)
_MOST_USUAL_ROWS = 5000


def untested_metrics(model: FittedModel, held_out: HeldOutCohorts | None = None) -> Metrics:
    """All that can be said without test rows. `held_out` spares making those cohorts again."""
    calibrated = model.calibrated
    if calibrated.forecast is None:
        calibrated.forecast = vars(_forecast(model, held_out or HeldOutCohorts.of(model, model.layout.strata)))
    policy, modalities = calibrated.policy.describe_choice()
    names = [model.names[modality] for modality in modalities]
    chosen = {"policy": policy, "modalities": names, "predictor": model.predictor.describe_choice()}
    stages = [Stage(each.name, each.cost) for each in model.modalities]
    forecast = Forecast(**calibrated.forecast)
    return Metrics(model.terms, forecast, model.order, chosen, model.layout.strata, stages, len(model.classes))


def usual(model: FittedModel) -> dict[str, Any]:
    """What later cases are compared with: the calibration rows' bill, each modality's profile among those that bought
    it, and the groups in each stratum.
    """
    calibrated = model.calibrated
    if calibrated.usual is not None or model.held_out is None:
        return calibrated.usual or {}
    held_out = HeldOutCohorts.of(model, model.layout.strata)
    rows = held_out.calibration or held_out.tuning
    sample = rows.first(_MOST_USUAL_ROWS)
    routes = walk(sample, calibrated.policy, calibrated.guarantee, calibrated.thresholds)
    costs = routes.spent.amax(0)
    profiles = [drift.profile(own[routes.bought[:, place]]).short() for place, own in enumerate(sample.features)]
    bill = [costs.mean().item(), costs.var().item(), len(sample.groups.unique())]
    calibrated.usual = {"bill": bill, "profiles": profiles}
    if rows.strata is not None:
        groups_in_strata = torch.stack([rows.strata, rows.groups]).unique(dim=1)
        groups_in_classes = torch.stack([rows.strata, rows.labels, rows.groups]).unique(dim=1)
        calibrated.usual["stratum_groups"] = groups_in_strata[0].bincount()
        calibrated.usual["stratum_class_groups"] = groups_in_classes[:2].unique(dim=1, return_counts=True)
    return calibrated.usual


def _forecast(model: FittedModel, held_out: HeldOutCohorts) -> Forecast:
    tuning, calibration, _ = held_out

    def by_class(labels: torch.Tensor) -> dict[str, int]:
        return dict(zip(model.classes, labels.bincount(minlength=len(model.classes)).tolist(), strict=True))

    class_of_each_group = torch.stack([calibration.groups, calibration.labels]).unique(dim=1)[1]
    counts = by_class(calibration.labels), by_class(class_of_each_group), len(calibration.groups.unique()), len(tuning)
    if not len(tuning):
        return Forecast(*counts, frontier=[], expected=None)
    guarantee, thresholds, terms = model.calibrated.guarantee, model.calibrated.thresholds, model.terms
    routes = walk(tuning, model.calibrated.policy, guarantee)
    end = guarantee.outcome(routes, thresholds)
    expected = _point(terms.alpha, end)
    if terms.error_costs:
        expected["error_cost"] = (terms.error_prices[tuning.labels] * end.wrong).mean().item()
    # The frontier is drawn from tuning rows, so that choosing alpha from it spends no calibration or test row.
    alphas = sorted({terms.alpha, *(alpha for alpha in _ALPHAS if alpha * (len(tuning) + 1) >= 1)})
    frontier = [_point(*point) for point in guarantee.frontier(routes, alphas, thresholds).items()]
    return Forecast(*counts, frontier, expected)


def _point(alpha: float, end: Outcome) -> dict[str, float]:
    figures = {"error": ~end.covered, "answered": end.answered, "mean_cost": end.cost}
    return {"alpha": float(alpha)} | {name: values.double().mean().item() for name, values in figures.items()}
