"""One sheet of an Excel or OpenDocument workbook."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from alma_lightning.errors import InputError, quote, require, some, warn
from alma_lightning.files.cells import fold, text
from alma_lightning.files.headers import HEADER_WITHIN, find_header, match
from alma_lightning.files.table import Table

_SHEET_FILE = re.compile(r"xl/worksheets/[^/]+\.xml")
_ERROR_OR_BARE_FORMULA = re.compile(rb' t="e"|(</f>|<f [^>]*/>)(<v ?/>|<v></v>|</c>)')
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_workbook(path: Path, wanted: Sequence[str], sheet: str | None) -> Iterator[Table]:
    """The named sheet, or else the only one that holds such a table. Text cells, indexed by spreadsheet row."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
            if sheet is not None:
                names = [name for name in book.sheet_names if fold(name) == fold(sheet)]
                require(names, f"{path} has no sheet {quote(sheet)}. It has {some(book.sheet_names, 10)}.")
            opened = {name: book.get_sheet_by_name(name) for name in names}
            sheets = {name: own.to_python(skip_empty_area=False) for name, own in opened.items()}
    except CalamineError as error:
        raise InputError(f"{path} is cut short or is not a {path.suffix} file. Export or copy it again.") from error
    headers = {name: find_header(rows[:HEADER_WITHIN], wanted) for name, rows in sheets.items() if rows}
    require(headers, f"{path} is empty. It needs a header row and a row for each case.")
    # A sheet of notes, or a list by id, has at most one of the wanted columns.
    enough = min(2, max(header.wanted_names for header in headers.values()))
    tables = [name for name, header in headers.items() if header.wanted_names >= enough]
    with_cases = [name for name in tables if len(sheets[name]) > headers[name].position + 1]
    found = f"{path} has such a table on the sheets {some(with_cases, 10)}."
    require(len(with_cases) <= 1 or not enough, f"{found} Name one under `sheet` (--sheet), or remove the others.")
    chosen = (with_cases or tables)[0]
    rows, above = sheets[chosen], headers[chosen].position
    merged = _merged_in_ods(path, chosen) if path.suffix.lower() == ".ods" else opened[chosen].merged_cell_ranges
    _fill_merged_cells(rows, list(merged or []), above, path)
    table = pd.DataFrame(rows[above:], index=range(above + 1, len(rows) + 1), dtype=object).apply(text)
    table = table.iloc[1:].set_axis(list(table.iloc[0]), axis=1)
    _warn_of_lost_cells(path, chosen, table, wanted)
    yield Table.in_file(path, table, decimal=".")  # that is how its numbers have become text


def _merged_in_ods(path: Path, sheet: str) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """Each range's first and last cell. Calamine finds them only in Excel's files."""
    with ZipFile(path) as archive:
        tables = ElementTree.fromstring(archive.read("content.xml")).iter(f"{_ODS}table")
    top = 0
    for row in next(each for each in tables if each.get(f"{_ODS}name") == sheet).iter(f"{_ODS}table-row"):
        left = 0
        for cell in row:
            down, across = (int(cell.get(f"{_ODS}number-{way}-spanned", 1)) for way in ("rows", "columns"))
            if down * across > 1:
                yield (top, left), (top + down - 1, left + across - 1)
            left += int(cell.get(f"{_ODS}number-columns-repeated", 1))
        top += int(row.get(f"{_ODS}number-rows-repeated", 1))


def _fill_merged_cells(rows: list[list[Any]], ranges: list[Any], header: int, path: Path) -> None:
    """Below the header, a merged cell fills its range. One across the whole table is a heading, and no case."""
    columns = [place for place, name in enumerate(rows[header]) if name != ""]
    for (top, left), (bottom, right) in ranges:
        if not (header < top < len(rows) and left < len(rows[top])) or (value := rows[top][left]) == "":
            continue
        if left <= columns[0] < columns[-1] <= right:
            warn(f"{path}, row {top + 1} is one merged cell. It is no case, and was left out.")
            value = ""
        for row in rows[top : bottom + 1]:
            row[left : right + 1] = [value] * len(row[left : right + 1])


def _warn_of_lost_cells(path: Path, sheet: str, table: pd.DataFrame, wanted: Sequence[str]) -> None:
    """Calamine reads these as empty, without a sign."""
    if not is_zipfile(path):
        return
    with ZipFile(path) as archive:
        content = b"".join(archive.read(name) for name in archive.namelist() if _SHEET_FILE.fullmatch(name))
    if not _ERROR_OR_BARE_FORMULA.search(content):
        return
    read = match(list(table), wanted)
    lost = [name for name, row, column in _unreadable_cells(path, sheet) if row in table.index and column - 1 in read]
    if lost:
        found = f"{path}, cell {some(lost, 10)}: an error, or a formula with no stored value, counts as empty."
        warn(f"{found} Mend the formula, or open the workbook and save it again.")


def _unreadable_cells(path: Path, sheet: str) -> Iterator[tuple[str, int, int]]:
    """Yield each one's name, row and column. #N/A is how a sheet says that there is no value."""
    from openpyxl import load_workbook  # slow to import

    with closing(load_workbook(path, True, data_only=True)) as values, closing(load_workbook(path, True)) as formulas:
        for value, formula in zip(chain(*values[sheet].rows), chain(*formulas[sheet].rows), strict=True):
            uncomputed = formula.data_type == "f" and value.value is None and value.data_type == "n"
            if uncomputed or (value.data_type == "e" and value.value != "#N/A"):
                yield formula.coordinate, formula.row, formula.column
