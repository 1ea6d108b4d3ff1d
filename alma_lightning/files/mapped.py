"""A large table's text lies in nameless files that are mapped into memory. To pandas it is a column like any other."""

import mmap
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any
from weakref import WeakSet

import numpy as np
import pandas as pd
import pyarrow as pa

from alma_lightning.files.atomic import writing

_MOST_BYTES_IN_MEMORY = 2**22  # of one column
_MOST_COLUMNS = 200  # each holds two files open
_SLICE_ROWS = 20_000
_MAPS: WeakSet[mmap.mmap] = WeakSet()


def gathered(chunks: Iterable[pd.DataFrame], folder: Path) -> pd.DataFrame:
    """As `pd.concat`. A column moves to the folder once it has grown large."""
    frames, sizes, spools, names = [], dict[str, int](), dict[str, _Spool](), list[str]()
    for chunk in chunks:
        frames.append(chunk.copy(deep=False))
        names = list(dict.fromkeys([*names, *chunk]))
        for name, column in chunk.select_dtypes("str").items() if len(names) <= _MOST_COLUMNS else ():
            sizes[name] = sizes.get(name, 0) + column.nbytes
            if sizes[name] > _MOST_BYTES_IN_MEMORY and name not in spools:
                spools[name] = _Spool(folder)
        for name, spool in spools.items():
            for frame in frames[len(spool) :]:
                spool.add(frame.pop(name) if name in frame else pd.Series(None, frame.index, "str"))
    table = pd.concat(frames)
    for name in sorted(spools, key=names.index):
        table.insert(names.index(name), name, spools[name].column())
    return table


def by_slices(function: Callable[[Any], Any], rows: pd.Series | pd.DataFrame) -> np.ndarray:
    """For a function that gives an array whose last axis is the rows, and copies its cells on the way."""
    if len(rows) <= _SLICE_ROWS:
        return np.asarray(function(rows))
    parts = []
    for first in range(0, len(rows), _SLICE_ROWS):
        parts.append(function(rows.iloc[first : first + _SLICE_ROWS]))
        release()
    return np.concatenate(parts, -1)


def release() -> None:
    """The pages that were read count as this process's memory until it gives them back."""
    for pages in _MAPS if hasattr(mmap, "MADV_DONTNEED") else ():
        pages.madvise(mmap.MADV_DONTNEED)


class _Spool:
    """The letters, the ends and the gaps of one Arrow array."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._gaps = folder, list[np.ndarray]()
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            self._ends, self._letters = TemporaryFile(dir=folder), TemporaryFile(dir=folder)  # noqa: SIM115
            self._ends.write(bytes(8))

    def __len__(self) -> int:
        """In chunks."""
        return len(self._gaps)

    def add(self, column: pd.Series) -> None:
        cells = pa.chunked_array(pa.array(column.astype("str").array)).combine_chunks().cast(pa.large_string())
        ends = np.frombuffer(cells.buffers()[1], np.int64)[cells.offset :][: len(cells) + 1]
        with writing(self._folder):
            self._ends.write((ends[1:] - ends[0] + self._letters.tell()).tobytes())
            self._letters.write(cells.buffers()[2][ends[0] : ends[-1]])
        self._gaps.append(column.isna().to_numpy())

    def column(self) -> Any:
        filled, buffers = ~np.concatenate(self._gaps), []
        for file in (self._ends, self._letters):
            with writing(self._folder), file:
                file.write(bytes(8))  # an empty file cannot be mapped
                file.flush()
                _MAPS.add(pages := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            buffers.append(pa.py_buffer(pages))
        validity = pa.py_buffer(np.packbits(filled, bitorder="little"))
        return pd.array(pa.LargeStringArray.from_buffers(len(filled), *buffers, validity), "str")
