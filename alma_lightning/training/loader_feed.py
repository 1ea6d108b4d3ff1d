"""A user's own loaders, for the encoders that learn. Each epoch goes through them anew, with their augmentation."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils._pytree import tree_map

from alma_lightning import seeds, world
from alma_lightning.batches import ID, LABEL, PRESENT, Batch, Epoch, cells_in, epoch_of, present_in, take
from alma_lightning.cases import UNLABELLED, Split
from alma_lightning.inference.tensors import features_in
from alma_lightning.modalities import Encoder
from alma_lightning.training.collecting import class_numbers
from alma_lightning.training.features import FeatureStore
from alma_lightning.training.feeds import dealt, evenly, stand_ins
from alma_lightning.training.loaders import LoaderSource


class LoaderFeed:
    def __init__(self, store: FeatureStore, encoders: Sequence[Encoder], rows: Tensor) -> None:
        """`rows` (cases,) marks those that are of any use."""
        self._store, self._encoders = store, encoders
        self._source: LoaderSource = store.cases.feed
        self._names = [modality.name for modality in self._source.modalities]
        self._places = [self._names.index(encoder.modality.name) for encoder in store.encoders]
        self._usable = {
            Split.TRAIN: store.labelled & rows,
            Split.VALIDATION: (store.cases.split == Split.VALIDATION) & rows,
        }
        self._first = {Split.TRAIN: 0, Split.VALIDATION: self._source.counts[Split.TRAIN]}
        self._validation_ids = set(store.cases.ids[self._usable[Split.VALIDATION].numpy()])

    def shuffled(self, seed: int) -> Epoch:
        loader = self._source.loaders[Split.TRAIN]
        if loader.indexes is None:
            return Epoch(lambda: _in_step(self._streamed(Split.TRAIN)))
        known = loader.indexes
        drawn = (torch.searchsorted(known, indexes[torch.isin(indexes, known)]) for indexes in loader.drawn(seed))
        parts = [rows[self._usable[Split.TRAIN][rows]] for rows in drawn]
        if loader.given.batch_size or all(len(rows) < 2 for rows in parts):
            return self._indexed(Split.TRAIN, evenly(dealt(torch.cat(parts)), loader.batch_size))
        parts = [rows for rows in parts if len(rows) > 1]  # the user's own batches, such as those of one length
        return self._indexed(Split.TRAIN, [parts[number] for number in dealt(torch.arange(len(parts)))])

    def sample(self, split: Split, most: int) -> Epoch:
        loader = self._source.loaders[split]
        if loader.indexes is None:
            return Epoch(lambda: _unshaken(_first_cases(self._streamed(split), most)))
        rows = self._usable[split].nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), generator=torch.Generator())[:most]].sort().values
        epoch = self._indexed(split, parts := evenly(rows, loader.batch_size))
        return epoch_of(partial(_unshaken, epoch), len(parts))

    def frozen_features(self, encoder: Encoder, batch: Batch) -> Tensor:
        return features_in(batch, batch[PRESENT][:, [self._store.encoders.index(encoder)]], [encoder])[0]

    def _indexed(self, split: Split, parts: Sequence[Tensor]) -> Epoch:
        loader = self._source.loaders[split]
        assert loader.indexes is not None
        indexes = [loader.indexes[rows - self._first[split]] for rows in parts]

        def batches() -> Iterator[Batch]:
            for rows, batch in zip(parts, loader.of(indexes), strict=True):
                yield self._prepared(batch, torch.arange(len(rows)), self._store.labels[rows])

        return epoch_of(batches, len(parts))

    def _streamed(self, split: Split) -> Iterator[Batch]:
        """Among validation cases without ids, only the first rank's places are right, and only its losses count."""
        learning, seen = [self._names.index(encoder.modality.name) for encoder in self._encoders], 0
        for batch in self._source.loaders[split].whole():
            present = present_in(batch, self._names)
            labels = class_numbers(cells_in(batch, LABEL), self._store.cases.classes)
            is_usable = (labels != UNLABELLED) & (present[:, learning] if len(learning) == 1 else present).any(1)
            if split == Split.VALIDATION:
                places, seen = [f"validation {seen + place}" for place in range(len(labels))], seen + len(labels)
                ids = map(str, cells_in(batch, ID)) if ID in batch else places
                is_usable &= torch.tensor([case in self._validation_ids for case in ids])
            if is_usable.sum() > (split == Split.TRAIN):  # batch normalisation needs two
                yield self._prepared(batch, is_usable.nonzero()[:, 0], labels[is_usable])

    def _prepared(self, batch: Batch, cases: Tensor, labels: Tensor) -> Batch:
        """These `cases` of it."""
        present, inputs = present_in(batch, self._names), {}
        for name, has in zip(self._names, present.T, strict=True):
            inputs[name] = take(batch[name], stand_ins(has, [cases])[0] if has.any() else cases)
            inputs[name] = inputs[name] if has.any() else tree_map(torch.nan_to_num, inputs[name])
        return inputs | {LABEL: labels, PRESENT: present[cases][:, self._places]}


def _first_cases(batches: Iterable[Batch], most: int) -> Iterator[Batch]:
    for batch in batches:
        yield batch
        if (most := most - len(batch[LABEL])) <= 0:
            return


def _unshaken(batches: Iterable[Batch]) -> Iterator[Batch]:
    """With the same draws each time, and none taken from the training that it may interrupt."""
    with isolate_rng():
        seeds.seed_all(0)
        yield from batches


def _in_step(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Until any rank's stream ends, or the others would wait for it for ever."""
    while all(world.gathered(bool(coming := list(islice(batches, 1))))):
        yield coming[0]
