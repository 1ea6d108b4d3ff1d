"""All of a file's problems in one message, so that the user mends it once."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from alma_lightning.errors import InputError, quote
from alma_lightning.files.cells import text

_MOST_PROBLEMS = 10
_MOST_VALUES = 8


class BadCells(NamedTuple):
    """The cells of one column that share a problem."""

    column: str
    rows: list[Hashable]
    values: list[object]  # distinct
    problem: str  # said of the first value, with its remedy

    def describe(self, case: str = "", kind: str = "column") -> str:
        said = f"row {self.rows[0]}{case}, {kind} {quote(self.column)}: {quote(self.values[0])} {self.problem}"
        if len(self.rows) == 1:
            return said
        others = ", ".join(map(quote, self.values[1:_MOST_VALUES])) + ("..." if self.values[_MOST_VALUES:] else "")
        count = "1 more cell" if len(self.rows) == 2 else f"{len(self.rows) - 1:,} more cells"
        return f"{said} The same goes for {count}, from row {self.rows[1]}{f', with {others}' if others else ''}."


class CellError(InputError):
    """Bad cells. `Table.naming_cases` adds the file and the case."""

    def __init__(self, column: pd.Series, bad: np.ndarray, problem: str) -> None:
        cells = text(column[bad]) if column.dtype == object else column[bad]
        self.found = [BadCells(str(column.name), list(cells.index), list(cells.drop_duplicates()), problem)]
        super().__init__()

    def __str__(self) -> str:
        return joined([bad_cells.describe() for bad_cells in self.found])


class Problems:
    """Within its `with` block, what each `noting` block raises is kept, and all of it is raised at the end."""

    def __init__(self) -> None:
        self.errors: list[InputError] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind or not self.errors:
            return
        first, *others = self.errors
        if isinstance(first, CellError) and all(isinstance(error, CellError) for error in others):
            first.found += [bad_cells for error in others for bad_cells in error.found]  # type: ignore[attr-defined]
            raise first
        raise InputError(joined(list(dict.fromkeys(map(str, self.errors)))))

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.errors.append(error)

    def add(self, message: str) -> None:
        self.errors.append(InputError(message))

    def check(self, column: pd.Series, bad: np.ndarray, problem: str) -> None:
        if bad.any():
            self.errors.append(CellError(column, bad, problem))


class Values(NamedTuple):
    """A column as it was parsed."""

    column: pd.Series  # as written
    values: Any  # (rows,)
    faults: dict[str, np.ndarray]  # each problem, with the cells (rows,) that have it

    def checked(self) -> Any:
        with Problems() as problems:
            for problem, bad in self.faults.items():
                problems.check(self.column, bad, problem)
        return self.values


def by_problem(problems: np.ndarray, which: np.ndarray | slice = slice(None)) -> dict[str, np.ndarray]:
    """As `Values` has its faults. `problems` is "" for a sound cell, and `which` gives each row's place in it."""
    return {problem: (problems == problem)[which] for problem in dict.fromkeys(problems[problems != ""])}


def rows_named(rows: list[int] | pd.Index, most: int = 10) -> str:
    """Such as "row 7", or "rows 7, 9 and 12 more"."""
    rest = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    return f"row{'s' if len(rows) > 1 else ''} {', '.join(map(str, rows[:most]))}{rest}"


def joined(problems: list[str]) -> str:
    rest = f" There are {len(problems) - _MOST_PROBLEMS:,} more such problems." if problems[_MOST_PROBLEMS:] else ""
    return " Also: ".join(problems[:_MOST_PROBLEMS]) + rest
