"""The one reader of users' tables: CSV, TSV (either may be gzipped), Parquet and Excel."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from python_calamine import CalamineError, CalamineWorkbook

from alma_lightning.errors import InputError, quote, require, some, suggest, warn
from alma_lightning.files.cells import decimal_mark, fold, source_of, text

EXCEL = (".xlsx", ".xlsm", ".xls", ".ods")
HEADER_WITHIN = 50  # lines
CHUNK_CELLS = 1_000_000


def read_table(path: Path, wanted: Sequence[str]) -> pd.DataFrame:
    """The `wanted` columns (names or patterns such as `pix_*`) that the file has, indexed by spreadsheet row."""
    chunks = list(read_chunks(path, wanted))
    table = pd.concat(chunks)
    table.attrs = chunks[0].attrs
    return table


def read_chunks(path: Path, wanted: Sequence[str]) -> Iterator[pd.DataFrame]:
    """As `read_table`, a bounded number of cells at a time."""
    require_file(path)
    suffix = path.suffix.lower()
    read = _excel if suffix in EXCEL else _parquet if suffix in (".parquet", ".pq") else _delimited
    mark = None
    try:
        for chunk in read(path, wanted):
            chunk.attrs["source"] = str(path)
            chunk = select_columns(chunk, wanted)
            sample = [column.head(1000) for _, column in chunk.items() if column.dtype == "str"]
            sample = (
                [cells for cells in sample if cells.str.fullmatch(r"[-+\d.,eE\s]*").mean() > 0.8] if not mark else []
            )
            mark = mark or (decimal_mark(pd.concat(sample)) if sample else None)
            chunk.attrs["decimal"] = mark
            yield chunk
    except UnicodeDecodeError as error:
        raise InputError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8" or as an Excel workbook.') from error
    except (pd.errors.ParserError, csv.Error) as error:
        cause = str(error).split("error: ")[-1].strip()
        raise InputError(f"{path} has a broken row ({cause}). Quote any cell that holds the separator.") from error
    except (EOFError, zlib.error, gzip.BadGzipFile, pa.ArrowException, CalamineError) as error:
        raise InputError(f"{path} is cut short or is not a {suffix} file. Export or copy it again.") from error


def require_file(path: Path) -> None:
    if not path.is_file():
        beside = [file.name for file in islice(path.parent.glob("*"), 1000) if file != path]
        raise InputError(f"There is no file {path}.{suggest(path.name, beside)}")


def select_columns(table: pd.DataFrame, wanted: Sequence[str]) -> pd.DataFrame:
    """Keep the wanted columns, under the wanted spelling. The whole header stays in `attrs`, for messages."""
    header = [str(name).strip() for name in table.columns]
    found = _match(header, wanted)
    repeated = pd.Index(found.values()).duplicated()
    if repeated.any():
        name = quote(list(found.values())[repeated.argmax()])
        raise InputError(f"{source_of(table)} has two columns named {name}. Rename or remove one.")
    selected = table.iloc[:, list(found)].set_axis(list(found.values()), axis=1)
    # One string, because pandas copies attrs deeply at every step.
    selected.attrs = {"others": "\n".join(n for i, n in enumerate(header) if i not in found)} | table.attrs
    return selected


def expand(table: pd.DataFrame, pattern: str, role: str) -> list[str]:
    """The columns of a selected table that a name or pattern stands for; at least one."""
    if pattern in table:
        return [pattern]
    names = [name for name in table.columns if _matches_pattern(name, pattern)]
    if not names:
        others = [name for name in table.attrs.get("others", "").split("\n") if name]
        hint = suggest(pattern, others or table.columns) or f" It has {some([*table.columns, *others], 8)}."
        raise InputError(f"{source_of(table)} has no column {quote(pattern)} ({role}).{hint}")
    return names


def align(given: pd.DataFrame, asked: pd.DataFrame, id_column: str | None) -> pd.DataFrame:
    """A function's answer in the order of the question: by id, else by index, else by position."""
    keys = [(given.index, asked.index)] if not given.index.equals(pd.RangeIndex(len(given))) else []
    if id_column in given and id_column in asked:
        keys.insert(0, (pd.Index(text(given[id_column])), pd.Index(text(asked[id_column]))))
    for own, wanted in keys:
        if own.is_unique and len(own) == len(wanted) and wanted.isin(own).all():
            return given.iloc[own.get_indexer(wanted)].set_axis(asked.index)
    return given.set_axis(asked.index)


def _key(name: str) -> str:
    return re.sub(r"[\s_.\-()\[\]]", "", fold(name))


