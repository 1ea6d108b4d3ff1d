"""Cells as people type them: text, numbers in any regional spelling, dates, and nothing at all."""

import re
import unicodedata
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api.types import is_datetime64_any_dtype, is_float_dtype, is_numeric_dtype, is_object_dtype

from alma_lightning.errors import InputError, quote

NO_VALUE = ("", "na", "n/a", "nan", "null", "#n/a", "?", "-", ".")
FAILED = "failed"

_DECIMAL = {  # spellings that only one of the two decimal marks explains
    ",": r"[-+]?(0?,\d+|\d+,(\d{1,2}|\d{4,})|\d{4,},\d+|\d{1,3}(\.\d{3})+,\d+|\d{1,3}(\.\d{3}){2,})([eE][-+]?\d+)?",
    ".": r"[-+]?(0?\.\d+|\d+\.(\d{1,2}|\d{4,})|\d{4,}\.\d+|\d{1,3}(,\d{3})+\.\d+|\d{1,3}(,\d{3}){2,})([eE][-+]?\d+)?",
}
_DATE = r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[ -][A-Za-z]{3,9}[ -]\d{4})([ T].*)?"


class CellError(InputError):
    """One bad cell. `naming_cases` adds the file and the case."""

    def __init__(self, column: pd.Series, bad: np.ndarray, problem: str) -> None:
        first = int(np.argmax(bad))
        self.row: Hashable = column.index[first]
        super().__init__(f"column {quote(column.name)}: {quote(column.iloc[first])} {problem}")


@contextmanager
def naming_cases(table: pd.DataFrame, id_column: str | None) -> Iterator[None]:
    try:
        yield
    except CellError as error:
        case = f" (case {quote(table.loc[[error.row], id_column].iloc[0])})" if id_column in table else ""
        raise InputError(f"{source_of(table)}, row {error.row}{case}, {error}") from error


def source_of(table: pd.DataFrame) -> str:
    return table.attrs.get("source", "The table")


def text(column: pd.Series) -> pd.Series:
    """Cells as stripped text, empty where there is no value. The number 1.0 is "1", as a spreadsheet shows it."""
    if is_float_dtype(column) or is_object_dtype(column):
        column = column.map(lambda cell: f"{cell:.0f}" if isinstance(cell, float) and cell.is_integer() else cell)
    return column.astype("str").fillna("").str.strip()


