"""A user's own table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Cases, Layout, Split
from alma_lightning.errors import quote, require, require_positive, some
from alma_lightning.files.cells import positions, text
from alma_lightning.files.fasta import Fasta
from alma_lightning.files.problems import Problems, source_of
from alma_lightning.files.tables import read_frame, read_table
from alma_lightning.modalities import Modality

from . import checks, splits
from .fingerprints import changed_columns, fingerprints

if TYPE_CHECKING:
    Table: TypeAlias = str | Path | pd.DataFrame
else:
    Table = str | Path  # in a config


class TableDataModule(LightningDataModule):
    """One table: a row for each case, a column for the label, and columns for each modality.

    Args:
        path: CSV, TSV (either may be gzipped), Parquet or Excel. From Python, also a DataFrame.
        label: The column of classes. An empty label puts the row in the pool.
        modalities: Each with a name, a cost and its columns, in the order of buying.
        id: The column that names a case. It is kept as text.
        group: A column such as patient or tray. A group never straddles two splits.
        fasta: A FASTA file that holds the DNA modality's sequences, under the cases' ids.
        validation: The share (below 1) or number of complete, labelled rows that steer training.
        calibration: The share or number of them that set the thresholds.
        test: The share or number of them that only report.
        initial_labels: To simulate labelling: show this many training labels, and hide the rest for the oracle.
        cache: The folder for shards and prepared tables.
        workers: Processes that decode images, for each device.
        empty: More spellings of an empty cell, such as UNK or -999.
        sheet: The sheet of a workbook that has several tables.
        charset: Of a text file that is not UTF-8, such as cp1252.
        split_column: A column that gives each row's split: train, validation, calibration or test.
    """

    def __init__(
        self,
        path: Table,
        label: str,
        modalities: Sequence[Modality],
        id: str | None = None,
        group: str | None = None,
        fasta: str | Path | None = None,
        validation: float = 0.15,
        calibration: float = 0.2,
        test: float = 0.15,
        initial_labels: int | None = None,
        cache: str | Path = "~/.cache/alma",
        workers: int = 0,
        empty: Sequence[str | int | float] = (),
        sheet: str | int | None = None,
        charset: str | None = None,
        split_column: str | None = None,
    ) -> None:
        super().__init__()
        self._frame, file = (path, "The table") if isinstance(path, pd.DataFrame) else (None, path)
        self.path, self.cache, self.split_column = Path(file).expanduser(), Path(cache).expanduser(), split_column
        self.label, self.id, self.group, self.fasta = label, id, group, fasta
        self.empty = [empty] if isinstance(empty, str) else list(map(str, empty))
        self.sheet, self.charset = None if sheet is None else str(sheet), charset
        self.modalities = [Modality.of(each) for each in modalities]
        self.sizes, self.initial_labels, self.workers = (
            splits.Sizes(test, calibration, validation),
            initial_labels,
            workers,
        )
        checks.check_modalities(self.modalities)
        require(
            all(0 <= size < np.inf for size in self.sizes),
            "`validation`, `calibration` and `test` are shares or counts.",
        )
        require_positive(initial_labels=initial_labels)
        self._source: Cases | None = None
        self._seed = 0
        self.cases: Cases

    def _read(self) -> pd.DataFrame:
        """Subclasses make their table here."""
        columns = [name for modality in self.modalities for name in modality.columns]
        wanted = [name for name in (self.id, self.label, self.group, self.split_column, *columns) if name]
        if self._frame is None:
            table = read_table(self.path, wanted, self.sheet, self.charset)
        else:
            table = read_frame(self._frame, wanted)
        if self.fasta:
            fasta = Fasta(
                Path(self.fasta), self.id, [m.columns[0] for m in self.modalities if m.encoder_class.takes_fasta]
            )
            table = fasta.fill(table)
            fasta.warn_of_unmatched()
        return table

    def _draw(self, cases: Cases, lots: np.ndarray, usable: np.ndarray) -> np.ndarray:
        if self.split_column:
            return splits.given(cases.table, self.split_column, lots)
        return splits.draw(lots, usable, self.sizes)

    def _notes(self, cases: Cases) -> list[str]:
        return []

    def prepare_data(self) -> None:
        """Lightning calls this on one rank, before the others read what it has written to the cache."""
        self.read_cases()

    def setup(self, stage: str) -> None:
        self._seed = seeds.global_seed()
        if stage == TrainerFn.FITTING:
            checks.check_classes(self.read_cases())
            self.draw_split(torch.zeros(0, dtype=torch.long))

    def draw_split(self, queried: torch.Tensor) -> None:
        """Cases that a query strategy once chose are no random sample, so they are never held out."""
        source = self.read_cases()
        fair = _usable(source) & ~np.isin(source.groups, source.groups[queried])
        self._assign(source, self._draw(source, splits.keys(self._group_names(source), self._seed), fair))

    @property
    def is_split(self) -> bool:
        return hasattr(self, "cases")

    def describe_split(self) -> dict[str, Any]:
        """The split, as the model's checkpoint keeps it. Ids are kept as hashes."""
        cases = self.cases
        rows = {"keys": torch.tensor(splits.keys(cases.ids)), "groups": cases.groups, "split": self._split}
        return rows | {
            "file": self.path.name,
            "labels": self._labels_digest(len(cases.ids)),
            "seed": self._seed,
            "cells": fingerprints(self.read_cases(), rows["keys"].numpy(), self._other_columns()),
        }

    def require_unchanged(self, saved: dict[str, Any]) -> None:
        """What is trained already would not fit other values, and the promise would fail in silence."""
        source = self.read_cases()
        old = saved.get("cells", {}), saved["keys"].numpy()  # format 1 kept no fingerprints
        changed = changed_columns(*old, source, splits.keys(source.ids), self._other_columns())
        require(
            not changed,
            f"{self.path} has other values in {some(changed)} than when this job began. Undo the change, or fit with "
            "--restart, which keeps the labels that were paid for. Adding rows and filling empty cells is fine.",
        )

    def _other_columns(self) -> list[str]:
        return [name for name in (self.label, self.group) if name]

    def restore_split(self, saved: dict[str, Any], classes: list[str], newcomers: Split) -> Cases:
        """The cases as a model knows them: its rows keep their split, and its classes their numbers."""
        source, testing = self.read_cases(), newcomers == Split.TEST
        places = positions(pd.Series(source.classes), classes)
        unknown = some(np.array(source.classes)[places < 0])
        require(not unknown, f"{self.path} has classes that the checkpoint lacks: {unknown}. Fit with --restart.")
        source = replace(source, classes=classes, labels=torch.tensor([*places, UNLABELLED])[source.labels])

        traceable = bool(saved) and bool(self.id or saved["labels"] == self._labels_digest(len(saved["split"])))
        require(
            traceable or testing, f"{self.path} has changed, and has no ids to follow its rows. Fit with --restart."
        )
        self._seed = saved.get("seed", self._seed)
        if not traceable:
            self._assign(source, np.full(len(source.ids), newcomers, np.int8))
            lacking = "This table" if saved else "An exported checkpoint"
            self.cases.notes.append(f"{lacking} has no ids, so any rows that the fit has used are tested too.")
            return self.cases

        old_rows, old_split = (
            pd.Index(saved["keys"].numpy()).get_indexer(splits.keys(source.ids)),
            saved["split"].numpy(),
        )
        split = np.where(old_rows >= 0, old_split[old_rows], splits.UNASSIGNED)
        # The checkpoint's rows count too, since a file to test on may hold none of them.
        joined = np.concatenate([split, old_split]), np.concatenate([source.groups, saved["groups"]])
        split = splits.extend(*joined, newcomers)[: len(split)]
        self._assign(source, split)
        if testing and self.path.name != saved["file"] and (used := int((split != Split.TEST).sum())):
            self.cases.notes.append(f"{used:,} rows are left out, because the fit has used their ids or groups.")
        return self.cases

    def read_cases(self) -> Cases:
        """The cases before any split, read once."""
        if self._source is None:
            self._source = self._checked(self._read())
        return self._source

    def _checked(self, table: pd.DataFrame) -> Cases:
        roles = {"the id": self.id, "the label": self.label, "the group": self.group, "the split": self.split_column}
        modalities, layout = checks.resolve_columns(table, self.modalities, roles), Layout(self.id, self.empty)
        table = checks.blanked_with_warning(table, layout, self.label)
        present = {each.name: each.encoder_class.present_in(table[each.columns]) for each in modalities}
        with Problems() as problems:
            with problems.noting():
                ids = checks.ids(table, self.id)
            with problems.noting():
                classes, labels = checks.classes(table, self.label)
            with problems.noting():
                types = checks.column_types(table, modalities, present, self.id)
        nothing = torch.full_like(labels, UNLABELLED)
        cases = Cases(table, layout, ids, modalities, classes, labels, nothing, nothing, nothing, present, types)
        cases.groups = torch.tensor(splits.keys(self._group_names(cases)))
        for modality in modalities:
            if (stream := modality.encoder_class.open_stream(modality, cases, self.cache, self.workers)) is not None:
                cases.streams[modality.name] = stream
            require(present[modality.name].any(), f"No row of {source_of(table)} has {quote(modality.name)}.")
        return cases

    def _assign(self, source: Cases, split: np.ndarray) -> None:
        self._split = torch.tensor(split)
        split = np.where((split != Split.TRAIN) & ~_usable(source), Split.UNUSED, split)
        hide = torch.zeros(len(split), dtype=torch.bool)
        if self.initial_labels:
            rows = np.flatnonzero((split == Split.TRAIN) & (source.labels != UNLABELLED).numpy())
            hide[rows[splits.keys(source.ids.iloc[rows], self._seed + 1).argsort()[self.initial_labels :]]] = True
        labels, hidden = source.labels.where(~hide, UNLABELLED), source.labels.where(hide, UNLABELLED)
        own = {"table": source.table.copy(deep=False), "present": dict(source.present)}  # an oracle may add to these
        self.cases = replace(source, labels=labels, hidden=hidden, split=torch.tensor(split), **own)
        self.cases.notes = source.notes + self._notes(self.cases)

    def _group_names(self, cases: Cases) -> pd.Series:
        """A row without a group is a group of its own."""
        groups = text(cases.table[self.group]) if self.group else None
        return cases.ids if groups is None else ("group " + groups.str.casefold()).where(groups != "", cases.ids)

    def _labels_digest(self, rows: int) -> int:
        """Without ids, the labels tell whether a table still begins with the same rows."""
        return seeds.derive(self.read_cases().labels[:rows].numpy().tobytes().hex())


def _usable(cases: Cases) -> np.ndarray:
    return ((cases.labels != UNLABELLED) & torch.stack(list(cases.present.values())).all(0)).numpy()
