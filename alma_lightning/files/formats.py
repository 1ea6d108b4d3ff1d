"""Tables whose cells have types of their own: Parquet, SQLite, SAS, Stata and SPSS. And a folder of pictures."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from alma_lightning.errors import InputError, require, some, warn
from alma_lightning.files.headers import match, sheets_named, the_one_table
from alma_lightning.files.opening import damaged, read_only_sqlite, require_few_columns
from alma_lightning.files.pictures import SUFFIXES
from alma_lightning.files.table import Table

PARQUET, SQLITE = (".parquet", ".pq"), (".sqlite", ".sqlite3", ".db", ".db3")
STATISTICAL = {".sas7bdat": "sas7bdat", ".xpt": "xport", ".dta": "dta", ".sav": "sav", ".zsav": "sav"}
LABEL_OF_A_FOLDER = "label"
_CHUNK_CELLS, _CHUNK_BYTES = 1_000_000, 2**27
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
# Nullable, so that long ids survive a missing one.
_LONG_INTEGERS = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}


def read_parquet(path: Path) -> Iterator[Table]:
    with pq.ParquetFile(path) as file:
        about, row = file.metadata, 1
        require_few_columns(path, about.num_columns)
        size = sum(about.row_group(group).total_byte_size for group in range(about.num_row_groups))
        rows = min(
            max(_CHUNK_CELLS // max(about.num_columns, 1), 1000), _CHUNK_BYTES * about.num_rows // (size + 1) + 1
        )
        for batch in file.iter_batches(rows) if about.num_rows else [file.read()]:
            chunk = batch.to_pandas(ignore_metadata=True, types_mapper=_LONG_INTEGERS.get)
            for place, field in enumerate(batch.schema):
                if pa.types.is_struct(field.type) and {child.name for child in field.type} == {"bytes", "path"}:
                    chunk.isetitem(place, chunk.iloc[:, place].map(_picture_of_the_hub))
            yield Table.in_file(path, chunk.set_axis(range(row, row + len(chunk))))
            row += len(chunk)


def _picture_of_the_hub(cell: dict[str, Any] | None) -> bytes | str | None:
    return (cell["bytes"] or cell["path"]) if cell else None


def read_statistical(path: Path, charset: str | None) -> Iterator[Table]:
    """A code that has a label is read as that label."""
    import pyreadstat

    read, options = getattr(pyreadstat, f"read_{(kind := STATISTICAL[path.suffix.lower()])}"), {"encoding": charset}
    labelled = {"apply_value_formats": True, "formats_as_category": False} if kind in ("dta", "sav") else {}
    try:
        cells, _ = read(str(path), **options, **labelled)
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8. Name its `charset` (--charset), such as cp1252.") from error
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise damaged(path) from error
    yield Table.in_file(path, cells.set_axis(range(1, len(cells) + 1)))


def read_sqlite(path: Path, wanted: Sequence[str], sheet: str | None) -> Iterator[Table]:
    """The table or view that `sheet` names, or else the only one that has the wanted columns."""
    try:
        with closing(read_only_sqlite(path)) as database:
            listed = "SELECT name FROM sqlite_master WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*'"
            names = sheets_named(path, [name for (name,) in database.execute(listed)], sheet)
            queries = {name: 'SELECT * FROM "{}"'.format(name.replace('"', '""')) for name in names}
            headers = {
                name: [column[0] for column in database.execute(f"{query} LIMIT 0").description]
                for name, query in queries.items()
            }
            chosen = the_one_table(path, {name: len(match(header, wanted)) for name, header in headers.items()}, names)
            cursor, header, row = database.execute(queries[chosen]), headers[chosen], 1
            while (rows := cursor.fetchmany(_CHUNK_CELLS // len(header))) or row == 1:
                yield Table.in_file(path, pd.DataFrame(rows, range(row, row + len(rows)), header, object))
                row += len(rows) or 1
    except sqlite3.Error as error:
        raise InputError(f"Cannot read {path} as SQLite: {error}. Export or copy it again.") from error


def read_folder(path: Path) -> Iterator[Table]:
    """Each picture is a case, whose label is the subfolder that it lies in. One beside the subfolders has none."""
    files = sorted(file.relative_to(path) for file in path.rglob("*") if file.is_file())
    files = [file for file in files if not any(part.startswith((".", "__MACOSX")) for part in file.parts)]
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    require(
        pictures, f"{path} is a folder with no pictures. Name a table, or a folder with a subfolder for each class."
    )
    if others := [file for file in files if file.suffix.lower() not in SUFFIXES]:
        warn(f"{path} has files that are no pictures, and were left out: {some(others)}.")
    depth = int(all(file.parts[0].lower() in _SPLITS for file in pictures))
    rows = [
        (file.with_suffix("").as_posix(), file.as_posix(), "".join(file.parent.parts[depth : depth + 1]))
        for file in pictures
    ]
    yield Table(pd.DataFrame(rows, range(1, len(rows) + 1), ["id", "photo", LABEL_OF_A_FOLDER], "str"), str(path), path)
