"""Rows that are not independent: copies of one case, and cases that share a patient or a tray.

If such rows lie on both sides of a split, the test rows are half known, and every figure flatters.
"""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from alma_lightning.files.cells import NO_RESULT, NO_VALUE, hashes, text
from alma_lightning.files.mapped import by_slices

NO_COPY = -1
_NUMBER = r"(id|no|nr|nbr|num|number|key|uid|uuid)"
_AN_ID = re.compile(rf"(?i)(.*[\W_]|process|sample|record)?({_NUMBER}|index|accession|mrn)\.?|.*[a-z](?-i:I[Dd])")
_A_PERSON = "patient|pat|pt|subject|subj|person|participant|donor|animal|individual|recording|household"
_A_CATCH, _ITS_NAME = "tray|trap|plate", rf"[\W_]?({_NUMBER}|code|name)?\.?"
_OF_AN_OWNER = re.compile(rf"(?i)({_A_PERSON}|{_A_CATCH}){_ITS_NAME}|mrn")
_OF_A_CATCH = re.compile(rf"(?i)({_A_CATCH}){_ITS_NAME}")
_FEWEST_GROUPS = 20
_LARGEST_MEAN_GROUP = 50  # rows. A column of fewer values is more likely a kind of case than an owner of cases
_CHANCE = 1e-3  # that some other row would equal a given one
_MOST_COPIES = 20  # of one row. More are a kind of case
_MOST_MIXED = 0.2  # of the sets of equal rows, whose labels differ
_MOSTLY = 0.99  # of the rows
_NEGLIGIBLE = 0.02  # of the rows


def named_as_an_id(name: str) -> bool:
    return bool(_AN_ID.fullmatch(name) or _OF_AN_OWNER.fullmatch(name))


def named_as_an_owner(name: str) -> bool:
    return bool(_OF_AN_OWNER.fullmatch(name))


def named_as_a_catch(name: str) -> bool:
    return bool(_OF_A_CATCH.fullmatch(name))


def likely_group(column: pd.Series, labels: np.ndarray) -> bool:
    """Is this an id that rows share? That of a taxon is none, since it would keep each class in one split."""
    if not named_as_an_id(name := str(column.name)):
        return False
    cells = text(column)
    filled = cells[is_filled := ~cells.str.lower().isin(NO_RESULT).to_numpy()]
    if (filled.groupby(labels[is_filled]).transform("nunique") == 1).mean() > _MOSTLY:
        return False
    values = filled.nunique()
    fewest = _FEWEST_GROUPS if named_as_an_owner(name) else max(len(filled) / _LARGEST_MEAN_GROUP, _FEWEST_GROUPS)
    return fewest < values < len(filled) and not filled.str.fullmatch(r"\d*\.\d*[1-9]").any()


def copies(cells: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
    """For each row (rows,), the position of the first of its copies, or NO_COPY. A label below 0 is unknown."""
    first = _first_equal_rows(cells)
    sizes = np.bincount(first, minlength=len(first))
    if not len(repeated := np.flatnonzero(sizes > 1)):
        return np.full(len(cells), NO_COPY)
    unlikely = ~_equal_by_chance(cells, np.flatnonzero(sizes))[sizes[sizes > 0] > 1]
    copied = repeated[unlikely & (sizes[repeated] <= _MOST_COPIES)]
    is_copy = np.isin(first, copied)
    classes = pd.Series(labels)[is_copy & (labels >= 0)].groupby(first[is_copy & (labels >= 0)]).nunique()
    # Among many rows that are equal by chance, a few will look as if they were not.
    strays = 2 * len(copied) < len(repeated) and is_copy.mean() < _NEGLIGIBLE
    return np.where(is_copy & ~(strays or (classes > 1).mean() > _MOST_MIXED), first, NO_COPY)


def _first_equal_rows(cells: pd.DataFrame) -> np.ndarray:
    """Most rows are told apart by a few columns, and are then left alone."""
    rows, kinds = np.arange(len(cells)), np.zeros(len(cells), np.int64)
    for _, column in cells.items():
        kinds = pd.factorize(kinds * len(cells) + _codes(column, rows))[0]
        shared = np.bincount(kinds)[kinds] > 1
        rows, kinds = rows[shared], kinds[shared]
        if not len(rows):
            break
    first = np.arange(len(cells))
    first[rows] = pd.Series(rows).groupby(kinds).transform("min")
    return first


def _equal_by_chance(cells: pd.DataFrame, unlike: np.ndarray) -> np.ndarray:
    """Of rows that all differ, which (rows,) could well have an equal? One with common values, or with a near miss."""
    codes = [_codes(column, unlike).astype(np.int32) for _, column in cells.items()]
    log_chance = np.log(len(unlike)) + sum(np.log(np.bincount(coded)[coded] / len(coded)) for coded in codes)

    def of_columns() -> Iterator[np.ndarray]:
        return (pd.util.hash_array(coded + np.int64(place * len(coded))) for place, coded in enumerate(codes))

    # Columns are seldom independent. Where another row differs in one cell alone, the rest was no coincidence.
    whole = sum(of_columns())
    near_misses = sum(pd.Index(whole - column_hashes).duplicated(keep=False) for column_hashes in of_columns())
    return (log_chance > np.log(_CHANCE)) | (near_misses > 0)


def _codes(column: pd.Series, rows: np.ndarray) -> np.ndarray:
    if column.dtype.kind in "fiu":
        return pd.factorize(column.iloc[rows], use_na_sentinel=False)[0]
    return pd.factorize(by_slices(lambda places: hashes(column.iloc[places]), pd.Series(rows)))[0]


def in_no_group(groups: pd.Series) -> pd.Series:
    return text(groups).str.lower().isin(NO_VALUE)


def named_groups(table: pd.DataFrame, ids: pd.Series, column: str | None) -> pd.Series:
    """A row without a group is a group of its own."""
    groups = text(table[column]) if column else None
    return ids if groups is None else ("group " + groups.str.casefold()).mask(in_no_group(groups), ids)
