"""One modality's cells as typed columns. Beyond this point, nothing reads a number, a date or a path from text."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from alma_lightning.files import archives, mapped
from alma_lightning.files.cells import Gaps, as_text, strings
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.problems import Problems, Values
from alma_lightning.files.table import File, Table


@dataclass
class Parsed:
    cells: pd.DataFrame
    types: dict[str, ColumnType]  # by which they were read
    gaps: Gaps
    faulty: list[Values]  # the columns with cells that could not be read. Those matter only once a case needs them
    locate: Callable[[pd.DataFrame], pd.DataFrame] | None = None  # paths are too large to keep for all rows

    @property
    def names(self) -> list[str]:
        return self.cells.columns.tolist()

    def take(self, places: np.ndarray) -> pd.DataFrame:
        """These rows, as an encoder takes them."""
        cells = self.cells.take(places)
        mapped.release()
        return self.locate(cells) if self.locate else cells

    def check(self, rows: Any) -> None:
        """Name the bad cells of these rows, given by position or by a mask."""
        with Problems() as problems:
            for values in self.faulty:
                for problem, bad in values.faults.items():
                    problems.check(values.column.iloc[rows], np.asarray(bad[rows]), problem)


class ParsedNumbers(Parsed):
    """Columns that came as numbers. They stay one array, since a DataFrame takes longer to make than a decision."""

    def __init__(self, table: Table, types: dict[str, ColumnType]) -> None:
        self.numbers = np.array([table.numbers[name] for name in types])  # (columns, rows)
        self.gaps = Gaps(np.isnan(self.numbers).all(0), *np.zeros((2, len(table)), bool))
        self.types, self.faulty, self._index = types, [], table.cells.index

    @property
    def names(self) -> list[str]:
        return list(self.types)

    @cached_property
    def cells(self) -> pd.DataFrame:
        return pd.DataFrame(self.numbers.T, self._index, self.names)


def digest_of(cells: pd.DataFrame) -> str:
    """It changes with any cell, and with any file that a cell stands for."""
    content = hashlib.blake2b(repr(cells.shape).encode())
    for _, column in cells.items():
        if isinstance(column.dtype, np.dtype) and column.dtype.kind in "fiuc":
            content.update(column.to_numpy().tobytes())
        else:
            shown = list(map(_stamped, column.tolist())) if column.dtype == object else strings(column).to_pylist()
            content.update("\0".join(shown).encode(errors="replace"))
    return content.hexdigest()


def _stamped(cell: object) -> str:
    if isinstance(cell, Path | File):
        return repr(archives.stamp(cell if isinstance(cell, Path) else cell.path))
    if isinstance(cell, bytes) or (isinstance(cell, np.ndarray) and cell.dtype != object):
        return hashlib.blake2b(cell if isinstance(cell, bytes) else cell.tobytes(), digest_size=16).hexdigest()
    return as_text(cell)
