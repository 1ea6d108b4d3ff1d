"""The cases' ids: each row has one of its own."""

from itertools import islice

import pandas as pd

from alma_lightning.errors import quote, require
from alma_lightning.files.cells import text
from alma_lightning.files.problems import Problems, rows_named, source_of

_MOST_REPEATS_NAMED = 5


def read_ids(table: pd.DataFrame, column: str | None) -> pd.Series:
    require(len(table), f"{source_of(table)} has a header and no rows.")
    if column is None:
        return pd.Series(range(1, len(table) + 1), table.index).astype("str")
    names = text(table[column])
    with Problems() as problems:
        if len(nameless := names.index[names == ""]):
            problems.add(f"{source_of(table)} has no {quote(column)} in {rows_named(nameless)}. Give each an id.")
        repeated = names[names.duplicated(keep=False) & (names != "")]
        for name, own in islice(repeated.groupby(repeated, sort=False), _MOST_REPEATS_NAMED):
            rows = " and ".join(map(str, own.index[:3]))
            problems.add(f"{source_of(table)}, rows {rows} share the id {quote(name)}. Keep or rename one.")
    return names
