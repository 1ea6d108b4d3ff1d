"""One sheet of an Excel or OpenDocument workbook."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile, is_zipfile

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from alma_lightning.errors import require, some, warn
from alma_lightning.files.cells import text
from alma_lightning.files.headers import HEADER_WITHIN, find_header, match, sheets_named, the_one_table
from alma_lightning.files.opening import damaged
from alma_lightning.files.table import Table

_SHEET_FILE = re.compile(r"xl/worksheets/[^/]+\.xml")
_ERROR_OR_BARE_FORMULA = re.compile(rb' t="e"|(</f>|<f [^>]*/>)(<v ?/>|<v></v>|</c>)')
_FILLED_CELL = re.compile(rb'<(?:\w+:)?c r="([A-Z]{1,3})(\d+)"[^>/]*>')
_MOST_CELLS, _MOST_BYTES = 20_000_000, 2**29
Range = tuple[tuple[int, int], tuple[int, int]]  # its first and its last cell
_ODS = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_workbook(path: Path, wanted: Sequence[str], sheet: str | None) -> Iterator[Table]:
    """The named sheet, or else the only one that holds such a table. Text cells, indexed by spreadsheet row."""
    try:
        ranges = _require_room(path)
        with CalamineWorkbook.from_path(path) as book:
            visible = [about.name for about in book.sheets_metadata if about.visible == SheetVisibleEnum.Visible]
            names = sheets_named(path, visible if sheet is None else book.sheet_names, sheet)
            opened = {name: book.get_sheet_by_name(name, load_merged_cells=not _is_ods(path)) for name in names}
            sheets = {name: worksheet.to_python(skip_empty_area=False) for name, worksheet in opened.items()}
    except (CalamineError, BadZipFile, KeyError, ElementTree.ParseError) as error:
        raise damaged(path) from error
    headers = {name: find_header(rows[:HEADER_WITHIN], wanted) for name, rows in sheets.items() if rows}
    with_rows = [name for name, header in headers.items() if len(sheets[name]) > header.position + 1]
    chosen = the_one_table(path, {name: header.wanted_names for name, header in headers.items()}, with_rows)
    rows, above = sheets[chosen], headers[chosen].position
    _fill_merged_cells(rows, ranges.get(chosen) or opened[chosen].merged_cell_ranges or [], above, path)
    filled = {
        number: row for number, row in enumerate(rows[above:], above + 1) if any(str(cell).strip() for cell in row)
    }
    require(filled, f"{path} is empty.")
    table = pd.DataFrame(list(filled.values()), list(filled), dtype=object).apply(text)
    table = table.iloc[1:].set_axis(list(table.iloc[0]), axis=1)
    _warn_of_lost_cells(path, chosen, table, wanted)
    yield Table.in_file(path, table, decimal=".")  # that is how its numbers have become text


def _is_ods(path: Path) -> bool:
    return path.suffix.lower() == ".ods"


def _require_room(path: Path) -> dict[str, list[Range]]:
    """Calamine would fill the whole rectangle up to a stray cell. Returns the merged ranges that it does not find."""
    if not is_zipfile(path):  # the old .xls cannot be as large
        return {}
    with ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist() if member.filename.endswith((".xml", ".bin")))
        found = f"{path} unpacks to more than the limit of {_MOST_BYTES >> 20} MiB."
        require(size <= _MOST_BYTES, f"{found} Save its table as CSV.")
        ranges = dict[str, list[Range]]()
        for rows, columns in _extents_in_ods(archive, ranges) if _is_ods(path) else _extents_in_excel(archive):
            found = (
                f"{path} has a sheet of {rows:,} rows and {columns:,} columns, past the limit of {_MOST_CELLS:,} cells."
            )
            require(rows * columns <= _MOST_CELLS, f"{found} Delete any stray cell in row {rows}, or save it as CSV.")
    return ranges


def _extents_in_excel(archive: ZipFile) -> Iterator[tuple[int, int]]:
    from openpyxl.utils import column_index_from_string  # slow to import

    for name in filter(_SHEET_FILE.fullmatch, archive.namelist()):
        rows = columns = 0
        with archive.open(name) as file:
            while block := file.read(2**22):
                if cells := _FILLED_CELL.findall(block):
                    rows = max(rows, int(cells[-1][1]))
                    columns = max(
                        columns,
                        *(column_index_from_string(letters.decode()) for letters in {letters for letters, _ in cells}),
                    )
                    yield rows, columns


def _extents_in_ods(archive: ZipFile, ranges: dict[str, list[Range]]) -> Iterator[tuple[int, int]]:
    """Notes the merged `ranges` on its way."""
    for sheet in ElementTree.fromstring(archive.read("content.xml")).iter(f"{_ODS}table"):
        top, widest, merged = 0, 0, ranges.setdefault(sheet.get(f"{_ODS}name", ""), [])
        for row in sheet.iter(f"{_ODS}table-row"):
            left, bottom = 0, top + int(row.get(f"{_ODS}number-rows-repeated", 1))
            for cell in row:
                down, across = (int(cell.get(f"{_ODS}number-{way}-spanned", 1)) for way in ("rows", "columns"))
                if down * across > 1:
                    merged.append(((top, left), (top + down - 1, left + across - 1)))
                left += int(cell.get(f"{_ODS}number-columns-repeated", 1))
                if len(cell):
                    yield bottom, (widest := max(widest, left))
            top = bottom


def _fill_merged_cells(rows: list[list[Any]], ranges: list[Range], header: int, path: Path) -> None:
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
