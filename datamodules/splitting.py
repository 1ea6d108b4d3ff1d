"""Rows are split once, at random and by group. The split of a row depends on its id, not on its place in the file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Cases, Sizes, Split
from alma_lightning.errors import require, some, warn
from alma_lightning.files.cells import positions, text
from alma_lightning.files.orders import ORDERED
from alma_lightning.files.problems import CellError, rows_named
from alma_lightning.files.table import Table
from alma_lightning.files.taxa import UNNAMED
from alma_lightning.seeds import keys_of

from . import checks
from .fingerprints import changed_columns, fingerprints, marks, other_values
from .groups import Groups
from .orders import orders_of

UNASSIGNED = -1
_USUAL_TEST = 0.15  # for validating a job that keeps no test rows itself
_SPELLINGS = dict.fromkeys(["train", "training", ""], Split.TRAIN.value)
_SPELLINGS |= dict.fromkeys(["validation", "val", "valid", "dev"], Split.VALIDATION.value)
_SPELLINGS |= dict.fromkeys(["calibration", "cal", "calib"], Split.CALIBRATION.value)
_SPELLINGS |= dict.fromkeys(["test", "testing"], Split.TEST.value)


class HeldBack(NamedTuple):
    """What a validation keeps out of one fit, as masks (rows,). Without `tested`, the test rows are drawn at random."""

    tested: np.ndarray | None = None
    unused: np.ndarray | bool = False

    def split(self, lots: np.ndarray, usable: np.ndarray, sizes: Sizes) -> np.ndarray:
        if self.tested is None:
            return deal(lots, usable, sizes._replace(test=sizes.test or _USUAL_TEST))
        fitted = ~(self.tested | self.unused)
        split = np.where(fitted, deal(lots, usable & fitted, sizes._replace(test=0)), Split.UNUSED)
        new_groups = ~np.isin(lots, lots[fitted])
        return np.where(self.tested & usable & new_groups, Split.TEST, split).astype(np.int8)


class SplittingDataModule(LightningDataModule):
    """A subclass reads the cases, and sets these attributes."""

    path: Path
    sizes: Sizes
    group: str | None
    split_column: str | None
    initial_labels: int | None
    cases: Cases  # once they are split
    encoders: list[Any]  # that were fitted on that split
    _groups: Groups  # once they are read
    cross: bool | None  # None leaves it to the rows
    held_back: HeldBack | None = None
    _seed, _within_orders = 0, False
    _queried = torch.zeros(0, dtype=torch.long)

    def read_cases(self) -> Cases:
        raise NotImplementedError

    def read_columns(self, names: list[str]) -> Table:
        raise NotImplementedError

    def follow_orders(self, within_orders: bool) -> None:
        self._within_orders = within_orders

    def setup(self, stage: str) -> None:
        """Under a Trainer, the controller draws the split, once it has read the label sheets."""
        if stage == TrainerFn.FITTING and not (self.trainer and self.trainer.state.status == TrainerStatus.RUNNING):
            self.draw_plain_split()

    def draw_plain_split(self) -> None:
        self.encoders = []
        self.draw_split(torch.zeros(0, dtype=torch.long), False, lambda *_: False)

    def draw_split(self, queried: Tensor, every_class: bool, prefers_cross: Callable[[Cases, Cases], bool]) -> None:
        source, self._seed, self._queried = self._with_orders(self.read_cases()), seeds.global_seed(), queried
        checks.check_fit_to_train(source)
        fair = _usable(source) & ~np.isin(source.groups, source.groups[queried])
        lots = self._groups.keys(self._seed)
        held_back = self.held_back
        sizes = self.sizes
        if self.cross is None and sum(counts_of(sizes, int(fair.sum()))) >= fair.sum() > 0:  # only cross can work
            sizes = Sizes(sizes.test, 0, 0)
        split = held_back.split(lots, fair, sizes) if held_back else self._draw(source, lots, fair, sizes)
        drawn_at_random = held_back.tested is None if held_back else not self.has_own_split
        if every_class and drawn_at_random:
            split = with_every_class(split, lots, source.labels.numpy())
        merged = np.where(np.isin(split, [Split.VALIDATION, Split.CALIBRATION]), Split.TRAIN, split).astype(np.int8)
        crossed = replace(source, layout=source.layout._replace(cross=True)), merged
        cross = self.cross
        if cross is None and (held_back or not self.has_own_split):
            cross = prefers_cross(self._assign(source, split), self._assign(*crossed))
        self._assign(*(crossed if cross else (source, split)))

    @property
    def has_own_split(self) -> bool:
        return bool(self.split_column)

    def describe_split(self) -> dict[str, Any]:
        keys = keys_of(self.cases.ids)
        rows = {"keys": torch.tensor(keys), "groups": self.cases.groups, "split": self._split}
        table = {"file": self.path.name, "labels": self._labels_digest(len(keys)), "seed": self._seed}
        source = self.read_cases()
        return rows | table | {"cells": fingerprints(source, keys, self.group), "marks": marks(source)}

    def require_unchanged(self, saved: dict[str, Any]) -> None:
        source = self.read_cases()
        changed = changed_columns(saved["cells"], saved["keys"].numpy(), source, keys_of(source.ids), self.group)
        if changed is None:
            warn(f"{self.path} has lost too many rows to check that the others are unchanged.")
        found = f"{self.path} has other values in {some(changed or [])} than when this job began."
        remedy = "Undo the change, or fit with --restart, which keeps the labels that were paid for."
        require(not changed, f"{found} {remedy} Adding rows and filling empty cells is fine.")

    def restore_split(self, saved: dict[str, Any], classes: list[str], newcomers: Split, novel: bool = False) -> Cases:
        source, testing = self._renumbered(classes, novel), newcomers == Split.TEST
        self._seed = saved.get("seed", seeds.global_seed())
        if not (saved and (source.id_column or saved["labels"] == self._labels_digest(len(saved["split"])))):
            require(testing, f"{self.path} has changed, and has no ids to follow its rows. Fit with --restart.")
            source.later = torch.ones(len(source.ids), dtype=torch.bool)
            self._assign(self._with_orders(source), np.full(len(source.ids), newcomers, np.int8))
            lacking = "This table" if saved else "An exported checkpoint"
            self.cases.notes.append(f"{lacking} has no ids, so any rows that the fit has used are tested too.")
            return self.cases
        old_rows = pd.Index(saved["keys"].numpy()).get_indexer(keys_of(source.ids))
        split = np.where(old_rows >= 0, saved["split"].numpy()[old_rows], UNASSIGNED)
        # The checkpoint's rows count too, since a file to test on may hold none of them.
        joined = np.concatenate([split, saved["split"]]), np.concatenate([source.groups, saved["groups"]])
        split = extend_split(*joined, newcomers)[: len(split)]
        if not testing:  # folds go by group, and a row that was added may have joined two
            source.groups = saved["groups"][old_rows].where(torch.from_numpy(old_rows >= 0), source.groups)
        source.later = torch.from_numpy((old_rows < 0) & (split == Split.TEST))
        self._assign(self._with_orders(source), split)
        if testing and self.path.name != saved["file"] and (used := int((split != Split.TEST).sum())):
            self.cases.notes.append(f"{used:,} rows are left out, because the fit has used their ids or groups.")
        if testing and (old_rows >= 0).any():
            self._check_known_ids(saved, old_rows)
        return self.cases

    def _with_orders(self, source: Cases) -> Cases:
        if not self._within_orders:
            return source
        ordered, notes = orders_of(source, self.read_columns([ORDERED]), source.later)
        layout = source.layout._replace(within_orders=True)
        return replace(source, layout=layout, ordered=ordered, notes=source.notes + notes)

    def _check_known_ids(self, saved: dict[str, Any], old_rows: np.ndarray) -> None:
        """An export whose ids start at 1 each month would pass for the table of the fit."""
        source = self.read_cases()
        differing = other_values(saved["marks"], old_rows, source)
        rows, columns = differing.index[differing.any(axis=1)], list(differing.columns[differing.any()])
        remedy = "If they are new cases, give them ids of their own. If they were corrected, fit again."
        if len(rows):
            found = f"{self.path.name} has ids that the fit has used, with other values in {some(columns)}"
            said = f"{found}: {rows_named(rows, 3)}. {remedy}"
            require(len(rows) <= len(differing) / 2, said)
            self.cases.notes.append(said)
        elif changed := changed_columns(saved["cells"], saved["keys"].numpy(), source, keys_of(source.ids), self.group):
            self.cases.notes.append(f"Some rows have other values in {some(changed)} than at the fit. {remedy}")

    def _draw(self, cases: Cases, lots: np.ndarray, usable: np.ndarray, sizes: Sizes) -> np.ndarray:
        if self.split_column:
            return given_split(cases.written, self.split_column, lots)
        return deal(lots, usable, sizes)

    def _notes(self, cases: Cases) -> list[str]:
        return []

    def _renumbered(self, classes: list[str], novel: bool) -> Cases:
        """Number the cases' classes as a model does. A row of any other class is `unseen`."""
        source = self.read_cases()
        places = positions(pd.Series(source.classes, dtype="str"), classes)
        if source.taxonomy:  # a model may know a class as the table spells it, such as an epithet alone
            places = np.where(
                places < 0, positions(pd.Series(source.taxonomy.spelled[0], dtype="str"), classes), places
            )
        new = some(name for name in np.array(source.classes)[places < 0] if not name.endswith(UNNAMED))
        remedy = "Correct those labels; or, if they are new classes, run `alma update` or fit with --restart."
        require(novel or not new, f"{self.path} has classes that the checkpoint lacks: {new}. {remedy}")
        numbers = torch.tensor([*places, UNLABELLED])
        strangers = (source.labels != UNLABELLED) & (numbers[source.labels] == UNLABELLED)
        source = replace(source, classes=classes, labels=numbers[source.labels], unseen=strangers | source.unseen)
        if source.taxonomy and source.coarse is not None:
            source.taxonomy, source.coarse = source.taxonomy.among(classes, places), numbers[source.coarse]
        return source

    def _assign(self, source: Cases, split: np.ndarray) -> Cases:
        self._split = torch.tensor(split)
        unused = ((split != Split.TRAIN) & ~_usable(source)) | source.unseen.numpy()
        split = np.where(unused, Split.UNUSED, split)
        hide = torch.zeros(len(split), dtype=torch.bool)
        if self.initial_labels:
            rows = np.flatnonzero((split == Split.TRAIN) & (source.labels != UNLABELLED).numpy())
            hide[rows[keys_of(source.ids.iloc[rows], self._seed + 1).argsort()[self.initial_labels :]]] = True
        labels, hidden = source.labels.where(~hide, UNLABELLED), source.labels.where(hide, UNLABELLED)
        written = source.written.holding(source.table.copy(deep=False))  # an oracle may add to these three
        copied: dict[str, Any] = {"written": written, "present": dict(source.present), "parsed": dict(source.parsed)}
        self.cases = replace(source, labels=labels, hidden=hidden, split=torch.tensor(split), **copied)
        self.cases.queried = torch.isin(torch.arange(len(split)), self._queried)
        self.cases.notes = source.notes + self._notes(self.cases)
        return self.cases

    def _labels_digest(self, rows: int) -> int:
        """Without ids, the labels tell whether a table still begins with the same rows."""
        return seeds.derive(self.read_cases().labels[:rows].numpy().tobytes().hex())


