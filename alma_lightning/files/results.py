"""A laboratory system's export, with one row for each result. Each test becomes a column of the cases' table.

The one reader of tables reads it in chunks, and DuckDB keeps them and finds each case's first result of each test.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from alma_lightning.errors import InputError, quote, require, some, suggest, warn
from alma_lightning.files.cells import FAILED, NO_VALUE, PENDING, distinct, fold, is_among, strings
from alma_lightning.files.dates import Calendar
from alma_lightning.files.headers import wanted_as
from alma_lightning.files.numbers import Notation
from alma_lightning.files.problems import CellError
from alma_lightning.files.readers import read_chunks
from alma_lightning.files.sql import database
from alma_lightning.files.table import Table

_MEGABYTES = 500
_MOST_CELLS = 200_000_000
_LAST_OF_ALL = 10**15  # milliseconds
_TABLE = "CREATE TABLE results (place BIGINT, id VARCHAR, test INT, value VARCHAR, unit INT, time BIGINT, void BOOLEAN)"
_MATCHED = """
    CREATE OR REPLACE VIEW matched AS
    SELECT *, coalesce(time - start BETWEEN earliest AND latest, earliest IS NULL) AS timely
    FROM results JOIN cases USING (id)
"""
# A real result comes before a mark such as `pending`, then the earliest, and then the first in the file.
_FIRSTS = f"""
    SELECT "case", test, value FROM results JOIN (
        SELECT "case", min((void::HUGEINT * 4 * {_LAST_OF_ALL} + coalesce(time, {_LAST_OF_ALL}) + {_LAST_OF_ALL})
                           * 1000000000000 + place) % 1000000000000 AS place
        FROM matched WHERE timely GROUP BY "case", test
    ) USING (place)
"""
_NOT_USED = {
    "other": "are of other tests",
    "empty": "have no value",
    "unknown": "are of no known case",
    "untimely": "lie outside the hours",
    "repeated": "repeat a test",
}


@dataclass
class Results:
    """A second table, with one row for each result.

    Args:
        path: CSV, TSV (either may be gzipped), Parquet or Excel. It may be the cases' own table.
        id: The column that holds the case's id.
        test: The column that names the test. Each name is a column that a modality can list.
        value: The column of results.
        unit: The column of units. Two units for one test are refused.
        time: The column that says when a result was known. A test's first result counts.
        hours: The earliest and the latest time of a result, in hours after the case's `date`, as in [-24, 24].
    """

    path: str | Path
    id: str
    test: str
    value: str
    unit: str | None = None
    time: str | None = None
    hours: list[float] | None = None

    def __post_init__(self) -> None:
        self.path = Path(self.path).expanduser()
        if self.hours is not None:
            sound = len(self.hours) == 2 and self.hours[0] <= self.hours[1]
            require(sound, "`hours` takes the earliest and the latest hour of a result, as in [-24, 24].")
            require(self.time, "`hours` needs `time`, the column that says when each result was known.")
            self.hours = list(map(float, self.hours))

    def lie_in(self, path: Path) -> bool:
        """Is that table the export itself? Each case's own cells are then repeated in its rows."""
        return Path(self.path).resolve() == path.resolve()


@contextmanager
def open_results(
    settings: Results, wanted: list[str], id_column: str | None, date: str | None, charset: str | None
) -> Iterator["ResultsTable"]:
    """`wanted` has the names or patterns of the tests to keep. The other two are columns of the cases' table."""
    import duckdb  # slow to import

    require(id_column, "`results` finds its cases by their ids. Name their column under `id`.")
    require(date or not settings.hours, "`hours` counts from each case's own time. Name its column under `date`.")
    with database(Path(gettempdir()), _MEGABYTES) as connection:
        try:
            yield ResultsTable(connection, settings, wanted, str(id_column), date, charset)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise InputError(f"There is no room to sort {settings.path}. Free some space in {gettempdir()}.") from error


