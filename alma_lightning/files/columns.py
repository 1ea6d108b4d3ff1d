"""A column's type. It is decided once, at `fit`, shown to the user, and stored as plain data."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from alma_lightning.errors import quote, warn
from alma_lightning.files.cells import FAILED, NO_RESULT, PENDING, distinct, is_among, strings
from alma_lightning.files.dates import days, looks_like_date, proven_orders
from alma_lightning.files.numbers import amount, numbers, plain_numbers

# `kind` is number, date or category. A number may have a `unit`, and a date has `day_first`.
ColumnType = dict[str, Any]
CATEGORY: ColumnType = {"kind": "category"}
_MOST_CODES = 9  # more distinct numbers than this are measurements, however many cells say "not done"
_MOST_LABELS_WITH_A_SUFFIX = 20  # such as 1st and 2nd; more are numbers in mixed units


def column_type(column: pd.Series) -> ColumnType:
    """By what most cells hold. The others are not excused: `read_values` will name them."""
    if is_bool_dtype(column):
        return CATEGORY
    if is_numeric_dtype(column) or plain_numbers(cells := strings(column), column.attrs.get("decimal")) is not None:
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
    for own, count in zip(amounts, counts, strict=True):
        if own:
            units[own.unit] += count
    bare = [own is not None and not own.unit for own in amounts]
    if most([own is not None for own in amounts]):
        one_unit = len({unit.casefold() for unit in units if unit}) <= 1
        if one_unit or most(bare) or len(spelled) > _MOST_LABELS_WITH_A_SUFFIX:
            return {"kind": "number", "unit": units.most_common(1)[0][0] if units else ""}
    if sum(bare) > len(spelled) / 2:
        warn(
            f"Column {quote(column.name)} has numbers among its words, and is read as categories. If the words mean "
            "that there is no value, list them under `empty`. If this is right, list the column under `categorical`."
        )
    return CATEGORY


def read_values(column: pd.Series, own: ColumnType, known_range: Sequence[float] | None = None) -> np.ndarray:
    """A column of numbers or dates as float64, NaN where it is empty."""
    if own["kind"] == "date":
        return days(column, own["day_first"])
    return numbers(column, own.get("unit", ""), known_range)


def describe(own: ColumnType) -> str:
    if own["kind"] == "date":
        return {None: "dates", True: "dates, day first", False: "dates, month first"}[own["day_first"]]
    if own["kind"] == "number":
        return f"numbers in {own['unit']}" if own.get("unit") else "numbers"
    return "categories"


def results_among_marks(cells: pd.DataFrame, place: bool) -> dict[str, list[str]]:
    """Per column, the marks that are values there: "failed" beside "passed", "-" beside "+", NA for Namibia."""
    found = {}
    for name, column in cells.select_dtypes(exclude="number").items():
        own = strings(column)
        marks = [mark for mark in (FAILED, PENDING, "-", "na") if is_among(own, [mark]).any()]
        if not marks:
            continue
        words = [cell for cell in distinct(own)[0] if cell.lower() not in NO_RESULT]
        measured = sum(bool(looks_like_date(cell) or amount(cell)) for cell in words)
        meant = {"-": any(cell.startswith("+") for cell in words), "na": place and cells.shape[1] == 1}
        if measured < len(words) / 2 and (results := [mark for mark in marks if meant.get(mark, True)]):
            found[name] = results
    return found
