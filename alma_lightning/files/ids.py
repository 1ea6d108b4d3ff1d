"""The cases' ids: each row has one of its own."""

from itertools import islice

import pandas as pd

from alma_lightning.errors import quote, require
from alma_lightning.files.cells import hashes, text
from alma_lightning.files.problems import Problems, rows_named
from alma_lightning.files.table import Table

_MOST_REPEATS_NAMED = 5


def read_ids(table: Table, column: str | None) -> pd.Series:
    require(len(table), f"{table.source} has a header and no rows.")
    if column is None:
        return pd.Series(range(1, len(table) + 1), table.cells.index).astype("str")
    names = text(table[column])
    with Problems() as problems:
        if len(nameless := names.index[names == ""]):
            problems.add(f"{table.source} has no {quote(column)} in {rows_named(nameless)}. Give each an id.")
        repeated = names[pd.Index(hashes(names)).duplicated(keep=False) & (names != "")]
        for name, sharing in islice(repeated.groupby(repeated, sort=False), _MOST_REPEATS_NAMED):
            rows = " and ".join(map(str, sharing.index[:3]))
            problems.add(f"{table.source}, rows {rows} share the id {quote(name)}. Keep or rename one.")
    return names
