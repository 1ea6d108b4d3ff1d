"""Images as webdataset shards: written once, and streamed for any set of rows by any number of ranks and workers.

Shards hold no labels, so a new label rewrites nothing. Rows, not shards, are dealt out, so no reader goes short.
"""

import hashlib
import json
import math
import tarfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm
from webdataset import TarWriter

from alma_lightning import world
from alma_lightning.errors import InputError, quote, warn
from alma_lightning.files import pictures
from alma_lightning.files.atomic import mode_like, replacing, write_text
from alma_lightning.files.pictures import Picture
from alma_lightning.seeds import digest

SHARD_IMAGES = 1000
_VERSION = 2  # raised when pictures are read otherwise, so that a cache is written anew


def write_shards(
    files: list[Picture], rows: Tensor, ids: pd.Series, size: int, cache: Path, workers: int
) -> tuple["Shards", dict[int, str]]:
    """Write the shards that are missing, for the `files` of these `rows`. Returns each unreadable row's fault too."""
    shards = []
    faults: dict[int, str] = {}
    for first in tqdm(range(0, len(files), SHARD_IMAGES), "Shards", disable=None, leave=False):
        own = files[first : first + SHARD_IMAGES]
        shards.append(cache / "shards" / f"{digest([_VERSION, size, *map(_identity, own)])}.tar")
        record = _ensure(shards[-1], own, size, ids.iloc[int(rows[first])])
        faults |= {int(rows[first + int(place)]): fault for place, fault in record["faults"].items()}
    places = np.full(len(ids), -1)
    places[rows] = np.arange(len(rows))
    folder = cache / "images" / digest([shard.name for shard in shards])
    return Shards(folder, shards, places, ids, workers), faults


def _identity(file: Picture) -> tuple[object, ...]:
    if isinstance(file, bytes):
        return (hashlib.blake2b(file, digest_size=16).hexdigest(),)
    stamp = (file.stat().st_size, file.stat().st_mtime_ns) if file.is_file() else ()
    return str(file.absolute()), *stamp


def _ensure(shard: Path, files: list[Picture], size: int, first_case: str) -> dict[str, Any]:
    """Return the shard's record. That is written last, so an interrupted shard is written again."""
    record = shard.with_suffix(".json")
    kept = json.loads(record.read_text("utf-8")) if record.exists() and shard.exists() else None
    if kept:
        if kept["bytes"] == shard.stat().st_size:
            return kept
        warn(f"{shard}, which begins with case {quote(first_case)}, was cut short and is written again.")
    faults = {}  # by position in the shard
    with (
        replacing(shard, mode := mode_like(*(file for file in files if isinstance(file, Path)))) as draft,
        draft.open("wb") as file,
        TarWriter(file, encoder=False, mtime=0) as tar,
        ThreadPoolExecutor(torch.get_num_threads()) as threads,
    ):
        for place, packed in enumerate(threads.map(partial(_pack, size=size), files)):
            if isinstance(packed, bytes):
                tar.write({"__key__": str(place), "jpg": packed})  # not the id, which a dot would cut short
            else:
                faults[str(place)] = packed
    kept = {"bytes": shard.stat().st_size, "faults": faults}
    write_text(record, json.dumps(kept), mode)
    return kept


def _pack(file: Picture, size: int) -> bytes | str:
    try:
        return pictures.pack(file, size)
    except InputError as error:
        return str(error)


class Shards:
    def __init__(self, folder: Path, shards: list[Path], places: np.ndarray, ids: pd.Series, workers: int) -> None:
        self.folder, self.shards, self.places, self.ids, self.workers = folder, shards, places, ids, workers

    def in_order(self, rows: Tensor, batch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each row exactly once, over all ranks."""
        share = rows.tensor_split(world.size())[world.rank()]
        batches = share.tensor_split(math.ceil(len(share) / batch)) if len(share) else ()
        return zip(self.in_batches(batches), batches, strict=True)

    def in_batches(self, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """Just these rows, in this order, so that several modalities go in step. Near batches should share shards."""
        settings: dict[str, Any] = {"num_workers": self.workers, "pin_memory": torch.cuda.is_initialized()}
        lists: Any = (rows.tolist() for rows in batches)  # a tensor would hold a file open on its way to a worker
        for loaded in DataLoader(_Lookup(self), None, sampler=lists, generator=torch.Generator(), **settings):
            if isinstance(loaded, str):  # an exception from a worker would bring its traceback along
                raise InputError(loaded)
            yield loaded

    def unpack(self, rows: list[int], packed: list[bytes]) -> Tensor:
        images = []
        for row, content in zip(rows, packed, strict=True):
            try:
                images.append(pictures.unpack(content))
            except (OSError, ValueError) as error:
                raise self.damage(row) from error
        return pictures.stack(images)

    def damage(self, row: int) -> InputError:
        shard, case = self.shards[self.places[row] // SHARD_IMAGES], quote(self.ids.iloc[row])
        return InputError(f"{shard} is cut short or damaged at case {case}. Delete it, and it will be written again.")


class _Lookup(Dataset):
    """Batches of any rows, each image read from its place. Only `jpg` members are, so a shard can run no code."""

    def __init__(self, source: Shards) -> None:
        self.source = source

    def __getitem__(self, rows: list[int]) -> Tensor | str:
        try:
            return self.source.unpack(rows, list(map(self._read, rows)))
        except InputError as error:
            return str(error)

    def _read(self, row: int) -> bytes:
        number, place = divmod(int(self.source.places[row]), SHARD_IMAGES)
        shard = self.source.shards[number]
        try:
            start, size = _members(shard, shard.stat().st_mtime_ns)[f"{place}.jpg"]
            with shard.open("rb") as stream:
                stream.seek(start)
                if len(content := stream.read(size)) < size:
                    raise tarfile.ReadError
                return content
        except (OSError, tarfile.TarError, KeyError) as error:
            raise self.source.damage(row) from error


@lru_cache(maxsize=256)
def _members(shard: Path, written: int) -> dict[str, tuple[int, int]]:
    """Each member's start and size. The time at which it was `written` keeps a shard from being taken for its past."""
    with tarfile.open(shard, "r:") as tar:
        return {member.name: (member.offset_data, member.size) for member in tar}
