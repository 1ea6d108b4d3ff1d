"""The cases of `validate` and `test`. Each step adds a batch, and the figures are of all that were added.

Every rank takes all the batches that it is given, so that none is padded with repeats.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.batches import GROUP, ID, LABEL, ROW, Batch, Epoch, epoch_of, key_of
from alma_lightning.cases import Source, Split
from alma_lightning.errors import require
from alma_lightning.files.orders import ORDERED
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.tensors import reading_of, require_same_reading
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy import Cohort
from alma_lightning.training.collecting import Collection, class_numbers
from alma_lightning.training.features import FeatureStore
from alma_lightning.training.loaders import Loader
from alma_lightning.training.testing import cohort_of

_ROWS_A_BATCH = 256


class _EncodedRows:
    """A table's rows, whose batches hold the features."""

    def __init__(self, names: list[str], features: Sequence[Tensor], labels: Tensor, rows: Tensor) -> None:
        self._tensors = dict(zip(map(key_of, names), features, strict=True)) | {LABEL: labels}
        self._parts, self._added = rows.split(_ROWS_A_BATCH), [rows[:0]]

    def batches(self) -> Epoch:
        def batch(rows: Tensor) -> Batch:
            return {key: tensor[rows] for key, tensor in self._tensors.items()} | {ROW: rows}

        return epoch_of(lambda: map(batch, self._parts), len(self._parts))

    def add(self, batch: Batch) -> None:
        self._added.append(batch[ROW].cpu())


class TuningRows(_EncodedRows):
    def __init__(self, model: FittedModel) -> None:
        require(model.held_out and len(model.held_out.tuning.labels), "This checkpoint holds no validation rows.")
        self._cohort = cohort = HeldOutCohorts.of(model, model.layout.strata).tuning
        super().__init__(model.names, cohort.features, cohort.labels, torch.arange(len(cohort)))

    def cohort(self) -> Cohort:
        return self._cohort.take(torch.cat(self._added))


class TestRows(_EncodedRows):
    """Those that the fit has held out, and those that it never had."""

    def __init__(self, model: FittedModel, data: Source, split: dict[str, Any]) -> None:
        data.follow_model(model.layout)
        cases = data.restore_split(split, model.classes, Split.TEST, novel=model.expects_new_classes)
        self._tested = (cases.split == Split.TEST) | cases.later
        require(self._tested.any(), "No row is fit to test on: the fit has used them all.")
        self._store = FeatureStore(cases, model.encoders)
        super().__init__(model.names, self._store.features, cases.labels, self._tested.nonzero()[:, 0])

    def store(self) -> FeatureStore:
        cases, left_out = self._store.cases, self._tested.index_fill(0, torch.cat(self._added), False)
        cases.split, cases.later = cases.split.masked_fill(left_out, Split.UNUSED), cases.later & ~left_out
        return self._store


class LoadedCases:
    """Those of a user's loader."""

    def __init__(
        self, model: FittedModel, loader: Loader, classes: list[str] | None, split: dict[str, Any] | None
    ) -> None:
        """`classes` are the data module's. The fit's `split` is given where its cases are to be left out."""
        self._model, self._loader, self._classes, self._split = model, loader, classes, split
        self._collection, self._reading = Collection(model.names), reading_of(model.encoders, model.classes)

    def batches(self) -> Epoch:
        return self._loader.whole()

    def add(self, batch: Batch) -> None:
        require_same_reading(batch, self._reading)
        self._collection.add(batch, self._model.encoders, [ORDERED, self._model.layout.strata or ORDERED])

    def store(self) -> FeatureStore:
        model, collection = self._model, self._collection.of_all_ranks()
        require(len(collection), "The loader gives no batch.")
        if self._classes:  # which may be other than the fit's, or in another order
            names = [*self._classes, ""]
            collection.cells[LABEL] = [names[place] for place in class_numbers(collection.cells[LABEL], self._classes)]
        has_ids = ID in collection.cells
        collection.cells.setdefault(ID, [f"test {place}" for place in range(len(collection))])
        layout, split = model.layout._replace(id_column=ID, cross=False), torch.full([len(collection)], Split.TEST)
        cases = collection.as_cases(model.modalities, model.classes, layout, split)
        cases.later = torch.full_like(cases.later, bool((cases.split != Split.TEST).any()))  # some are unfinished
        if self._split:
            used = self._split["split"] != Split.TEST
            is_used = torch.isin(torch.tensor(seeds.keys_of(cases.ids)), self._split["keys"][used]) & has_ids
            is_used |= torch.isin(cases.groups, self._split["groups"][used]) & (GROUP in collection.cells)
            require(not is_used.all(), "No case is fit to test on: the fit has used their ids or groups.")
            cases.split[is_used], cases.later[is_used] = Split.UNUSED, False
            if is_used.any():
                cases.notes.append(f"{is_used.sum():,} cases are left out, because the fit has used them.")
        cases.feed = _Encoded(collection.joined_features())
        return FeatureStore(cases, model.encoders)

    def cohort(self) -> Cohort:
        store = self.store()
        require(len(rows := store.cases.rows(Split.TEST)), "No case of the loader has a label and every modality.")
        return cohort_of(self._model, store, rows)


@dataclass
class _Encoded:
    features: dict[str, Tensor]
    is_streamed = False

    def encode(self, encoders: Any) -> dict[str, Tensor]:
        return self.features
