"""A model in use, on later cases that have only what it asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import torch
from scipy.stats import chi2_contingency, ks_2samp
from torch import Tensor

from alma_lightning.cases import UNLABELLED
from alma_lightning.conformal.monitoring import alarm, tolerated_loss, too_many
from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.conformal.scores import first_of_each
from alma_lightning.errors import quote
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.judging.intervals import mean
from alma_lightning.judging.metrics import Check, Monitor, Table
from alma_lightning.planning.calibrating import usual

_FALSE_WARNINGS = 0.001
_SIGNIFICANT = 3.3  # standard errors, at that chance
_SMALLEST_CHANGE_OF_COST = 0.1
_FEWEST_ROWS = 10
_FEW_UNFINISHED = 0.01
_NEGLECTED = 0.5  # of a class's cases missed


def monitor(model: FittedModel, routes: Routes, end: Outcome, features: Sequence[Tensor]) -> Monitor:
    """The rows come in the table's order. One with no known outcome has the label UNLABELLED."""
    known, finished = routes.labels != UNLABELLED, routes.awaiting == NOTHING
    tests = _Tests(model, routes, end)
    checks = tests.of_the_guarantee() if model.calibrated.guarantee.promises else tests.of_the_cost_of_errors()
    holds = bool(checks) and all(check.holds and _could_alarm(check, len(checks)) for check in checks)
    classes = tests.misses_by_class()
    checks += tests.of_neglected_classes(classes) if model.calibrated.guarantee.promises else []
    alarmed = any(check.alarm for check in checks)
    warnings = [*_unfinished(finished), *_selection(routes, end, known), *_drift(model, routes, end, features)]
    counts = len(known), int(known.sum()), int((~finished).sum()), int(routes.failed.any(1).sum())
    return Monitor(*counts, checks, alarmed, "alarm" if alarmed else "holds" if holds else "unknown", warnings, classes)


def _could_alarm(check: Check, checks: int) -> bool:
    """Has it enough cases to raise an alarm, were they all missed?"""
    return alarm(check.cases, check.cases, check.tolerated, checks)


class _Tests:
    """Cases that stop early are no fair sample. So for an alarm, the unfinished ones count as not missed; and for the
    guarantee to hold, as missed.
    """

    def __init__(self, model: FittedModel, routes: Routes, end: Outcome) -> None:
        self.model, self.routes, self.end = model, routes, end
        known, failed = routes.labels != UNLABELLED, routes.failed.any(1)
        self.counted = torch.zeros_like(known)
        self.counted[known.nonzero()[:, 0][first_of_each(routes.groups[known])]] = True
        self.unfinished = (routes.awaiting != NOTHING) & ~failed
        self.missed = ~self.unfinished & ~failed & ~end.covered
        self.answered = end.answered & ~failed
        # Where outcomes are recorded for finished cases alone, the others would drop out unseen.
        shares = (mean(self.unfinished[rows]) for rows in (torch.ones_like(known), known))
        of_all, of_known = (share / max(1 - share, 1e-6) for share in shares)
        self.unseen_odds = max(of_all - of_known, 0) if known.any() else 0

    def of_the_guarantee(self) -> list[Check]:
        guarantee, parts = self.model.calibrated.guarantee, list(_parts(self.model, self.routes))
        checks = []
        for name, rows, alpha, groups in parts:
            rate = guarantee.tolerated(alpha, groups, len(parts))
            judged = self.answered if guarantee.about_answers else torch.ones_like(rows)
            checks.append(self._check(name, rows, judged, torch.ones(len(rows)), rate, len(parts)))
        return checks

    def misses_by_class(self) -> Table:
        labels = self.routes.labels[self.counted]
        counts = zip(
            labels.bincount().tolist(), labels.bincount(self.missed[self.counted].double()).tolist(), strict=True
        )
        return [
            {"name": name, "rows": rows, "missed": int(missed)}
            for name, (rows, missed) in zip(self.model.classes, counts, strict=False)
            if rows
        ]

    def of_neglected_classes(self, classes: Table) -> list[Check]:
        """A guarantee about many classes together can be kept by missing one. Only the alarms are returned."""
        parts, names = self.model.calibrated.guarantee.stated_parts(), self.model.classes
        guaranteed = {names[part.classes[0]] for part in parts if len(part.classes) == 1}
        rate, others = max(_NEGLECTED, self.model.terms.alpha * 1.5), len(names) - len(guaranteed)
        return [
            Check(
                f"cases of {quote(counts['name'])}", counts["rows"], counts["missed"], rate, True, False, promised=False
            )
            for counts in classes
            if counts["name"] not in guaranteed and rate < 1 and alarm(counts["missed"], counts["rows"], rate, others)
        ]

    def of_the_cost_of_errors(self) -> list[Check]:
        """Nothing was guaranteed, so the held-out rows say what is usual."""
        if not (usual_errors := usual(self.model).get("errors")):
            return []
        prices, everyone = self.model.terms.error_prices, torch.ones_like(self.counted)
        self.missed &= self.answered
        stakes = (prices / prices.max())[self.routes.labels]
        check = self._check("cases", everyone, everyone, stakes, tolerated_loss(*usual_errors), 1)
        return [replace(check, price=prices.max().item())]

    def _check(self, name: str, rows: Tensor, judged: Tensor, stakes: Tensor, rate: float, tests: int) -> Check:
        """Of these `rows`, the `judged` ones count. Each row's miss counts for its `stakes`, which are at most 1."""
        rows = rows & self.counted
        cases, missed = int((rows & judged).sum()), stakes[rows & judged & self.missed].sum().item()
        unseen = self.unseen_odds * int((rows & ~self.unfinished).sum())
        most_missed = missed + stakes[rows & self.unfinished].sum().item() + unseen * stakes[rows].mean().nan_to_num()
        most_cases = int((rows & (judged | self.unfinished)).sum()) + unseen
        alarmed = alarm(missed, cases, rate, tests)
        may_have_failed = too_many(float(most_missed), most_cases, rate)
        return Check(name, cases, missed, rate, alarmed, not (alarmed or may_have_failed))