def counts_of(sizes: Sizes, rows: int) -> list[int]:
    return [round(size * rows) if size < 1 else int(size) for size in sizes]


def deal(lots: np.ndarray, usable: np.ndarray, sizes: Sizes) -> np.ndarray:
    """Deal whole groups, in the order of their lots, until each held-out split has its rows. Both are (rows,)."""
    counts = counts_of(sizes, int(usable.sum()))
    found = f"Only {usable.sum():,} rows have a label and every modality, and {sum(counts):,} are to be held out."
    remedy = "Label and measure more rows in full, or lower `validation`, `calibration` and `test`."
    remedy += " If cases got only some tests, set `within_orders`." * bool(usable.mean() < 0.5)
    require(sum(counts) < usable.sum(), f"{found} {remedy}")
    _, group = np.unique(lots, return_inverse=True)
    weights = np.bincount(group, usable)
    dealt, split, first = weights.cumsum(), np.full(len(weights), Split.TRAIN, np.int8), 0
    for part, count in zip((Split.TEST, Split.CALIBRATION, Split.VALIDATION), counts, strict=True):
        if count and first < len(dealt):
            last = dealt.searchsorted(dealt[first] - weights[first] + count)
            split[first : last + 1], first = part, last + 1
    split[weights == 0] = Split.TRAIN
    require(weights[split == Split.TRAIN].any(), "The groups are too few to leave any for training. Use finer groups.")
    return split[group]


