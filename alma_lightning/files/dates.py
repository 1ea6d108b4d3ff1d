"""Dates in any usual spelling, as days since 1970."""

import math
import re
from collections.abc import Hashable
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, available_timezones

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from alma_lightning.errors import InputError, quote, require, suggest
from alma_lightning.files.cells import NO_RESULT, distinct, strings
from alma_lightning.files.problems import Values, by_problem

_TIME = r"(?P<time>[ T,]+\d.*)?"
_YEAR_FIRST = re.compile(rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?){_TIME}")
_YEAR_LAST = re.compile(
    rf"(?!\d\.\d\d?\.\d\d$)(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)[-/.] ?(?P<year>\d{{4}}|\d\d){_TIME}"
)
_MONTH = r"(?P<month>(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec))[A-Za-z]*\.?"
_DAY, _YEAR = r"(?P<day>\d\d?)(st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_NAMED = [
    re.compile(rf"{_DAY}[-/ ]?{_MONTH},?[-/ ]?{_YEAR}{_TIME}"),
    re.compile(rf"{_MONTH}[- ]{_DAY},?[- ]{_YEAR}{_TIME}"),
]
_RANGE = re.compile(r"(?P<start>\d{4}-\d\d-\d\d[^/]*)/(?P<end>\d\d[-\dT:.+Z]*)")  # ISO 8601, as GBIF writes it
_WITH_A_CLOCK = (
    r"^(?P<date>[^:]*\d)[ T,]+(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?Z?$"
)
_ENDS_IN_A_ZONE = r"(?i):\d\d(\.\d+)? ?([ap]m ?)?(z|utc|gmt|[-+]\d\d?(:?\d\d)?)$"
_HL7 = {
    r"^(\d{4})(\d\d)(\d\d)$": r"\1-\2-\3",
    r"^(\d{4})(\d\d)(\d\d)T?(\d\d)(\d\d)(\d\d(?:\.\d+)?(?:Z|[-+]\d{4})?)$": r"\1-\2-\3 \4:\5:\6",
    r"^(\d{4})(\d\d)(\d\d)T?(\d\d)(\d\d(?:Z|[-+]\d{4})?)$": r"\1-\2-\3 \4:\5",
}
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_FIRST_SHORT_YEAR = 1930  # as Excel has it: 29 is 2029, and 30 is 1930
_DAY_SECONDS = 86_400
_TWO_ORDERS = "may have its day or its month first. Write dates as 2024-12-31."
_NO_DATE = "is not a date. Write dates as 2024-12-31. If it means that there is none, list it under `empty`."


def looks_like_date(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in (_YEAR_FIRST, _YEAR_LAST, _RANGE, *_NAMED))


def proven_orders(cells: list[str]) -> set[bool]:
    """True if some date must have its day first, and False if some must have its month first."""
    found = [date for cell in cells if (date := _YEAR_LAST.fullmatch(cell))]
    return {part == "first" for date in found for part in ("first", "second") if int(date[part]) > 12}


def from_hl7(cells: pa.Array) -> pa.Array:
    """Spell 202511031200 as 2025-11-03 12:00. That is for a column which is known to hold times."""
    if not pc.any(pc.ascii_is_decimal(pc.utf8_slice_codeunits(cells, 0, 8))).as_py():
        return cells
    for compact, usual in _HL7.items():
        cells = pc.replace_substring_regex(cells, compact, usual)
    return cells


class Calendar:
    """Reads one column of times in chunks. An order of day and month that one chunk has proven holds for the rest."""

    def __init__(self, timezone: str | None) -> None:
        """`timezone` is that of the times which name none. Without it, they count as UTC."""
        self.timezone = zone_named(timezone) if timezone else None
        self.day_first: bool | None = None
        self.zoned: dict[bool, Hashable] = {}  # the first row with a zone, and the first without

    def milliseconds(self, column: pd.Series) -> pa.Array:
        """Since 1970, in UTC."""
        cells = from_hl7(strings(column))
        if len(orders := proven_orders(distinct(_parted(cells)[0])[0])) == 1:
            (self.day_first,) = orders
        found = days(pd.Series(pd.array(cells, "str")), self.day_first)._replace(column=column).checked()
        times = pd.DatetimeIndex((found * 1000 * _DAY_SECONDS).round().astype("datetime64[ms]"))
        has_zone = pc.match_substring_regex(cells, _ENDS_IN_A_ZONE).to_numpy(zero_copy_only=False)
        for zoned in np.unique(has_zone[times.notna()]).tolist():
            self.zoned.setdefault(zoned, column.index[times.notna() & (has_zone == zoned)][0])
        if self.timezone:  # an hour that the clocks show twice counts as the later one
            local = times.tz_localize(self.timezone, ambiguous=np.zeros(len(times), bool), nonexistent="shift_forward")
            times = times.where(has_zone, local.tz_convert(None))
        return pa.array(times).cast(pa.int64())


