"""What each column of a table seems to be. These are guesses for a person to check, so each comes with its reason."""

import re
import warnings
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from alma_lightning.errors import InputError, some
from alma_lightning.files.cells import NO_RESULT, is_among, strings, text
from alma_lightning.files.columns import CATEGORY, column_type, describe, read_values
from alma_lightning.files.coordinates import point_in
from alma_lightning.files.dates import looks_like_date
from alma_lightning.files.pictures import SUFFIXES
from alma_lightning.files.problems import rows_named
from alma_lightning.files.related import likely_group, named_as_a_catch, named_as_an_id
from alma_lightning.files.table import Table

_SAMPLED_ROWS = 5000
_FEWEST_ROWS_TO_JUDGE = 20
_LEAK = 0.1  # a column that alone leaves less than this share of the errors of always guessing the commonest class
_FOLDS = 5
_MOST_CODES = 6
_MOSTLY = 0.9
_KINDS = {  # what nearly all cells of such a column look like
    "image": re.compile(rf"(?i).+({'|'.join(map(re.escape, SUFFIXES))})|an image of \d+ bytes .*"),
    "array": re.compile(r"(?is).+\.npy|\[[-+\d\s.,;e\[\]]+\]|a list of \d+ .*"),
    "dna": re.compile(r"(?i)[ACGTUNRYSWKMBDHV\s-]{50,}"),
}
_WHOLE = r"\d+(\.0+)?"
BIRTH = re.compile(r"(?i)birth|brth|born|dob|geb")
_COORDINATE = re.compile(r"(?i)((coord|decimal|gps)[\W_]?)?(lat|latitude|lon|long|lng|longitude)")
_A_POINT = re.compile(r"(?i)coord(inate)?s?|lat[\W_]?lon")


class Guess(NamedTuple):
    role: Literal["input", "id", "group", "date", "rank", "leak", "rare", "useless"]
    note: str
    kind: str = "table"


def guess(table: Table, name: str, labels: pd.Series) -> Guess:
    cells = text(column := table[name])
    is_empty = is_among(strings(cells), NO_RESULT)
    filled = cells[~is_empty]
    values = filled.nunique()
    if values < 2 and (not values or len(filled) == len(cells)):
        return Guess("useless", "one value in every row" if values else "empty")
    gaps = f"; {len(cells) - len(filled):,} empty" if len(filled) < len(cells) else ""
    sample = filled.head(200)
    spelled = sample.tolist()  # pandas would compile each pattern anew for every column
    if _A_POINT.fullmatch(name) and sum(map(bool, map(point_in, spelled))) > _MOSTLY * len(spelled):
        return Guess("input", f"coordinates{gaps}", "geo")
    for kind, pattern in _KINDS.items():
        if sum(map(bool, map(pattern.fullmatch, spelled))) > _MOSTLY * len(spelled):
            return Guess("input", {"image": "image files", "array": "arrays", "dna": "DNA"}[kind] + gaps, kind)
    with warnings.catch_warnings(action="ignore"):
        found_type = column_type(table, name)
    named = named_as_an_id(name)
    wordy = found_type == CATEGORY and not named and sample.str.count(r"\s").mean() >= 2
    if wordy and values > len(filled) / 2:
        return Guess("input", f"free text{gaps}", "text")
    whole = found_type == CATEGORY or bool(re.fullmatch(_WHOLE, spelled[0]) and filled.str.fullmatch(_WHOLE).all())
    counting = whole and found_type != CATEGORY and _counts_rows(pd.to_numeric(filled))
    if values == len(filled) > _MOSTLY * len(cells) and (found_type == CATEGORY or counting or (whole and named)):
        if len(lacking := cells.index.difference(filled.index)):
            return Guess("id", f"likely an id; MEND {rows_named(lacking)}: give each an id")
        return Guess("id", "likely an id: every row has its own")
    if likely_group(column, labels.to_numpy()) or (counting and values < len(filled)):
        return Guess("group", f"likely an id that rows share: {values:,} values")
    if named_as_a_catch(name) and whole:
        return Guess("useless", f"no measurement, and too few ({values}) to be the `group`. New ones may differ")
    if found_type == CATEGORY and values > max(len(filled) / 2, _FEWEST_ROWS_TO_JUDGE):
        return Guess("useless", f"likely names or ids: {values:,} different values")
    try:
        numbers = None if found_type == CATEGORY else read_values(table, name, found_type).checked()
    except InputError as error:
        return Guess("input", f"{describe(found_type)}; MEND {error}")
    if (right := _accuracy_alone(cells, numbers, labels)) is not None:
        found = f"likely a leak: alone it gives {right:.0%} of the labels"
        many = whole and values > max(len(filled) / 50, _FEWEST_ROWS_TO_JUDGE)
        or_a_group = " If it names a patient or a batch, make it the `group`." * many
        return Guess("leak", f"{found}. Is it known before the label is?{or_a_group}")
    if numbers is not None and _COORDINATE.fullmatch(name) and np.nanmax(abs(numbers)) <= 180:
        return Guess("input", f"coordinates{gaps}", "geo")
    return Guess("input", _typed(filled, numbers, describe(found_type), whole) + gaps)


