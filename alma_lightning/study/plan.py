"""What a study is, and the cells into which it falls."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from alma_lightning.cascade import Cascade
from alma_lightning.errors import InputError, quote, require, require_positive
from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.names import find, name_of
from alma_lightning.seeds import digest

_STACKED_ROWS = 20_000  # repeats train together while their tables have this many rows between them


@dataclass
class Method:
    """An estimator with a measure.

    Args:
        name: What the tables and figures call it.
        estimator: The estimator's name.
        settings: The estimator's arguments.
        measure: How to split uncertainty, unless the estimator brings its own.
    """

    name: str
    estimator: str
    settings: dict[str, Any] = field(default_factory=dict)
    measure: Literal["entropy", "variance", "credal"] = "entropy"

    def create(self) -> Estimator:
        try:
            return find(self.estimator)(**self.settings)
        except TypeError as error:
            raise InputError(f"Method {quote(self.name)} has a bad setting: {error}.") from error


class Cell(NamedTuple):
    """The unit of work. Methods that differ only in their measure share one training."""

    methods: list[Method]
    size: int
    repeats: range
    key: str  # changes with everything that the results depend on

    def __str__(self) -> str:
        return f"{self.methods[0].name}, {self.size:,} labels, repeats {self.repeats[0]} to {self.repeats[-1]}"


class Study:
    """The grid.

    Args:
        methods: Each with a name and an estimator, and perhaps settings and a measure.
        sizes: Numbers of training labels.
        repeats: How many random splits.
        alpha: The error that the sets allow.
    """

    def __init__(self, methods: list[Method], sizes: list[int], repeats: int = 1, alpha: float = 0.05) -> None:
        require(methods and sizes, "A study needs at least one method and one size.")
        require(len({method.name for method in methods}) == len(methods), "Two methods share a name. Rename one.")
        require_positive(repeats=repeats, sizes=min(sizes))
        self.methods, self.sizes, self.repeats, self.alpha = methods, sorted(set(sizes)), repeats, alpha
        for method in methods:
            estimator = self.cascade(method).plan.templates[0]
            fewest = getattr(estimator, "neighbours", 1)
            require(fewest <= min(sizes), f"Method {quote(method.name)} needs sizes of {fewest} or more.")

    def cascade(self, method: Method) -> Cascade:
        return Cascade(self.alpha, "stage", method.create(), method.measure)

    def cells(self, rows: int, source: object) -> list[Cell]:
        trainings: dict[str, list[Method]] = {}
        for method in self.methods:
            estimator = method.create()
            training = repr((name_of(type(estimator)), sorted(estimator.settings.items())))
            trainings.setdefault(training, []).append(method)
        step = max(_STACKED_ROWS // rows, 1)
        blocks = [range(first, min(first + step, self.repeats)) for first in range(0, self.repeats, step)]
        grid = [(methods, size, block) for methods in trainings.values() for size in self.sizes for block in blocks]
        keys = [digest((cell, self.alpha, source), 10) for cell in grid]
        return [Cell(*cell, key) for cell, key in zip(grid, keys, strict=True)]
