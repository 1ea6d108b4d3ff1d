"""One modality's cells as typed columns. Beyond this point, nothing reads a number, a date or a path from text."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from alma_lightning.files.cells import Gaps
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.problems import Problems, Values


@dataclass
class Parsed:
    cells: pd.DataFrame
    types: dict[str, ColumnType]  # by which they were read
    gaps: Gaps
    faulty: list[Values]  # the columns with cells that could not be read. Those matter only once a case needs them

    def check(self, rows: Any) -> None:
        """Name the bad cells of these rows, given by position or by a mask."""
        with Problems() as problems:
            for own in self.faulty:
                for problem, bad in own.faults.items():
                    problems.check(own.column.iloc[rows], np.asarray(bad[rows]), problem)
