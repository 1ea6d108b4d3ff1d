"""A user's own loaders as a job's source. Their cases are gathered anew whenever an encoder has changed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from alma_lightning import seeds, world
from alma_lightning.batches import GROUP, ID, LABEL, Batch, Epoch, epoch_of
from alma_lightning.cases import UNLABELLED, Cases, Layout, Sizes, Split
from alma_lightning.errors import quote, require, some
from alma_lightning.modalities import Encoder, Modality
from alma_lightning.training.collecting import Collection

_MOST_STREAMED = 50_000  # cases of one loader that are gathered. A stream may have no end
_LAYOUT = Layout(ID, [], LABEL)


class Loader:
    """One with a map-style data set has `indexes`, and can give any of its cases. Any other is a stream."""

    def __init__(self, loader: Any, prepare: Callable[[Any], Batch]) -> None:
        """`prepare` is what Lightning would do to each batch."""
        is_one = isinstance(loader, Iterable) and not isinstance(loader, list | tuple | dict)
        require(is_one, "A Cascade takes one loader for each stage, whose batches hold all the modalities.")
        self.given, self.indexes, self._prepare = loader, None, prepare
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset) and loader.batch_sampler:
            self.indexes = torch.cat(self.drawn(0)).unique()
            if getattr(loader, "drop_last", False) or getattr(loader.sampler, "replacement", False):
                self.indexes = torch.tensor(sorted(getattr(loader.sampler, "indices", range(len(loader.dataset)))))  # type: ignore[arg-type]

    def drawn(self, seed: int) -> list[Tensor]:
        """The indexes of each batch of one epoch, by the user's sampler. All ranks draw alike."""
        with isolate_rng():
            seeds.seed_all(seed)
            if isinstance(self.given.sampler, DistributedSampler):
                return list(torch.randperm(len(self.given.dataset)).split(self.given.batch_size))
            return [torch.as_tensor(indexes) for indexes in self.given.batch_sampler]

    def of(self, batches: Sequence[Tensor]) -> Epoch:
        """Just these indexes."""
        kept = ("collate_fn", "num_workers", "worker_init_fn", "pin_memory", "multiprocessing_context", "timeout")
        sampler = [indexes.tolist() for indexes in batches]
        chosen = DataLoader(
            self.given.dataset, batch_sampler=sampler, **{key: getattr(self.given, key) for key in kept}
        )
        return epoch_of(lambda: map(self._prepare, chosen), len(sampler))

    def whole(self) -> Epoch:
        """In the order of its indexes, or as it streams."""
        if self.indexes is None:
            return Epoch(lambda: map(self._prepare, self.given))
        return self.of(self.indexes.split(self.batch_size))

    def shares_cases_with(self, other: "Loader") -> bool:
        if self.indexes is None or other.indexes is None:
            return self.given is other.given
        (dataset, indexes), (other_dataset, others) = (
            _in_whole(part.given.dataset, part.indexes) for part in (self, other)
        )
        return dataset is other_dataset and bool(torch.isin(indexes, others).any())

    @property
    def batch_size(self) -> int:
        return self.given.batch_size or max(map(len, self.drawn(0)))

    def collected(self, names: list[str], encoders: Sequence[Encoder]) -> Collection:
        collection = Collection(names)
        with isolate_rng():
            seeds.seed_all(seeds.derive("collecting"))  # the same in every job, so that checksums are
            for batch in self.whole():
                collection.add(batch, encoders)
                if self.indexes is None and len(collection) >= _MOST_STREAMED:
                    break
        return collection.of_all_ranks() if self.indexes is None else world.agreed(collection)


