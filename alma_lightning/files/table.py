"""A user's table: its cells as they were written, and what is known of the file that held them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from alma_lightning.errors import InputError, quote, some, suggest
from alma_lightning.files.cells import is_plain_number
from alma_lightning.files.headers import match, matches_pattern, nearest_name
from alma_lightning.files.numbers import Notation
from alma_lightning.files.problems import CellError, joined


@dataclass(frozen=True)
class File:
    """A cell that names a file."""

    folder: Path
    name: str

    def __str__(self) -> str:
        return self.name

    @property
    def path(self) -> Path:
        return self.folder / self.name.replace("\\", "/")


class Export(NamedTuple):
    """Where the cells came from that a table of results has filled."""

    source: str
    notation: Notation
    rows: dict[str, pd.Series]  # for each test, the export's row by the case's


@dataclass(eq=False)
class Table:
    cells: pd.DataFrame  # indexed by the rows' numbers, as a spreadsheet counts
    source: str = "The table"  # for messages
    folder: Path = Path()  # from which its cells name files
    notation: Notation = Notation()  # noqa: RUF009
    others: Sequence[str] = ()  # the names in its header that were not selected
    export: Export | None = None

    @classmethod
    def of(cls, cases: "pd.DataFrame | Table") -> "Table":
        return cases if isinstance(cases, Table) else cls(cases)

    @classmethod
    def in_file(cls, path: Path, cells: pd.DataFrame, **notation: Any) -> Self:
        return cls(cells, str(path), path.parent, Notation(**notation))

    def __len__(self) -> int:
        return len(self.cells)

    def __iter__(self) -> Iterator[str]:
        return iter(self.cells.columns.tolist())

    def __contains__(self, name: object) -> bool:
        return name in self.cells

    def __getitem__(self, name: str | None) -> pd.Series:
        return self.cells[name]

    @cached_property
    def numbers(self) -> dict[str, np.ndarray]:
        """The columns that are finite numbers already, or NaN, as float64."""
        places = [place for place, dtype in enumerate(self.cells.dtypes.tolist()) if is_plain_number(dtype)]
        cells = self.cells if len(places) == self.cells.shape[1] else self.cells.take(places, axis=1)
        columns = cells.to_numpy(np.float64).T
        are_finite = ~np.isinf(columns).any(1)
        return dict(compress(zip(cells.columns.tolist(), columns, strict=True), are_finite))

    def holding(self, cells: pd.DataFrame) -> Self:
        """Other cells of the same file."""
        return replace(self, cells=cells)

    def take(self, rows: Any) -> Self:
        """By position, or by a mask."""
        return self.holding(self.cells.iloc[rows])

    def only(self, names: Sequence[str]) -> Self:
        """Those of these columns that it has, by their exact names."""
        places = self.cells.columns.get_indexer_for(names)
        return self.holding(self.cells.take(places[places >= 0], axis=1))

    def select(self, wanted: Sequence[str]) -> Self:
        """The columns that these names or patterns stand for, under the wanted spelling."""
        header = [str(name).strip() for name in self]
        found = match(header, wanted)
        names = list(found.values())
        if len(set(names)) < len(names):
            name = quote(pd.Index(names)[pd.Index(names).duplicated()][0])
            raise InputError(f"{self.source} has two columns named {name}. Rename or remove one.")
        cells = self.cells.take(list(found), axis=1)
        if cells.columns.tolist() != names:
            cells.columns = names
        others = [name for place, name in enumerate(header) if name and place not in found]
        return replace(self, cells=cells, others=self.others or others)

    def expand(self, pattern: str, role: str) -> list[str]:
        """The columns of a selected table that a name or pattern stands for; at least one."""
        if pattern in self:
            return [pattern]
        if names := [name for name in self if matches_pattern(name, pattern)]:
            return names
        hint = suggest(pattern, self.others or self) or f" It has {some([*self, *self.others], 8)}."
        hint += " If it is FASTA, end its name in .fasta." * any(str(name).startswith(">") for name in self.others)
        raise InputError(f"{self.source} has no column {quote(pattern)} ({role}).{hint}")

    def column(self, name: str, role: str) -> pd.Series:
        return self[self.expand(name, role)[0]]

    def probably_renamed(self, name: str) -> str | None:
        """The unselected column that seems to stand for this one, which it lacks."""
        return nearest_name(name, self.others)

    def notation_of(self, name: str) -> Notation:
        return self.export.notation if self.export and name in self.export.rows else self.notation

    @contextmanager
    def naming_cases(self, id_column: str | None = None) -> Iterator[None]:
        """Tell of bad cells by the file and the row in which they stand, and by their case."""
        try:
            yield
        except CellError as error:
            said, last = [], None
            for bad_cells in error.found:
                case = f" (case {quote(self[id_column].loc[bad_cells.rows[:1]].iloc[0])})" if id_column in self else ""
                source, kind = self.source, "column"
                if (
                    self.export
                    and (rows := self.export.rows.get(bad_cells.column)) is not None
                    and bad_cells.rows[0] in rows
                ):
                    export_rows = rows.reindex(bad_cells.rows).dropna().astype(int).tolist()
                    source, kind, bad_cells = self.export.source, "test", bad_cells._replace(rows=export_rows)
                said.append(f"{source}, " * (source != last) + bad_cells.describe(case, kind))
                last = source
            raise InputError(joined(said)) from error