class ResultsTable:
    def __init__(
        self,
        connection: Any,
        settings: Results,
        wanted: list[str],
        id_column: str,
        date: str | None,
        charset: str | None,
    ) -> None:
        self._sql, self._settings, self._wanted, self._id, self._date = connection, settings, wanted, id_column, date
        self.units: dict[str, list[str]] = {}  # of each test, among the results within the hours
        self._tests: dict[str, int] = {}
        self._column_of: dict[str, str | None] = {}  # each test, as the file spells it
        self._unit_names: dict[str, tuple[int, str]] = {}
        self._counts: Counter[str] = Counter()
        self._of_results, self._of_cases = Calendar(), Calendar()
        self._decimal: str | None = None
        self._sql.execute(_TABLE)
        self._sql.execute("CREATE TABLE known (id VARCHAR)")
        roles = {role: name for role in ("id", "test", "value", "unit", "time") if (name := getattr(settings, role))}
        for chunk in read_chunks(Path(settings.path), list(roles.values()), charset=charset):
            for role, name in roles.items():
                chunk.expand(name, f"the results' {role}")
            with chunk.naming_cases(settings.id):
                self._insert(chunk)
        for name in (name for name in wanted if "*" not in name):
            self._tests.setdefault(name, len(self._tests))

    def fill(self, table: Table) -> Table:
        """Give these cases a column for each test. It is empty where a case has no such result."""
        size = f"{len(table):,} cases and {len(self._tests):,} tests pass the limit of {_MOST_CELLS:,} cells."
        require(
            len(table) * len(self._tests) <= _MOST_CELLS, f"{size} Is {quote(self._settings.test)} the test's name?"
        )
        in_both = [name for name in self._column_of.values() if name in table]
        twice = some(name for name in in_both if not is_among(strings(table[name]), NO_VALUE).all())
        require(not twice, f"{table.source} and {self._settings.path} both have {twice}. Keep each in one of them.")
        with table.naming_cases(self._id):
            self._sql.register("cases", self._cases(table))
        self._sql.execute(_MATCHED)
        self._sql.execute("INSERT INTO known SELECT id FROM cases")
        self._count()
        firsts = pa.table(self._sql.sql(_FIRSTS))
        self._counts.update(used=len(firsts), repeated=-len(firsts))
        cases, tests, values = firsts["case"].to_numpy(), firsts["test"].to_numpy(), firsts["value"].combine_chunks()
        by_test = np.split(tests.argsort(), np.bincount(tests, minlength=len(self._tests)).cumsum()[:-1])
        columns = {}
        for name, own in zip(self._tests, by_test, strict=False):
            places = np.full(len(table), -1)
            places[cases[own]] = own
            columns[name] = pd.array(values.take(pa.array(places, mask=places < 0)).fill_null(""), "str")
        own_cells = table.cells.drop(columns=in_both)
        found = pd.DataFrame(
            {name: cells for name, cells in columns.items() if name not in own_cells}, table.cells.index
        )
        filled = pd.concat([own_cells, found], axis=1)
        return replace(table, cells=filled, notation=Notation(self._decimal or table.notation.decimal))

    def account(self) -> list[str]:
        """Say what became of every row, once all the cases have been filled."""
        path, strangers = self._settings.path, "FROM results ANTI JOIN known USING (id)"
        ((unknown, first),) = self._sql.sql(f"SELECT count(*), min(id) FILTER (id != '') {strangers}").fetchall()
        counts = self._counts + Counter(unknown=unknown)
        if unknown:
            whose = f"such as those of {quote(first)}" if first else f"since their {quote(self._settings.id)} is empty"
            found = f"{path} has {unknown:,} results of no known case, {whose}."
            require(
                counts["used"] or counts["untimely"], f"{found} Check that {quote(self._settings.id)} holds the ids."
            )
            warn(f"{found} They are not used.")
        others = ", ".join(f"{counts[kind]:,} {words}" for kind, words in _NOT_USED.items() if counts[kind])
        used = f"{counts['used']:,} of the {counts['rows']:,} results in {Path(path).name} are used."
        return [f"{used} Of the others, {others}." if others else used]

    def warn_of_absent_tests(self) -> None:
        for name in (name for name in self._tests if name not in self._column_of.values()):
            warn(f"{self._settings.path} has no result of {quote(name)}.{suggest(name, self._column_of)}")

    def _insert(self, chunk: Table) -> None:
        settings, self._decimal = self._settings, chunk.notation.decimal
        spelled, which = distinct(strings(chunk[settings.test]))
        tests = np.array(list(map(self._number_of_test, spelled)), np.int32)[which]
        empty = is_among(strings(chunk[settings.value]), set(NO_VALUE) - {"-"})  # a minus may be a result
        kept, first = (tests >= 0) & ~empty, self._counts["rows"]
        self._counts.update(rows=len(chunk), other=int((tests < 0).sum()), empty=int((empty & (tests >= 0)).sum()))
        chunk, values = chunk.take(kept), strings(chunk[settings.value]).filter(kept)
        units, times = np.full(len(chunk), -1), np.full(len(chunk), np.nan)
        if settings.unit:
            spelled, which = distinct(strings(chunk[settings.unit]))
            units = np.array(list(map(self._number_of_unit, spelled)), np.int32)[which]
        if settings.time:
            times = self._of_results.days(chunk[settings.time])
        rows = [first + np.flatnonzero(kept), strings(chunk[settings.id]), tests[kept], values, units]
        rows += [_milliseconds(times), is_among(values, [PENDING, FAILED])]
        self._sql.from_arrow(pa.table(rows, list("abcdefg"))).insert_into("results")

    def _number_of_test(self, name: str) -> int:
        if name not in self._column_of:
            self._column_of[name] = wanted_as(name, [*self._tests]) or wanted_as(name, self._wanted)
        column = self._column_of[name]
        return -1 if column is None else self._tests.setdefault(column, len(self._tests))

    def _number_of_unit(self, name: str) -> int:
        key = _unit_key(name)
        return -1 if key in NO_VALUE else self._unit_names.setdefault(key, (len(self._unit_names), name))[0]

    def _cases(self, table: Table) -> pa.Table:
        ids, starts = strings(table.column(self._id, "the id")), np.full(len(table), np.nan)
        if self._settings.hours:
            dates = table.column(str(self._date), "the date")
            if np.isnan(starts := self._of_cases.days(dates)).any():
                raise CellError(dates, np.isnan(starts), "is empty, and `hours` counts from it. Fill it in.")
        hours = np.clip(self._settings.hours or [np.nan] * 2, -1e7, 1e7)
        earliest, latest = (_milliseconds(np.full(len(table), each / 24)) for each in hours)
        columns = {"case": np.arange(len(table)), "id": ids, "start": _milliseconds(starts)}
        return pa.table(columns | {"earliest": earliest, "latest": latest}).filter(~is_among(ids, [""]))

    def _count(self) -> None:
        tests, units = list(self._tests), [name for _, name in self._unit_names.values()]
        for timely, test, unit, count in self._sql.sql(
            "SELECT timely, test, unit, count(*) FROM matched GROUP BY ALL ORDER BY ALL"
        ).fetchall():
            self._counts["repeated" if timely else "untimely"] += count
            if timely and unit >= 0 and units[unit] not in self.units.setdefault(tests[test], []):
                self.units[tests[test]].append(units[unit])
        self.units = {name: self.units.get(name, []) for name in tests}


def require_same_units(found: Mapping[str, list[str]], fitted: Mapping[str, list[str]] | None = None) -> None:
    """Each test has one unit at most, and that is the one with which the model was `fitted`."""
    for test, units in found.items():
        remedy = "Convert them to one, or give each unit's results a name of their own."
        require(len(units) < 2, f"The results of {quote(test)} have the units {some(units)}. {remedy}")
        before = (fitted or {}).get(test, [])
        changed = f"The results of {quote(test)} are in {some(units)}, and were in {some(before)} at the fit."
        require(len({*map(_unit_key, [*units, *before])}) < 2, f"{changed} Convert them, or fit again.")


def _unit_key(unit: str) -> str:
    return fold(unit).replace(" ", "").replace("\u03bc", "u")


def _milliseconds(days: np.ndarray) -> pa.Array:
    return pa.array(np.nan_to_num(days * 86_400_000).round().astype(np.int64), mask=np.isnan(days))