class LoaderSource:
    """The training loader's cases come first. Without a loader for calibration, half of the validation groups do it."""

    sizes, has_own_split = Sizes(0, 0, 0), True
    cross: bool | None = False
    initial_labels: int | None = None

    def __init__(
        self, modalities: list[Modality], loaders: dict[Split, Loader | None], classes: Iterable[Any] | None
    ) -> None:
        remedy = (
            "Give it a `val_dataloader`. Half of those cases calibrate, unless there is a `calibration_dataloader`."
        )
        require(loaders.get(Split.TRAIN) is not None, "A Cascade needs `datamodule=`, or loaders of dict batches.")
        require(loaders.get(Split.VALIDATION) is not None, f"A Cascade needs held-out cases. {remedy}")
        self.modalities, self._classes = modalities, None if classes is None else list(map(str, classes))
        self.loaders = {split: loader for split, loader in loaders.items() if loader is not None}
        training, *held_out = self.loaders.values()
        is_shared = any(map(training.shares_cases_with, held_out))
        require(
            not is_shared, "A held-out loader gives training cases, so no guarantee would hold. Split the data set."
        )
        self.added_classes: dict[str, dict[str, str]] = {}
        self.encoders: list[Any] = []
        self.counts: dict[Split, int] = {}
        self._held_out: list[Any] | None = None
        self.cases = self._source = self._gathered(())[0]

    def read_cases(self) -> Cases:
        return self._source

    def encode(self, encoders: Sequence[Encoder]) -> dict[str, Tensor]:
        """Each modality's features (cases, width). A stream gives other cases each time, so `cases` follows it."""
        by_name = {encoder.modality.name: encoder for encoder in encoders}
        cases, collection = self._gathered([by_name[modality.name] for modality in self.modalities])
        if self.is_streamed:
            vars(self.cases).update(vars(cases), notes=self.cases.notes)
        return collection.joined_features()

    @property
    def is_streamed(self) -> bool:
        return any(loader.indexes is None for loader in self.loaders.values())

    def _gathered(self, encoders: Sequence[Encoder]) -> tuple[Cases, Collection]:
        names = [modality.name for modality in self.modalities]
        parts = {split: loader.collected(names, encoders) for split, loader in self.loaders.items()}
        whole = Collection(names, samples=parts[Split.TRAIN].samples)
        for split, part in parts.items():
            require(len(part), f"The {split.name.lower()} loader gives no batch.")
            require(
                part.cells.keys() == parts[Split.TRAIN].cells.keys(),
                f"Give {some([ID, GROUP])} in all loaders or none.",
            )
            if split == Split.VALIDATION:
                self._require_the_same_cases(part)
        has_ids = ID in parts[Split.TRAIN].cells
        for split, part in parts.items():
            indexes, prefix = self.loaders[split].indexes, f"{split.name.lower()} " * (split != Split.TRAIN)
            part.cells.setdefault(
                ID, [f"{prefix}{n}" for n in (range(len(part)) if indexes is None else indexes.tolist())]
            )
            whole.extend(part)
        self.counts = {split: len(part) for split, part in parts.items()}
        self._classes = self._classes or whole.classes()
        require(len(self._classes) > 1, "The batches' labels name fewer than two classes. Label more cases.")
        splits = torch.tensor(list(parts)).repeat_interleave(torch.tensor(list(self.counts.values())))
        cases = whole.as_cases(self.modalities, self._classes, _LAYOUT, splits)
        _require_separate_groups(cases, splits, whole.cells.get(GROUP, []))
        if Split.CALIBRATION not in parts:
            is_validation = cases.split == Split.VALIDATION
            cases.split[is_validation & torch.isin(cases.groups, cases.groups[is_validation].unique()[::2])] = (
                Split.CALIBRATION
            )
        if (indexes := self.loaders[Split.TRAIN].indexes) is not None:  # only those cases are ever asked about
            cases.users_index = pd.Index(indexes.numpy())
        cases.feed, cases.checksums = self, None if has_ids else whole.checksums
        return cases, whole

    def _require_the_same_cases(self, validation: Collection) -> None:
        """Or a case that has chosen the epoch could calibrate too."""
        known_by = sorted(map(str, validation.cells[ID])) if ID in validation.cells else list(validation.cells[LABEL])
        remedy = f"Let it give the same cases in the same order, or give each case an {quote(ID)}."
        require(self._held_out in (None, known_by), f"The validation loader gave other cases the second time. {remedy}")
        self._held_out = known_by

    def follow_orders(self, within_orders: bool) -> None:
        require(not within_orders, "`within_orders` reads the orders from a table. Use a TableDataModule.")

    def follow_model(self, layout: Layout) -> None:
        """Tensors are read in one way only."""

    def amend(self, labels: dict[str, dict[int, str]], classes: dict[str, dict[str, str]]) -> None:
        remedy = "Give the validation cases their labels, and name every class under the data module's `classes`."
        require(not labels and set(classes) <= set(self._source.classes), f"A sheet cannot change a loader. {remedy}")

    def draw_split(self, queried: Tensor, every_class: bool, prefers_cross: Callable[[Cases, Cases], bool]) -> None:
        self.cases = replace(self._source, notes=[])

    def describe_split(self) -> dict[str, Any]:
        cases = self.cases
        counts = (cases.labels[cases.split != Split.TRAIN] - UNLABELLED).bincount()
        rows = {"keys": torch.tensor(seeds.keys_of(cases.ids)), "groups": cases.groups, "split": cases.split}
        return rows | {"file": "", "labels": 0, "seed": 0, "cells": {"held out": [counts, counts]}, "marks": {}}

    def restore_split(self, saved: dict[str, Any], classes: list[str], newcomers: Split, novel: bool = False) -> Cases:
        require(classes == self.cases.classes, f"The checkpoint has the classes {some(classes)}. Fit without it.")
        return self.cases

    def require_unchanged(self, saved: dict[str, Any]) -> None:
        now = self.describe_split()
        before, held_out = (set(rows["keys"][rows["split"] != Split.TRAIN].tolist()) for rows in (saved, now))
        is_same = before == held_out and torch.equal(*(rows["cells"]["held out"][0] for rows in (saved, now)))
        require(is_same, "The held-out loaders have other cases than when this job began. Fit without the checkpoint.")


def _in_whole(dataset: Any, indexes: Any) -> tuple[Any, Tensor]:
    while isinstance(dataset, Subset):
        dataset, indexes = dataset.dataset, torch.as_tensor(dataset.indices)[indexes]
    return dataset, indexes


def _require_separate_groups(cases: Cases, split: Tensor, names: list[Any]) -> None:
    groups, splits = torch.stack([cases.groups, split]).unique(dim=1)[0].unique(return_counts=True)
    shared = dict.fromkeys(names[row] for row in torch.isin(cases.groups, groups[splits > 1]).nonzero()[:, 0])
    require(
        not shared, f"The group {some(shared)} is in several loaders, which would inflate the results. Keep it in one."
    )
