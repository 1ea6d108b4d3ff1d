"""One sheet of an Excel or OpenDocument workbook."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from alma_lightning.errors import InputError, quote, require, some
from alma_lightning.files.cells import fold, text
from alma_lightning.files.headers import HEADER_WITHIN, find_header


def read_workbook(path: Path, wanted: Sequence[str], sheet: str | None) -> Iterator[pd.DataFrame]:
    """The named sheet, or else the only one that holds such a table. Text cells, indexed by spreadsheet row."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            names = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
            if sheet is not None:
                names = [name for name in book.sheet_names if fold(name) == fold(sheet)]
                require(names, f"{path} has no sheet {quote(sheet)}. It has {some(book.sheet_names, 10)}.")
            sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in names}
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
    table = pd.DataFrame(rows[above:], index=range(above + 1, len(rows) + 1), dtype=object).apply(text)
    table = table.iloc[1:].set_axis(list(table.iloc[0]), axis=1)
    table.attrs["decimal"] = "."  # that is how its numbers have become text
    yield table
