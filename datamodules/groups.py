"""Each row's group: the one that the user names, joined with any that holds a copy of the row."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from alma_lightning.errors import quote
from alma_lightning.files.mapped import by_slices
from alma_lightning.files.related import NO_COPY, in_no_group, named_groups
from alma_lightning.seeds import keys_of

_ID = " id"  # no column's name starts with a space


class Groups:
    """Their names may be as long as a barcode, so only those that a copy has changed are kept."""

    def __init__(self, table: pd.DataFrame, ids: pd.Series, column: str | None) -> None:
        self._cells, self._column = table[[column] if column else []].assign(**{_ID: ids}), column
        self.renamed = pd.Series([], pd.Index([], "int64"), "str")  # by position

    def keys(self, seed: int = 0) -> np.ndarray:
        """(rows,)"""
        keys = by_slices(lambda rows: keys_of(self._names(rows), seed), self._cells)
        keys[self.renamed.index] = keys_of(self.renamed, seed)
        return keys

    def join_copies(self, originals: np.ndarray) -> None:
        """Joined groups take the least of their names, so that the order of the rows does not matter."""
        if not (originals != NO_COPY).any():
            return
        rows = np.flatnonzero(np.isin(keys := self.keys(), keys[originals != NO_COPY]))
        names = before = self._names(self._cells.iloc[rows]).set_axis(rows)
        originals, copied = originals[rows], originals[rows] != NO_COPY
        while True:
            renamed = names[copied].groupby(originals[copied]).transform("min").groupby(names[copied]).min()
            if (renamed == renamed.index).all():
                break
            names = names.map(renamed).fillna(names)
        self.renamed = names[names != before]

    def _names(self, rows: pd.DataFrame) -> pd.Series:
        return named_groups(rows, rows[_ID], self._column)


def note_on_copies(rows: pd.Index, originals: np.ndarray, kept_together: bool) -> str:
    later = np.flatnonzero((originals != NO_COPY) & (originals != np.arange(len(rows))))
    found = f"{len(later):,} rows are copies of others, as row {rows[later[0]]} is of row {rows[originals[later[0]]]}."
    if kept_together:
        return f"{found} Copies stay in one split, and count once."
    return f"{found} Some lie in different splits, so the figures flatter. Remove the copies."


def note_on_gaps(groups: pd.Series) -> Iterator[str]:
    if (empty := by_slices(in_no_group, groups)).mean() > 0.5:
        found = f"The group {quote(groups.name)} is empty in {empty.sum():,} of {len(groups):,} rows"
        flatter = "If rows belong together, the figures flatter and the guarantee may not hold."
        yield f"{found}, which each count alone. {flatter} Fill in every row's group."
