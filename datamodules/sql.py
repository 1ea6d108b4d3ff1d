"""DuckDB over a publisher's large CSV files. Its own messages quote rows, so they are never passed on."""

import csv
import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alma_lightning.errors import InputError, require, some
from alma_lightning.files.opening import BROKEN_GZIP


@contextmanager
def viewing(connection: Any, file: Path, types: dict[str, str]) -> Iterator[None]:
    """Within the block, the file is the view `source`. It must have the columns in `types`."""
    import duckdb

    of_duckdb = duckdb.IOException, duckdb.InvalidInputException, duckdb.ConversionException
    try:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8-sig") as lines:
            header = [name.strip().lower() for name in next(csv.reader(lines), [])]
        missing = some(name for name in types if name not in header)
        require(not missing, f"{file} has no column {missing}. Use the file as it was published.")
        columns = {name: types.get(name, "VARCHAR") for name in header}
        dialect = {"header": True, "auto_detect": False, "sep": ",", "quotechar": '"', "escapechar": '"'}
        connection.read_csv(str(file), columns=columns, **dialect).create_view("source")
        yield
    except duckdb.OutOfMemoryException as error:
        raise InputError(f"There is no room to prepare {file}. Free some space for the cache.") from error
    except (*of_duckdb, *BROKEN_GZIP, UnicodeDecodeError):
        raise InputError(f"{file} is cut short or has a broken row. Download it again.") from None
