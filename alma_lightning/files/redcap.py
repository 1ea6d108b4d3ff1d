"""REDCap exports the checkboxes of a form that nobody opened as 0, which would read as "none of these"."""

from collections.abc import Sequence

import numpy as np

from alma_lightning.errors import quote, warn
from alma_lightning.files.cells import is_among, strings
from alma_lightning.files.headers import match
from alma_lightning.files.problems import rows_named
from alma_lightning.files.table import Table


def without_unopened_forms(table: Table, wanted: Sequence[str]) -> Table:
    """Empty such boxes. `table` has all its columns, and a form's come before its own `form_complete`."""
    boxes: list[int] = []
    cells, names = table.cells, list(map(str, table))
    for place, name in enumerate(names):
        if "___" in name:
            boxes.append(place)
        elif name.lower().endswith("_complete") and boxes:
            blanks = {column: "0" if column in (*boxes, place) else "" for column in range(boxes[0], place + 1)}
            untouched = np.all(
                [is_among(strings(cells.iloc[:, column]), [blank]) for column, blank in blanks.items()], 0
            )
            if untouched.any() and match([names[box] for box in boxes], wanted):
                where = f"{table.source}, {rows_named(cells.index[untouched])}"
                found = f"no box is ticked and {quote(name)} is 0, so the boxes count as empty."
                warn(f'{where}: {found} If the answer is "none of these", mark the form as complete.')
                cells = cells.copy()
                for box in boxes:
                    cells.isetitem(box, cells.iloc[:, box].mask(untouched))
            boxes = []
    return table.holding(cells)