def fold(name: str) -> str:
    """What is left of a name when letter case, accents' encoding, spacing and a full stop are ignored."""
    name = " ".join(unicodedata.normalize("NFKC", name).casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$|(?<=[^\W\d])\.$", r"\1", name)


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
    codes, distinct = pd.factorize(names)
    return np.array([places.get(name, places.get(fold(name), -1)) for name in distinct], dtype=np.int64)[codes]


def results_among_marks(cells: pd.DataFrame, place: bool) -> dict[str, list[str]]:
    """Per column, the marks that are values there: "failed" beside "passed", "-" beside "+", NA for Namibia."""
    found = {}
    for name, column in cells.select_dtypes(exclude="number").items():
        lower = pd.Series(text(column).unique(), dtype="str").str.lower()
        meant = {FAILED: True, "-": lower.str.startswith("+").any(), "na": place and cells.shape[1] == 1}
        marks = [mark for mark, possible in meant.items() if possible and (lower == mark).any()]
        if marks and kind_of(lower[lower != FAILED]) == "category":
            found[name] = marks
    return found


def empty_and_failed(cells: pd.DataFrame, results: dict[str, list[str]]) -> tuple[np.ndarray, np.ndarray]:
    """Per row: are all the cells empty, and is the measurement marked as failed?"""
    empty, failed = np.ones(len(cells), bool), np.zeros(len(cells), bool)
    for name, column in cells.items():
        if is_numeric_dtype(column):
            empty &= column.isna().to_numpy()
        else:
            lower, meant = text(column).str.lower(), results.get(name, [])
            empty &= lower.isin(set(NO_VALUE).difference(meant)).to_numpy()
            failed |= (lower == FAILED).to_numpy() & (FAILED not in meant)
    return empty, failed


def decimal_mark(cells: pd.Series) -> str | None:
    """The decimal mark that these cells prove, if any."""
    proven = [mark for mark, pattern in _DECIMAL.items() if cells.str.fullmatch(pattern).any()]
    return proven[0] if len(proven) == 1 else None


def _parse(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """The values, NaN where there is none, and which cells hold something that is not a number."""
    if is_numeric_dtype(column):
        return column.to_numpy(np.float64, na_value=np.nan), np.zeros(len(column), bool)
    cells = text(column)
    if column.attrs.get("decimal") != ",":
        with suppress(pa.ArrowInvalid):  # the usual case, at Arrow's speed
            values = pa.array(cells.where(cells != "")).cast(pa.float64()).to_numpy(zero_copy_only=False)
            return values, np.zeros(len(column), bool)
    filled = ~cells.str.lower().isin(NO_VALUE)
    cells = cells.str.normalize("NFKC").str.replace("\u2212", "-").str.replace(r"(\d)[ ']+(\d{3})", r"\1\2", regex=True)
    cells = cells.str.replace(r"^\(([\d.,]+)\)$", r"-\1", regex=True).str.replace(r"^([\d.,]+)-$", r"-\1", regex=True)
    mark = decimal_mark(cells) or column.attrs.get("decimal")
    ambiguous = cells.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").to_numpy()
    if mark is None and ambiguous.any():
        raise CellError(column, ambiguous, "has a comma that may mark decimals or thousands. Use a decimal point.")
    if mark == "," and not cells.str.contains(r"\.\d{3}[.,]").any():
        ambiguous = cells.str.fullmatch(r"[-+]?[1-9]\d{0,2}\.\d{3}").to_numpy()
        if ambiguous.any():
            raise CellError(
                column, ambiguous, "may have a thousands point, as other cells have decimal commas. Drop it."
            )
    grouping = "." if mark == "," else ","
    grouped = cells.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}(\{grouping}\d{{3}})+([.,]\d+)?")
    cells = cells.where(~grouped, cells.str.replace(grouping, "")).str.replace(",", ".")
    values = pd.to_numeric(cells.where(filled), errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return values, filled.to_numpy() & np.isnan(values)


def numbers(column: pd.Series) -> np.ndarray:
    values, unreadable = _parse(column)
    if unreadable.any():
        remedy = "Correct or empty the cell, or list the column under `categorical` before fitting."
        raise CellError(column, unreadable, f"is not a number. {remedy}")
    if np.isinf(values).any():
        raise CellError(column, np.isinf(values), "is not finite. Correct or empty the cell.")
    return values


def _day_and_month(cells: pd.Series) -> list[pd.Series]:
    return [part for _, part in cells.str.extract(r"^(\d\d?)[-/.](\d\d?)[-/.]\d{4}").astype(float).items()]


def has_day_first(column: pd.Series) -> bool | None:
    """What the dates themselves prove, if anything."""
    first, second = (bool((part > 12).any()) for part in _day_and_month(text(column)))
    return None if first == second else first


def days(column: pd.Series, usually_day_first: bool | None = None) -> np.ndarray:
    """Dates as days since 1970, NaN where there is none."""
    cells = text(column)
    cells = cells.where(~cells.str.lower().isin(NO_VALUE))
    (first, second), proven = _day_and_month(cells), has_day_first(column)
    day_first = usually_day_first if proven is None else proven
    ambiguous = (first.notna() & (first != second)).to_numpy()
    if ambiguous.any() and day_first is None:
        raise CellError(column, ambiguous, "may have its day or its month first. Write dates as 2024-12-31.")
    dates = pd.to_datetime(cells, format="mixed", errors="coerce", utc=True)
    if day_first:
        dates = dates.mask(
            first.notna(), pd.to_datetime(cells, format="mixed", errors="coerce", utc=True, dayfirst=True)
        )
    unreadable = (cells.notna() & (dates.isna() | ~cells.str.fullmatch(_DATE, na=False))).to_numpy()
    if unreadable.any():
        raise CellError(column, unreadable, "is not a date. Write dates as 2024-12-31.")
    return ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float64, na_value=np.nan)


def kind_of(column: pd.Series) -> str:
    """What most of a column's filled cells hold: number, date or category."""
    if is_datetime64_any_dtype(column):
        return "date"
    if column.dtype == bool:
        return "category"
    values, unreadable = _parse(column)
    if unreadable.sum() <= np.sum(~np.isnan(values)):
        return "number"
    others = text(column)[unreadable]
    if others.str.fullmatch(_DATE).mean() > 0.5:
        return "date"
    with_units = others.str.fullmatch(r"-?[\d.,]+ ?[^\d\s.,]{1,8}").mean() > 0.5 and others.nunique() > 20
    return "number" if with_units else "category"  # "12 mg" is a number gone wrong, which `numbers` will name
