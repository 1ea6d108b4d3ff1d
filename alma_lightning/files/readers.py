"""The one reader of users' tables, in whatever format their names say.

It keeps three rules. Every row of a file becomes a case, or is named in a warning or a refusal. A column's type is
decided once (`columns.py`). Where two readings are possible, it asks.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pandas as pd
from tqdm.auto import tqdm

from alma_lightning.files import bioscan, formats
from alma_lightning.files.cells import strings
from alma_lightning.files.delimited import read_delimited
from alma_lightning.files.log import is_log, read_log
from alma_lightning.files.mapped import gathered
from alma_lightning.files.numbers import amount, plain_numbers, proven_marks
from alma_lightning.files.opening import reading
from alma_lightning.files.redcap import without_unopened_forms
from alma_lightning.files.rows import without_other_rows
from alma_lightning.files.samples import read_samples, shards_at
from alma_lightning.files.table import Table
from alma_lightning.files.workbooks import read_workbook

EXCEL = (".xlsx", ".xlsm", ".xls", ".ods")
_SAMPLED_ROWS = 200  # that tell a file's decimal mark


def read_table(
    path: Path, wanted: Sequence[str], sheet: str | None = None, charset: str | None = None, cache: Path | None = None
) -> Table:
    """The `wanted` columns (names or patterns such as `pix_*`) that the file has. Large ones may lie in the `cache`."""
    first = next(chunks := read_chunks(path, wanted, sheet, charset))
    frames = (chunk.cells for chunk in chain([first], chunks))
    return first.holding(gathered(frames, cache) if cache else pd.concat(frames))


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
    with (
        reading(path, is_shards=bool(shards_at(path))),
        tqdm(desc=path.name, unit=" rows", disable=None, leave=False, delay=2) as bar,
    ):
        mark = None
        for chunk in _chunks(path, wanted, sheet, charset):
            chunk = without_unopened_forms(chunk, wanted).select(wanted)
            mark = mark or (None if chunk.notation.independent else _decimal_mark(chunk.cells))
            bar.update(len(chunk))
            yield replace(chunk, notation=chunk.notation._replace(decimal=mark or chunk.notation.decimal))


def _chunks(path: Path, wanted: Sequence[str], sheet: str | None, charset: str | None) -> Iterator[Table]:
    suffix = path.suffix.lower()
    if path.is_dir() and (photos := bioscan.photos_of_a_download(path)):
        return bioscan.read_download(photos)
    if shards_at(path):
        return read_samples(path)
    if path.is_dir():
        return formats.read_folder(path)
    if is_log(path):
        return iter([read_log(path, [])])
    if suffix in formats.PARQUET:
        return formats.read_parquet(path)
    if suffix in formats.STATISTICAL:
        return formats.read_statistical(path, charset)
    if suffix in formats.SQLITE:
        return formats.read_sqlite(path, wanted, sheet)
    return without_other_rows(
        read_workbook(path, wanted, sheet) if suffix in EXCEL else read_delimited(path, wanted, charset)
    )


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
