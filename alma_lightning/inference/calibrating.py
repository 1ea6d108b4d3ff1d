"""From held-out rows and terms to all that deciding needs: the policy, its thresholds, and what to expect of them."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from alma_lightning import drift
from alma_lightning.errors import InputError, quote, require, some, suggest
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.inference.forecast import forecast
from alma_lightning.inference.novelty import Novelty
from alma_lightning.inference.strata import require_rows_in_strata
from alma_lightning.modalities import Modality
from alma_lightning.policy.backtest import Backtest, outcome
from alma_lightning.policy.base import Policy
from alma_lightning.policy.budget import within_budget
from alma_lightning.policy.calibration import certify, certify_strata
from alma_lightning.policy.failures import failure_margins
from alma_lightning.policy.orders import ORDERS
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.policy.walk import first_modality
from alma_lightning.predictors.base import CompleteRows

if TYPE_CHECKING:
    from alma_lightning.inference.model import FittedModel

_MOST_USUAL_ROWS = 5000


class HeldOut(NamedTuple):
    """The rows that a model keeps so that it can be calibrated again."""

    tuning: CompleteRows
    calibration: CompleteRows
    strata: dict[str, dict[str, Any]] | None = None  # from `possible_strata`; format 1 kept none


def backtests(
    model: "FittedModel", held_out: HeldOut, strata: str | None
) -> tuple[Backtest, Backtest, list[str] | None]:
    """Of the tuning and the calibration rows, and the names of their strata."""
    tuning, calibration = model.backtest_tuning(held_out.tuning), model.backtest(held_out.calibration)
    if strata is None:
        return tuning, calibration, None
    if held_out.strata is None:
        raise InputError("This checkpoint is from a release that kept no strata. Fit again with `strata`.")
    hint = suggest(strata, held_out.strata) or (f" It has {some(held_out.strata, 10)}." if held_out.strata else "")
    require(strata in held_out.strata, f"The checkpoint has no strata {quote(strata)}.{hint} For another, fit again.")
    kept = held_out.strata[strata]
    return (
        replace(tuning, strata=kept["tuning"].long()),
        replace(calibration, strata=kept["calibration"].long()),
        kept["names"],
    )


def thresholds_of(
    policy: Policy, terms: Terms, tuning: Backtest, calibration: Backtest, strata: list[str] | None
) -> Tensor:
    if strata is None:
        return certify(policy, terms, tuning, calibration)
    return certify_strata(policy, terms, tuning, calibration, len(strata))


def calibrate(
    model: "FittedModel", held_out: HeldOut, terms: Terms, modalities: list[Modality], column: str | None
) -> tuple[Calibrated, Terms]:
    """Within the strata of this `column`. The terms come back with the alpha that a budget buys."""
    order, prices = ORDERS[model.order], Prices(modalities, terms.max_cost)
    order.check(terms, modalities)
    tuning, calibration, strata = backtests(model, held_out, column)
    terms = terms.aimed(model.classes, len(calibration.groups.unique()) // len(strata or [None]))
    if terms.mean_cost:
        fewest, shared = _fewest_groups(terms, calibration, strata), terms.within_strata(len(strata or [None]))
        bought, policy = within_budget(shared, tuning, fewest, lambda own: order.choose_policy(own, prices, tuning))
        terms = replace(terms, alpha=bought.alpha)
    if column and strata is not None and calibration.strata is not None:
        require_rows_in_strata(terms, column, strata, calibration.strata, calibration.labels, calibration.groups)
    if not terms.mean_cost:
        policy = order.choose_policy(terms, prices, tuning)
    thresholds = thresholds_of(policy, terms, tuning, calibration, strata)
    expected = forecast(policy, thresholds, terms, model.classes, tuning, calibration)
    chosen: dict[str, Any] = policy.describe_choice() | {"predictor": model.predictor.describe_choice()}
    chosen["modalities"] = [model.names[modality] for modality in chosen["modalities"]]
    expected |= {"order": model.order, "chosen": chosen, "strata_column": column}
    first, (rows, sample) = first_modality(policy, len(model.classes)), (held_out.calibration, calibration)
    if not len(calibration):  # which only `guarantee: none` allows
        rows, sample = held_out.tuning, tuning
    margins = failure_margins(policy, thresholds, calibration)
    calibrated = Calibrated(policy, thresholds, margins, first, drift.profile(rows.features[first]), expected, strata)
    calibrated.usual = usual(calibrated, rows, sample)
    if terms.novelty:
        rows_and_terms = held_out.tuning, held_out.calibration, terms.novelty, terms.alpha
        calibrated.novelty = Novelty.fit(model.indexes(), *rows_and_terms, model.taxonomy)
    return calibrated, terms


def usual(calibrated: Calibrated, rows: CompleteRows, backtest: Backtest) -> dict[str, Any]:
    """These rows' bills, each modality's profile among those that bought it, and each stratum's groups."""
    figures: dict[str, Any] = {}
    if backtest.strata is not None:
        counted = torch.stack([backtest.strata, backtest.labels, backtest.groups])
        figures["stratum_groups"] = counted[::2].unique(dim=1)[0].bincount()
        figures["stratum_class_groups"] = counted.unique(dim=1)[:2].unique(dim=1, return_counts=True)
    sample = backtest.first(_MOST_USUAL_ROWS)
    steps = sample.walk(calibrated.policy, calibrated.thresholds)
    costs = outcome(sample.routes_of(steps), calibrated.thresholds).cost
    profiles = [
        drift.profile(own[: len(sample)][bought]) for own, bought in zip(rows.features, steps.bought.T, strict=True)
    ]
    bill = [costs.mean().item(), costs.var().item(), len(sample.groups.unique())]
    return figures | {"bill": bill, "profiles": [each.short() for each in profiles]}


def _fewest_groups(terms: Terms, calibration: Backtest, strata: list[str] | None) -> int:
    """That any one threshold rests on."""
    part = calibration.labels * (terms.guarantee == "classwise")
    kept = torch.ones_like(part, dtype=torch.bool)
    if strata and calibration.strata is not None:
        part, kept = part * len(strata) + calibration.strata, calibration.strata < len(strata)
    return int(torch.stack([part, calibration.groups])[:, kept].unique(dim=1)[0].unique(return_counts=True)[1].min())
