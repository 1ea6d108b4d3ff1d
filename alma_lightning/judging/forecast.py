"""What can be expected of a calibrated model, as far as its held-out rows tell."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from alma_lightning.conformal.scores import groups_in_classes
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.frontier import point, points
from alma_lightning.judging.intervals import mean
from alma_lightning.judging.metrics import Forecast, Metrics, Stage
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.planning.orders import ORDERS
from alma_lightning.policy import walk

_ALPHAS = (0.01, 0.02, 0.05, 0.1, 0.2)


def untested_metrics(model: FittedModel) -> Metrics:
    """All that can be said without test rows."""
    calibrated = model.calibrated
    if calibrated.forecast is None:
        calibrated.forecast = vars(_forecast(model, HeldOutCohorts.of(model, model.layout.strata)))
    policy, modalities = calibrated.policy.describe_choice()
    names = [model.names[modality] for modality in modalities]
    chosen = {"policy": policy, "modalities": names, "predictor": model.predictor.describe_choice()}
    stages = [Stage(modality.name, modality.cost) for modality in model.modalities]
    return Metrics(
        terms=model.terms,
        guarantee=calibrated.guarantee,
        forecast=Forecast(**calibrated.forecast),
        order=model.order,
        chosen=chosen,
        strata_column=model.layout.strata,
        stages=stages,
        class_count=len(model.classes),
        model=model.fingerprint,
        within_orders=model.layout.within_orders,
        cross=model.layout.cross,
        settling=[modality.name for modality in model.modalities if modality.settles],
        kept_rows=model.kept_rows(),
    )


def _forecast(model: FittedModel, held_out: HeldOutCohorts) -> Forecast:
    tuning, calibration = held_out.tuning, held_out.calibration

    def by_class(counts: Tensor) -> dict[str, int]:
        return dict(zip(model.classes, counts.tolist(), strict=True))

    forecast = Forecast(
        calibration_rows=by_class(calibration.labels.bincount(minlength=len(model.classes))),
        class_groups=by_class(groups_in_classes(calibration.labels, calibration.groups, len(model.classes))),
        calibration_groups=len(calibration.groups.unique()),
        validation_rows=len(tuning),
        frontier=[],
        expected=None,
    )
    if not len(tuning):
        return forecast
    forecast.new_taxa = _new_taxa(model, held_out)
    held_out, calibrated = held_out.replaying(), model.calibrated
    # Of the tuning rows, so that a choice among these points rests on no calibration or test row's own outcome.
    expected = point(model, held_out.tuning, calibrated.guarantee, calibrated.thresholds)
    if not calibrated.guarantee.calibrates:
        return replace(forecast, expected=expected)
    frontier = [] if model.terms.class_alphas else [expected]
    frontier += points(model, held_out, held_out.tuning, set(_ALPHAS) - {figures["alpha"] for figures in frontier})
    return replace(forecast, frontier=sorted(frontier, key=lambda figures: figures["alpha"]), expected=expected)


def _new_taxa(model: FittedModel, held_out: HeldOutCohorts) -> dict[str, Any] | None:
    if not (recognition := model.predictor.recognition):
        return None
    tuning, calibration = (rows.without_recognition() for rows in held_out[:2])
    held_out = held_out._replace(tuning=tuning, calibration=calibration)
    plan = ORDERS[model.order].choose_policy(held_out.guarantee(model.terms), model.prices, tuning, model.predictor)
    end = plan[1].outcome(walk(tuning, *plan), held_out.thresholds(*plan))
    return {
        "alpha_new": recognition.share,
        "left_out": recognition.classes,
        "recognised": {model.names[witness.modality]: witness.known for witness in recognition.witnesses},
        "has_learnt_them": any(model.encoders[witness.modality].trainable for witness in recognition.witnesses),
        "without": {"mean_cost": mean(end.cost), "answered": mean(end.answered)},
    }
