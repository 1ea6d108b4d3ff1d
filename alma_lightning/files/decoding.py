"""Pictures decoded by worker processes, ahead of their use."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from alma_lightning.errors import InputError
from alma_lightning.files import archives, pictures
from alma_lightning.files.cells import strings
from alma_lightning.files.pictures import Decoded, Picture
from alma_lightning.files.table import Table

_BATCH, _AHEAD = 32, 32  # pictures, and batches under way
Sources = list[tuple[Picture, Path | None]]  # each picture with its prepared copy, if it has one


class Batch(NamedTuple):
    images: Tensor  # uint8 (pictures, 3, size, size); black where a picture has a fault
    faults: dict[int, str]
    spoilt: list[Path]  # the prepared copies that were of no use


def decoded(batches: Iterable[Sources], size: int, workers: int, ahead: int = 2) -> Iterator[Batch]:
    """A worker has so many batches `ahead` under way."""
    settings: dict[str, Any] = {"num_workers": workers, "prefetch_factor": ahead if workers else None}
    settings |= {"pin_memory": torch.cuda.is_initialized(), "generator": torch.Generator()}
    return map(Batch._make, DataLoader(_Decoder(size), None, sampler=batches, **settings))


def read_ahead(tables: Iterator[Table], columns: list[str], size: int, workers: int) -> Iterator[Table]:
    """The tables, with Decoded cells in these columns. While one is in use, the workers decode the next."""

    def with_pictures(table: Table) -> tuple[Table, dict[str, np.ndarray]]:
        return table, {name: pictures.in_cells(table[name], table.folder) for name in columns if name in table}

    def batches_of(cells: dict[str, np.ndarray]) -> list[Sources]:
        files: Sources = [(file, None) for file in chain(*cells.values()) if isinstance(file, Picture)]
        return [files[first : first + _BATCH] for first in range(0, len(files), _BATCH)] or [[]]  # to keep in step

    asked, given = tee(map(with_pictures, tables))
    loaded = decoded(chain.from_iterable(batches_of(cells) for _, cells in asked), size, workers, _AHEAD // workers + 2)
    for table, cells in given:
        batches = list(islice(loaded, len(batches_of(cells))))
        images = (
            (image, batch.faults.get(place, ""))
            for batch in batches
            for place, image in enumerate(batch.images.permute(0, 2, 3, 1).numpy())
        )
        for name, files in cells.items():
            cells[name] = column = table[name].to_numpy(object, copy=True)
            for row, (file, written) in enumerate(zip(files, strings(table[name]).to_pylist(), strict=True)):
                if isinstance(file, Picture):
                    column[row] = Decoded(written, file, *next(images))
        yield table.holding(table.cells.assign(**cells))


class _Decoder(Dataset):
    """It holds no table, so a worker starts quickly. It raises nothing, since that would bring a traceback along."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __getitem__(self, batch: Sources) -> tuple[Tensor, dict[int, str], list[Path]]:
        images, faults, spoilt = np.zeros((len(batch), self.size, self.size, 3), np.uint8), {}, []
        for place, (picture, copy) in enumerate(batch):
            if copy:
                try:
                    images[place] = pictures.unpack(archives.opened(copy).read())
                    continue
                except (OSError, ValueError, EOFError):
                    spoilt.append(copy)
            try:
                images[place] = pictures.pixels(picture, self.size)
            except InputError as error:
                faults[place] = str(error)
        return torch.from_numpy(images).permute(0, 3, 1, 2), faults, spoilt
