"""A model in use, on later cases that have only what it asked for."""

from collections.abc import Iterator
from typing import Any

import torch
from scipy.stats import chi2_contingency, ks_2samp
from torch import Tensor

from alma_lightning import drift
from alma_lightning.cases import UNLABELLED
from alma_lightning.conformal.guarantees import NOTHING
from alma_lightning.conformal.monitoring import alarm, tolerated_rate
from alma_lightning.errors import quote, some
from alma_lightning.inference.calibrating import usual
from alma_lightning.inference.evaluation import Walked
from alma_lightning.inference.model import FittedModel
from alma_lightning.policy.backtest import first_of_each
from alma_lightning.predictors.opinions import classes_at

_FALSE_WARNINGS = 0.001
_SIGNIFICANT = 3.3  # standard errors, at that chance
_SMALLEST_CHANGE_OF_BILL = 0.1
_FEWEST_ROWS = 10
_FEW_UNFINISHED = 0.01


def monitor(model: FittedModel, walked: Walked, features: list[Tensor]) -> dict[str, Any]:
    """The rows come in the table's order. One with no known outcome has the label UNLABELLED."""
    steps, end, known = walked.steps, walked.end, walked.rows.labels != UNLABELLED
    finished, failed = steps.awaiting == NOTHING, steps.failed.any(1)
    if model.calibrated.usual is None and model.held_out:  # format 1 did not store it
        model.calibrated.usual = usual(
            model.calibrated, model.held_out.calibration, model.backtest(model.held_out.calibration)
        )
    # Cases that stop early are no fair sample, so the others count too, as not missed so far.
    missed = known & finished & ~failed & ~end.covered
    counted = torch.zeros_like(known)
    counted[known.nonzero()[:, 0][first_of_each(walked.rows.groups[known])]] = True
    if model.terms.guarantee == "answers":
        counted &= end.answered & ~failed
    parts, tests = list(_parts(model, walked)), []
    for name, rows, alpha, groups in parts:
        rate = alpha if model.terms.guarantee == "answers" else tolerated_rate(alpha, groups, len(parts))
        cases, misses = int((counted & rows).sum()), int((counted & rows & missed).sum())
        tests.append(
            {
                "name": name,
                "cases": cases,
                "missed": misses,
                "tolerated": rate,
                "alarm": alarm(misses, cases, rate, len(parts)),
            }
        )
    return {
        "cases": len(known),
        "known": int(known.sum()),
        "unfinished": int((~finished).sum()),
        "failed": int(failed.sum()),
        "tests": tests,
        "alarm": any(test["alarm"] for test in tests),
        "warnings": [*_unfinished(finished), *_selection(walked, known), *_drift(model, walked, features)],
    }


def _parts(model: FittedModel, walked: Walked) -> Iterator[tuple[str, Tensor, float, int]]:
    """Each part of the promise: its name, its rows, its alpha, and the calibration groups that it rests on."""
    terms, forecast, labels, figures = model.terms, model.forecast(), walked.rows.labels, model.calibrated.usual or {}
    if terms.guarantee in ("stage", "none"):
        return
    for place, stratum in enumerate(model.calibrated.strata or [""]):
        rows = torch.ones_like(labels, dtype=torch.bool) if walked.rows.strata is None else walked.rows.strata == place
        where = f" where {quote(model.layout.strata)} is {quote(stratum)}" if stratum else ""
        if terms.guarantee != "classwise":
            groups = int(figures["stratum_groups"][place]) if stratum else forecast["calibration_groups"]
            yield f"{'answers' if terms.guarantee == 'answers' else 'cases'}{where}", rows, terms.alpha, groups
            continue
        for label, name in enumerate(model.classes):
            groups = forecast["class_groups"][name]
            if stratum:
                pairs, counts = figures["stratum_class_groups"]
                groups = int(counts[(pairs[0] == place) & (pairs[1] == label)].sum())
            yield (
                f"cases of {quote(name)}{where}",
                rows & (labels == label),
                (terms.class_alphas or {}).get(name, terms.alpha),
                groups,
            )


def _unfinished(finished: Tensor) -> Iterator[str]:
    if (~finished).double().mean() > _FEW_UNFINISHED:
        yield (
            f"{int((~finished).sum()):,} cases lack a measurement that they asked for, and are not in the bill or the "
            "answers. They are the hard ones, so those figures look better than they are. Finish them, and test again."
        )


def _selection(walked: Walked, known: Tensor) -> Iterator[str]:
    """Do the cases with a known outcome differ from the rest in what the model made of them?"""
    if min(known.sum(), (~known).sum()) < _FEWEST_ROWS:
        return
    probability, place = walked.steps.probabilities[walked.steps.final].max(1)
    likeliest = classes_at(place[:, None], walked.names.shortlist)[:, 0].unique(return_inverse=True)[1]
    counts = torch.stack([likeliest[own].bincount(minlength=int(likeliest.max()) + 1) for own in (known, ~known)])
    common = counts.sum(0) >= 2 * _FEWEST_ROWS
    counts = torch.cat([counts[:, common], counts[:, ~common].sum(1, keepdim=True)], 1)
    chances = {"likeliest class": chi2_contingency(counts[:, counts.sum(0) > 0].numpy()).pvalue}
    for name, values in (("cost", walked.end.cost), ("probability", probability)):
        chances[name] = ks_2samp(values[known].numpy(), values[~known].numpy(), method="asymp").pvalue
    if differing := [name for name, chance in chances.items() if chance < _FALSE_WARNINGS]:
        yield (
            "The cases with a known outcome are no random sample: "
            f"they differ from the rest in {' and '.join(differing)}. "
            "The check of the promise may mislead. Follow up cases that are drawn at random."
        )


def _drift(model: FittedModel, walked: Walked, features: list[Tensor]) -> Iterator[str]:
    if not (figures := model.calibrated.usual):
        return
    for encoder, own, bought, before in zip(
        model.encoders, features, walked.steps.bought.T, figures["profiles"], strict=True
    ):
        if unlike := drift.unlike_features(drift.profile(own[bought]), before.float()):
            columns = some(dict.fromkeys(map(encoder.column_of, unlike)))
            yield (
                f"Column {columns} of {quote(encoder.modality.name)} has drifted from the calibration rows. "
                "Check its units and its source."
            )
    finished, (mean, variance, rows) = walked.steps.awaiting == NOTHING, figures["bill"]
    if finished.sum() >= _FEWEST_ROWS and finished.double().mean() > 0.9:  # else the dear cases are still under way
        costs = walked.end.cost[finished]
        noise = (variance / rows + costs.var().item() / len(walked.rows.groups[finished].unique())) ** 0.5
        if abs(costs.mean().item() - mean) > max(_SIGNIFICANT * noise, _SMALLEST_CHANGE_OF_BILL * mean):
            yield (
                f"The bill has drifted: {costs.mean().item():,.2f} a case, against {mean:,.2f} on the calibration rows."
            )
