"""What a run finds, as the summary and the pages read it and as metrics.json keeps it. A share of no rows is NaN."""

from dataclasses import asdict, dataclass, field, replace
from math import nan
from typing import Any, Literal

from alma_lightning.conformal.monitoring import beyond_luck
from alma_lightning.errors import quote
from alma_lightning.guarantees import Guarantee
from alma_lightning.policy import Terms
from alma_lightning.seeds import digest

Interval = list[float]  # its two ends, or none where there are no rows
Table = list[dict[str, Any]]  # rows that a page only prints
_ROUNDING = 1e-9
_MOST_CLASSES_TO_PROTECT, _MOSTLY_MISSED = 100, 0.5  # among more, some test badly by chance
_OPTIONAL = ("monitor", "strata", "ranks", "unseen")


@dataclass
class Totals:
    """How some test rows ended: all of them, a stratum's or a class's."""

    name: str = ""
    rows: int = 0
    groups: int = 0
    missed: int = 0  # the rows whose final set lacks their class
    coverage: float = nan
    coverage_interval: Interval = field(default_factory=list)
    answered: float = nan
    wrong: int = 0
    error_among_answered: float = nan
    error_interval: Interval = field(default_factory=list)
    mean_cost: float = nan
    unanswered_set_size: float = nan
    full_cost: float = nan  # of all the test rows alone, as is `novel`
    novel: float = nan
    alpha: float = nan  # of a part of the guarantee
    diagnostics: dict[str, Any] = field(default_factory=dict)  # of a class: sensitivity and the like, with intervals


@dataclass
class Stage:
    """Shares are of all test rows. Accuracy and recall show the stage on every row that has it."""

    name: str
    cost: float
    accuracy: float = nan
    reached: float = nan
    answered: float = nan
    wrong: int = 0
    recall: dict[str, float | None] = field(default_factory=dict)
    worth: dict[str, float | None] | None = None  # the accuracy `alone`, and what is `lost` without it


@dataclass
class PlanCost:
    """What one plan costs a case, and what the cascade has `saved` against it."""

    kind: str  # of baseline; for the cascade, of policy
    modalities: list[str]  # none in a mean over fits that chose different ones
    mean_cost: float
    answered: float
    wrong: float
    total: float  # with all that the user has priced
    saved: float
    interval: Interval
    has_own_model: bool = False


@dataclass
class Savings:
    cascade: PlanCost
    baselines: dict[str, PlanCost]
    abstention_cost: float
    priced: bool  # is that the user's own price? If not, it ranks the baselines and is in no total
    rows: int
    spent: float | None = None  # by the lab, on all that was ordered
    unlimited: PlanCost | None = None  # the cascade that there would be without `max_requests`
    stepwise: dict[str, PlanCost] = field(default_factory=dict)  # the baselines that are no panel

    def ranked(self) -> list[PlanCost]:
        """The baselines, best first."""
        unpriced = 0 if self.priced else self.abstention_cost
        return sorted(
            self.baselines.values(), key=lambda plan: (plan.total + unpriced * (1 - plan.answered), plan.wrong)
        )

    def against_the_best(self) -> PlanCost:
        """Which baseline is truly the best is uncertain, so the interval reaches as low as any that may be."""
        best = self.ranked()[0]
        alike = [plan for plan in self.baselines.values() if self.priced or plan.answered >= best.answered]
        return replace(best, interval=[min(plan.interval[end] for plan in alike) for end in (0, 1)])

    @property
    def claimed(self) -> bool:
        """Is there a saving, whatever a referral may cost where the user has not said?"""
        best = self.against_the_best()
        answers_enough = self.priced or self.cascade.answered >= best.answered
        return self.cascade.kind != "panel" and best.interval[0] > _ROUNDING and answers_enough

    def break_even(self, baseline: PlanCost) -> float | None:
        """The price of a referral at which the cascade and this baseline cost the same, if there is one."""
        fewer_answers = baseline.answered - self.cascade.answered
        return baseline.saved / fewer_answers if not self.priced and baseline.saved * fewer_answers > 0 else None


@dataclass
class Check:
    """One part of the guarantee, on later cases."""

    name: str
    cases: int
    missed: float  # where errors are priced, in units of the dearest
    tolerated: float
    alarm: bool
    holds: bool  # even with the unfinished cases counted as missed
    price: float | None = None  # of the dearest error
    promised: bool = True  # or is it a class with no guarantee of its own, of which most are missed?


@dataclass
class Monitor:
    cases: int
    known: int
    unfinished: int
    failed: int
    tests: list[Check]
    alarm: bool
    status: Literal["holds", "alarm", "unknown"]
    warnings: list[str]
    classes: Table = field(default_factory=list)  # each one's `name`, `rows` with an outcome, and `missed`


@dataclass
class Forecast:
    """What can be said without test rows."""

    calibration_rows: dict[str, int]  # of each class
    class_groups: dict[str, int]
    calibration_groups: int
    validation_rows: int
    frontier: Table  # the `error`, `worst_class`'s error, `answered` and `mean_cost` at each `alpha`
    expected: dict[str, float] | None  # the same, under the thresholds in use
    new_taxa: dict[str, Any] | None = None  # `alpha_new` as it is kept, what it rests on, and the same without it


