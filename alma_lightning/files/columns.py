"""A column's type. It is decided once, at `fit`, shown to the user, and stored as plain data."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import is_bool_dtype, is_numeric_dtype, is_timedelta64_dtype

from alma_lightning.errors import quote, warn
from alma_lightning.files.cells import FAILED, NO_RESULT, PENDING, distinct, is_among, strings
from alma_lightning.files.dates import days, looks_like_date, proven_orders
from alma_lightning.files.numbers import Limits, amount, numbers, plain_numbers
from alma_lightning.files.problems import Values
from alma_lightning.files.table import Table
from alma_lightning.files.units import unit_key

# `kind` is number, date or category, and a date has `day_first`. A number may have a `unit`, a usual `range`, the
# `middle` of its exact values, and the `bounds` that cells such as <0.5 gave.
ColumnType = dict[str, Any]
CATEGORY: ColumnType = {"kind": "category"}
_MAY_BE_RESULTS = (FAILED, PENDING, "-", "na")
_DIGITS_OF_A_MONTH = 2  # or of an hour, which is padded as a matter of course
_MOST_CODES = 9  # more distinct numbers than this are measurements, however many cells say "not done"
_MOST_LABELS_WITH_A_SUFFIX = 20  # such as 1st and 2nd; more are numbers in mixed units


def column_type(table: Table, name: str) -> ColumnType:
    """By what most cells hold. The others are not excused: `read_values` will name them."""
    column = table[name]
    if is_bool_dtype(column):
        return CATEGORY
    if is_numeric_dtype(column):
        return {"kind": "number", "unit": ""}
    if is_timedelta64_dtype(column):
        return {"kind": "number", "unit": "days"}
    if _holds_codes(cells := strings(column), name):
        return CATEGORY
    if plain_numbers(cells, table.notation_of(name).decimal) is not None:
        return {"kind": "number", "unit": ""}
    spelled, which = distinct(cells.filter(~is_among(cells, NO_RESULT)))
    counts = np.bincount(which, minlength=len(spelled))

    def most(chosen: Sequence[bool]) -> bool:
        """Most cells, or most of many distinct values."""
        by_cells = counts[np.array(chosen, bool)].sum() >= counts.sum() / 2
        return by_cells or (sum(chosen) > _MOST_CODES and sum(chosen) > len(spelled) / 2)

    dates = list(map(looks_like_date, spelled))
    if any(dates) and most(dates):
        orders = proven_orders(spelled)
        return {"kind": "date", "day_first": next(iter(orders)) if len(orders) == 1 else None}
    amounts = list(map(amount, spelled))
    units: Counter[str] = Counter()
    for parsed, count in zip(amounts, counts, strict=True):
        if parsed:
            units[parsed.unit] += count
    bare = [parsed is not None and not parsed.unit for parsed in amounts]
    if most([parsed is not None for parsed in amounts]):
        one_unit = len({unit_key(unit) for unit in units if unit}) <= 1
        if one_unit or most(bare) or len(spelled) > _MOST_LABELS_WITH_A_SUFFIX:
            bounds = sorted(
                {value for parsed in amounts if parsed and parsed.bound for value in parsed.readings.values()}
            )
            found = {"kind": "number", "unit": units.most_common(1)[0][0] if units else ""}
            return found | {"bounds": bounds} if bounds else found
    if sum(bare) > len(spelled) / 2:
        warn(
            f"Column {quote(name)} has numbers among its words, and is read as categories. If the words mean "
            "that there is no value, list them under `empty`. If this is right, list the column under `categorical`."
        )
    return CATEGORY


def _holds_codes(cells: pa.Array, name: str) -> bool:
    """No amount is written 0420 beside 420. Where zeros may only pad to one width, the column stays numbers."""
    led = cells.filter(pc.starts_with(cells, "0"))
    if not len(led := led.filter(pc.match_substring_regex(led, r"^0\d+(\.\d+)?$"))):
        return False
    wholes = pc.struct_field(pc.extract_regex(cells, r"^(?P<whole>\d+)(?:\.\d+)?$"), "whole").drop_null()
    widths = pc.min_max(pc.utf8_length(wholes)).as_py()
    padded = all(len(cell.partition(".")[0]) == widths["min"] for cell in led.unique().to_pylist())
    found = f"Column {quote(name)} has leading zeros, as in {quote(led[0].as_py())}, and is read as"
    if not padded:
        warn(f"{found} codes. If they are amounts, remove the zeros. If this is right, list it under `categorical`.")
    elif widths["min"] > _DIGITS_OF_A_MONTH:
        warn(f"{found} amounts. If they are codes, list it under `categorical`.")
    return not padded


def read_values(table: Table, name: str, stored_type: ColumnType) -> Values:
    """A column of numbers or dates as float64, NaN where it is empty."""
    column, notation = table[name], table.notation_of(name)
    if stored_type["kind"] == "date":
        return days(column, stored_type["day_first"], notation.independent)
    if is_timedelta64_dtype(column) and stored_type.get("unit") == "days":
        return Values(column, (column / pd.Timedelta(days=1)).to_numpy(), {})
    limits = Limits(stored_type.get("bounds", ()), *stored_type["middle"]) if "middle" in stored_type else None
    return numbers(column, notation, stored_type.get("unit", ""), stored_type.get("range"), limits)


def describe(stored_type: ColumnType) -> str:
    if stored_type["kind"] == "date":
        return {None: "dates", True: "dates, day first", False: "dates, month first"}[stored_type["day_first"]]
    if stored_type["kind"] == "number":
        return f"numbers in {stored_type['unit']}" if stored_type.get("unit") else "numbers"
    return "categories"


def results_among_marks(cells: pd.DataFrame, place: bool) -> dict[str, list[str]]:
    """Per column, the marks that are values there: "failed" beside "passed", "-" beside "+", NA for Namibia."""
    found = {}
    for name, column in cells.select_dtypes(exclude="number").items():
        written = strings(column)
        if not is_among(written, _MAY_BE_RESULTS).any():
            continue
        marks = [mark for mark in _MAY_BE_RESULTS if is_among(written, [mark]).any()]
        words = [cell for cell in distinct(written)[0] if cell.lower() not in NO_RESULT]
        measured = sum(bool(looks_like_date(cell) or amount(cell)) for cell in words)
        meant = {"-": any(cell.startswith("+") for cell in words), "na": place and cells.shape[1] == 1}
        if measured < len(words) / 2 and (results := [mark for mark in marks if meant.get(mark, True)]):
            found[name] = results
    return found
