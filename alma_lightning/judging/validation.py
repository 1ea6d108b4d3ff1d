"""What many fits have in common. One fit's figures rest on one split, and may be luck."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import fmean
from typing import NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from alma_lightning.judging.metrics import Interval, Metrics, PlanCost, Savings, Table, Totals


class Fit(NamedTuple):
    """One part of a validation. Where it could not be fitted or tested, `refusal` says why."""

    name: str
    metrics: Metrics | None
    refusal: str = ""


@dataclass
class Figure:
    """A mean over fits, with its 95% interval."""

    mean: float
    interval: Interval


@dataclass
class Part:
    name: str
    refusal: str = ""
    test: Totals = field(default_factory=Totals)
    misses: Table = field(default_factory=list)
    falls_short: bool = False
    saved: float | None = None  # against that fit's best baseline
    panel: list[str] = field(default_factory=list)  # that baseline's modalities
    claimed: bool = False

    @classmethod
    def of(cls, fit: Fit) -> Self:
        if not (metrics := fit.metrics):
            return cls(fit.name, fit.refusal)
        part = cls(
            fit.name,
            "",
            metrics.test,
            _misses(_by_name([metrics.classes])),
            metrics.guarantee.promises and metrics.falls_short,
        )
        if metrics.savings:
            best = metrics.savings.against_the_best()
            part.saved, part.panel, part.claimed = best.saved, best.modalities, metrics.savings.claimed
        return part


@dataclass
class Validation:
    job: str  # as `Metrics.job`
    design: str  # in words: how the fits differ
    fits: int  # that were tested
    figures: dict[str, Figure]  # the `coverage`, `answered`, `error_among_answered` and `mean_cost`
    classes: dict[str, Figure]  # each one's coverage
    sensitivity: dict[str, Figure]  # the share of each class's cases that get it as their answer
    misses: Table  # each class's `name`, and its `rows` and `missed` in all fits together
    guaranteed: dict[str, Figure]  # the coverage of each class or pool that has a guarantee of its own
    excess_errors: dict[str, float]  # the means of `Metrics.excess_errors`
    falls_short: bool
    savings: Savings | None
    parts: list[Part]

    @classmethod
    def of(cls, design: str, fits: list[Fit]) -> Self:
        """At least one of the fits has metrics."""
        runs = [fit.metrics for fit in fits if fit.metrics]
        first, tests, pool = runs[0], [run.test for run in runs], _Pool(runs)
        figures = {name: pool.share(tests, name) for name in ("coverage", "answered", "error_among_answered")}
        figures["mean_cost"] = pool.figure([test.mean_cost for test in tests], least=0)
        classes, parts = _by_name(run.classes for run in runs), _by_name(run.parts for run in runs)
        covered, found, guaranteed = (
            {name: pool.share(of_fits, figure) for name, of_fits in tested.items()}
            for tested, figure in ((classes, "coverage"), (classes, "found"), (parts, "coverage"))
        )
        alphas = {name: float(np.mean([totals.alpha for totals in of_fits])) for name, of_fits in parts.items()}
        short = first.guarantee.promises and _falls_short(runs, figures, guaranteed, alphas)
        judged = covered, found, _misses(classes), guaranteed, pool.excess_errors(), short
        return cls(first.job, design, len(runs), figures, *judged, pool.savings(), list(map(Part.of, fits)))


def _by_name(of_fits: Iterable[list[Totals]]) -> dict[str, list[Totals]]:
    """Those that have test rows."""
    found: dict[str, list[Totals]] = {}
    for totals in filter(lambda tested: tested.rows, chain(*of_fits)):
        found.setdefault(totals.name, []).append(totals)
    return found


def _misses(classes: dict[str, list[Totals]]) -> Table:
    return [
        {
            "name": name,
            "rows": sum(totals.rows for totals in of_fits),
            "missed": sum(totals.missed for totals in of_fits),
        }
        for name, of_fits in classes.items()
    ]


def steady_interval(values: list[float], test_to_training: float, least_variance: float = 0) -> Interval:
    """Student's, widened for fits that share their rows (Nadeau and Bengio, 2003). One fit gives none."""
    if len(values) < 2:
        return []
    variance = max(float(np.var(values, ddof=1)), least_variance) * (1 / len(values) + test_to_training)
    half = stdtrit(len(values) - 1, 0.975) * variance**0.5
    return [float(np.mean(values) - half), float(np.mean(values) + half)]


