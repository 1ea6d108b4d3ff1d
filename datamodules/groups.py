"""Each row's group: the one that the user names, joined with any that holds a copy of the row."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from alma_lightning.errors import quote
from alma_lightning.files.cells import text
from alma_lightning.files.related import NO_COPY


def with_copies_joined(names: pd.Series, originals: np.ndarray) -> pd.Series:
    """Joined groups take the least of their names, so that the order of the rows does not matter."""
    copied = originals != NO_COPY
    while len(least := names[copied].groupby(originals[copied]).transform("min")):
        renamed = least.groupby(names[copied]).min()
        if (renamed == renamed.index).all():
            break
        names = names.map(renamed).fillna(names)
    return names


def note_on_copies(rows: pd.Index, originals: np.ndarray, kept_together: bool) -> str:
    later = np.flatnonzero((originals != NO_COPY) & (originals != np.arange(len(rows))))
    found = f"{len(later):,} rows are copies of others, as row {rows[later[0]]} is of row {rows[originals[later[0]]]}."
    if kept_together:
        return f"{found} Copies stay in one split, and count once."
    return f"{found} Some lie in different splits, so the figures flatter. Remove the copies."


def note_on_gaps(groups: pd.Series) -> Iterator[str]:
    if (empty := text(groups) == "").mean() > 0.5:
        found = f"The group {quote(groups.name)} is empty in {empty.sum():,} of {len(groups):,} rows"
        flatter = "If rows belong together, the figures flatter and the promise may not hold."
        yield f"{found}, which each count alone. {flatter} Fill in every row's group."
