"""Rows are split once, at random and by group. The split of a row depends on its id, not on its place in the file."""

import numpy as np
import pandas as pd

from alma_lightning.cases import Sizes, Split
from alma_lightning.errors import require
from alma_lightning.files.cells import text
from alma_lightning.files.problems import CellError, naming_cases

UNASSIGNED = -1
_SPELLINGS = dict.fromkeys(["train", "training", ""], Split.TRAIN.value)
_SPELLINGS |= dict.fromkeys(["validation", "val", "valid", "dev"], Split.VALIDATION.value)
_SPELLINGS |= dict.fromkeys(["calibration", "cal", "calib"], Split.CALIBRATION.value)
_SPELLINGS |= dict.fromkeys(["test", "testing"], Split.TEST.value)


def keys(names: pd.Series, seed: int = 0) -> np.ndarray:
    """A stable 64-bit hash of each name."""
    return pd.util.hash_array(names.to_numpy(object), hash_key=f"{seed:016x}", categorize=False).view(np.int64)


def draw(lots: np.ndarray, usable: np.ndarray, sizes: Sizes) -> np.ndarray:
    """Deal whole groups, in the order of their lots, until each held-out split has its rows. Both are (rows,)."""
    counts = [round(size * usable.sum()) if size < 1 else int(size) for size in sizes]
    found = f"Only {usable.sum():,} rows have a label and every modality, and {sum(counts):,} are to be held out."
    remedy = "Label and measure more rows in full, or lower `validation`, `calibration` and `test`."
    require(sum(counts) < usable.sum(), f"{found} {remedy}")
    _, group = np.unique(lots, return_inverse=True)
    weights = np.bincount(group, usable)
    dealt, split, first = weights.cumsum(), np.full(len(weights), Split.TRAIN, np.int8), 0
    for part, count in zip((Split.TEST, Split.CALIBRATION, Split.VALIDATION), counts, strict=True):
        if count and first < len(dealt):
            last = dealt.searchsorted(dealt[first] - weights[first] + count)
            split[first : last + 1], first = part, last + 1
    split[weights == 0] = Split.TRAIN
    require(weights[split == Split.TRAIN].any(), "The groups are too few to leave any for training. Use finer groups.")
    return split[group]


def with_every_class(split: np.ndarray, lots: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The held-out rows then stand for cases of classes that the model has seen."""
    lacking = (labels >= 0) & ~np.isin(labels, labels[split == Split.TRAIN])
    firsts = pd.Series(lots[lacking]).groupby(labels[lacking]).min()
    return np.where(np.isin(lots, firsts), Split.TRAIN, split).astype(np.int8)


def given(table: pd.DataFrame, column: str, lots: np.ndarray) -> np.ndarray:
    """The user's own split. If it names no calibration rows, they are half of its validation groups."""
    names = text(table[column])
    split = names.str.lower().map(_SPELLINGS)
    with naming_cases(table, None):
        if split.isna().any():
            problem = "is no split. Write train, validation, calibration or test."
            raise CellError(names, split.isna().to_numpy(), problem)
        if (straddling := split.groupby(lots).transform("nunique") > 1).any():
            raise CellError(names, straddling.to_numpy(), "differs within the row's group. Give a group one split.")
    parts = split.to_numpy(np.int8)
    if not (parts == Split.CALIBRATION).any():
        groups = np.unique(lots[parts == Split.VALIDATION])
        parts = np.where(np.isin(lots, groups[::2]), Split.CALIBRATION, parts).astype(np.int8)
    return parts


def extend(split: np.ndarray, groups: np.ndarray, newcomers: Split) -> np.ndarray:
    """Place the unassigned rows. One whose group is held out stays out of training, and the other way round."""
    old = split != UNASSIGNED
    trained, held = (np.isin(groups, groups[old & side]) for side in (split == Split.TRAIN, split != Split.TRAIN))
    tested = np.isin(groups, groups[split == Split.TEST]) & (newcomers == Split.TEST)
    return np.select([old, trained, held & ~tested], [split, Split.TRAIN, Split.UNUSED], newcomers).astype(np.int8)
