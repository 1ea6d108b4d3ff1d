"""Writing tables that people open in a spreadsheet, where text must never turn into a formula."""

import gzip
import pickle
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from openpyxl import Workbook
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, Cell, WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter

from alma_lightning.errors import require
from alma_lightning.files.atomic import OWNER_ONLY, replacing

EXCEL_ROWS = 1_048_575
# A sign before a plain word or number ("-1", "+ve", "-1|0") can call nothing, and is left as it is.
_FORMULA = r"(?s)\s*([=@]|[-+].*([^\w .+|-]|[^-+\d.|].*\|))"


@dataclass
class Link:
    """A cell of a workbook that opens a file."""

    words: str
    target: str


def write_table(path: Path, chunks: Iterable[pd.DataFrame], mode: int = OWNER_ONLY) -> None:
    """Write CSV, TSV (either may be gzipped), Parquet or Excel, as the name says."""
    endings = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".xlsx")
    require(path.name.lower().endswith(endings), f"{path} must end in one of {', '.join(endings)}.")
    writers: dict[str, Callable[..., None]] = {".parquet": _parquet, ".xlsx": _excel}
    write = writers.get(path.suffix.lower(), _delimited)
    with replacing(path, mode) as draft:
        write(draft, chunks)


def write_tsv(path: Path, chunks: Iterable[pd.DataFrame], has_header: bool, mode: int) -> None:
    """For another program, which may want any ending."""
    is_text = not path.name.lower().endswith((".csv", ".csv.gz", ".xlsx", ".parquet", ".qza"))
    require(is_text, f"{path} would hold text with tabs. Name it .tsv or .txt.")
    with replacing(path, mode) as draft:
        _delimited(draft, chunks, "\t", has_header)


@contextmanager
def spooled(chunks: Iterable[pd.DataFrame], folder: Path) -> Iterator[Iterator[pd.DataFrame]]:
    """Make all the chunks first, in bounded memory, and then go through them. They wait in a file without a name."""
    with TemporaryFile(dir=folder) as file:
        count = 0
        for chunk in chunks:
            pickle.dump(chunk, file)
            count += 1
        file.seek(0)
        yield (pickle.load(file) for _ in range(count))


def unguard(cells: pd.Series) -> pd.Series:
    """Take off the apostrophe that keeps a cell of a CSV file from being a formula."""
    return cells.mask(cells.str.startswith("'") & cells.str[1:].str.match(_FORMULA), cells.str[1:])


def _written(column: pd.Series, separator: str) -> pa.Array:
    """The cells as they stand in the file. In Arrow, since pandas takes longer to write decisions than to make them."""
    values = pa.array(column.astype("str") if column.dtype.kind in "OMb" else column, from_pandas=True)
    cells = pc.fill_null(values.cast(pa.string()), "")
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    if column.dtype.kind == "f":
        return pc.if_else(pc.ascii_is_decimal(cells), pc.binary_join_element_wise(cells, ".0", ""), cells)
    coded = cells.dictionary_encode()
    special = pc.match_substring_regex(coded.dictionary, rf'^[^\pL\pN]|["\r\n{separator}]')
    if column.dtype.kind in "iu" or not pc.any(special).as_py():
        return cells
    safe = [_safe(cell, separator) for cell in coded.dictionary.filter(special).to_pylist()]
    return pc.replace_with_mask(coded.dictionary, special, pa.array(safe, pa.string())).take(coded.indices)


def _safe(cell: str, separator: str) -> str:
    cell = "'" + cell if re.match(_FORMULA, cell) else cell
    return '"' + cell.replace('"', '""') + '"' if set(cell) & {separator, '"', "\r", "\n"} else cell


def _delimited(path: Path, chunks: Iterable[pd.DataFrame], separator: str = "", has_header: bool = True) -> None:
    name = path.name.lower()
    opener = gzip.open if name.endswith(".gz") else open
    separator = separator or ("\t" if name.removesuffix(".gz").endswith(".tsv") else ",")
    with opener(path, "wt", encoding="utf-8", newline="") as file:
        file.writelines(delimited_text(chunks, separator, has_header))


def delimited_text(chunks: Iterable[pd.DataFrame], separator: str, has_header: bool = True) -> Iterator[str]:
    for number, chunk in enumerate(chunks):
        header = [separator.join(_safe(str(name), separator) for name in chunk)] if has_header and number == 0 else []
        rows = pc.binary_join_element_wise(*(_written(own, separator) for _, own in chunk.items()), separator)
        yield "\n".join([*header, *rows.to_pylist(), ""])


def _parquet(path: Path, chunks: Iterable[pd.DataFrame]) -> None:
    tables = (pa.Table.from_pandas(chunk, preserve_index=False) for chunk in chunks)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


def _excel(path: Path, chunks: Iterable[pd.DataFrame]) -> None:
    table = pd.concat(chunks)
    require(len(table) <= EXCEL_ROWS, f"Excel holds at most {EXCEL_ROWS:,} rows. Write a .csv or .parquet file.")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("cases")
    sheet.freeze_panes = "A2"
    for number, (name, column) in enumerate(table.head(100).items(), 1):
        widest = max((len(each) for each in [name, *column] if isinstance(each, str)), default=0)
        sheet.column_dimensions[get_column_letter(number)].width = min(max(widest + 2, 18), 60)

    def cell(value: object) -> Cell:
        if isinstance(value, Link):
            linked = cell(value.words)
            linked.hyperlink, linked.font = value.target, Font(color="0563C1", underline="single")
            return linked
        if not isinstance(value, str):
            return WriteOnlyCell(sheet, None if pd.isna(value) else value)
        typed = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub(" ", value))
        typed.data_type, typed.number_format = "s", "@"
        return typed

    for row in [table.columns, *table.itertuples(index=False)]:
        sheet.append([cell(value) for value in row])
    book.save(path)
