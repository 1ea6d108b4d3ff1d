"""Text files with a separator. The usual parsers let a stray quote swallow rows, so lines become rows here."""

import csv
import gzip
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import IO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from alma_lightning.errors import InputError, quote, require, warn
from alma_lightning.files.headers import HEADER_WITHIN, find_header
from alma_lightning.files.numbers import UNSURE
from alma_lightning.files.problems import Problems, rows_named

CHUNK_CELLS = 1_000_000
_BETWEEN_CELLS = "\x1f"  # ASCII's unit separator, which no cell holds
_MOST_LINES_IN_A_CELL = 1000
_SAMPLED_LETTERS = 1_000_000


@contextmanager
def open_text(path: Path, charset: str | None, newline: str | None = None) -> Iterator[IO[str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        "".encode(charset or "utf-8")
    except LookupError as error:
        raise InputError(f"There is no charset {quote(charset)}. Usual ones are cp1252, utf-16 and utf-8.") from error
    try:
        with opener(path, "rt", encoding=charset or "utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f'{path} is not {charset or "UTF-8"} text. Save it as "CSV UTF-8", or name its `charset` (--charset): '
            'cp1252 for Western Windows, utf-16 for Excel\'s "Unicode Text".'
        ) from error


def read_delimited(path: Path, wanted: Sequence[str], charset: str | None) -> Iterator[pd.DataFrame]:
    """Chunks of text cells, indexed by spreadsheet row."""
    with open_text(path, charset, newline="") as file:
        sample = file.read(_SAMPLED_LETTERS)
    require(sample.strip(), f"{path} is empty. It needs a header row and a row for each case.")
    # A carriage return ends a line only in a file that has no line feed to do so. BOLD's exports have them in cells.
    ending = "\n" if "\n" in sample.rstrip() or "\r" not in sample else "\r"
    first_lines = sample.split(ending)[:HEADER_WITHIN]
    headers = {mark: find_header((_lenient(line, mark) for line in first_lines), wanted) for mark in ",;\t|"}
    separator = max(headers, key=headers.__getitem__)
    above = headers[separator].position
    with open_text(path, charset, newline=ending) as file:
        lines = chain([next(file).removeprefix("\ufeff")], file)
        rows = _Rows(islice(lines, above, None), separator, path, above)
        size = max(CHUNK_CELLS // len(rows.header), 1000)
        while True:
            chunk = rows.take(size)
            chunk.attrs["decimal"] = UNSURE if separator == ";" else None
            yield chunk
            if rows.ended:
                break
    rows.report()


def _lenient(line: str, separator: str) -> list[str]:
    line = line[: csv.field_size_limit()].replace("\r", "").removeprefix("\ufeff")
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


class _Rows:
    def __init__(self, lines: Iterator[str], separator: str, path: Path, above: int) -> None:
        self._lines, self._separator, self._path = lines, separator, path
        self._ahead: deque[str] = deque()  # lines that were looked at, and belong to later rows
        self._row, self.ended, self._last_line = above + 1, False, ""
        mark = re.escape(separator)
        self._cell = re.compile(rf' *"([^"]*(?:""[^"]*)*)" *(?={mark}|\Z)|(?! *")([^{mark}]*)')
        self._unclosed = re.compile(r' *"[^"]*(?:""[^"]*)*\Z')
        self._short: dict[int, int] = {}  # row -> its cells
        self._long: list[int] = []
        self._notes: list[int] = []
        self._joined: list[int] = []
        self.header: list[str] = []
        self.header = [name.replace("\r", "") for name in self._cells(next(lines))]

    def take(self, count: int) -> pd.DataFrame:
        width, separator, records, numbers = len(self.header), self._separator, [], []
        for _ in range(count):
            line = self._ahead.popleft() if self._ahead else next(self._lines, None)
            if line is None:
                self.ended = True
                break
            self._row, self._last_line = self._row + 1, line
            if '"' not in line and line.count(separator) == width - 1 and _BETWEEN_CELLS not in line:
                records.append(line.replace(separator, _BETWEEN_CELLS))
            elif cells := self._fitted(self._cells(line)):
                records.append(_BETWEEN_CELLS.join(cell.replace(_BETWEEN_CELLS, " ") for cell in cells))
            else:
                continue
            numbers.append(self._row)
        every = pc.utf8_trim_whitespace(
            pc.split_pattern(pa.array(records, pa.large_string()), _BETWEEN_CELLS).flatten()
        )
        columns = {place: pd.array(every.take(np.arange(place, len(every), width)), "str") for place in range(width)}
        return pd.DataFrame(columns, pd.Index(numbers, "int64")).set_axis(self.header, axis=1)

    def report(self) -> None:
        """Name every row that was not simply a row of the table."""
        path, short = self._path, dict(self._short)
        with Problems() as problems:
            with problems.noting():
                remedy = "Quote any cell that holds the separator."
                require(
                    not self._long,
                    f"{path} has a broken row: more cells than the header in {rows_named(self._long)}. {remedy}",
                )
            last = short.pop(self._row, None)
            with problems.noting():
                whole = last is None or self._last_line.endswith(("\n", "\r")) or last in short.values()
                remedy = "Copy the file again. If the row is whole, end it with a line break."
                require(whole, f"{path} is cut short: row {self._row} has {last} of {len(self.header)} cells. {remedy}")
        for rows, words in (
            (list(self._short), "fewer cells than the header. The last ones count as empty."),
            (self._notes, "a line of text with no separator is no case, and was left out."),
            (self._joined, "a quoted cell runs over lines that could be rows. Check its quotes."),
        ):
            if rows:
                warn(f"{path}, {rows_named(rows)}: {words}")

    def _fitted(self, cells: list[str]) -> list[str] | None:
        """The cells at the header's width, or None for a line that is no row of the table."""
        width = len(self.header)
        if not any(map(str.strip, cells)):
            return None
        if any(map(str.strip, cells[width:])):
            self._long.append(self._row)
            return None
        if len(cells) == 1 < width:
            self._notes.append(self._row)
            return None
        if any(map(str.strip, self.header[len(cells) :])):
            self._short[self._row] = len(cells)
        return cells[:width] + [""] * (width - len(cells))

    def _cells(self, line: str) -> list[str]:
        """The row that starts on this line. A quote that does not make it a better row is an ordinary letter."""
        literal, width = self._literal(line), len(self.header)
        cells, taken = self._quoted(line)
        if taken and (len(cells) > width > 0 or self._are_rows(line, taken)):
            self._ahead.extendleft(reversed(taken))
            return self._quoted(line, most_lines=0)[0] if len(literal) != width else literal
        dittos_paired_up = len(cells) != width == len(literal) and literal.count('"') > 1
        return literal if dittos_paired_up else cells

    def _quoted(self, line: str, most_lines: int = _MOST_LINES_IN_A_CELL) -> tuple[list[str], list[str]]:
        """The cells as the CSV standard reads them, and the further lines that they take up."""
        cells: list[str] = []
        taken: list[str] = []
        record, start = line.rstrip("\r\n"), 0
        while start <= len(record):
            found = self._cell.match(record, start)
            if not found and self._unclosed.match(record, start):
                record, found = self._continued(record, start, taken, most_lines)
            if found:
                cells.append(found[2] if found[1] is None else found[1].replace('""', '"'))
            else:  # a stray quote
                cells.append(record[start:].partition(self._separator)[0])
            start = (found.end() if found else start + len(cells[-1])) + 1
        return cells, taken

    def _continued(self, record: str, start: int, taken: list[str], most: int) -> tuple[str, re.Match[str] | None]:
        """Read on until the open cell closes. If it does not close as it should, the lines are put back."""
        lines: list[str] = []
        longer = record
        while len(lines) < most and (line := self._ahead.popleft() if self._ahead else next(self._lines, None)):
            lines.append(line)
            longer += "\n" + line.rstrip("\r\n")
            if '"' in line and not self._unclosed.match(longer, start):
                if found := self._cell.match(longer, start):
                    taken += lines
                    return longer, found
                break
        self._ahead.extendleft(reversed(lines))
        return record, None

    def _are_rows(self, line: str, taken: list[str]) -> bool:
        """Are the lines that a quoted cell would take up rows of their own?"""
        first, *others = (self._literal(each) for each in (line, *taken) if each.strip())
        if any(len(cells) != len(self.header) for cells in (first, *others)):
            return False
        opening = max(place for place, cell in enumerate(first) if cell.lstrip().startswith('"'))
        digits = [place for place, cell in enumerate(first) if place != opening and re.search(r"\d", cell)]
        alike = digits and all(any(re.search(r"\d", cells[place]) for place in digits) for cells in others)
        if not (alike or first[opening].strip() == '"'):
            self._joined.append(self._row)
            return False
        return True

    def _literal(self, line: str) -> list[str]:
        return line.rstrip("\r\n").split(self._separator)
