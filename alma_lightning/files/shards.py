"""Images as webdataset shards: written once, and streamed for any set of rows by any number of ranks and workers.

Shards hold no labels, so a new label rewrites nothing. Rows, not shards, are dealt out, so no reader goes short.
"""

import hashlib
import json
import math
import random
import tarfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info
from tqdm.auto import tqdm
from webdataset import TarWriter, filters, tariterators

from alma_lightning import world
from alma_lightning.errors import InputError, quote, warn
from alma_lightning.files import pictures
from alma_lightning.files.atomic import mode_like, replacing, write_text
from alma_lightning.files.pictures import Picture
from alma_lightning.seeds import digest

SHARD_IMAGES = 1000
_OPEN_SHARDS = 32  # read by turns, so that a table sorted by class still gives mixed batches
_SHUFFLE_BUFFER = 500


def write_shards(
    files: list[Picture], rows: Tensor, ids: pd.Series, size: int, cache: Path, workers: int
) -> tuple["Shards", dict[int, str]]:
    """Write the shards that are missing, for the `files` of these `rows`. Returns each unreadable row's fault too."""
    shards = []
    faults: dict[int, str] = {}
    for first in tqdm(range(0, len(files), SHARD_IMAGES), "Shards", disable=None, leave=False):
        own = files[first : first + SHARD_IMAGES]
        shards.append(cache / "shards" / f"{digest([size, *map(_identity, own)])}.tar")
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
    # A cache may hold shards in which such files were misread. The mark keeps those from being taken.
    return (
        str(file.absolute()),
        *stamp,
        *(["scaled"] if file.suffix.lower() in (".tif", ".tiff", ".heic", ".heif") else []),
    )


def _ensure(shard: Path, files: list[Picture], size: int, first_case: str) -> dict[str, Any]:
    """Return the shard's record. That is written last, so an interrupted shard is written again."""
    record = shard.with_suffix(".json")
    kept = json.loads(record.read_text("utf-8")) if record.exists() and shard.exists() else None
    if kept and not kept.get("doubts"):  # such a shard holds pictures that were misread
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
        return self._load(np.array_split(rows.numpy(), self._readers()), batch, None)

    def shuffled(self, rows: Tensor, batch: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        """As many batches on every rank. That can leave out a few rows, which differ from epoch to epoch."""
        generator, readers = np.random.default_rng(seed), self._readers()
        mixed = generator.permutation(rows.numpy())
        if len(mixed) < 2 * readers:  # batch normalisation needs two images
            return self._load([mixed] * readers, batch, seed)
        mixed = mixed[: len(mixed) // readers * readers]
        turn = generator.permutation(len(self.shards))[self.places[mixed] // SHARD_IMAGES]
        return self._load(np.split(mixed[turn.argsort(kind="stable")], readers), batch, seed)

    def in_batches(self, batches: list[Tensor]) -> Iterator[Tensor]:
        """Just these rows, in this order, so that several modalities go in step. Near batches should share shards."""
        return self._loaded(_Lookup(self), sampler=batches)

    def unpack(self, rows: tuple[int, ...], packed: tuple[bytes, ...]) -> Tensor:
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

    def _readers(self) -> int:
        return max(self.workers, 1) * world.size()

    def _load(self, shares: list[np.ndarray], batch: int, seed: int | None) -> Iterator[tuple[Tensor, Tensor]]:
        each, rank = max(self.workers, 1), world.rank()
        return self._loaded(_Reader(self, shares[rank * each : (rank + 1) * each], batch, seed))

    def _loaded(self, reader: Dataset, **order: Any) -> Iterator[Any]:
        settings = {"num_workers": self.workers, "pin_memory": torch.cuda.is_initialized(), **order}
        for loaded in DataLoader(reader, None, generator=torch.Generator(), **settings):
            if isinstance(loaded, str):  # an exception from a worker would bring its traceback along
                raise InputError(loaded)
            yield loaded


class _Reader(IterableDataset):
    def __init__(self, source: Shards, shares: list[np.ndarray], batch: int, seed: int | None) -> None:
        self.source, self.shares, self.batch, self.seed = source, shares, batch, seed

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor] | str]:
        worker = get_worker_info()
        rows = self.shares[worker.id if worker else 0]
        samples = self._samples(rows)
        if self.seed is not None:
            samples = filters.shuffle(_SHUFFLE_BUFFER, _SHUFFLE_BUFFER, rng=random.Random(self.seed))(samples)
        try:
            for part in np.array_split(rows, math.ceil(len(rows) / self.batch)) if len(rows) else []:
                own, packed = zip(*islice(samples, len(part)), strict=True)
                yield self.source.unpack(own, packed), torch.tensor(own)
        except InputError as error:
            yield str(error)

    def _samples(self, rows: np.ndarray) -> Iterator[tuple[int, bytes]]:
        shard_of = self.source.places[rows] // SHARD_IMAGES
        shards = pd.unique(shard_of).tolist()
        for first in range(0, len(shards), _OPEN_SHARDS):
            opened = shards[first : first + _OPEN_SHARDS]
            readers = {shard: self._read(shard, rows[shard_of == shard]) for shard in opened}
            turns = shard_of[np.isin(shard_of, list(readers))]
            for shard in turns if self.seed is None else np.random.default_rng(self.seed).permutation(turns):
                yield next(readers[shard])

    def _read(self, shard: int, rows: np.ndarray) -> Iterator[tuple[int, bytes]]:
        """Nothing but `jpg` members is looked at, and the file is opened here, so a shard can run no code."""
        wanted = {str(self.source.places[row] % SHARD_IMAGES): int(row) for row in np.sort(rows)}
        try:
            with self.source.shards[shard].open("rb") as stream:
                members = tariterators.tar_file_expander([{"url": "", "stream": stream}])
                for sample in tariterators.group_by_keys(members):
                    if sample["__key__"] in wanted and "jpg" in sample:
                        yield wanted.pop(sample["__key__"]), sample["jpg"]
        except (OSError, tarfile.TarError, ValueError) as error:
            raise self.source.damage(next(iter(wanted.values()))) from error
        raise self.source.damage(next(iter(wanted.values())))  # a cut at a header reads as a shorter shard


class _Lookup(Dataset):
    """Batches of any rows, each image read from its place in its shard."""

    def __init__(self, source: Shards) -> None:
        self.source = source

    def __getitem__(self, rows: Tensor) -> Tensor | str:
        try:
            return self.source.unpack(tuple(rows.tolist()), tuple(map(self._read, rows.tolist())))
        except InputError as error:
            return str(error)

    def _read(self, row: int) -> bytes:
        number, place = divmod(int(self.source.places[row]), SHARD_IMAGES)
        shard = self.source.shards[number]
        try:
            start, size = _members(shard, shard.stat().st_mtime_ns)[f"{place}.jpg"]
            with shard.open("rb") as stream:
                stream.seek(start)
                return stream.read(size)
        except (OSError, tarfile.TarError, KeyError) as error:
            raise self.source.damage(row) from error


@lru_cache(maxsize=8 * _OPEN_SHARDS)
def _members(shard: Path, written: int) -> dict[str, tuple[int, int]]:
    """Each member's start and size. The time at which it was `written` keeps a shard from being taken for its past."""
    with tarfile.open(shard, "r:") as tar:
        return {member.name: (member.offset_data, member.size) for member in tar}
