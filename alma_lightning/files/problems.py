"""All of a file's problems in one message, so that the user mends it once."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from alma_lightning.errors import InputError, quote

_MOST_PROBLEMS = 10
_MOST_VALUES = 8


class BadCells(NamedTuple):
    """The cells of one column that share a problem."""

    column: str
    rows: list[Hashable]
    values: list[object]  # distinct
    problem: str  # said of the first value, with its remedy

    def describe(self, case: str = "") -> str:
        said = f"row {self.rows[0]}{case}, column {quote(self.column)}: {quote(self.values[0])} {self.problem}"
        if len(self.rows) == 1:
            return said
        others = ", ".join(map(quote, self.values[1:_MOST_VALUES])) + ("..." if self.values[_MOST_VALUES:] else "")
        count = "1 more cell" if len(self.rows) == 2 else f"{len(self.rows) - 1:,} more cells"
        return f"{said} The same goes for {count}, from row {self.rows[1]}{f', with {others}' if others else ''}."


class CellError(InputError):
    """Bad cells. `naming_cases` adds the file and the case."""

    def __init__(self, column: pd.Series, bad: np.ndarray, problem: str) -> None:
        cells = column[bad]
        self.found = [BadCells(str(column.name), list(cells.index), list(cells.drop_duplicates()), problem)]
        super().__init__()

    def __str__(self) -> str:
        return _joined([each.describe() for each in self.found])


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
            first.found += [each for error in others for each in error.found]  # type: ignore[attr-defined]
            raise first
        raise InputError(_joined(list(dict.fromkeys(map(str, self.errors)))))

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


@contextmanager
def naming_cases(table: pd.DataFrame, id_column: str | None) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        said = []
        for each in error.found:
            case = f" (case {quote(table.loc[each.rows[:1], id_column].iloc[0])})" if id_column in table else ""
            said.append(each.describe(case))
        raise InputError(f"{source_of(table)}, {_joined(said)}") from error


def source_of(table: pd.DataFrame) -> str:
    return table.attrs.get("source", "The table")


def rows_named(rows: list[int] | pd.Index, most: int = 10) -> str:
    """Such as "row 7", or "rows 7, 9 and 12 more"."""
    rest = f" and {len(rows) - most:,} more" if len(rows) > most else ""
    return f"row{'s' if len(rows) > 1 else ''} {', '.join(map(str, rows[:most]))}{rest}"


def _joined(problems: list[str]) -> str:
    rest = f" There are {len(problems) - _MOST_PROBLEMS:,} more such problems." if problems[_MOST_PROBLEMS:] else ""
    return " Also: ".join(problems[:_MOST_PROBLEMS]) + rest
