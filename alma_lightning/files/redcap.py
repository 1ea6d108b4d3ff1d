"""REDCap exports the checkboxes of a form that nobody opened as 0, which would read as "none of these"."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from alma_lightning.errors import quote, warn
from alma_lightning.files.cells import is_among, strings
from alma_lightning.files.headers import select_columns
from alma_lightning.files.problems import rows_named, source_of


def without_unopened_forms(table: pd.DataFrame, wanted: Sequence[str]) -> pd.DataFrame:
    """Empty such boxes. `table` has all its columns, and a form's come before its own `form_complete`."""
    boxes: list[int] = []
    for place, name in enumerate(map(str, table.columns.tolist())):
        if "___" in name:
            boxes.append(place)
        elif name.lower().endswith("_complete") and boxes:
            blanks = {own: "0" if own in (*boxes, place) else "" for own in range(boxes[0], place + 1)}
            untouched = np.all([is_among(strings(table.iloc[:, own]), [blank]) for own, blank in blanks.items()], 0)
            if untouched.any() and len(select_columns(table.iloc[:0, boxes], wanted).columns):
                where = f"{source_of(table)}, {rows_named(table.index[untouched])}"
                found = f"no box is ticked and {quote(name)} is 0, so the boxes count as empty."
                warn(f'{where}: {found} If the answer is "none of these", mark the form as complete.')
                table = table.copy()
                for box in boxes:
                    table.isetitem(box, table.iloc[:, box].mask(untouched))
            boxes = []
    return table
