"""Writing tables that people open in a spreadsheet, where text must never turn into a formula."""

import csv
import gzip
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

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
from alma_lightning.files.guards import guarded

EXCEL_ROWS = 1_048_575
_PLAIN = {"index": False, "lineterminator": "\n"}


@dataclass
class Link:
    """A cell of a workbook that opens a file."""

    words: str
    target: str


def write_table(path: Path, chunks: Iterable[pd.DataFrame], mode: int = OWNER_ONLY) -> None:
    """Write CSV, TSV (either may be gzipped), Parquet or Excel, as the name says."""
    require_table_name(path)
    writers: dict[str, Callable[..., None]] = {".parquet": _parquet, ".xlsx": _excel}
    write = writers.get(path.suffix.lower(), _delimited)
    with replacing(path, mode) as draft:
        write(draft, chunks)


def write_tsv(path: Path, chunks: Iterable[pd.DataFrame], has_header: bool, mode: int) -> None:
    """For another program, which may want any ending, and knows no quotes and no guards."""
    with replacing(path, mode) as draft, _opened(draft) as file:
        for number, chunk in enumerate(chunks):
            plain = chunk.replace(r"[\t\r\n]", " ", regex=True)
            plain.to_csv(file, sep="\t", header=has_header and not number, quoting=csv.QUOTE_NONE, **_PLAIN)


def require_table_name(path: Path) -> None:
    endings = (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".parquet", ".xlsx")
    require(path.name.lower().endswith(endings), f"{path} must end in one of {', '.join(endings)}.")


def require_tsv_name(path: Path) -> None:
    is_text = not path.name.lower().endswith((".csv", ".csv.gz", ".xlsx", ".parquet", ".qza"))
    require(is_text, f"{path} would hold text with tabs. Name it .tsv or .txt.")


def _opened(path: Path) -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "wt", encoding="utf-8", newline="")


def _delimited(path: Path, chunks: Iterable[pd.DataFrame]) -> None:
    with _opened(path) as file:
        file.writelines(delimited_text(chunks, "\t" if ".tsv" in path.name.lower()[-7:] else ","))


def delimited_text(chunks: Iterable[pd.DataFrame], separator: str) -> Iterator[str]:
    for number, chunk in enumerate(chunks):
        words = {
            name: pd.array(guarded(_with_line_feeds(column)), "str")
            for name, column in chunk.items()
            if column.dtype.kind == "O"
        }
        header = not number and guarded(pa.array(map(str, chunk), pa.string())).to_pylist()
        yield chunk.assign(**words).to_csv(sep=separator, header=header, **_PLAIN)


def _with_line_feeds(column: pd.Series) -> pa.Array:
    """Python's `csv` may leave a carriage return unquoted, where a spreadsheet would begin a row."""
    return pc.replace_substring_regex(pa.array(column.astype("str")), "\r\n?", "\n")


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
        widest = max((len(value) for value in [name, *column] if isinstance(value, str)), default=0)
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