def _matches_pattern(name: str, pattern: str) -> bool:
    return "*" in pattern and bool(name) and fnmatchcase(fold(name), fold(pattern))


def _match(header: Sequence[str], wanted: Sequence[str]) -> dict[int, str]:
    """Header position -> wanted name. Letter case and punctuation count only where an exact match exists."""
    exact, patterns = set(wanted), [name for name in wanted if "*" in name]
    loose = {_key(name): name for name in exact.difference(header, patterns)}
    found = {}
    for position, name in enumerate(header):
        if name not in exact and _key(name) in loose:
            found[position] = loose[_key(name)]
        elif name in exact or any(_matches_pattern(name, pattern) for pattern in patterns):
            found[position] = name
    return found


def _header_row(rows: Iterable[Sequence[object]], wanted: Sequence[str]) -> tuple[int, int, int]:
    """The likeliest header among the first rows: how many wanted names it has, its width, and minus its position."""
    best = (0, 0, 0)
    for position, row in enumerate(rows):
        names = [str(cell).strip() for cell in row]
        best = max(best, (len(set(_match(names, wanted).values())), sum(map(bool, names)), -position))
        if best[0] >= len(wanted):
            break
    return best


def _open(path: Path) -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig")


def _delimited(path: Path, wanted: Sequence[str]) -> Iterator[pd.DataFrame]:
    with _open(path) as file:
        lines = list(islice(file, HEADER_WITHIN))
    require(any(map(str.strip, lines)), f"{path} is empty. It needs a header row and a row for each case.")

    def split(line: str, separator: str) -> list[str]:
        return next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator, skipinitialspace=True), [])

    candidates = {mark: _header_row((split(line, mark) for line in lines), wanted) for mark in ",;\t|"}
    separator = max(candidates, key=lambda mark: candidates[mark])
    above = -candidates[separator][2]
    header = [*split(lines[above], separator), ""]  # room for a separator at the end of each row
    with _open(path) as file:
        for _ in range(above):
            file.readline()
        for chunk in pd.read_csv(
            file,
            sep=separator,
            names=range(len(header)),
            dtype="str",
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            chunksize=max(CHUNK_CELLS // len(header), 1000),
        ):
            chunk = chunk.drop(index=0, errors="ignore").set_axis(header, axis=1)
            chunk.index += above + 1
            chunk = _data_rows(chunk, path)
            spilled = chunk.index[chunk.iloc[:, -1] != ""]
            if len(spilled):
                raise pd.errors.ParserError(f"row {spilled[0]} has more cells than the header")
            yield chunk


def _excel(path: Path, wanted: Sequence[str]) -> Iterator[pd.DataFrame]:
    with CalamineWorkbook.from_path(path) as book:
        sheets = [book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names]
    rows = max(sheets, key=lambda rows: (_header_row(rows[:HEADER_WITHIN], wanted)[0], len(rows)))
    require(rows, f"{path} is empty. It needs a header row and a row for each case.")
    above = -_header_row(rows[:HEADER_WITHIN], wanted)[2]
    table = pd.DataFrame(rows[above:], index=range(above + 1, len(rows) + 1), dtype=object).apply(text)
    yield _data_rows(table.iloc[1:].set_axis(list(table.iloc[0]), axis=1), path)


def _parquet(path: Path, wanted: Sequence[str]) -> Iterator[pd.DataFrame]:
    with pq.ParquetFile(path) as file:
        batches = file.iter_batches(max(CHUNK_CELLS // max(len(file.schema), 1), 1000))
        row = 1
        for batch in batches if file.metadata.num_rows else [file.read()]:
            # Nullable integers, so that long ids survive a missing one.
            chunk = batch.to_pandas(ignore_metadata=True, types_mapper={pa.int64(): pd.Int64Dtype()}.get)
            yield chunk.set_axis(range(row, row + len(chunk)))
            row += len(chunk)


def _data_rows(table: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Drop blank rows and a closing row of totals."""
    blank = table
    for position in range(table.shape[1]):
        blank = blank[text(blank.iloc[:, position]) == ""]
        if blank.empty:
            break
    table = table.drop(index=blank.index)
    if len(table) > 1:
        first_filled = next(place for place, cell in enumerate(table.iloc[-1]) if cell.strip())
        totals = table.iloc[:, first_filled].str.fullmatch(r"(grand )?totals?:? *", case=False)
        if totals.iloc[-1] and totals.sum() == 1:
            warn(f"{path}, row {table.index[-1]} is a row of totals, not a case, and was left out.")
            return table.iloc[:-1]
    return table
