"""Cells as text: their spellings, and the marks for a value that is missing."""

import re
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_float_dtype, is_numeric_dtype, is_object_dtype

from alma_lightning.errors import InputError, quote
from alma_lightning.files.mapped import by_slices
from alma_lightning.seeds import keys_of

NO_VALUE = ("", "na", "n/a", "nan", "null", "#n/a", "?", "-", ".", "\u2013", "\u2014")
FAILED, PENDING = "failed", "pending"
NO_RESULT = (*NO_VALUE, FAILED, PENDING)
_MOST_JOINTS = 12  # in one name
IMAGE_BYTES = re.compile(rb"(?s)\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|BM....\0\0|RIFF....WEBP|\0...ftyp")


def strings(column: pd.Series) -> pa.Array:
    """Cells as stripped text, empty where there is no value. The number 1.0 is "1", as a spreadsheet shows it.

    In Arrow, whose calls take a tenth of pandas' time on a few cells.
    """
    if is_float_dtype(column) or is_object_dtype(column):
        try:
            column = column.map(_as_shown)
        except UnicodeDecodeError as error:
            raise InputError(f"Column {quote(column.name)} holds bytes that are not UTF-8. Save it as text.") from error
    cells = pa.array((column if column.dtype == "str" else column.astype("str")).array)
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    return pc.utf8_trim_whitespace(cells.fill_null("") if cells.null_count else cells)


def _as_shown(cell: object) -> object:
    if isinstance(cell, bytes):
        return f"an image of {len(cell)} bytes ({zlib.crc32(cell):08x})" if IMAGE_BYTES.match(cell) else cell.decode()
    if isinstance(cell, float):
        return f"{cell:.0f}" if cell.is_integer() else cell
    if isinstance(cell, list | tuple | np.ndarray):  # briefly, yet so that other numbers give other text
        values = cell.tolist() if isinstance(cell, np.ndarray) and cell.dtype == object else cell
        content = values.tobytes() if isinstance(values, np.ndarray) else repr(values).encode()
        return f"a list of {len(cell)} ({zlib.crc32(content):08x})" if len(cell) else ""
    return cell


def as_text(cell: object) -> str:
    """One cell, as `strings` shows it."""
    return "" if cell is None else str(_as_shown(cell)).strip()


def text(column: pd.Series) -> pd.Series:
    """As `strings`, in a column with the same rows and name."""
    return pd.Series(pd.array(strings(column), dtype="str"), column.index, name=column.name)


def hashes(column: pd.Series) -> np.ndarray:
    """(rows,) They are equal where the cells are, and take less memory to compare."""
    return by_slices(lambda cells: keys_of(text(cells)), column)


def distinct(cells: pa.Array) -> tuple[list[str], np.ndarray]:
    """The distinct cells, and each cell's place among them. Most columns repeat themselves."""
    encoded = cells.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def is_among(cells: pa.Array, marks: Iterable[str]) -> np.ndarray:
    """In any letter case. The marks are in lower case."""
    return pc.is_in(pc.utf8_lower(cells), pa.array(marks, cells.type)).to_numpy(zero_copy_only=False)


def fold(name: str) -> str:
    """What is left of a name when letter case, accents' encoding, spacing and a full stop are ignored."""
    if name.isascii() and name.isalpha():  # such as a read, which is long
        return name.lower()
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    name = re.sub(r"^'+(?=[-+=@])", "", name)  # a spreadsheet's guard
    return re.sub(r"^(-?\d+)[.,]0+$|(?<=[^\W\d])\.$", r"\1", name)


def names_in(cell: str, joints: str, is_known: Callable[[str], object]) -> list[str]:
    """A name may itself hold a joint, as "Influenza A, rapid test" does, so the longest known one goes first."""
    edges = [-1, *(place for place, letter in enumerate(cell) if letter in joints), len(cell)]
    names, start = [], 0
    while start < len(edges) - 1:
        runs = {end: cell[edges[start] + 1 : edges[end]].strip() for end in range(start + 1, len(edges))[:_MOST_JOINTS]}
        start = max((end for end, run in runs.items() if is_known(run)), default=start + 1)
        names.append(runs[start])
    return names


