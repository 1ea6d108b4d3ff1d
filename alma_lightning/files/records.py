"""Lines of text to records of cells, by Python's `csv` module.

A record that is valid by the standard (RFC 4180) is read by the standard. Any other is one line, whose quotes are
ordinary letters, so that a stray quote swallows no row.
"""

import csv
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from alma_lightning.files.opening import MOST_COLUMNS, MOST_LETTERS

csv.field_size_limit(max(csv.field_size_limit(), MOST_LETTERS))
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_CARRIAGE_RETURN = "\udc0d"  # stands in for one within a line, where `csv` would end the record. No text holds it


class Records:
    """Yields each record's cells or, if it has no quote, its line. Set `width` once the header is known."""

    def __init__(self, lines: Iterator[str], separator: str, has_stray_quotes: Callable[[], bool] = bool) -> None:
        """`has_stray_quotes` tells whether any quote of the whole file breaks the standard."""
        self._lines, self.separator, self._has_stray_quotes = lines, separator, has_stray_quotes
        self._padding = re.compile(rf'(?<!")" +(?={re.escape(separator)}|$)')  # spaces after a closing quote
        self._put_back: deque[str] = deque()
        self.width = 0
        self.row = 0  # of the latest record, as a spreadsheet counts
        self.line = ""  # with which that record ends
        self.saw_a_stray_quote = False
        self.joined: list[int] = []  # the records of several lines, each of which looks like a row

    def __iter__(self) -> Iterator[list[str] | str]:
        for line in self._remaining_lines():
            self.row += 1
            yield self._with_quotes(line) if '"' in line else line

    def cells_of(self, record: list[str] | str) -> list[str]:
        return record.split(self.separator, MOST_COLUMNS) if isinstance(record, str) else record[: MOST_COLUMNS + 1]

    def _remaining_lines(self) -> Iterator[str]:
        while line := self._put_back.popleft() if self._put_back else next(self._lines, ""):
            self.line = line
            yield line

    def _with_quotes(self, line: str) -> list[str]:
        lines = [line]

        def line_and_those_after() -> Iterator[str]:
            yield line
            for following in self._remaining_lines():
                lines.append(following)
                yield following

        cells = self._parse(line_and_those_after())
        # The standard doubles every quote within a cell.
        if cells is None or "".join(cells).count('"') > "".join(lines).count('""'):
            self.saw_a_stray_quote = True
        if cells is not None and self._fits(cells, lines):
            return cells
        self._put_back.extendleft(reversed(lines[1:]))
        self.line = line
        return self._as_one_line(line)

    def _fits(self, cells: list[str], lines: list[str]) -> bool:
        """Is the standard's reading of these lines a row of the table?"""
        rows = [line.split(self.separator) for line in lines if line.strip()]
        if len(lines) == 1:
            paired_dittos = len(cells) != self.width == len(rows[0]) and _dittos(rows[0]) > 1
            return not paired_dittos
        if self.width and any(cells[self.width :]):
            return False
        if len(rows) > 1 and all(len(row) == self.width for row in rows):
            share_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True))
            like_rows = share_numbers or (_dittos(rows[0]) and _dittos(rows[-1]))
            if like_rows and self._has_stray_quotes():
                return False
            if like_rows or self._has_stray_quotes():
                self.joined.append(self.row)
        return True

    def _as_one_line(self, line: str) -> list[str]:
        cells = line.split(self.separator)
        if len(cells) != self.width:  # a quoted cell may hold the separator
            return self._parse([line], strict=False) or cells
        return [(self._parse([cell.strip()]) or [cell])[0] for cell in cells]

    def _parse(self, lines: Iterable[str], strict: bool = True) -> list[str] | None:
        """The first record of these lines, or None if the standard does not allow it."""
        prepared = (line.rstrip("\r\n").replace("\r", _CARRIAGE_RETURN) + "\n" for line in lines)
        unpadded = (self._padding.sub('"', line) for line in prepared)
        try:
            cells = next(csv.reader(unpadded, delimiter=self.separator, skipinitialspace=True, strict=strict))
        except csv.Error:
            return None
        return [cell.replace(_CARRIAGE_RETURN, "\r") for cell in cells]


def _dittos(cells: list[str]) -> int:
    return sum(cell.strip() == '"' for cell in cells)
