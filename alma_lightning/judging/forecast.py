"""What can be expected of a calibrated model, as far as its held-out rows tell."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from alma_lightning.errors import InputError
from alma_lightning.guarantees import Guarantee
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.metrics import Forecast, Metrics, Stage
from alma_lightning.planning.calibrating import HeldOutCohorts, retuned, thresholds_in_use
from alma_lightning.policy import walk

_ALPHAS = (0.01, 0.02, 0.05, 0.1, 0.2)
_FEWEST_ROWS_A_CLASS = 10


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
        kept_rows=model.kept_rows(),
    )


def _forecast(model: FittedModel, held_out: HeldOutCohorts) -> Forecast:
    tuning, calibration = held_out.tuning, held_out.calibration

    def by_class(labels: Tensor) -> dict[str, int]:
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
    held_out = held_out._replace(tuning=tuning.replaying(), calibration=calibration.replaying())
    expected = _point(model, held_out, model.calibrated.guarantee, model.calibrated.thresholds)
    if not model.calibrated.guarantee.calibrates:
        return replace(forecast, frontier=[], expected=expected)
    frontier = [] if model.terms.class_alphas else [expected]
    for alpha in set(_ALPHAS) - {each["alpha"] for each in frontier}:
        with suppress(InputError):  # `calibrate` would refuse it
            guarantee = retuned(model, held_out, model.terms.changed(alpha=alpha))
            frontier.append(_point(model, held_out, guarantee, thresholds_in_use(model, held_out, guarantee)))
    frontier.sort(key=lambda point: point["alpha"])
    return replace(forecast, frontier=frontier, expected=expected)


def _point(model: FittedModel, held_out: HeldOutCohorts, guarantee: Guarantee, thresholds: Tensor) -> dict[str, float]:
    """How the tuning rows end. So a choice among such points rests on no calibration or test row's own outcome."""
    labels, terms = held_out.tuning.labels, guarantee.terms
    end = guarantee.outcome(walk(held_out.tuning, model.calibrated.policy, guarantee), thresholds)
    figures = {"error": ~end.covered, "answered": end.answered, "mean_cost": end.cost}
    if terms.error_costs:
        figures["error_cost"] = terms.error_prices[labels] * end.wrong
    rows = labels.bincount()
    missed = (labels.bincount((~end.covered).double()) / rows)[rows >= min(_FEWEST_ROWS_A_CLASS, int(rows.max()))]
    point = {"alpha": float(terms.alpha), "worst_class": missed.max().item()}
    return point | {name: values.double().mean().item() for name, values in figures.items()}