def spellings(names: pd.Series) -> dict[str, str]:
    """Map each spelling to the one it stands for. A rare variant is a slip; a common one (Aa beside AA) is meant."""
    counts = names.value_counts().sort_index().sort_values(ascending=False, kind="stable").to_dict()
    usual: dict[str, str] = {}
    meant = {}
    for name, count in counts.items():
        main = usual.setdefault(fold(name), name)
        differs_in_case = name.lower() == main.lower()
        meant[name] = name if differs_in_case and count > max(2, counts[main] / 10) else main
    return meant


def positions(names: pd.Series, known: list[str]) -> np.ndarray:
    """Each name's place in `known`, by its exact spelling or else its folded one; -1 if it has none."""
    places = {fold(name): place for place, name in reversed(list(enumerate(known)))}
    places |= {name: place for place, name in enumerate(known)}
    spelled, which = distinct(strings(names))
    return np.array([places.get(name, places.get(fold(name), -1)) for name in spelled], dtype=np.int64)[which]


def is_plain_number(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu"


def plain_matrix(cells: pd.DataFrame) -> np.ndarray | None:
    """(rows, columns) if all are NumPy's numbers. On a few rows, taking them one by one is most of the work."""
    if all(map(is_plain_number, cells.dtypes.tolist())):
        return cells.to_numpy(np.float64)
    return None


class Gaps(NamedTuple):
    """Which rows (rows,) lack a measurement, and why."""

    empty: np.ndarray  # it is still to be made: all its cells are empty, or one is pending
    pending: np.ndarray
    failed: np.ndarray

    @property
    def present(self) -> np.ndarray:
        return ~(self.empty | self.failed)


def gaps_in(cells: pd.DataFrame, results: dict[str, list[str]]) -> Gaps:
    """`results` has, for each column, the marks that are real results there."""
    return Gaps(*by_slices(lambda rows: _gaps_in(rows, results), cells))


def _gaps_in(cells: pd.DataFrame, results: dict[str, list[str]]) -> Gaps:
    empty, (pending, failed) = np.ones(len(cells), bool), np.zeros((2, len(cells)), bool)
    if (numbers := plain_matrix(cells)) is not None:
        return Gaps(np.isnan(numbers).all(1), pending, failed)
    for name, column in cells.items():
        if is_numeric_dtype(column):
            empty &= pd.isna(column.array)
            continue
        written, meant = strings(column), results.get(name, [])
        if empty.any():
            empty &= is_among(written, [mark for mark in NO_VALUE if mark not in meant])
        if FAILED not in meant:
            failed |= _says(written, FAILED)
        if PENDING not in meant:
            pending |= _says(written, PENDING)
    return Gaps(empty | pending, pending & ~failed, failed)


def _says(cells: pa.Array, word: str) -> np.ndarray:
    """Few cells start as the word does, and changing the case of all takes longer than reading them as numbers."""
    suspect = pc.or_(pc.starts_with(cells, word[0]), pc.starts_with(cells, word[0].upper()))
    return is_among(cells, [word]) if pc.any(suspect).as_py() else np.zeros(len(cells), bool)


def blanked(table: pd.DataFrame, empty: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Empty the cells that hold one of the user's own spellings of an empty cell, which are given for each column."""
    table = table.copy(deep=False)
    for name in filter(empty.get, empty):
        column, marks = table[name], {fold(mark) for mark in empty[name]}
        if is_numeric_dtype(column):
            found = column.isin(pd.to_numeric(pd.Series(list(marks)), errors="coerce").dropna()).to_numpy()
        else:
            found = by_slices(partial(_are_marks, marks=marks), column)
        if found.any():
            table[name] = column.mask(found)
    return table


def _are_marks(column: pd.Series, marks: set[str]) -> np.ndarray:
    spelled, which = distinct(strings(column))
    return np.array([fold(cell) in marks for cell in spelled], bool)[which]
