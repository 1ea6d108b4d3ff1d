"""A model in use, on later cases that have only what it asked for."""

from collections.abc import Iterator, Sequence
from itertools import product

import torch
from scipy.stats import chi2_contingency, ks_2samp
from torch import Tensor

from alma_lightning.cases import UNLABELLED
from alma_lightning.conformal.monitoring import alarm
from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.conformal.scores import first_of_each
from alma_lightning.errors import quote, some
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.judging.metrics import Check, Monitor
from alma_lightning.planning.calibrating import usual

_FALSE_WARNINGS = 0.001
_SIGNIFICANT = 3.3  # standard errors, at that chance
_SMALLEST_CHANGE_OF_BILL = 0.1
_FEWEST_ROWS = 10
_FEW_UNFINISHED = 0.01


def monitor(model: FittedModel, routes: Routes, end: Outcome, features: Sequence[Tensor]) -> Monitor:
    """The rows come in the table's order. One with no known outcome has the label UNLABELLED."""
    guarantee, known = model.calibrated.guarantee, routes.labels != UNLABELLED
    finished, failed = routes.awaiting == NOTHING, routes.failed.any(1)
    # Cases that stop early are no fair sample, so the others count too, as not missed so far.
    missed = known & finished & ~failed & ~end.covered
    counted = torch.zeros_like(known)
    counted[known.nonzero()[:, 0][first_of_each(routes.groups[known])]] = True
    if guarantee.about_answers:
        counted &= end.answered & ~failed
    parts, checks = list(_parts(model, routes)) if guarantee.promises else [], []
    for name, rows, alpha, groups in parts:
        rate = guarantee.tolerated(alpha, groups, len(parts))
        cases, misses = int((counted & rows).sum()), int((counted & rows & missed).sum())
        checks.append(Check(name, cases, misses, rate, alarm(misses, cases, rate, len(parts))))
    warnings = [*_unfinished(finished), *_selection(routes, end, known), *_drift(model, routes, end, features)]
    counts = len(known), int(known.sum()), int((~finished).sum()), int(failed.sum())
    return Monitor(*counts, checks, any(check.alarm for check in checks), warnings)


def _parts(model: FittedModel, routes: Routes) -> Iterator[tuple[str, Tensor, float, int]]:
    """Yield each part of the promise: its name, its rows, its alpha, and the calibration groups that it rests on."""
    guarantee, forecast, figures = model.calibrated.guarantee, untested_metrics(model).forecast, usual(model)
    strata, classes = model.calibrated.strata or [""], model.classes if guarantee.by_class else [""]
    for (place, stratum), (label, kind) in product(enumerate(strata), enumerate(classes)):
        name = "answers" if guarantee.about_answers else "cases"
        name += f" of {quote(kind)}" if kind else ""
        name += f" where {quote(model.layout.strata)} is {quote(stratum)}" if stratum else ""
        if stratum and kind:
            pairs, counts = figures["stratum_class_groups"]
            groups = int(counts[(pairs[0] == place) & (pairs[1] == label)].sum())
        elif stratum:
            groups = int(figures["stratum_groups"][place])
        else:
            groups = forecast.class_groups[kind] if kind else forecast.calibration_groups
        rows = (routes.strata == place) & (guarantee.parts(routes.labels) == label)
        yield name, rows, model.terms.alpha_of(kind), groups


def _unfinished(finished: Tensor) -> Iterator[str]:
    if (~finished).double().mean() > _FEW_UNFINISHED:
        yield (
            f"{int((~finished).sum()):,} cases lack a measurement that they asked for, and are not in the bill or the "
            "answers. They are the hard ones, so those figures look better than they are. Finish them, and test again."
        )


def _selection(routes: Routes, end: Outcome, known: Tensor) -> Iterator[str]:
    """Do the cases with a known outcome differ from the rest in what the model made of them?"""
    if min(known.sum(), (~known).sum()) < _FEWEST_ROWS:
        return
    belief = routes.beliefs_at(end)
    classes, likeliest = belief.likeliest.unique(return_inverse=True)
    counts = torch.stack([likeliest[own].bincount(minlength=len(classes)) for own in (known, ~known)])
    common = counts.sum(0) >= 2 * _FEWEST_ROWS
    counts = torch.cat([counts[:, common], counts[:, ~common].sum(1, keepdim=True)], 1)
    chances = {"likeliest class": chi2_contingency(counts[:, counts.sum(0) > 0].numpy()).pvalue}
    for name, values in (("cost", end.cost), ("probability", belief.probabilities.amax(1))):
        chances[name] = ks_2samp(values[known].numpy(), values[~known].numpy(), method="asymp").pvalue
    if differing := " and ".join(name for name, chance in chances.items() if chance < _FALSE_WARNINGS):
        found = f"The cases with a known outcome are no random sample: they differ from the rest in {differing}."
        yield f"{found} The check of the promise may mislead. Follow up cases that are drawn at random."


def _drift(model: FittedModel, routes: Routes, end: Outcome, features: Sequence[Tensor]) -> Iterator[str]:
    if not (figures := usual(model)):
        return
    for place, encoder in enumerate(model.encoders):
        bought = features[place][routes.bought[:, place]]
        if columns := encoder.drifted_columns(bought, figures["profiles"][place].float()):
            found = f"Column {some(columns)} of {quote(encoder.modality.name)} has drifted from the calibration rows."
            yield f"{found} Check its units and its source."
    finished = routes.awaiting == NOTHING
    if finished.sum() >= _FEWEST_ROWS and finished.double().mean() > 0.9:  # else the dear cases are still under way
        before, variance, rows = figures["bill"]
        costs, now = end.cost[finished], end.cost[finished].mean().item()
        noise = (variance / rows + costs.var().item() / len(routes.groups[finished].unique())) ** 0.5
        if abs(now - before) > max(_SIGNIFICANT * noise, _SMALLEST_CHANGE_OF_BILL * before):
            yield f"The bill has drifted: {now:,.2f} a case, against {before:,.2f} on the calibration rows."
