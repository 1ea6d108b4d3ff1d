"""REDCap exports the checkboxes of a form that nobody opened as 0, which reads as "none of these"."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from alma_lightning.errors import quote, warn
from alma_lightning.files.cells import is_among, strings
from alma_lightning.files.headers import select_columns
from alma_lightning.files.problems import rows_named, source_of


def warn_of_unopened_forms(table: pd.DataFrame, wanted: Sequence[str]) -> None:
    """`table` has all its columns. A form's come before its own `form_complete`, which is 0 until someone sets it."""
    boxes: list[int] = []
    for place, name in enumerate(map(str, table.columns.tolist())):
        if "___" in name:
            boxes.append(place)
        elif name.lower().endswith("_complete") and boxes:
            untouched = np.all([is_among(strings(table.iloc[:, own]), ["0"]) for own in (*boxes, place)], 0)
            if untouched.any() and len(select_columns(table.iloc[:0, boxes], wanted).columns):
                where = f"{source_of(table)}, {rows_named(table.index[untouched])}"
                found = f'no box is ticked and {quote(name)} is 0. That is read as "none of these".'
                warn(f"{where}: {found} If nobody has filled in that form, empty its boxes, or the answers are void.")
            boxes = []
