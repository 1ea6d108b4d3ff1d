"""A job's labelled rows as dict batches, for the encoders that learn."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from alma_lightning import world
from alma_lightning.batches import LABEL, PRESENT, ROW, Batch, Epoch, epoch_of, key_of, take
from alma_lightning.cases import Split
from alma_lightning.modalities import Encoder
from alma_lightning.training.features import FeatureStore

_WINDOW, _BLOCK = 32, 1000  # rows are mixed among so many blocks of neighbours, so that few shards are open at a time


class Feed(Protocol):
    """Each batch has examples for the learning encoders, `label` and `present`. A case that lacks one of their
    modalities has a stand-in there, so that no rank skips an encoder.
    """

    def shuffled(self, seed: int) -> Epoch:
        """This rank's share of the training rows. Every rank gets as many batches."""

    def sample(self, split: Split, most: int) -> Epoch:
        """The same rows each time."""

    def frozen_features(self, encoder: Encoder, batch: Batch) -> Tensor:
        """(cases, width) of one that does not learn."""


class TableFeed:
    def __init__(self, store: FeatureStore, encoders: Sequence[Encoder], rows: Tensor, size: int) -> None:
        """`rows` (cases,) marks those that are of any use."""
        self._store, self._encoders, self._size, self._present = store, encoders, size, store.present
        validation = store.held_out(Split.VALIDATION)
        self._rows = {
            Split.TRAIN: (store.labelled & rows).nonzero()[:, 0],
            Split.VALIDATION: validation[rows[validation]],
        }
        self._kept: tuple[Tensor, object] | None = None

    def keep_examples(self) -> None:
        """Of its one encoder, if they are tensors or cells, so that they are made once for all epochs."""
        rows = torch.cat(list(self._rows.values())).sort().values
        self._kept = rows, next(self._encoders[0].examples(self._store.cases, [rows]))

    def shuffled(self, seed: int) -> Epoch:
        order = dealt(_mixed(self._rows[Split.TRAIN], torch.Generator().manual_seed(seed)))
        return self._epoch(order)

    def sample(self, split: Split, most: int) -> Epoch:
        rows = self._rows[split]
        return self._epoch(rows[torch.randperm(len(rows), generator=torch.Generator())[:most]].sort().values)

    def frozen_features(self, encoder: Encoder, batch: Batch) -> Tensor:
        return self._store.features_of(encoder)[batch[ROW].cpu()]

    def _epoch(self, rows: Tensor) -> Epoch:
        parts = evenly(rows, self._size)
        return epoch_of(partial(self._batches, parts), len(parts))

    def _batches(self, parts: Sequence[Tensor]) -> Iterator[Batch]:
        streams = {key_of(encoder.modality.name): self._examples(encoder, parts) for encoder in self._encoders}
        for rows in parts:
            examples = {key: next(stream) for key, stream in streams.items()}
            yield examples | {LABEL: self._store.labels[rows], PRESENT: self._present[rows], ROW: rows}

    def _examples(self, encoder: Encoder, parts: Sequence[Tensor]) -> Iterator[object]:
        if kept := self._kept:
            return (take(kept[1], torch.searchsorted(kept[0], rows)) for rows in parts)
        cases = self._store.cases
        return encoder.examples(cases, stand_ins(cases.present[encoder.modality.name], parts))


def stand_ins(present: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """These batches of rows, with a neighbour in place of each row that is not `present` (cases,)."""
    having = present.nonzero()[:, 0]
    return [having[torch.searchsorted(having, rows).clamp_max(len(having) - 1)] for rows in parts]


def dealt(order: Tensor) -> Tensor:
    """This rank's rows: as many as every other's, and two for batch normalisation. So a few may come twice."""
    count = max(math.ceil(len(order) / world.size()), 2)
    return order[(world.rank() * count + torch.arange(count)) % len(order)]


def evenly(rows: Tensor, size: int) -> Sequence[Tensor]:
    return rows.tensor_split(math.ceil(len(rows) / size)) if len(rows) else ()


def _mixed(rows: Tensor, generator: torch.Generator) -> Tensor:
    """In random order, a window of blocks at a time."""
    blocks = torch.randperm(int(rows.max()) // _BLOCK + 1, generator=generator)[rows // _BLOCK]
    shuffle = torch.randperm(len(rows), generator=generator)
    return rows[shuffle[(blocks[shuffle] // _WINDOW).argsort(stable=True)]]
