"""Opening a user's file, within limits that lie well above real use."""

import gzip
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO

import pyarrow as pa

from alma_lightning.errors import InputError, quote, require, suggest

MOST_LETTERS = 50_000_000  # in a line. An array's cell may hold a million numbers
MOST_COLUMNS = 100_000
BROKEN_GZIP = (EOFError, zlib.error, gzip.BadGzipFile)
_ALWAYS_UNPACKED = 2**28  # bytes
_MOST_TIMES_PACKED = 250  # a table packs to about a fifth, and aligned sequences to a hundredth


@contextmanager
def reading(path: Path, is_shards: bool = False) -> Iterator[None]:
    """Whatever goes wrong with the file itself gets one line."""
    if not (path.is_dir() or is_shards):
        require_file(path)
    try:
        if path.suffix.lower() == ".gz" and not is_shards:
            _require_usual_packing(path)
        yield
    except MemoryError as error:  # Arrow's is also an ArrowException, and says nothing against the file
        raise InputError(f"Memory ran out while reading {path}. Allow the job more, or use fewer rows.") from error
    except (*BROKEN_GZIP, pa.ArrowException) as error:
        raise damaged(path) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def require_file(path: Path) -> None:
    if not path.is_file():
        beside = [file.name for file in islice(path.parent.glob("*"), 1000) if file != path]
        raise InputError(f"There is no file {path}.{suggest(path.name, beside)}")


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is cut short or is not a {path.suffix.lower()} file. Export or copy it again.")


@contextmanager
def open_text(path: Path, charset: str | None, newline: str | None = None) -> Iterator[IO[str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        "".encode(charset or "utf-8")
    except LookupError as error:
        raise InputError(f"There is no charset {quote(charset)}. Usual ones are cp1252, utf-16 and utf-8.") from error
    try:
        with opener(path, "rt", encoding=charset or "utf-8-sig", newline=newline) as file:
            yield file
    except UnicodeError as error:
        raise InputError(
            f'{path} is not {charset or "UTF-8"} text. Save it as "CSV UTF-8", or name its `charset` (--charset): '
            'cp1252 for Western Windows, utf-16 for Excel\'s "Unicode Text".'
        ) from error


def lines_of(path: Path, charset: str | None, newline: str | None = None) -> Iterator[str]:
    with open_text(path, charset, newline) as file:
        for number, line in enumerate(iter(partial(file.readline, MOST_LETTERS + 1), ""), 1):
            if len(line) > MOST_LETTERS:
                found = f"{path}, row {number} passes the limit of {MOST_LETTERS:,} letters in a line."
                raise InputError(f"{found} Check that it is the right file, or save it as Parquet.")
            if number == 1 and line.startswith("\xef\xbb\xbf"):
                raise InputError(f"{path} is UTF-8 text, and `charset` says {charset}. Set it to utf-8 for this file.")
            yield line.removeprefix("\ufeff")


def read_only_sqlite(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)


def require_few_columns(path: Path, count: int) -> None:
    remedy = "If each column is a case, turn the table. Keep a long signal in one cell, as an array."
    require(count <= MOST_COLUMNS, f"{path} passes the limit of {MOST_COLUMNS:,} columns. {remedy}")


def _require_usual_packing(path: Path) -> None:
    with path.open("rb") as packed, gzip.open(packed) as file:
        while file.read(2**22):
            if file.tell() > max(_ALWAYS_UNPACKED, _MOST_TIMES_PACKED * packed.tell()):
                found = (
                    f"{path} unpacks to over {_ALWAYS_UNPACKED >> 20} MiB, at over {_MOST_TIMES_PACKED} times its size"
                )
                raise InputError(f"{found}, which is the limit. If it is the right file, unpack it first.")
