"""A table's rows as loaders of dict batches, which serve any model."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from alma_lightning import seeds
from alma_lightning.batches import GROUP, ID, LABEL, PRESENT, READING, key_of
from alma_lightning.cases import UNLABELLED, Cases, Split
from alma_lightning.files.cells import text
from alma_lightning.files.orders import ORDERED, spell_order
from alma_lightning.inference.tensors import reading_of
from alma_lightning.modalities import Encoder
from alma_lightning.training.feeds import stand_ins
from alma_lightning.training.plan import fit_encoders

from .splitting import SplittingDataModule


class LoadingDataModule(SplittingDataModule):
    """A modality's tensor is what a user's `encoder` would get. Scales and categories come from the training rows."""

    batch_size: int
    workers: int

    def __init__(self) -> None:
        super().__init__()
        self.encoders: list[Encoder] = []

    @property
    def classes(self) -> list[str]:
        """A batch's `label` is a place in this list."""
        return self.read_cases().classes

    def train_dataloader(self) -> DataLoader:
        return self._loader(Split.TRAIN)

    def val_dataloader(self) -> DataLoader:
        return self._loader(Split.VALIDATION)

    def calibration_dataloader(self) -> DataLoader:
        return self._loader(Split.CALIBRATION)

    def test_dataloader(self) -> DataLoader:
        return self._loader(Split.TEST)

    def predict_dataloader(self) -> DataLoader:
        return self._loader(None)

    def _loader(self, split: Split | None) -> DataLoader:
        """Of a split's labelled rows, or of all rows."""
        if not hasattr(self, "cases"):
            self.draw_plain_split()
        cases = self.cases
        with seeds.seeded(seeds.global_seed(), "build"):
            self.encoders = self.encoders or fit_encoders(cases)
        rows = torch.arange(len(cases.ids)) if split is None else cases.rows(split)
        rows = rows if split is None else rows[cases.labels[rows] != UNLABELLED]
        settings: dict[str, Any] = {"batch_size": self.batch_size, "num_workers": self.workers, "collate_fn": _as_it_is}
        return DataLoader(_Rows(cases, self.encoders, rows), shuffle=split == Split.TRAIN, **settings)


class _Rows(Dataset):
    def __init__(self, cases: Cases, encoders: list[Encoder], rows: Tensor) -> None:
        streams = {name: copy.copy(stream) for name, stream in cases.streams.items()}
        for stream in streams.values():
            stream.workers = 0  # the loader's own do the work
        self._cases, self._encoders, self._rows = replace(cases, streams=streams), encoders, rows
        self._reading = reading_of(encoders, cases.classes)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {key: value if key == READING else value[0] for key, value in self.__getitems__([index]).items()}

    @torch.no_grad()
    def __getitems__(self, indexes: list[int]) -> dict[str, Any]:
        cases, rows, batch = self._cases, self._rows[indexes], dict[str, Any]()
        names = [encoder.modality.name for encoder in self._encoders]
        for name, encoder in zip(names, self._encoders, strict=True):
            with cases.naming_bad_cells():
                batch[key_of(name)] = next(encoder.tensors(cases, stand_ins(cases.present[name], [rows]))).cpu()
            batch[key_of(name)][~cases.present[name][rows]] = 0
        batch[PRESENT] = torch.stack([cases.present[name][rows] for name in names], 1)
        batch |= {LABEL: cases.labels[rows], ID: cases.ids.iloc[rows.numpy()].tolist(), READING: self._reading}
        for key, column in {GROUP: cases.layout.group, cases.layout.strata: cases.layout.strata}.items():
            if key and column and key not in batch:
                batch[key] = text(cases.table[column].iloc[rows.numpy()]).tolist()
        if cases.ordered is not None:
            batch[ORDERED] = [
                spell_order(order, order & False, list(cases.present)) for order in cases.ordered[rows].numpy()
            ]
        return batch


def _as_it_is(batch: Any) -> Any:
    return batch
