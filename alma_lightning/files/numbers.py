"""Numbers as people and instruments write them: any regional spelling, a unit or currency, a detection limit."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_numeric_dtype

from alma_lightning.errors import InputError, quote, require
from alma_lightning.files.cells import NO_RESULT, distinct, is_among, strings
from alma_lightning.files.problems import Values, by_problem
from alma_lightning.files.units import unit_key

UNSURE = "?"  # as a file's decimal mark: nothing proves one, and its semicolons hint at a comma

_AMOUNT = re.compile(
    r"(?P<bound>[<>]=?|[≤≥])? ?(?P<open>\()?(?P<sign>[-+])?(?P<currency>[A-Z]{0,2}[$€£¥₹])? ?(?P<inner_sign>-)?"
    r"(?P<digits>[.,]\d+|\d+([.,]\d+|[ '\u2019]\d{3}(?!\d))*\.?)(?P<exponent>[eE][-+]?\d+)?"
    r"(?P<minus>-$)? ?(?P<unit>([^\W\d_]|[%‰°$€£¥₹]|/[^\W\d]|10[\^*]).{0,20}?)?(?(open)\))"
)
_WITH_DECIMAL = {  # each mark's well-formed numbers
    ".": re.compile(r"(\d*|[1-9]\d{0,2}(,\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?"),
}
_MAYBE_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")
_BEYOND_A_LIMIT = 1e-6  # "<5" is this share below 5: it ranks below 5, and above all that is clearly less
_PLAUSIBLE_WITHIN = 10  # times the training values
_NOT_A_NUMBER = (
    "is not a number. Correct or empty the cell; or, before fitting, list the word under `empty` if it means that "
    "there is no value, or the column under `categorical`."
)
_VAGUE = "is a limit that training never had, and many of its values lie beyond it. Write the value, or `failed`."


class Notation(NamedTuple):
    """How a file writes its cells."""

    decimal: str | None = None  # its mark, if that is known
    independent: bool = False  # did its rows come one by one? Then none is evidence of how another is meant


class Amount(NamedTuple):
    readings: dict[str, float]  # its value under each decimal mark that explains it
    unit: str
    bound: int = 0  # -1 if the value lies somewhere below it, and 1 if above

    @property
    def ambiguous(self) -> bool:
        """Such as 1.234 or 1,234."""
        return len(set(self.readings.values())) > 1


class Limits(NamedTuple):
    """What a column's training values say of a cell such as <0.5."""

    seen: Sequence[float]  # the values of such cells
    low: float  # a fifth of the distinct, exact values lie below it
    high: float  # and a fifth above

    def is_vague(self, bound: int, value: float) -> bool:
        """Could it stand for values that the model tells apart?"""
        return bool(bound) and (value > self.low if bound < 0 else value < self.high) and value not in self.seen


def amount(cell: str) -> Amount | None:
    found = _AMOUNT.fullmatch(unicodedata.normalize("NFKC", cell).replace("\u2212", "-"))
    if not found:
        return None
    digits, readings = re.sub(r"[ '\u2019]", "", found["digits"]), {}
    negative = found["sign"] == "-" or found["inner_sign"] or found["open"] or found["minus"]
    bound = (-1 if found["bound"][0] in "<≤" else 1) if found["bound"] else 0
    for mark, grouping in (".,", ",."):
        if _WITH_DECIMAL[mark].fullmatch(digits) and not (found["exponent"] and grouping in digits):
            value = float(digits.replace(grouping, "").replace(mark, ".") + (found["exponent"] or ""))
            value = -value if negative else value
            readings[mark] = value + bound * _BEYOND_A_LIMIT * (abs(value) or 1) if bound else value
    unit = ((found["currency"] or "") + (found["unit"] or "")).replace(" ", "")
    return Amount(readings, unit, bound) if readings else None


def unambiguous(number: str) -> str:
    """A program's number, spelt so that no other cell of its column can make it thousands."""
    return f"{number}0" if _MAYBE_THOUSANDS.fullmatch(number) else number


def proven_marks(amounts: Iterable[Amount | None]) -> set[str]:
    """The decimal marks that are the only explanation of some cell."""
    return {mark for found in amounts if found and len(found.readings) == 1 for mark in found.readings}


def numbers(
    column: pd.Series,
    notation: Notation,
    unit: str = "",
    known_range: Sequence[float] | None = None,
    limits: Limits | None = None,
) -> Values:
    """NaN where there is none. `unit`, `known_range` and `limits` are what training saw in this column."""
    faults: dict[str, np.ndarray] = {}
    if is_numeric_dtype(column) and unit != "%":
        values = column.to_numpy(np.float64, na_value=np.nan)
    else:
        cells = strings(column.map(_as_a_program_means_it) if column.dtype == object else column)
        plain = None if unit == "%" or notation.independent else plain_numbers(cells, notation.decimal)
        if plain is None or _may_hide_thousands(plain, notation.decimal, known_range):
            plain, faults = _read_one_by_one(cells, notation, unit, known_range, limits)
        values = plain
    if np.isinf(values).any():
        faults["is not finite. Correct or empty the cell."] = np.isinf(values)
    return Values(column, values, faults)


def _as_a_program_means_it(cell: object) -> object:
    return unambiguous(str(cell)) if isinstance(cell, float) else cell


