"""A table's cells in SQL that SQLite, DuckDB and PostgreSQL all read alike, and as the table's encoder does."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from alma_lightning.cases import Layout
from alma_lightning.files.cells import FAILED, NO_VALUE, PENDING, fold
from alma_lightning.modalities import Encoder
from alma_lightning.modalities.doubts import NO_CATEGORY, usual_limits
from alma_lightning.modalities.questions import Question

NEVER = "1 = 0"
_AS_STORED = {"true": ["1"], "false": ["0"]}  # SQLite has no booleans


def literal(text: str) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def number(value: float) -> str:
    """DuckDB reads a long decimal inexactly, unless it has an exponent."""
    spelled = repr(float(value)).removesuffix(".0")
    return f"{spelled}e0" if len(spelled) > 15 and "e" not in spelled else spelled


def column(name: str) -> str:
    """With its table's name. SQLite would take a lone name that it does not know for text."""
    return 'cases."' + str(name).replace('"', '""') + '"'


def any_of(conditions: Iterable[str]) -> str:
    conditions = [condition for condition in conditions if condition != NEVER]
    return f"({' OR '.join(conditions)})" if len(conditions) > 1 else "".join(conditions) or NEVER


def text_in(name: str) -> str:
    return f"COALESCE(TRIM(CAST({column(name)} AS TEXT)), '')"


def among(text: str, names: Iterable[str]) -> str:
    """In any letter case. A whole number may be stored with a decimal place."""
    spellings = [[name, *[f"{name}.0"] * name.removeprefix("-").isdigit()] for name in names]
    listed = [
        literal(form) if form == form.lower() else f"LOWER({literal(form)})" for forms in spellings for form in forms
    ]
    return f"LOWER({text}) IN ({', '.join(listed)})" if listed else NEVER


def is_category(text: str, name: str, names: list[str]) -> str:
    """Of names that differ only in letter case, the first takes the spellings that none of them has."""
    first, *others = (other for other in names if fold(other) == fold(name))
    if name != first:
        return f"{text} = {literal(name)}"
    found = among(text, [name, *_AS_STORED.get(name.lower(), [])])
    return f"({found} AND {text} NOT IN ({', '.join(map(literal, others))}))" if others else found


class Cells:
    """Conditions on one modality's columns."""

    def __init__(self, encoder: Encoder, layout: Layout) -> None:
        self._columns: dict[str, Any] = encoder.fitted["columns"]
        self._results: dict[str, list[str]] = encoder.fitted["results"]
        self._marks = {name: layout.empty + (layout.empty_in or {}).get(name, []) for name in self._columns}

    def says_yes(self, question: Question, if_empty: bool) -> str:
        cell = self._cell(question.column)
        if question.relation == "is":
            return is_category(cell, question.value, self._columns[question.column]["names"])
        above = f"{cell} > {number(question.value)}" if question.relation == "above" else NEVER
        return any_of([above, *[f"{cell} IS NULL"] * (if_empty or question.relation == "empty")])

    def failed(self) -> str:
        return any_of(self._says(name, [FAILED]) for name in self._columns if self._is_text(name))

    def unmeasured(self) -> str:
        empty = [
            self._says(name, NO_VALUE) if self._is_text(name) else f"{self._cell(name)} IS NULL"
            for name in self._columns
        ]
        pending = [self._says(name, [PENDING]) for name in self._columns if self._is_text(name)]
        return any_of([" AND ".join(empty), *pending])

    def doubted(self) -> str:
        """A cell is unlike any in training."""
        return any_of(
            self._strange_text(name) if self._is_text(name) else self._strange_number(name) for name in self._columns
        )

    def _is_text(self, name: str) -> bool:
        return self._columns[name]["kind"] == "category"

    def _cell(self, name: str) -> str:
        """Empty where it holds one of the user's own marks."""
        if self._is_text(name):
            text, marks = text_in(name), self._marks[name]
            return f"(CASE WHEN {among(text, marks)} THEN '' ELSE {text} END)" if marks else text
        cell = column(name)
        for mark in self._marks[name]:
            with suppress(ValueError):
                cell = f"NULLIF({cell}, {number(float(mark))})" if math.isfinite(float(mark)) else cell
        return cell

    def _says(self, name: str, marks: Iterable[str]) -> str:
        return among(self._cell(name), [mark for mark in marks if mark not in self._results.get(name, [])])

    def _strange_text(self, name: str) -> str:
        fitted, cell = self._columns[name], self._cell(name)
        stored = [form for category in fitted["names"] for form in _AS_STORED.get(category.lower(), [])]
        if fitted["whole"]:
            return f"NOT {among(cell, [*fitted['names'], *stored, *sorted(NO_CATEGORY) * fitted['gaps']])}"
        return NEVER if fitted["gaps"] else among(cell, sorted(NO_CATEGORY))

    def _strange_number(self, name: str) -> str:
        fitted, cell = self._columns[name], self._cell(name)
        least, greatest = fitted.get("plausible", (-math.inf, math.inf))
        floor, ceiling = (limit.item() for limit in usual_limits(np.array([fitted["seen"]])))
        limits = {"<": max(least, floor), ">": min(greatest, ceiling)}
        outside = [f"{cell} {sign} {number(limit)}" for sign, limit in limits.items() if math.isfinite(limit)]
        return any_of(outside + [f"{cell} IS NULL"] * (not fitted["gaps"]))
