"""A laboratory system's export, with one row for each result. Each test becomes a column of the cases' table.

The one reader of tables reads it in chunks, and DuckDB keeps them and sorts them into each case's histories.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import gettempdir
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from alma_lightning.errors import InputError, quote, require, some, suggest, warn
from alma_lightning.files.cells import NO_VALUE, is_among, strings
from alma_lightning.files.dates import Calendar
from alma_lightning.files.exports import Entries, OfTheCases, Results
from alma_lightning.files.history import Fate, Status, fates
from alma_lightning.files.problems import CellError, rows_named
from alma_lightning.files.sql import database
from alma_lightning.files.table import Export, Table

_MEGABYTES = 400
_MOST_CELLS = 200_000_000
_BATCH_ROWS = 200_000
_END_OF_TIME = 10**15  # milliseconds
_TABLE = 'CREATE TABLE results ("row" BIGINT, id VARCHAR, test INT, value VARCHAR, unit INT, time BIGINT, status INT1)'
# An entry without a time is taken to amend what is there, or else to be the least preferred.
_HISTORIES = f"""
    SELECT test::BIGINT * $cases + "case" AS key, status, value, unit, "row",
        coalesce(time, if(status > {Status.FINAL} OR status > {Status.PENDING} AND $first, 1, -1) * {_END_OF_TIME})
            AS moment,
        coalesce(time - start BETWEEN $earliest AND $latest, start IS NULL OR status = {Status.PENDING}) AS timely
    FROM results JOIN cases USING (id)
    WHERE coalesce(time - start >= $earliest AND ($in_use OR time - start <= $latest), true)
    ORDER BY key, moment, status, if(status > {Status.FINAL}, value, ''), "row"