def plain_numbers(cells: pa.Array, file_mark: str | None) -> np.ndarray | None:
    """The usual column, at Arrow's speed. None if any cell needs a closer look."""
    if file_mark == ",":
        if pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    with suppress(pa.ArrowInvalid):
        return cells.cast(pa.float64()).to_numpy()
    with suppress(pa.ArrowInvalid):
        return pc.if_else(is_among(cells, NO_RESULT), None, cells).cast(pa.float64()).to_numpy(zero_copy_only=False)
    return None


def _plausible(values: np.ndarray, known_range: Sequence[float]) -> np.ndarray:
    low, high = known_range
    smallest = 0 if low <= 0 <= high else min(abs(low), abs(high))
    return (abs(values) >= smallest / _PLAUSIBLE_WITHIN) & (abs(values) <= max(-low, high) * _PLAUSIBLE_WITHIN)


def _may_hide_thousands(values: np.ndarray, file_mark: str | None, known_range: Sequence[float] | None) -> bool:
    if file_mark == UNSURE or (file_mark is None and known_range is None):
        return True
    if known_range is None:
        return False
    return bool((~_plausible(values, known_range) & _plausible(1000 * values, known_range)).any())


def _read_one_by_one(
    cells: pa.Array, notation: Notation, unit: str, known_range: Sequence[float] | None, limits: Limits | None
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    spelled, which = distinct(cells)
    amounts = list(map(amount, spelled))
    evidence = [] if notation.independent else amounts
    marks, file_mark = proven_marks(evidence), notation.decimal
    if not marks and file_mark is None and _whole_hundreds_beside_thousands(evidence):
        file_mark = UNSURE
    values, faults = np.full(len(spelled), np.nan), np.full(len(spelled), "", object)
    for place, (cell, found) in enumerate(zip(spelled, amounts, strict=True)):
        if found is None:
            values[place] = math.inf if cell.lower().lstrip("+-") in ("inf", "infinity") else math.nan
            faults[place] = "" if cell.lower() in NO_RESULT or values[place] == math.inf else _NOT_A_NUMBER
        elif not _is_in(found, unit):
            expected = f"is not in {quote(unit)}, the column's unit" if unit else "has a unit, and the column has none"
            faults[place] = f"{expected}. Write all of its cells in one unit and one way."
        elif not found.ambiguous:
            values[place] = next(iter(found.readings.values()))
        elif mark := _settle(cell, found, marks, file_mark, known_range):
            values[place] = found.readings[mark]
        else:
            faults[place] = _two_readings(cell)
        if found and limits and limits.is_vague(found.bound, values[place]):
            values[place], faults[place] = math.nan, _VAGUE
    return values[which], by_problem(faults, which)


def lone_number(cell: str | float, unit: str, known_range: Sequence[float] | None) -> str | float:
    """A cell that came by itself, in the one spelling that no table can misread. That is text if it has a limit or a
    unit. A refusal's message follows the cell.
    """
    written = unambiguous(str(cell)) if isinstance(cell, float) else str(cell)
    digits = written.lstrip("<>=≤≥ ")
    found, in_unit = amount(written) and amount(digits), f" in {quote(unit)}" * bool(unit)
    if not (found and _is_in(found, unit) and all(map(math.isfinite, found.readings.values()))):
        raise InputError(f"is not a number{in_unit}. Write the number {'with that sign' if unit == '%' else 'alone'}.")
    # No file says what its point means, so it may be of thousands wherever training saw values that large.
    may_be_thousands = known_range and max(map(abs, found.readings.values())) <= max(map(abs, known_range))
    file_mark = UNSURE if may_be_thousands else None
    mark = _settle(digits, found, set(), file_mark, known_range) if found.ambiguous else next(iter(found.readings))
    require(mark, _two_readings(digits))
    value, limit = found.readings[str(mark)], written.removesuffix(digits).strip()
    value = int(value) if value.is_integer() and abs(value) < 2**53 else value
    return f"{limit}{unambiguous(str(value))} {unit}".strip() if limit or unit else value


def _is_in(found: Amount, unit: str) -> bool:
    return unit_key(found.unit) == unit_key(unit) or not (found.unit or unit == "%")  # a bare 0.12 may be 12%


def _two_readings(cell: str) -> str:
    if "," in cell:
        return "has a comma that may mark decimals or thousands. Use a decimal point, or drop the comma."
    return "may have a thousands point. Drop it if so; if it is a decimal point, add a closing 0."


def _whole_hundreds_beside_thousands(amounts: list[Amount | None]) -> bool:
    """950 beside 1.200, and never a decimal place more or less, is how a column with thousands points looks."""
    return any(found and not found.ambiguous and 100 <= abs(found.readings["."]) < 1000 for found in amounts)


def _settle(
    cell: str, found: Amount, column_marks: set[str], file_mark: str | None, known_range: Sequence[float] | None
) -> str | None:
    """The decimal mark of a cell such as 1.234 or 1,234. None means that the user must say."""
    if len(column_marks) == 1:
        return next(iter(column_marks))
    readings = {mark: np.array(value) for mark, value in found.readings.items()}
    plausible = [mark for mark in readings if known_range and _plausible(readings[mark], known_range)]
    by_size = plausible[0] if len(plausible) == 1 else None
    if "," not in cell:  # a point never multiplies a value by a thousand on the word of other columns
        usual = file_mark in (".", None) and not column_marks
        return "." if by_size == "." or (usual and by_size is None) else None
    by_file = file_mark if file_mark in found.readings and not column_marks else None
    return None if by_size and by_file and by_size != by_file else by_size or by_file
