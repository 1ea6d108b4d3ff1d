"""A user's shards in webdataset's format, as a table. The files that share a key are one case."""

import gzip
import io
import json
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np
import pandas as pd
from braceexpand import braceexpand

from alma_lightning.errors import quote, require, warn
from alma_lightning.files.archives import Members
from alma_lightning.files.opening import BROKEN_GZIP, require_file
from alma_lightning.files.pictures import SUFFIXES
from alma_lightning.files.table import Table

_ENDINGS = (".tar", ".tar.gz", ".tgz")
_TEXTS = ("cls", "cls2", "class", "index", "id", "txt", "text", "transcript")
_MOST_SHARDS, _MOST_BYTES_IN_A_CELL = 100_000, 2**26


def shards_at(path: Path) -> list[Path]:
    """Of one shard, a folder of them, or a pattern such as train-{000..099}.tar. Any other path has none."""
    if path.is_dir():
        return sorted(file for file in path.glob("[!.]*") if file.name.endswith(_ENDINGS))
    if not path.name.endswith(_ENDINGS):
        return []
    try:
        names = list(islice(braceexpand(str(path), escape=False), _MOST_SHARDS + 1))
    except ValueError:  # its braces do not pair, so it is a plain name
        return [path]
    require(len(names) <= _MOST_SHARDS, f"{path} names over {_MOST_SHARDS:,} shards, which is the limit.")
    return list(map(Path, names))


def read_samples(path: Path) -> Iterator[Table]:
    """A chunk for each shard. The first one gives the columns, and a later one may add to them."""
    columns, row = pd.Index([]), 1
    for shard in shards_at(path):
        require_file(shard)
        if samples := list(_samples(shard)):
            cells = pd.DataFrame(samples, range(row, row := row + len(samples)), dtype=object).infer_objects()
            columns = columns.union(cells.columns, sort=False)
            yield Table(cells.reindex(columns=columns), str(path), shard.parent)
    require(row > 1, f"{path} holds no samples. A shard in webdataset's format has files such as a.jpg and a.cls.")


def _samples(shard: Path) -> Iterator[dict[str, Any]]:
    is_packed = shard.suffix != ".tar"
    with gzip.open(shard) if is_packed else shard.open("rb") as archive:
        members = Members(archive)  # type: ignore[arg-type]
        named = ((PurePosixPath(member.name), member.size, file) for member, file in members)
        shown = (entry for entry in named if not entry[0].name.startswith((".", "__")))
        with suppress(*BROKEN_GZIP):
            for key, files in groupby(shown, lambda entry: str(entry[0].with_name(entry[0].name.partition(".")[0]))):
                cells: dict[str, Any] = {"id": key}
                for name, size, file in files:
                    try:
                        if size > _MOST_BYTES_IN_A_CELL:
                            raise ValueError
                        cells |= _cells(name, file, None if is_packed else shard.absolute())
                    except (ValueError, EOFError, RecursionError, MemoryError, tarfile.TarError):
                        warn(f"{shard}: {quote(name)} is damaged or over 64 MiB. Case {quote(key)} goes on without it.")
                yield cells
    for place in members.damaged_at[:3]:
        warn(f"{shard} is cut short or damaged at byte {place:,}. The cases that lay there are left out.")


def _cells(name: PurePosixPath, file: IO[bytes] | None, archive: Path | None) -> dict[str, Any]:
    """Pickles and other kinds are never read. A picture stays in its `archive`, unless that is packed."""
    assert file
    ending = name.name.partition(".")[2]
    part, _, kind = ending.lower().rpartition(".")
    if f".{kind}" in SUFFIXES:
        return {part or "photo": str(archive / name) if archive else file.read()}
    if kind == "json" and isinstance(fields := json.load(file), dict):
        return {field: cell for field, cell in fields.items() if not isinstance(cell, dict)}
    if kind == "npy":
        return {part or kind: np.lib.format.read_array(io.BytesIO(file.read()), allow_pickle=False)}
    return {part or kind: file.read().decode().strip()} if kind in _TEXTS else {}
