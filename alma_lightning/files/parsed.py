"""One modality's cells as typed columns. Beyond this point, nothing reads a number, a date or a path from text."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from alma_lightning.files.cells import Gaps
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.problems import Problems, Values
from alma_lightning.files.table import Table


@dataclass
class Parsed:
    cells: pd.DataFrame
    types: dict[str, ColumnType]  # by which they were read
    gaps: Gaps
    faulty: list[Values]  # the columns with cells that could not be read. Those matter only once a case needs them

    @property
    def names(self) -> list[str]:
        return self.cells.columns.tolist()

    def check(self, rows: Any) -> None:
        """Name the bad cells of these rows, given by position or by a mask."""
        with Problems() as problems:
            for own in self.faulty:
                for problem, bad in own.faults.items():
                    problems.check(own.column.iloc[rows], np.asarray(bad[rows]), problem)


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
