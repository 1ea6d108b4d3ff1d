"""A data set's features on disk, by shard. A shard's name says what it was made of, so none is made twice."""

import copy
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from alma_lightning import world
from alma_lightning.cases import Cases
from alma_lightning.errors import InputError
from alma_lightning.files.atomic import replacing
from alma_lightning.files.parsed import digest_of
from alma_lightning.modalities.encoder import Encoder
from alma_lightning.progress import Progress
from alma_lightning.seeds import digest

_SHARD_ROWS, _SHARD_NUMBERS = 1000, 2**22  # a shard has the former, or without a network the larger


class StoredFeatures:
    """It stands for a tensor (cases, width), of which rows can be taken. A row that is absent is zero."""

    def __init__(self, encoder: Encoder, cases: Cases, folder: Path, is_shared: bool) -> None:
        """Make the shards that are missing. If the folder `is_shared`, each rank makes some."""
        rows, self._places = encoder.distinct_rows(cases)
        self._size = _SHARD_ROWS if encoder.has_network else max(_SHARD_NUMBERS // encoder.width, _SHARD_ROWS)
        self.shape, shards = (len(cases.ids), encoder.width), rows.split(self._size) if len(rows) else ()
        maker = _identity(encoder, cases, rows)
        names = (digest((maker, digest_of(cases.cells(encoder.modality, shard)))) for shard in shards)
        self.files = [folder / f"{name}.float32" for name in names]
        if not (is_shared and encoder.modality.name in cases.streams):
            # This may be asked of one rank alone, so none waits. Each begins elsewhere, and skips what is done.
            order = torch.arange(len(shards)).roll(-world.rank() * len(shards) // world.size()).tolist()
            self._make(encoder, cases, shards, [[number] for number in order])
            return
        self.files, missing = world.agreed((self.files, self._missing(shards, range(len(shards)))))
        self._make(encoder, cases, shards, [missing[world.rank() :: world.size()]])
        world.gathered(None)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Tensor) -> Tensor:
        """By position, or by a mask."""
        places = self._places[rows].numpy()
        features, order = np.zeros((len(places), self.shape[1]), np.float32), places.argsort()
        numbers, firsts = np.unique(places[order] // self._size, return_index=True)
        for number, in_shard in zip(numbers, np.split(order, firsts[1:]), strict=False):
            if number >= 0:
                features[in_shard] = self._shard(self.files[number])[places[in_shard] % self._size]
        return torch.from_numpy(features)

    def index_select(self, dimension: int, rows: Tensor) -> Tensor:
        return self[rows]

    def __mul__(self, kept: Tensor) -> Self:
        """By a mask (cases, 1)."""
        masked = copy.copy(self)
        vars(masked)["_places"] = self._places.where(kept[:, 0], -1)
        return masked

    def _shard(self, file: Path) -> np.ndarray:
        """It is mapped for one reading only, since the pages that were read would count as memory."""
        try:
            return np.memmap(file, np.float32, "r").reshape(-1, self.shape[1])
        except (FileNotFoundError, ValueError) as error:
            raise InputError(
                f"{file} was deleted or cut short while the job ran. Run it again, and it goes on."
            ) from error

    def _missing(self, shards: Sequence[Tensor], numbers: Sequence[int]) -> list[int]:
        def is_whole(file: Path, rows: Tensor) -> bool:
            return file.exists() and file.stat().st_size == 4 * len(rows) * self.shape[1]

        return [number for number in numbers if not is_whole(self.files[number], shards[number])]

    def _make(self, encoder: Encoder, cases: Cases, shards: Sequence[Tensor], runs: list[list[int]]) -> None:
        total = sum(len(shards[number]) for run in runs for number in self._missing(shards, run))
        with Progress(f"cases encoded for {encoder.modality.name}", total) as progress:
            for run in filter(None, (self._missing(shards, run) for run in runs)):
                for number, features in zip(run, encoder.encode_cases(cases, [shards[n] for n in run]), strict=True):
                    with replacing(self.files[number], cases.mode) as draft:
                        draft.write_bytes(features.float().contiguous().numpy().data)
                    progress.update(len(features))


def _identity(encoder: Encoder, cases: Cases, rows: Tensor) -> str:
    """All that features depend on beside the cells. A user's code may change while its weights stay, so it is tried."""
    modality, content = encoder.modality, hashlib.blake2b()
    tried = next(encoder.encode_cases(cases, [rows[:2]])) if modality.encoder and len(rows) else None
    for leaf in tree_leaves(
        [encoder.fitted, dict(encoder.state_dict()), encoder.options, modality.encoder, repr(tried)]
    ):
        is_tensor = isinstance(leaf, Tensor)
        content.update(
            leaf.cpu().contiguous().flatten().view(torch.uint8).numpy() if is_tensor else repr(leaf).encode()
        )
    return content.hexdigest()