def zone_named(name: str) -> ZoneInfo:
    known = {zone.casefold(): zone for zone in available_timezones()}
    hint = suggest(name, known.values()) or " Name one such as Europe/Berlin, or UTC."
    require(name.casefold() in known, f"There is no timezone {quote(name)}.{hint}")
    return ZoneInfo(known[name.casefold()])


def days(column: pd.Series, usually_day_first: bool | None = None, independent: bool = False) -> Values:
    """NaN where there is no date. A range stands for its middle. `independent` cells prove nothing about each other."""
    dates, seconds = _parted(strings(column))
    spelled, which = distinct(dates)
    orders = set() if independent else proven_orders(spelled)
    values, faults = np.full(len(spelled), np.nan), np.full(len(spelled), "", object)
    for place, cell in enumerate(spelled):
        if cell.lower() in NO_RESULT:
            continue
        try:
            values[place] = _days(cell, orders, usually_day_first)
            faults[place] = _TWO_ORDERS if math.isnan(values[place]) else ""
        except ValueError:
            faults[place] = _NO_DATE
    return Values(column, values[which] + seconds / _DAY_SECONDS, by_problem(faults, which))


def lone_date(cell: str, usually_day_first: bool | None) -> str:
    """A cell that came by itself, in ISO 8601. A refusal's message follows the cell."""
    try:
        day = _days(cell, set(), usually_day_first)
        require(not math.isnan(day), _TWO_ORDERS)
        moment = datetime.fromtimestamp(0, UTC) + timedelta(seconds=round(day * _DAY_SECONDS))
    except InputError:
        raise
    except (ValueError, OverflowError) as error:
        raise InputError("is not a date. Write it as 2024-12-31.") from error
    return moment.replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")


def _parted(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Take any plain time of day off each cell, as seconds. What is left repeats itself, and is quick to read."""
    parts = pc.extract_regex(cells, _WITH_A_CLOCK)
    hour, minute, second = (
        pc.binary_join_element_wise("0", pc.struct_field(parts, name).cast(pa.string()), "").cast(pa.float64())
        for name in ("hour", "minute", "second")
    )
    seconds = [part.fill_null(0).to_numpy() for part in (hour, minute, second)]
    return pc.coalesce(pc.struct_field(parts, "date"), cells), 3600 * seconds[0] + 60 * seconds[1] + seconds[2]


def _days(cell: str, orders: set[bool], usually_day_first: bool | None) -> float:
    """NaN if the day cannot be told from the month."""
    if found := _RANGE.fullmatch(cell):
        start, end = found["start"], found["end"]
        end = start[: 10 - len(end)] + end if len(end) < 10 else end  # 2014-06-01/08 leaves out what repeats
        return (_days(start, set(), None) + _days(end, set(), None)) / 2
    if found := _YEAR_FIRST.fullmatch(cell):
        return _moment(found, int(found["month"]), int(found["day"]))
    if found := _YEAR_LAST.fullmatch(cell):
        first, second = int(found["first"]), int(found["second"])
        if first == second or max(first, second) > 12:
            day_first: bool | None = first > 12
        elif orders:
            day_first = next(iter(orders)) if len(orders) == 1 else None
        else:
            day_first = found["mark"] == "." or usually_day_first  # nobody writes the month first with dots
        if day_first is None:
            return math.nan
        return _moment(found, second, first) if day_first else _moment(found, first, second)
    for form in _NAMED:
        if found := form.fullmatch(cell):
            return _moment(found, _MONTHS.index(found["month"].lower()) + 1, int(found["day"]))
    raise ValueError(cell)


def _moment(found: re.Match[str], month: int, day: int) -> float:
    year = int(found["year"])
    if len(found["year"]) == 2:
        year = _FIRST_SHORT_YEAR + (year - _FIRST_SHORT_YEAR) % 100
    moment = datetime(year, month, day, tzinfo=UTC)
    if found["time"]:
        moment = pd.Timestamp(f"{moment.date()} {found['time'].lstrip(' T,')}")  # without a zone, it counts as UTC
    return moment.timestamp() / _DAY_SECONDS
