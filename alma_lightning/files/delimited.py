"""Text files with a separator."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from alma_lightning.errors import require, warn
from alma_lightning.files.guards import unguarded
from alma_lightning.files.headers import HEADER_WITHIN, find_header
from alma_lightning.files.numbers import UNSURE
from alma_lightning.files.opening import lines_of, open_text, require_few_columns
from alma_lightning.files.problems import Problems, rows_named
from alma_lightning.files.records import Records
from alma_lightning.files.table import Table

CHUNK_CELLS, _CHUNK_LETTERS = 1_000_000, 2**25
_FEWEST_ROWS = 1000  # in a chunk
_SAMPLED_LETTERS = 1_000_000


def read_delimited(path: Path, wanted: Sequence[str], charset: str | None) -> Iterator[Table]:
    """Chunks of text cells, indexed by spreadsheet row."""
    with open_text(path, charset, newline="") as file:
        sample = file.read(_SAMPLED_LETTERS)
    require(sample.strip(), f"{path} is empty. It needs a header row and a row for each case.")
    # A carriage return ends a line only in a file that has no line feed to do so. BOLD's exports have them in cells.
    ending = "\n" if "\n" in sample.rstrip() or "\r" not in sample else "\r"

    lines = partial(lines_of, path, charset, ending)

    @cache
    def has_stray_quotes() -> bool:
        records = Records(islice(lines(), above, None), separator)
        return any(records.saw_a_stray_quote for _ in records)

    marks = "\t,;|" if ".tsv" in path.name.lower() else ",;\t|"  # a table of one column gets the first
    trials = [Records(lines(), mark) for mark in marks]
    headers = {
        trial.separator: find_header(map(trial.cells_of, islice(trial, HEADER_WITHIN)), wanted) for trial in trials
    }
    separator = max(headers, key=headers.__getitem__)
    above = headers[separator].position
    require_few_columns(path, headers[separator].width)
    rows = _Rows(Records(lines(), separator, has_stray_quotes), above)
    for chunk in rows.chunks():
        yield Table.in_file(path, chunk, decimal=UNSURE if separator == ";" else None)
    rows.report(path)


class _Rows:
    """Brings the records below the header to its width, and names those that are not simply rows of the table."""

    def __init__(self, records: Records, above: int) -> None:
        self._records = records
        names = [name.strip() for name in records.cells_of(next(islice(records, above, None)))]
        self._header = unguarded(pa.array(names, pa.string())).to_pylist()
        records.width = len(self._header)
        self._short: dict[int, int] = {}  # each row's number of cells
        self._long: list[int] = []
        self._notes: list[int] = []

    def chunks(self) -> Iterator[pd.DataFrame]:
        records, width = self._records, len(self._header)
        size = max(CHUNK_CELLS // width, _FEWEST_ROWS)
        rows: dict[int, list[str] | str] = {}
        letters = 0
        for record in records:
            letters += len(records.line)
            if isinstance(record, str) and record.count(records.separator) == width - 1:
                rows[records.row] = record
            elif cells := self._fitted(records.cells_of(record)):
                rows[records.row] = cells
            if len(rows) == size or (letters > _CHUNK_LETTERS and len(rows) >= _FEWEST_ROWS):
                yield self._table(rows)
                rows, letters = {}, 0
        yield self._table(rows)

    def report(self, path: Path) -> None:
        records, short = self._records, dict(self._short)
        last = short.pop(records.row, None)
        with Problems() as problems:
            if self._long:
                found = f"{path} has a broken row: more cells than the header in {rows_named(self._long)}."
                problems.add(f"{found} Quote any cell that holds the separator.")
            if last and not records.line.endswith(("\n", "\r")) and last not in short.values():
                found = f"{path} is cut short: row {records.row} has {last} of {records.width} cells."
                problems.add(f"{found} Copy the file again. If the row is whole, end it with a line break.")
            if records.joined and records.separator == "\t":  # in one of TSV's two standards, a quote is a letter
                found = f"{path}, {rows_named(records.joined)}: a quote may be a letter or open a cell of many lines."
                problems.add(f"{found} If those lines are cases, remove the quotes. If not, save the file as CSV.")
        for rows, words in (
            (self._short, "fewer cells than the header. The last ones count as empty."),
            (self._notes, "a line of text with no separator is no case, and was left out."),
            (records.joined, "a quoted cell runs over lines that could be rows. It is read as one cell."),
        ):
            if rows:
                warn(f"{path}, {rows_named(list(rows))}: {words}")

    def _fitted(self, cells: list[str]) -> list[str]:
        """The cells at the header's width, or none for a line that is no row of the table."""
        width, row = len(self._header), self._records.row
        if not any(map(str.strip, cells)):
            return []
        if any(map(str.strip, cells[width:])):
            self._long.append(row)
            return []
        if len(cells) == 1 < width:
            self._notes.append(row)
            return []
        if any(self._header[len(cells) :]):
            self._short[row] = len(cells)
        return cells[:width] + [""] * (width - len(cells))

    def _table(self, rows: dict[int, list[str] | str]) -> pd.DataFrame:
        """Arrow splits the plain lines, which is faster. Their cells come first, and `starts` restores the order."""
        width, is_line = len(self._header), np.array([isinstance(row, str) for row in rows.values()], bool)
        lines = pa.array([row for row in rows.values() if isinstance(row, str)], pa.large_string())
        parsed = pa.array([cell for row in rows.values() if isinstance(row, list) for cell in row], pa.large_string())
        split = pc.split_pattern(lines, self._records.separator).flatten()
        cells = unguarded(pc.utf8_trim_whitespace(pa.concat_arrays([split, parsed])))
        starts = width * np.argsort(~is_line, kind="stable").argsort()
        columns = {place: pd.array(cells.take(starts + place), "str") for place in range(width)}
        return pd.DataFrame(columns, pd.Index(list(rows), "int64")).set_axis(self._header, axis=1)
