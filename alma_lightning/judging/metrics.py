"""What a run finds, as the summary and the pages read it and as metrics.json keeps it. A share of no rows is NaN."""

from dataclasses import asdict, dataclass, field, replace
from math import nan
from typing import Any, Literal

from alma_lightning.guarantees import Guarantee, guarantee_for
from alma_lightning.policy import Terms

Interval = list[float]  # its two ends, or none where there are no rows
Table = list[dict[str, Any]]  # rows that a page only prints
_OPTIONAL = ("monitor", "strata", "ranks", "unseen")


@dataclass
class Totals:
    """How some test rows ended: all of them, a stratum's or a class's."""

    name: str = ""
    rows: int = 0
    groups: int = 0
    coverage: float = nan
    coverage_interval: Interval = field(default_factory=list)
    answered: float = nan
    wrong: int = 0
    error_among_answered: float = 0.0
    error_interval: Interval = field(default_factory=list)
    mean_cost: float = nan
    unanswered_set_size: float = nan
    full_cost: float = nan  # of all the test rows alone, as is `novel`
    novel: float = nan
    diagnostics: dict[str, Any] = field(default_factory=dict)  # of a class: sensitivity and the like, with intervals


@dataclass
class Stage:
    """Shares are of all test rows. Accuracy, recall and the scatter show the stage on every row that has it."""

    name: str
    cost: float
    accuracy: float = nan
    reached: float = nan
    answered: float = nan
    wrong: int = 0
    recall: dict[str, float | None] = field(default_factory=dict)
    scatter: list[list[float]] = field(default_factory=list)  # AU, EU, and whether the likeliest class is right
    worth: dict[str, float | None] | None = None  # the accuracy `alone`, and what is `lost` without it


@dataclass
class Bill:
    """What one plan costs on the test rows. A rival's also has what the cascade has `saved` against it."""

    mean_cost: float
    answered: float
    wrong: float
    total: float
    modalities: list[str]
    saved: float
    interval: Interval


@dataclass
class Savings:
    cascade: Bill
    rivals: dict[str, Bill]
    abstention_cost: float


@dataclass
class Check:
    """One part of the promise, on later cases."""

    name: str
    cases: int
    missed: float  # where errors are priced, in units of the dearest
    tolerated: float
    alarm: bool
    holds: bool  # even with the unfinished cases counted as missed
    price: float | None = None  # of the dearest error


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


@dataclass
class Forecast:
    """What can be said without test rows."""

    calibration_rows: dict[str, int]  # of each class
    class_groups: dict[str, int]
    calibration_groups: int
    validation_rows: int
    frontier: Table  # the `error`, `answered` and `mean_cost` at each `alpha`
    expected: dict[str, float] | None  # the same, under the thresholds in use


@dataclass
class Metrics:
    terms: Terms
    forecast: Forecast
    order: str
    chosen: dict[str, Any]  # the kind of `policy`, its `modalities`, and the kind of `predictor`
    strata_column: str | None
    stages: list[Stage]
    class_count: int
    model: str  # its fingerprint
    test: Totals = field(default_factory=Totals)
    classes: list[Totals] = field(default_factory=list)
    strata: list[Totals] | None = None
    savings: Savings | None = None
    monitor: Monitor | None = None
    ranks: Table | None = None
    routes: Table | None = None
    traces: Table | None = None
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
    columns: dict[str, str] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)

    @property
    def guarantee(self) -> Guarantee:
        return guarantee_for(self.terms)

    def as_json(self) -> dict[str, Any]:
        """The content of metrics.json. A part that does not apply is left out."""
        parts = asdict(replace(self, terms=replace(self.terms, classes=())), dict_factory=_json_object)
        parts = {name: part for name, part in parts.items() if part is not None or name not in _OPTIONAL}
        return parts.pop("forecast") | parts | {"terms": self.terms.describe()}


def _json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    figures = dict(pairs)
    figures |= figures.pop("diagnostics", {})
    undefined = [name for name, own in figures.items() if own != own or (name.endswith("interval") and not own)]
    return figures | dict.fromkeys(undefined)
