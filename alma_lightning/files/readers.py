"""The one reader of users' tables: CSV, TSV (either may be gzipped), Parquet and Excel.

It keeps three rules. Every row of a file becomes a case, or is named in a warning or a refusal. A column's type is
decided once (`columns.py`). Where two readings are possible, it asks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from alma_lightning.errors import InputError, suggest
from alma_lightning.files.cells import strings
from alma_lightning.files.delimited import BROKEN_GZIP, CHUNK_CELLS, read_delimited
from alma_lightning.files.numbers import Notation, amount, plain_numbers, proven_marks
from alma_lightning.files.redcap import without_unopened_forms
from alma_lightning.files.rows import without_other_rows
from alma_lightning.files.table import Table
from alma_lightning.files.workbooks import read_workbook

EXCEL = (".xlsx", ".xlsm", ".xls", ".ods")
_SAMPLED_ROWS = 200  # that tell a file's decimal mark
# Nullable, so that long ids survive a missing one.
_LONG_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def read_table(path: Path, wanted: Sequence[str], sheet: str | None = None, charset: str | None = None) -> Table:
    """The `wanted` columns (names or patterns such as `pix_*`) that the file has."""
    chunks = list(read_chunks(path, wanted, sheet, charset))
    return chunks[0].holding(pd.concat([chunk.cells for chunk in chunks]))


def read_frame(frame: pd.DataFrame, wanted: Sequence[str]) -> Table:
    """As `read_table`, of a table in memory. A named index counts as a column."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    cells = (frame.reset_index(named) if named else frame).set_axis(range(1, len(frame) + 1))
    cells = cells.astype(dict.fromkeys(cells.select_dtypes("category").columns, "str"))
    return without_unopened_forms(Table(cells), wanted).select(wanted)


def read_chunks(
    path: Path, wanted: Sequence[str], sheet: str | None = None, charset: str | None = None
) -> Iterator[Table]:
    """As `read_table`, a bounded number of cells at a time."""
    require_file(path)
    suffix, mark = path.suffix.lower(), None
    if suffix in (".parquet", ".pq"):
        chunks = _read_parquet(path)
    elif suffix in EXCEL:
        chunks = without_other_rows(read_workbook(path, wanted, sheet))
    else:
        chunks = without_other_rows(read_delimited(path, wanted, charset))
    try:
        for chunk in chunks:
            chunk = without_unopened_forms(chunk, wanted).select(wanted)
            mark = mark or _decimal_mark(chunk.cells)
            yield replace(chunk, notation=Notation(mark or chunk.notation.decimal))
    except MemoryError as error:  # Arrow's is also an ArrowException, and says nothing against the file
        raise InputError(f"Memory ran out while reading {path}. Allow the job more, or use fewer rows.") from error
    except (*BROKEN_GZIP, pa.ArrowException) as error:
        raise InputError(f"{path} is cut short or is not a {suffix} file. Export or copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def require_file(path: Path) -> None:
    if not path.is_file():
        beside = [file.name for file in islice(path.parent.glob("*"), 1000) if file != path]
        raise InputError(f"There is no file {path}.{suggest(path.name, beside)}")


def _decimal_mark(table: pd.DataFrame) -> str | None:
    """The one that the columns of numbers prove, if any."""
    marks: set[str] = set()
    for _, column in table.head(_SAMPLED_ROWS).select_dtypes("str").items():
        cells = strings(column)
        if "." in marks and plain_numbers(cells, None) is not None:  # it can prove no other
            continue
        amounts = [amount(cell) for cell in cells.unique().to_pylist() if cell]
        if sum(map(bool, amounts)) > 0.8 * len(amounts):
            marks |= proven_marks(amounts)
    return next(iter(marks)) if len(marks) == 1 else None


def _read_parquet(path: Path) -> Iterator[Table]:
    with pq.ParquetFile(path) as file:
        batches = file.iter_batches(max(CHUNK_CELLS // max(len(file.schema), 1), 1000))
        row = 1
        for batch in batches if file.metadata.num_rows else [file.read()]:
            chunk = batch.to_pandas(ignore_metadata=True, types_mapper=_LONG_INTEGERS.get)
            yield Table.in_file(path, chunk.set_axis(range(row, row + len(chunk))))
            row += len(chunk)