def own_date(table: pd.DataFrame) -> str | None:
    """The first column of dates that every case has, unless it is a birthday."""
    for name, column in table.items():
        cells = text(column)
        if all(map(looks_like_date, cells.head(200))) and (cells != "").all() and not BIRTH.search(str(name)):
            return str(name)
    return None


def _counts_rows(numbers: pd.Series) -> bool:
    """A running number goes by ones, or never repeats as it rises. A measurement seldom does, even once sorted."""
    steps = numbers.diff().dropna()
    by_ones = steps[steps != 0].abs().eq(1).mean() > _MOSTLY and numbers.nunique() > len(numbers) / _MOST_CODES
    return bool((steps > 0).mean() > 0.99 or (by_ones and ((steps == 0).mean() < 0.1 or _in_equal_runs(numbers))))


def _in_equal_runs(numbers: pd.Series) -> bool:
    return numbers.nunique() > _FEWEST_ROWS_TO_JUDGE and numbers.value_counts().nunique() <= 2


def _typed(filled: pd.Series, numbers: np.ndarray | None, words: str, whole: bool) -> str:
    if numbers is None:
        common = filled.value_counts().index
        return f"{len(common):,} categor{'ies, such as' if len(common) > 1 else 'y,'} {some(common[:3])}"
    if whole and 2 < len(values := filled.unique()) <= _MOST_CODES:
        codes = sorted((value.partition(".")[0] for value in values), key=int)
        return f"numbers {', '.join(codes)}; if they are codes, list the column under `categorical`"
    return f"{words} from {np.nanmin(numbers):g} to {np.nanmax(numbers):g}" if words.startswith("numbers") else words


def _accuracy_alone(cells: pd.Series, numbers: np.ndarray | None, labels: pd.Series) -> float | None:
    """Out of fold, if it is suspiciously high. Whether a cell is empty counts too."""
    rows = np.flatnonzero(labels != "")
    rows = rows[:: len(rows) // _SAMPLED_ROWS + 1]
    if len(rows) < _FEWEST_ROWS_TO_JUDGE:
        return None
    truth, values = pd.factorize(labels)[0][rows], pd.factorize(cells)[0] if numbers is None else numbers
    ranks = pd.Series(values[rows]).rank(method="dense").fillna(0).to_numpy(np.int64)
    folds = np.random.default_rng(0).permutation(len(rows)) % _FOLDS
    wrong = 0.0
    for held_out in (folds == fold for fold in range(_FOLDS)):
        guessed = _label_of_nearest(ranks[~held_out], truth[~held_out], ranks[held_out])
        wrong += (guessed != truth[held_out]).sum() / len(rows)
    return 1 - wrong if wrong < _LEAK * (1 - np.bincount(truth).max() / len(truth)) else None


def _label_of_nearest(ranks: np.ndarray, labels: np.ndarray, asked: np.ndarray) -> np.ndarray:
    """The commonest label of the nearest rank. A full-grown tree says the same, in twenty times as long."""
    classes = labels.max() + 1
    pairs, counts = np.unique(ranks * classes + labels, return_counts=True)
    pairs = pairs[np.argsort(-counts, kind="stable")]
    known, commonest = np.unique(pairs // classes, return_index=True)
    midpoints = (known[1:] + known[:-1]) / 2
    return pairs[commonest[np.searchsorted(midpoints, asked)]] % classes