def _parts(model: FittedModel, routes: Routes) -> Iterator[tuple[str, Tensor, float, int]]:
    """Yield each part of the guarantee: its name, its rows, its alpha, and the calibration groups that it rests on."""
    guarantee, forecast, figures = model.calibrated.guarantee, untested_metrics(model).forecast, usual(model)
    for (place, stratum), part in product(enumerate(model.calibrated.strata or [""]), guarantee.stated_parts()):
        name, labels = "answers" if guarantee.about_answers else "cases", torch.tensor(part.classes)
        name += f" of {part.name}" if part.name else ""
        name += f" where {quote(model.layout.strata)} is {quote(stratum)}" if stratum else ""
        if stratum and part.name:
            pairs, counts = figures["stratum_class_groups"]
            groups = int(counts[(pairs[0] == place) & torch.isin(pairs[1], labels)].sum())
        elif stratum:
            groups = int(figures["stratum_groups"][place])
        elif part.name:
            groups = sum(forecast.class_groups[model.classes[label]] for label in part.classes)
        else:
            groups = forecast.calibration_groups
        yield name, (routes.strata == place) & torch.isin(routes.labels, labels), part.alpha, groups


def _unfinished(finished: Tensor) -> Iterator[str]:
    if (~finished).double().mean() > _FEW_UNFINISHED:
        yield (
            f"Cases that lack a measurement that they asked for ({int((~finished).sum()):,}) are not in the cost or "
            "the answers. They are the hard ones, so those figures look better than they are. Finish them, and test "
            "again."
        )


def _selection(routes: Routes, end: Outcome, known: Tensor) -> Iterator[str]:
    """Do the cases with a known outcome differ from the rest in what the model made of them?"""
    if min(known.sum(), (~known).sum()) < _FEWEST_ROWS:
        return
    belief = routes.beliefs_at(end)
    classes, likeliest = belief.likeliest.unique(return_inverse=True)
    counts = torch.stack([likeliest[rows].bincount(minlength=len(classes)) for rows in (known, ~known)])
    common = counts.sum(0) >= 2 * _FEWEST_ROWS
    counts = torch.cat([counts[:, common], counts[:, ~common].sum(1, keepdim=True)], 1)
    chances = {"likeliest class": chi2_contingency(counts[:, counts.sum(0) > 0].numpy()).pvalue}
    for name, values in (("cost", end.cost), ("probability", belief.probabilities.amax(1))):
        chances[name] = ks_2samp(values[known].numpy(), values[~known].numpy(), method="asymp").pvalue
    if differing := " and ".join(name for name, chance in chances.items() if chance < _FALSE_WARNINGS):
        found = f"The cases with a known outcome are no random sample: they differ from the rest in {differing}."
        yield f"{found} The check of the guarantee may mislead. Follow up cases that are drawn at random."


def _drift(model: FittedModel, routes: Routes, end: Outcome, features: Sequence[Tensor]) -> Iterator[str]:
    if not (figures := usual(model)):
        return
    watch = model.drift_watch()
    watch.add(features, routes, end)
    if finding := watch.finding():
        yield f"{finding} Check the units and the source."
    finished = routes.awaiting == NOTHING
    if finished.sum() >= _FEWEST_ROWS:
        before, variance, rows = figures["bill"]
        # The cases that are still under way are the dear ones, and may yet buy everything.
        least, most = end.cost.mean().item(), end.cost.where(finished, model.prices.full).mean().item()
        now = min(max(before, least), most)
        noise = (variance / rows + end.cost.var().item() / len(routes.groups.unique())) ** 0.5
        if abs(now - before) > max(_SIGNIFICANT * noise, _SMALLEST_CHANGE_OF_COST * before):
            yield f"The cost has drifted: {now:,.2f} a case, against {before:,.2f} on the calibration rows."
