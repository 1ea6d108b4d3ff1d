"""Has a table's content changed since its job began? Rows may be added, and empty cells filled.

Each column keeps which cells were filled, and sums of their hashes in buckets of rows. A bucket that has lost a row
cannot be checked. Values are hashed as they are read, so another spelling of the same number is no change.
"""

from collections.abc import Iterator
from itertools import chain, zip_longest

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import Cases
from alma_lightning.files.cells import NO_RESULT, distinct, fold, is_among, strings
from alma_lightning.files.mapped import by_slices

_BUCKETS = 256
_MARKED_COLUMNS = 16


def fingerprints(cases: Cases, keys: np.ndarray, group: str | None) -> dict[str, list[Tensor]]:
    """Of the modalities' columns, the label and the group. `keys` (cases,) are the hashed ids."""
    return {
        name: [torch.from_numpy(np.packbits(filled)), _sums(hashes[filled], keys[filled])]
        for name, filled, hashes in _columns(cases, group)
    }


def changed_columns(
    saved: dict[str, list[Tensor]], old_keys: np.ndarray, cases: Cases, keys: np.ndarray, group: str | None
) -> list[str] | None:
    """None if the table has lost too many rows to tell."""
    rows = pd.Index(keys).get_indexer(old_keys)
    checkable = ~np.isin(np.arange(_BUCKETS), old_keys[rows < 0] % _BUCKETS)
    if not checkable.any():
        return None
    changed = []
    for name, _, hashes in _columns(cases, group):
        if name in saved:
            was_filled, sums = saved[name]
            filled_rows = rows[np.unpackbits(was_filled.numpy(), count=len(rows)).astype(bool) & (rows >= 0)]
            if (_sums(hashes[filled_rows], keys[filled_rows]) != sums).numpy()[checkable].any():
                changed.append(name)
    return changed


def marks(cases: Cases) -> dict[str, Tensor]:
    """A byte (cases,) for each cell of a few columns, and 0 for an empty one. They tell if an id names another case."""
    in_turn = chain(*zip_longest(*(modality.columns for modality in cases.modalities)))
    names = list(dict.fromkeys(filter(None, in_turn)))[:_MARKED_COLUMNS]
    return {name: _marks(cases, name) for name in names}


def other_values(saved: dict[str, Tensor], old_rows: np.ndarray, cases: Cases) -> pd.DataFrame:
    """Compare the rows that have a place (cases,) among the `old_rows` with their marks, where both are filled."""
    known, differing = old_rows >= 0, {}
    for name in filter(cases.table.columns.__contains__, saved):
        before, now = saved[name].numpy()[old_rows[known]], _marks(cases, name).numpy()[known]
        differing[name] = (before != now) & (before > 0) & (now > 0)
    return pd.DataFrame(differing, cases.table.index[known])


def _marks(cases: Cases, name: str) -> Tensor:
    filled, hashes = _hashed(cases, name)
    return torch.from_numpy(((hashes % 255 + 1) * filled).astype(np.uint8))


def _columns(cases: Cases, group: str | None) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each column's name, which of its cells are filled, and their hashes."""
    measured = [name for modality in cases.modalities for name in modality.columns]
    for name in dict.fromkeys([*measured, cases.layout.label, *([group] if group else [])]):
        yield name, *_hashed(cases, name)


def _hashed(cases: Cases, name: str) -> tuple[np.ndarray, np.ndarray]:
    column = cases.table[name]
    parsed = next((cells for cells in cases.parsed.values() if name in cells.types), None)
    if parsed and parsed.types[name]["kind"] in ("number", "date"):
        values = parsed.cells[name].to_numpy(np.float64).astype(np.float32) + 0  # the sum makes -0.0 equal 0.0
        return ~np.isnan(values), pd.util.hash_array(values)
    return by_slices(lambda cells: ~is_among(strings(cells), NO_RESULT), column), by_slices(_folded_hashes, column)


def _folded_hashes(column: pd.Series) -> np.ndarray:
    spelled, which = distinct(strings(column))
    return pd.util.hash_array(np.array(list(map(fold, spelled)), object), categorize=False)[which]


def _sums(hashes: np.ndarray, keys: np.ndarray) -> Tensor:
    sums = np.zeros(_BUCKETS, np.uint32)
    np.add.at(sums, keys % _BUCKETS, pd.util.hash_array(hashes ^ keys.view(np.uint64)).astype(np.uint32))
    return torch.from_numpy(sums.view(np.int32))