@dataclass
class Metrics:
    terms: Terms
    guarantee: Guarantee
    forecast: Forecast
    order: str
    chosen: dict[str, Any]  # the kind of `policy`, its `modalities`, and the kind of `predictor`
    strata_column: str | None
    stages: list[Stage]
    class_count: int
    model: str  # its fingerprint
    within_orders: bool
    cross: bool
    settling: list[str]  # the modalities whose answers may serve as labels
    test: Totals = field(default_factory=Totals)
    classes: list[Totals] = field(default_factory=list)
    parts: list[Totals] = field(default_factory=list)  # the classes and pools that each have a guarantee
    subgroups: Table = field(default_factory=list)  # that fall clearly short
    strata: list[Totals] | None = None
    savings: Savings | None = None
    monitor: Monitor | None = None
    ranks: Table | None = None
    routes: Table | None = None
    requests: list[float] = field(default_factory=list)  # the shares of the cases that made none, one, and so on
    first_bought: list[str] = field(default_factory=list)  # by every case, in that order
    planned: list[str] = field(default_factory=list)  # the modalities that some held-out case asks for
    scatter: list[list[float]] = field(default_factory=list)  # AU, EU, and whether the likeliest class is right
    charts: Table = field(default_factory=list)
    confused: Table | None = None
    calibration: dict[str, Any] | None = None  # of the probabilities
    unseen: dict[str, int] | None = None  # what became of the cases of classes that the model lacks
    # The rest is what the job knows.
    rounds: Table = field(default_factory=list)
    stopped: str = ""
    device: str | None = None
    checkpoint: str | None = None
    notes: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # the fit's notes, which hold for as long as the model does
    trained_on: str = ""  # a digest of the table and of the settings that need retraining
    kept_rows: str = ""  # why the checkpoint holds training rows, if it does
    columns: dict[str, str] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)

    @property
    def neglected(self) -> list[Totals]:
        """The classes with no guarantee of their own that fall short of alpha beyond test noise, the worst first."""
        is_many = self.class_count > _MOST_CLASSES_TO_PROTECT
        guaranteed = {part.name for part in self.parts}
        tested = [totals for totals in self.classes if totals.rows and quote(totals.name) not in guaranteed]
        poor = [totals for totals in tested if totals.coverage_interval[1] < 1 - self.terms.alpha_of(totals.name)]
        poor = [totals for totals in poor if not is_many or totals.coverage_interval[1] < _MOSTLY_MISSED]
        return sorted(poor, key=lambda totals: totals.coverage)

    @property
    def excess_errors(self) -> dict[str, float]:
        """The test rows' error less its alpha, for each part of the guarantee that they show."""
        if self.guarantee.about_answers:
            return {"": self.test.error_among_answered - self.terms.alpha} if self.test.answered else {}
        if self.guarantee.by_class:
            return {part.name: 1 - part.coverage - part.alpha for part in self.parts if part.rows}
        return {"": 1 - self.test.coverage - self.terms.alpha}

    @property
    def falls_short(self) -> bool:
        """Do the test rows speak against the guarantee? Of sound fits, at most one in twenty is said to."""
        wholes, forecast = [totals for totals in (self.test, *(self.strata or [])) if totals.rows], self.forecast
        if self.guarantee.about_answers:
            return any(totals.error_interval and totals.error_interval[0] > self.terms.alpha for totals in wholes)
        stated = self.guarantee.stated_parts()
        loosest = max((part.alpha for part in stated), default=0)
        # A stratum has about the same share of the calibration rows as of the test rows.
        checks = [
            (totals, loosest, forecast.calibration_groups * totals.groups // self.test.groups) for totals in wholes
        ]
        for totals, part in zip(self.parts, stated, strict=False):  # there are none unless it holds by class
            groups = sum(forecast.class_groups[self.terms.classes[label]] for label in part.classes)
            checks += [(totals, part.alpha, groups)] * bool(totals.rows)
        return bool(stated) and any(
            beyond_luck(round((1 - totals.coverage) * totals.groups), totals.groups, alpha, groups, len(checks))
            for totals, alpha, groups in checks
        )

    @property
    def job(self) -> str:
        """A short name that fits of one table under the same settings share, whatever their seed."""
        terms = self.terms.describe() | ({"alpha": None} if self.terms.mean_cost else {})
        prices = sorted(
            (modality["name"], modality["cost"], modality["fees"], modality["after"])
            for modality in self.data["modalities"]
        )
        return digest((self.trained_on, terms, prices, self.strata_column), 6)

    def as_json(self) -> dict[str, Any]:
        """The content of metrics.json. A part that does not apply is left out."""
        plain: dict[str, Any] = {"terms": None, "guarantee": self.guarantee.statement()}
        parts = asdict(replace(self, **plain), dict_factory=json_object)
        parts = {name: part for name, part in parts.items() if part is not None or name not in _OPTIONAL}
        return parts.pop("forecast") | parts | {"terms": self.terms.describe()}


def json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    figures = dict(pairs)
    figures |= figures.pop("diagnostics", {})
    undefined = [
        name for name, figure in figures.items() if figure != figure or (name.endswith("interval") and not figure)
    ]
    return figures | dict.fromkeys(undefined)
