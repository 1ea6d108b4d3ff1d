"""What a user's function returns for some cases, in the order of those cases."""

import pandas as pd

from alma_lightning.errors import InputError, require, some
from alma_lightning.files.cells import text
from alma_lightning.files.table import Table


def align(given: pd.DataFrame, asked: pd.DataFrame, id_column: str | None, function: str) -> pd.DataFrame:
    """By the id column, or else by the index. Only rows that carry no name at all go by position."""
    ids, given_ids = _ids(asked, id_column), _ids(given, id_column)
    if ids is not None and given_ids is not None:
        keys = [(given_ids, ids)]
    elif given.index.equals(pd.RangeIndex(len(given))) and not _indexed_by(given, id_column):
        wanted_rows = f"a row for each of its {len(asked)} cases"
        require(len(given) == len(asked), f"{function} must return {wanted_rows}, not {len(given)}.")
        return given.set_axis(asked.index)
    else:
        by_id = [] if ids is None else [(pd.Index(text(given.index.to_series())), ids)]
        keys = by_id if by_id and _indexed_by(given, id_column) else [(given.index, asked.index), *by_id]
    for returned, wanted in keys:
        if returned.equals(wanted):
            return given.set_axis(asked.index)
        if returned.is_unique and set(returned) == set(wanted):
            return given.iloc[returned.get_indexer(wanted)].set_axis(asked.index)
    returned, wanted = max(keys, key=lambda pair: pair[0].isin(pair[1]).sum())
    faults = {
        "returned {}, which it was not asked for": returned.difference(wanted, sort=False),
        "left out {}": wanted.difference(returned, sort=False),
        "returned {} twice": returned[returned.duplicated()].unique(),
    }
    said = ", and ".join(words.format(some(names)) for words, names in faults.items() if len(names))
    raise InputError(f"{function} {said}. Return one row for each case that it is given, under that case's id.")


def _ids(table: pd.DataFrame, id_column: str | None) -> pd.Index | None:
    selected = Table(table).select([id_column] if id_column else [])
    return pd.Index(text(selected[id_column])) if id_column in selected else None


def _indexed_by(table: pd.DataFrame, id_column: str | None) -> bool:
    return id_column is not None and table.index.name == id_column