class _Pool:
    def __init__(self, runs: list[Metrics]) -> None:
        self.runs, self.test_rows = runs, sum(run.test.rows for run in runs)
        self.rows = sum(run.data["rows"] - run.data["splits"]["unused"] for run in runs)

    def interval(self, values: list[float], judged_rows: int, least_variance: float = 0) -> Interval:
        return steady_interval(values, judged_rows / (self.rows - judged_rows), least_variance)

    def figure(self, values: list[float], least: float, most: float = np.inf, least_variance: float = 0) -> Figure:
        interval = self.interval(values, self.test_rows, least_variance)
        return Figure(float(np.mean(values)), np.clip(interval, least, most).tolist())

    def share(self, tests: list[Totals], name: str) -> Figure:
        """A few fits may agree by chance, so a share varies at least as the number of its rows implies."""
        values, groups = (
            [(vars(test) | test.diagnostics)[name] for test in tests],
            np.mean([test.groups for test in tests]),
        )
        smoothed = (np.mean(values) * groups * len(tests) + 1) / (groups * len(tests) + 2)
        return self.figure(values, 0, 1, least_variance=float(smoothed * (1 - smoothed) / groups))

    def excess_errors(self) -> dict[str, float]:
        of_fits = [run.excess_errors for run in self.runs]
        return {name: fmean(fit[name] for fit in of_fits if name in fit) for name in dict.fromkeys(chain(*of_fits))}

    def savings(self) -> Savings | None:
        """Against each baseline that every fit had."""
        verdicts = [run.savings for run in self.runs if run.savings]
        if len(verdicts) < len(self.runs):
            return None
        if len(verdicts) == 1:
            return verdicts[0]
        rows = sum(verdict.rows for verdict in verdicts)

        def means(fits: list[dict[str, PlanCost]]) -> dict[str, PlanCost]:
            shared = [name for name in fits[0] if all(name in plans for plans in fits)]
            return {name: self._mean_plan([plans[name] for plans in fits], rows) for name in shared}

        baselines, stepwise = (
            means([verdict.baselines for verdict in verdicts]),
            means([verdict.stepwise for verdict in verdicts]),
        )
        cascade = self._mean_plan([verdict.cascade for verdict in verdicts], rows)
        spent = verdicts[0].spent and float(np.mean([verdict.spent or 0 for verdict in verdicts]))
        return replace(verdicts[0], cascade=cascade, baselines=baselines, stepwise=stepwise, rows=rows, spent=spent)

    def _mean_plan(self, plans: list[PlanCost], rows: int) -> PlanCost:
        """It has a plan's name only if every fit had that plan."""
        first = plans[0]
        kind = first.kind if all(plan.kind == first.kind for plan in plans) else "mixed"
        modalities = first.modalities if all(plan.modalities == first.modalities for plan in plans) else []
        amounts = np.mean([[plan.mean_cost, plan.answered, plan.wrong, plan.total, plan.saved] for plan in plans], 0)
        mean_cost, answered, wrong, total, saved = amounts.tolist()
        interval = self.interval([plan.saved for plan in plans], rows)
        return PlanCost(kind, modalities, mean_cost, answered, wrong, total, saved, interval, first.has_own_model)


def _falls_short(
    runs: list[Metrics], figures: dict[str, Figure], parts: dict[str, Figure], alphas: dict[str, float]
) -> bool:
    if len(runs) == 1:
        return runs[0].falls_short
    alpha = float(np.mean([run.terms.alpha for run in runs]))  # under a budget, each fit has its own
    if runs[0].guarantee.about_answers:
        return figures["error_among_answered"].interval[0] > alpha
    promised = parts or {"": figures["coverage"]}
    # Among many classes one would fall short by chance, so they share the level.
    widening = stdtrit(len(runs) - 1, 1 - 0.05 / max(len(promised), 2)) / stdtrit(len(runs) - 1, 0.975)
    return any(
        coverage.mean + widening * (coverage.interval[1] - coverage.mean) < 1 - alphas.get(name, alpha)
        for name, coverage in promised.items()
        if coverage.interval and coverage.interval[1] < 1
    )
