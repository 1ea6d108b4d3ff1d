"""What can be expected of a calibrated model, as far as its held-out rows tell."""

from dataclasses import replace

import torch

from alma_lightning.conformal.routes import Outcome
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.metrics import Forecast, Metrics, Stage
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy import walk

_ALPHAS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5)


def untested_metrics(model: FittedModel, held_out: HeldOutCohorts | None = None) -> Metrics:
    """All that can be said without test rows. `held_out` spares making those cohorts again."""
    calibrated = model.calibrated
    if calibrated.forecast is None:
        calibrated.forecast = vars(_forecast(model, held_out or HeldOutCohorts.of(model, model.layout.strata)))
    policy, modalities = calibrated.policy.describe_choice()
    names = [model.names[modality] for modality in modalities]
    chosen = {"policy": policy, "modalities": names, "predictor": model.predictor.describe_choice()}
    stages = [Stage(each.name, each.cost) for each in model.modalities]
    return Metrics(
        terms=model.terms,
        forecast=Forecast(**calibrated.forecast),
        order=model.order,
        chosen=chosen,
        strata_column=model.layout.strata,
        stages=stages,
        class_count=len(model.classes),
        model=model.fingerprint,
        within_orders=model.layout.within_orders,
        cross=model.layout.cross,
    )


def _forecast(model: FittedModel, held_out: HeldOutCohorts) -> Forecast:
    tuning, calibration = held_out.tuning, held_out.calibration

    def by_class(labels: torch.Tensor) -> dict[str, int]:
        return dict(zip(model.classes, labels.bincount(minlength=len(model.classes)).tolist(), strict=True))

    class_of_each_group = torch.stack([calibration.groups, calibration.labels]).unique(dim=1)[1]
    forecast = Forecast(
        calibration_rows=by_class(calibration.labels),
        class_groups=by_class(class_of_each_group),
        calibration_groups=len(calibration.groups.unique()),
        validation_rows=len(tuning),
        frontier=[],
        expected=None,
    )
    if not len(tuning):
        return forecast
    guarantee, thresholds, terms = model.calibrated.guarantee, model.calibrated.thresholds, model.terms
    routes = walk(tuning, model.calibrated.policy, guarantee)
    end = guarantee.outcome(routes, thresholds)
    expected = _point(terms.alpha, end)
    if terms.error_costs:
        expected["error_cost"] = (terms.error_prices[tuning.labels] * end.wrong).mean().item()
    # The frontier is drawn from tuning rows, so that choosing alpha from it spends no calibration or test row.
    alphas = sorted({terms.alpha, *(alpha for alpha in _ALPHAS if alpha * (len(tuning) + 1) >= 1)})
    one_for_all = guarantee.under(class_alphas=None)  # as `calibrate --alpha` would make it
    frontier = [_point(*point) for point in one_for_all.frontier(routes, alphas, thresholds).items()]
    return replace(forecast, frontier=frontier, expected=expected)


def _point(alpha: float, end: Outcome) -> dict[str, float]:
    figures = {"error": ~end.covered, "answered": end.answered, "mean_cost": end.cost}
    return {"alpha": float(alpha)} | {name: values.double().mean().item() for name, values in figures.items()}