def with_every_class(split: np.ndarray, lots: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The held-out rows then stand for cases of classes that the model has seen."""
    lacking = (labels >= 0) & ~np.isin(labels, labels[split == Split.TRAIN])
    firsts = pd.Series(lots[lacking]).groupby(labels[lacking]).min()
    return np.where(np.isin(lots, firsts), Split.TRAIN, split).astype(np.int8)


def given_split(table: Table, column: str, lots: np.ndarray) -> np.ndarray:
    """The user's own split. If it names no calibration rows, they are half of its validation groups."""
    names = text(table[column])
    split = names.str.lower().map(_SPELLINGS)
    with table.naming_cases():
        if split.isna().any():
            problem = "is no split. Write train, validation, calibration or test."
            raise CellError(names, split.isna().to_numpy(), problem)
        if (straddling := split.groupby(lots).transform("nunique") > 1).any():
            raise CellError(names, straddling.to_numpy(), "differs within the row's group. Give a group one split.")
    parts = split.to_numpy(np.int8)
    if not (parts == Split.CALIBRATION).any():
        groups = np.unique(lots[parts == Split.VALIDATION])
        parts = np.where(np.isin(lots, groups[::2]), Split.CALIBRATION, parts).astype(np.int8)
    return parts


def extend_split(split: np.ndarray, groups: np.ndarray, newcomers: Split) -> np.ndarray:
    """Place the unassigned rows. One whose group is held out stays out of training, and the other way round."""
    old = split != UNASSIGNED
    trained, held = (np.isin(groups, groups[old & side]) for side in (split == Split.TRAIN, split != Split.TRAIN))
    tested = np.isin(groups, groups[split == Split.TEST]) & (newcomers == Split.TEST)
    return np.select([old, trained, held & ~tested], [split, Split.TRAIN, Split.UNUSED], newcomers).astype(np.int8)


def _usable(cases: Cases) -> np.ndarray:
    return ((cases.labels != UNLABELLED) & cases.walkable()).numpy()
