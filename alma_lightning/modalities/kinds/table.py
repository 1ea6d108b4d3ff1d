"""Numbers, dates and categories."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import Cases
from alma_lightning.errors import quote, require, require_choice, suggest, warn
from alma_lightning.files.cells import as_text, fold, positions, spellings, text
from alma_lightning.files.columns import CATEGORY, ColumnType, column_type, describe, read_values, results_among_marks
from alma_lightning.files.dates import lone_date
from alma_lightning.files.numbers import lone_number
from alma_lightning.files.parsed import Parsed, ParsedNumbers
from alma_lightning.files.problems import Values, rows_named
from alma_lightning.files.table import Table
from alma_lightning.modalities.doubts import GAP, NO_CATEGORY, UNSEEN, Ranges, seen_range
from alma_lightning.modalities.encoder import Encoder
from alma_lightning.modalities.questions import EMPTY, Question, fit_steps, questions_about
from alma_lightning.modality import Modality

MOST_CATEGORIES = 100
_KNOTS = 64
_PLACES = "site|place|locality|location|station|region|country|county|province|habitat"
# A whole word, in snake or camel case: a parasite is no site.
_A_PLACE = re.compile(rf"((?<![A-Za-z])|(?=[A-Z][a-z]))(?i:({_PLACES})(s|id|name|code)?)(?![a-z]|(?<=[A-Z])[A-Z])")
_YES_AND_NO = [("no", "yes"), ("false", "true"), ("f", "t"), ("n", "y"), ("0", "1")]
_FARTHEST = 10  # standard deviations


@dataclass
class TableOptions:
    encoding: Literal["rank", "standard"]

    def __post_init__(self) -> None:
        require_choice("encoding", self.encoding, ("rank", "standard"))


class TableEncoder(Encoder):
    """A number becomes the normal score of its rank, which no wild value can upset; a category becomes one-hot."""

    Options: ClassVar[type] = TableOptions
    takes_plausible = takes_questions = True
    holds_places = False  # among which NA is Namibia

    @classmethod
    def results_among_marks(cls, cells: pd.DataFrame) -> dict[str, list[str]]:
        return results_among_marks(cells, place=cls.holds_places)

    @classmethod
    def column_types(cls, modality: Modality, table: Table, present: np.ndarray) -> dict[str, ColumnType]:
        table = table if present.all() else table.take(present)
        return {name: CATEGORY if name in modality.categorical else column_type(table, name) for name in table}

    @cached_property
    def types(self) -> dict[str, ColumnType]:
        columns = self.fitted["columns"].items()
        return {
            name: column | {"range": (column["knots"][0], column["knots"][-1])} if "knots" in column else column
            for name, column in columns
        }

    def read(self, table: Table) -> Parsed:
        is_plain = all(_is_plain(kind) and name in table.numbers for name, kind in self.types.items())
        return ParsedNumbers(table, self.types) if is_plain else super().read(table)

    @classmethod
    def typed_columns(cls, table: Table, types: dict[str, ColumnType]) -> dict[str, Values]:
        if all(_is_plain(types[name]) and name in table.numbers for name in table):
            return {}
        return {name: read_values(table, name, types[name]) for name in table if types[name]["kind"] != "category"}

    @classmethod
    def fit_cases(cls, modality: Modality, cases: Cases, rows: Tensor) -> Self:
        cells, types = cases.cells(modality, rows), cases.parsed[modality.name].types
        encoding = modality.kind_options().encoding
        columns = {
            name: fit_categories(column) if types[name] == CATEGORY else _fit_scale(column, types[name], encoding)
            for name, column in cells.items()
        }
        for name, limits in modality.plausible.items():
            numeric = _numeric_column(name, modality, types)
            columns[numeric]["plausible"] = limits
            values = cells[numeric].to_numpy(float)
            if len(rows := cells.index[(values < limits[0]) | (values > limits[1])]):
                remedy = "The model learns from them. Correct them, or list them under the modality's `empty`."
                warn(f"Column {quote(numeric)} has values outside `plausible` in {rows_named(rows)}. {remedy}")
        return cls(modality, {"columns": columns, "width": sum(column["width"] for column in columns.values())})

    def forward(self, cells: pd.DataFrame) -> Tensor:
        return torch.from_numpy(self._features(self._amounts(cells), cells))

    def measure(self, parsed: Parsed, places: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        if not isinstance(parsed, ParsedNumbers):
            return super().measure(parsed, places)
        amounts = parsed.numbers[:, places]
        return self._features(amounts, {}), self._ranges.doubts(amounts)

    def _features(self, amounts: np.ndarray, categories: Any) -> np.ndarray:
        values = dict(zip(self._ranges.names, amounts, strict=True))
        blocks = [
            (_scores(values[name], column) if name in values else one_hot(categories[name], column))[: column["width"]]
            for name, column in self.fitted["columns"].items()
        ]
        return np.ascontiguousarray(np.concatenate(blocks, dtype=np.float32).T)

    @cached_property
    def _ranges(self) -> Ranges:
        return Ranges({name: column for name, column in self.fitted["columns"].items() if column["kind"] != "category"})

    def doubts(self, cells: pd.DataFrame) -> dict[str, np.ndarray]:
        columns, found = self.fitted["columns"], self._ranges.doubts(self._amounts(cells))
        for name, column in columns.items():
            if column["kind"] == "category" and (strange := positions(cells[name], column["names"]) < 0).any():
                filled = _filled(text(cells[name])).to_numpy()
                found[GAP.format(quote(name))] = strange & ~filled & (not column["gaps"])
                found[UNSEEN.format(quote(name))] = strange & filled & (column["whole"] and not self.is_circumstance)
        return found

    def serve_taxa(self) -> None:
        """Categories that are paid for are characters of the specimen, unless their names say otherwise."""
        kinds = {name: column["kind"] for name, column in self.types.items()}
        names_places = all(kind == "date" or _A_PLACE.search(name) for name, kind in kinds.items())
        is_free = self.modality.given or not self.modality.cost
        self.fitted["circumstance"] = "number" not in kinds.values() and (is_free or names_places)

    @property
    def is_circumstance(self) -> bool:
        return self.fitted.get("circumstance", False)

    def tells(self, features: Tensor) -> Tensor:
        return features.any(1) | (not self.is_circumstance)

    def serve_questions(self, cells: pd.DataFrame) -> None:
        for name, column in self.fitted["columns"].items():
            remedy = "Turn them into a number, such as an age, or leave the column out."
            require(column["kind"] != "date", f"A flowchart cannot ask about the dates in {quote(name)}. {remedy}")
            if column["kind"] == "number":
                column.update(fit_steps(cells[name].to_numpy(float)))

    def questions(self) -> list[list[Question]]:
        return [asked for name, column in self.fitted["columns"].items() for asked in questions_about(name, column)]

    def column_of(self, feature: int) -> str:
        return [name for name, fitted in self.fitted["columns"].items() for _ in range(fitted["width"])][feature]

    def watched_features(self) -> Tensor:
        """Dates move on by themselves, and a new site is no drift."""
        is_steady = [
            column["kind"] != "date" for column in self.fitted["columns"].values() for _ in range(column["width"])
        ]
        return (torch.tensor(is_steady) & (not self.is_circumstance)).nonzero()[:, 0]

    def describe_columns(self) -> dict[str, str]:
        return {name: describe(fitted) for name, fitted in self.fitted["columns"].items()}

    def usual_values(self) -> dict[str, dict[str, list[Any]]]:
        found = {}
        for name, column in self.fitted["columns"].items():
            values = column["names"] if column["kind"] == "category" else [f"{knot:g}" for knot in column["knots"]]
            if column["kind"] != "date" and (pair := _yes_and_no(values, column)):
                found[name] = {"choices": pair}
            elif column["kind"] == "category":
                is_closed = column["whole"] and len(values) > 1 and not self.is_circumstance
                found[name] = {"choices" if is_closed else "suggestions": values}
            elif column["kind"] == "number" and np.isfinite(column["seen"]).all():
                found[name] = {"range": column["seen"]}
        return found

    def received(self, column: str, cell: Any, store: Callable[[bytes, str], str]) -> Any:
        column_type = self.types[column]
        if column_type["kind"] == "number":
            return lone_number(cell, column_type.get("unit", ""), column_type.get("range"))
        if column_type["kind"] == "date":
            return lone_date(str(cell), column_type["day_first"])
        written, names = as_text(cell), column_type.get("names", [])
        return written if written in names else next((name for name in names if fold(name) == fold(written)), written)

    def _amounts(self, cells: pd.DataFrame) -> np.ndarray:
        """The values (columns, cases) of the columns of numbers or dates."""
        names = self._ranges.names
        return (cells if cells.columns.tolist() == names else cells[names]).to_numpy(np.float64).T


def _is_plain(column: ColumnType) -> bool:
    """Does a number in such a column stand for itself?"""
    return column["kind"] == "number" and column.get("unit") != "%"


def _yes_and_no(values: list[str], fitted: dict[str, Any]) -> list[str] | None:
    """Both answers of a column that takes them, though training may hardly have seen one."""
    if fitted["kind"] == "number":
        return values if values == ["0", "1"] and not fitted.get("unit") else None
    spelt = [list(map(case, pair)) for pair in _YES_AND_NO for case in (str.lower, str.upper, str.title)]
    is_binary = len(values) == 1 or (len(values) == 2 and fitted["whole"])
    return next((pair for pair in spelt if is_binary and set(values) <= set(pair)), None)


def _numeric_column(name: str, modality: Modality, types: dict[str, ColumnType]) -> str:
    numeric = [column for column in modality.columns if types[column]["kind"] == "number"]
    (place,) = positions(pd.Series([name]), numeric)
    found = f"`plausible` names {quote(name)}, which is no column of numbers in modality {quote(modality.name)}."
    require(place >= 0, found + suggest(name, numeric))
    return numeric[place]


def fit_categories(column: pd.Series) -> dict[str, Any]:
    names = text(column)
    names = names[_filled(names)]
    counts = names.value_counts().groupby(spellings(names)).sum().sort_values(ascending=False, kind="stable")
    kept = counts[counts > 1].head(MOST_CATEGORIES)
    if kept.sum() < len(names) / 2:
        warn(f"Column {quote(column.name)} looks like ids or free text. Only its {len(kept)} commonest values count.")
    return {
        "kind": "category",
        "names": sorted(kept.index),
        "width": max(len(kept), 1),
        "whole": len(kept) == len(counts),
        "gaps": len(names) < len(column),
    }


def one_hot(column: pd.Series, fitted: dict[str, Any]) -> np.ndarray:
    """(width, cases). An empty cell and an unseen category are all zeros."""
    return positions(column, fitted["names"]) == np.arange(fitted["width"])[:, None]


def _filled(names: pd.Series) -> pd.Series:
    return ~names.str.lower().isin(NO_CATEGORY)


def _fit_scale(column: pd.Series, kind: ColumnType, encoding: str) -> dict[str, Any]:
    """A piecewise linear map from values to scores."""
    from scipy.special import ndtri  # slow to import, and predicting does without

    values = column.to_numpy(float)
    known = np.sort(values[~np.isnan(values)])
    if not len(known) or known[0] == known[-1]:
        knots, scores = np.zeros(1), np.zeros(1)
    elif encoding == "standard":
        scores = np.array([-_FARTHEST, _FARTHEST])
        low, high = np.quantile(known, [0.05, 0.95], method="nearest")
        tame = known[np.abs(known - np.median(known)) <= 20 * (high - low)] if high > low else known
        knots = tame.mean() + scores * tame.std()
    else:
        shares = torch.special.ndtr(torch.linspace(-4, 4, _KNOTS, dtype=torch.float64)).numpy()
        knots = np.unique([known[0], *np.quantile(known, shares, method="nearest"), known[-1]])
        scores = ndtri((known.searchsorted(knots, "left") + known.searchsorted(knots, "right")) / (2 * len(known)))
    gaps = len(known) < len(values)
    scale = {"knots": knots.tolist(), "scores": scores.tolist(), "width": 1 + (gaps and encoding == "rank")}
    seen, bounds = seen_range(known), kind.get("bounds", ())
    if seen[0] in bounds:  # all that is less lies within that limit
        seen[0] = min(seen[0], 0)
    if len(exact := np.unique(known[~np.isin(known, bounds)])) > 1:
        scale["middle"] = np.quantile(exact, [0.2, 0.8]).tolist()
    return kind | scale | {"seen": seen, "gaps": gaps}


def _scores(values: np.ndarray, fitted: dict[str, Any]) -> np.ndarray:
    """(2, cases) The scores, and which cells are empty."""
    if "cuts" in fitted:
        scores = np.take(fitted["steps"], np.searchsorted(fitted["cuts"], values))
    else:
        scores = np.interp(values, fitted["knots"], fitted["scores"])
    scores[missing := np.isnan(values)] = EMPTY
    return np.array([scores, missing], np.float32)
