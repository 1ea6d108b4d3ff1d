"""The cases in a loader's batches, gathered one batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from alma_lightning import seeds, world
from alma_lightning.batches import GROUP, ID, LABEL, Batch, cells_in, key_of, present_in
from alma_lightning.cases import UNLABELLED, Cases, Layout, Split
from alma_lightning.errors import quote, require, some
from alma_lightning.files.cells import Gaps, positions
from alma_lightning.files.orders import ORDERED, read_orders
from alma_lightning.files.parsed import Parsed
from alma_lightning.files.table import Table
from alma_lightning.inference.tensors import features_in
from alma_lightning.modalities import Encoder, Modality
from alma_lightning.policy import Prices

SAMPLED_CASES = 256  # whose tensors are kept, to measure an encoder's outputs


@dataclass
class Collection:
    names: list[str]  # of the modalities
    cells: dict[str, list[Any]] = field(default_factory=dict)  # the labels, and any ids, groups, strata and orders
    present: list[Tensor] = field(default_factory=list)  # for each batch, (cases, modalities)
    features: list[list[Tensor]] = field(default_factory=list)  # for each batch and modality, (cases, width)
    samples: dict[str, dict[int, Any]] = field(default_factory=dict)  # for each modality, some cases' tensors
    checksums: list[float] = field(default_factory=list)  # for each case

    def __len__(self) -> int:
        return len(self.checksums)

    def add(self, batch: Batch, encoders: Sequence[Encoder] = (), others: Sequence[str] = ()) -> None:
        """Without `encoders`, no features are made. `others` are more keys to keep."""
        present = present_in(batch, self.names)
        require(LABEL in batch, f"A batch has no key {quote(LABEL)}. Give each case's class, or -1 if it has none.")
        for key in filter(batch.__contains__, dict.fromkeys([LABEL, ID, GROUP, *others])):
            self.cells.setdefault(key, []).extend(cells_in(batch, key))
        for name, has in zip(self.names, present.T, strict=True):
            kept = self.samples.setdefault(name, {})
            for case in has.nonzero()[: SAMPLED_CASES - len(kept), 0].tolist():
                kept[len(self) + case] = tree_map(lambda leaf, case=case: leaf[case].cpu().clone(), batch[key_of(name)])
        first = tree_leaves(batch[key_of(self.names[0])])[0]
        self.checksums += first.reshape(len(first), -1).cpu().double().nansum(1).tolist()
        self.present.append(present)
        self.features += [features_in(batch, present, encoders)] if encoders else []
        lacking = [key for key, cells in self.cells.items() if len(cells) != len(self)]
        require(not lacking, f"Only some batches have {some(lacking)}. Give it in all, or in none.")

    def of_all_ranks(self) -> Self:
        """A stream may give each rank a share, or all of it. No case counts twice."""
        first, *others = parts = world.gathered(self)
        if not all(sorted(other.checksums) == sorted(first.checksums) for other in others):
            first = type(self)(self.names, samples=first.samples)
            for part in parts:
                first.extend(part)
        return first

    def extend(self, other: "Collection") -> None:
        for key, cells in other.cells.items():
            self.cells.setdefault(key, []).extend(cells)
        self.present += other.present
        self.features += other.features
        self.checksums += other.checksums

    def joined_features(self) -> dict[str, Tensor]:
        return {
            name: torch.cat(parts) for name, parts in zip(self.names, zip(*self.features, strict=True), strict=True)
        }

    def classes(self) -> list[str]:
        """Those that its labels suggest."""
        labels = self.cells[LABEL]
        if any(isinstance(label, str) for label in labels):
            return sorted(set(map(str, labels)) - {""})
        return list(map(str, range(int(max(labels)) + 1)))

    def as_cases(self, modalities: list[Modality], classes: list[str], layout: Layout, split: Tensor) -> Cases:
        """It must have ids. A held-out row that lacks a label or a modality is not used."""
        ids, present = pd.Series(map(str, self.cells[ID]), range(1, len(self) + 1), "str"), torch.cat(self.present)
        require(ids.is_unique, f"Several cases have the id {some(ids[ids.duplicated()].unique())}. Give each its own.")
        blank = {column: "" for modality in modalities for column in modality.columns}
        table = Table(pd.DataFrame(blank | self.cells | {ID: ids}, ids.index), "The loaders")
        parsed = {
            modality.name: self._parsed(modality, ids.index, has)
            for modality, has in zip(modalities, present.T, strict=True)
        }
        cases = Cases.unsplit(table, layout, ids, modalities, parsed)
        cases.classes, cases.labels = classes, class_numbers(self.cells[LABEL], classes)
        cases.groups = torch.tensor(seeds.keys_of(pd.Series(map(str, self.cells.get(GROUP, ids)))))
        if layout.within_orders:
            named = read_orders(table.column(ORDERED, "the modalities that were ordered"), self.names).named
            prices = Prices(modalities)
            cases.ordered = prices.orderable(torch.from_numpy(named) | prices.given)
        is_usable = (split == Split.TRAIN) | ((cases.labels != UNLABELLED) & cases.walkable())
        cases.split = split.where(is_usable, Split.UNUSED).to(torch.int8)
        return cases

    def _parsed(self, modality: Modality, index: pd.Index, present: Tensor) -> Parsed:
        cells, nowhere = np.full(len(self), None), np.zeros(len(self), bool)
        for case, tensors in self.samples.get(modality.name, {}).items():
            cells[case] = tensors
        return Parsed(
            pd.DataFrame({modality.columns[0]: cells}, index), {}, Gaps(~present.numpy(), nowhere, nowhere), []
        )


def class_numbers(labels: list[Any], classes: list[str]) -> Tensor:
    """A label is a class's name or its number. An empty or a negative one is none."""
    if any(isinstance(label, str) for label in labels):
        numbers = positions(pd.Series(labels, dtype="str"), classes)
        unknown = {label for label, number in zip(labels, numbers, strict=True) if label and number < 0}
    else:
        numbers = np.maximum(np.array(labels, float), UNLABELLED)
        unknown = {f"{number:g}" for number in numbers[(numbers >= len(classes)) | (numbers % 1 != 0)]}
    found = f"A batch has the label {some(sorted(unknown))}, and the classes are {some(classes)}."
    require(not unknown, f"{found} Give a name as text, or a place among them from 0.")
    return torch.from_numpy(numbers).long()
