"""Images as webdataset shards: written once, and streamed for any set of rows by any number of ranks and workers.

Shards hold no labels, so a new label rewrites nothing. Rows, not shards, are dealt out, so no reader goes short.
Pictures that lie in a user's own shards are only checked, and are read from there.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from webdataset import TarWriter

from alma_lightning.errors import InputError, warn
from alma_lightning.files import pictures
from alma_lightning.files.archives import archive_of
from alma_lightning.files.atomic import mode_like, replacing, write_text
from alma_lightning.files.decoding import Sources, decoded
from alma_lightning.files.pictures import NO_ACCESS, Picture
from alma_lightning.progress import Progress
from alma_lightning.seeds import digest

SHARD_IMAGES = 1000
_VERSION = 2  # raised when pictures are read otherwise, so that a cache is written anew
_SAMPLED_SHARDS, _SAMPLED_IMAGES = 10, 5  # that tell how large the others will be
_AROUND_AN_IMAGE = 768  # bytes: its header, and half a block to fill


class Shards:
    def __init__(
        self,
        pictures_of: Callable[[np.ndarray], list[Picture]],
        filled: np.ndarray,
        size: int,
        cache: Path,
        workers: int,
    ) -> None:
        """Of the rows that are `filled` (rows,). Nothing is written yet."""
        self.pictures_of, self.size, self.cache, self.workers = pictures_of, size, cache, workers
        self.places = np.where(filled, filled.cumsum() - 1, -1)
        self._rows = np.split(np.flatnonzero(filled), range(SHARD_IMAGES, filled.sum(), SHARD_IMAGES))
        self.shards, self._is_copied = list[Path](), list[bool]()
        for files in map(pictures_of, self._rows):
            self.shards.append(cache / "shards" / f"{digest([_VERSION, size, *map(pictures.identity, files)])}.tar")
            self._is_copied.append(not all(isinstance(file, Path) and archive_of(file) for file in files))
        self.folder = cache / "images" / digest([shard.name for shard in self.shards])
        self.features = cache / "features" / str(_VERSION)  # of frozen backbones

    def bytes_to_write(self) -> int:
        missing = [self._rows[number] for number in self._missing() if self._is_copied[number]]
        sampled = missing[:: len(missing) // _SAMPLED_SHARDS + 1]
        sample = [_pack(file, self.size) for rows in sampled for file in self.pictures_of(rows[:_SAMPLED_IMAGES])]
        usual = np.mean([len(packed) for packed in sample if isinstance(packed, bytes)] or 0)
        return int((usual + _AROUND_AN_IMAGE) * sum(map(len, missing)))

    def write(self) -> dict[int, str]:
        """Those that are missing. Returns the fault of each row that cannot be read, and has no place from now on."""
        missing = self._missing()
        with Progress("photos prepared", sum(len(self._rows[number]) for number in missing)) as progress:
            for number in missing:
                self._write(number)
                progress.update(len(self._rows[number]))
        faults: dict[int, str] = {}
        for shard, rows in zip(self.shards, self._rows, strict=True):
            faults |= {int(rows[int(place)]): fault for place, fault in _record(shard)["faults"].items()}
        self.places[list(faults)] = -1
        return faults

    def in_batches(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """Just these rows, in this order, so that several modalities go in step. Near batches should share shards."""
        for images, faults, spoilt in decoded(map(self._sources, batches), self.size, self.workers):
            for fault in faults.values():
                raise InputError(f"{fault}, though it was whole when the job began. Run the job again.")
            for shard in {copy.parent for copy in spoilt}:
                warn(f"{shard} is damaged, so the original photos are read. Delete it, and it is written anew.")
            yield images

    def _sources(self, rows: Tensor) -> Sources:
        places = (divmod(place, SHARD_IMAGES) for place in self.places[rows.numpy()].tolist())
        copies = [self.shards[number] / f"{place}.jpg" if self._is_copied[number] else None for number, place in places]
        return list(zip(self.pictures_of(rows.numpy()), copies, strict=True))

    def _missing(self) -> list[int]:
        def is_final(shard: Path) -> bool:
            return _is_whole(shard) and not any(NO_ACCESS in fault for fault in _record(shard)["faults"].values())

        return [number for number, shard in enumerate(self.shards) if not is_final(shard)]

    def _write(self, number: int) -> None:
        """Its record comes last, so an interrupted shard is written again."""
        shard, files, faults = self.shards[number], self.pictures_of(self._rows[number]), {}
        if shard.exists() and _record(shard) and not _is_whole(shard):
            warn(f"{shard}, which begins with {pictures.name_of(files[0])}, was cut short and is written again.")
        mode = mode_like(*(archive_of(file) or file for file in files if isinstance(file, Path)))
        with (
            replacing(shard, mode) as draft,
            draft.open("wb") as file,
            TarWriter(file, encoder=False, mtime=0) as tar,
            ThreadPoolExecutor(torch.get_num_threads()) as threads,
        ):
            for place, packed in enumerate(threads.map(partial(_pack, size=self.size), files)):
                if isinstance(packed, str):
                    faults[str(place)] = packed
                elif self._is_copied[number]:
                    tar.write({"__key__": str(place), "jpg": packed})  # not the id, which a dot would cut short
        write_text(shard.with_suffix(".json"), json.dumps({"bytes": shard.stat().st_size, "faults": faults}), mode)


def _record(shard: Path) -> dict:
    try:
        return json.loads(shard.with_suffix(".json").read_text("utf-8"))
    except (FileNotFoundError, ValueError):
        return {}


def _is_whole(shard: Path) -> bool:
    return shard.exists() and _record(shard).get("bytes") == shard.stat().st_size


def _pack(file: Picture, size: int) -> bytes | str:
    try:
        return pictures.pack(file, size)
    except InputError as error:
        return str(error)