"""


@contextmanager
def open_results(
    settings: Results, wanted: list[str], cases: OfTheCases, charset: str | None, in_use: bool = False
) -> Iterator["ResultsTable"]:
    """`wanted` has the names or patterns of the tests to keep.

    A past case has what was known by the end of its `hours`. For one `in_use`, later corrections count too.
    """
    import duckdb  # slow to import

    require(cases.id, "`results` finds its cases by their ids. Name their column under `id`.")
    require(cases.date or not settings.hours, "`hours` counts from each case's own time. Name its column under `date`.")
    with database(Path(gettempdir()), _MEGABYTES) as connection:
        try:
            yield ResultsTable(connection, Entries(settings, wanted, cases, charset), in_use)
        except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
            raise InputError(f"There is no room to sort {settings.path}. Free some space in {gettempdir()}.") from error


class ResultsTable:
    def __init__(self, connection: Any, entries: Entries, in_use: bool) -> None:
        self._sql, self.entries, self._in_use = connection, entries, in_use
        self._settings, self._id = entries.settings, str(entries.cases.id)
        self._calendar = Calendar(entries.cases.timezone)
        self._torn: list[int] = []  # rows
        self._sql.execute(_TABLE)
        self._sql.execute("CREATE TABLE known (id VARCHAR)")
        for chunk in entries:
            self._sql.from_arrow(chunk).insert_into("results")
        self.counts: Counter[Fate] = entries.passed_over.copy()
        self.units: dict[str, list[str]] = {name: [] for name in entries.tests}  # of the results within the hours

    def fill(self, table: Table) -> Table:
        """Give these cases a column for each test. It is empty where a case has no such result."""
        tests, path, index = list(self.entries.tests), self._settings.path, table.cells.index
        size = f"{len(table):,} cases and {len(tests):,} tests pass the limit of {_MOST_CELLS:,} cells."
        require(len(table) * len(tests) <= _MOST_CELLS, f"{size} Is {some(self._settings.tests)} the test's name?")
        in_both = [name for name in self.entries.column_of.values() if name in table]
        twice = some(name for name in in_both if not is_among(strings(table[name]), NO_VALUE).all())
        require(not twice, f"{table.source} and {path} both have {twice}. Keep each in one of them.")
        with table.naming_cases(self._id):
            self._sql.register("cases", self._cases(table))
        self._require_one_clock(table)
        self._sql.execute("INSERT INTO known SELECT id FROM cases")
        used = pa.concat_tables(self._used(entries, len(table)) for entries in self._histories(len(table)))
        case_cells, columns, rows = table.cells.drop(columns=in_both), {}, {}
        ends = used["key"].to_numpy().searchsorted(np.arange(len(tests) + 1) * len(table))
        for number, name in enumerate(tests):
            if name not in case_cells:
                of_test, places = used[ends[number] : ends[number + 1]], np.full(len(table), -1)
                places[cases := of_test["key"].to_numpy() - number * len(table)] = np.arange(len(of_test))
                columns[name] = pd.array(of_test["value"].take(pa.array(places, mask=places < 0)).fill_null(""), "str")
                rows[name] = pd.Series(of_test["row"].to_numpy().astype(np.uint32), index[cases])
        filled = pd.concat([case_cells, pd.DataFrame(columns, index, copy=False)], axis=1)
        return replace(table, cells=filled, export=Export(str(path), self.entries.notation, rows))

    def account(self) -> list[str]:
        """Say what became of every row, once all the cases have been filled."""
        path, strangers = self._settings.path, "FROM results ANTI JOIN known USING (id)"
        ((unknown, first),) = self._sql.sql(f"SELECT count(*), min(id) FILTER (id != '') {strangers}").fetchall()
        counts = self.counts + Counter({Fate.STRANGER: unknown})
        counts[Fate.UNTIMELY] += max(self.entries.rows - counts.total(), 0)  # those that were never sorted
        if unknown:
            whose = f"such as those of {quote(first)}" if first else f"since their {quote(self._settings.id)} is empty"
            found = f"{path} has {unknown:,} results of no known case, {whose}."
            any_known = unknown + self.entries.passed_over.total() < self.entries.rows
            require(any_known, f"{found} Check that {quote(self._settings.id)} holds the ids.")
            warn(f"{found} They are not used.")
        if self._torn:
            found = (
                f"{path}, {rows_named(sorted(self._torn), 6)}: a case has different results of one test at one time."
            )
            warn(f"{found} None is used. Mark the right one as corrected, or give each its own `time` or test.")
        others = ", ".join(f"{counts[fate]:,} {fate}" for fate in Fate if counts[fate] and fate != Fate.USED)
        used = f"{counts[Fate.USED]:,} of the {self.entries.rows:,} results in {Path(path).name} are used."
        return [f"{used} Of the others, {others}." if others else used]

    def warn_of_absent_tests(self) -> None:
        spelled = self.entries.column_of
        for name in (name for name in self.entries.tests if name not in spelled.values()):
            warn(f"{self._settings.path} has no result of {quote(name)}.{suggest(name, spelled)}")

    def _cases(self, table: Table) -> pa.Table:
        ids, starts = strings(table.column(self._id, "the id")), pa.nulls(len(table), pa.int64())
        if self._settings.hours:
            dates = table.column(str(self.entries.cases.date), "the date")
            if (starts := self._calendar.milliseconds(dates)).null_count:
                raise CellError(dates, np.array(starts.is_null()), "is empty, and `hours` counts from it. Fill it in.")
        return pa.table({"case": np.arange(len(table)), "id": ids, "start": starts}).filter(~is_among(ids, [""]))

    def _require_one_clock(self, table: Table) -> None:
        calendars = (self._settings.path, self.entries.calendar), (table.source, self._calendar)
        rows = {zoned: f"{file}, row {row}" for file, calendar in calendars for zoned, row in calendar.zoned.items()}
        if len(rows) > 1 and not self.entries.cases.timezone:
            remedy = "Name the zone of such times under `timezone` (--timezone), as in America/Los_Angeles."
            raise InputError(f"{rows[True]} has a time with a zone, and {rows[False]} has one without. {remedy}")

    def _histories(self, cases: int) -> Iterator[pa.Table]:
        """The entries of these cases, in batches that part no history."""
        earliest, latest = (round(3_600_000 * hour) for hour in np.clip(self._settings.hours or [0, 0], -1e7, 1e7))
        parameters = {
            "earliest": earliest,
            "latest": latest,
            "first": self._settings.take == "first",
            "in_use": self._in_use,
            "cases": cases,
        }
        batches = pa.RecordBatchReader.from_stream(self._sql.sql(_HISTORIES, params=parameters))
        rest = batches.schema.empty_table()
        for batch in batches:
            rest = pa.concat_tables([rest, pa.table(batch)])
            if len(rest) >= _BATCH_ROWS:
                keys = rest["key"].to_numpy()
                yield rest[: (last := keys.searchsorted(keys[-1]))]
                rest = rest[last:]
        yield rest

    def _used(self, entries: pa.Table, cases: int) -> pa.Table:
        """Count them all, and note the units of those that stand."""
        fate, order = fates(entries, self._settings.take), list(Fate)
        self.counts.update(dict(zip(Fate, np.bincount(fate, minlength=len(Fate)).tolist(), strict=True)))
        self._torn += entries["row"].filter(fate == order.index(Fate.TORN)).to_pylist()
        stands = np.isin(fate, [order.index(Fate.USED), order.index(Fate.REPEATED), order.index(Fate.TORN)])
        pairs = pd.DataFrame({"test": entries["key"].to_numpy() // max(cases, 1), "unit": entries["unit"].to_numpy()})
        tests, units = list(self.entries.tests), list(self.entries.units.values())
        for test, unit in sorted(pairs[stands & (pairs.unit >= 0)].drop_duplicates().to_numpy().tolist()):
            self.units[tests[test]] = list(dict.fromkeys([*self.units[tests[test]], units[unit]]))
        return entries.select(["key", "value", "row"]).filter(fate == order.index(Fate.USED))
