"""A user's own table."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Cases, Layout, Split
from alma_lightning.errors import require, require_positive, some
from alma_lightning.files.cells import positions, text
from alma_lightning.files.fasta import Fastas
from alma_lightning.files.problems import Problems
from alma_lightning.files.tables import read_frame, read_table
from alma_lightning.modalities import Modality
from alma_lightning.modality import fasta_columns
from alma_lightning.taxonomy import UNNAMED

from . import checks, splits
from .fingerprints import changed_columns, fingerprints
from .ranks import read_ranks, without_unnamed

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
        fasta: A FASTA file that holds the DNA modality's sequences, under the cases' ids; or one for each, by name.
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
        ranks: Columns of coarser labels, finest first, such as [genus, family, order].
        strata: A column such as sex or site. The promise is kept within each of its values.
    """

    def __init__(
        self,
        path: Table,
        label: str,
        modalities: Sequence[Modality],
        id: str | None = None,
        group: str | None = None,
        fasta: str | Path | dict[str, str] | None = None,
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
        ranks: Sequence[str] = (),
        strata: str | None = None,
    ) -> None:
        super().__init__()
        self._frame: pd.DataFrame | None = path if isinstance(path, pd.DataFrame) else None
        file = path if self._frame is None else "The table"
        self.path, self.cache, self.split_column = Path(file).expanduser(), Path(cache).expanduser(), split_column
        self.label, self.id, self.group, self.fasta = label, id, group, fasta
        self.ranks, self.strata = [ranks] if isinstance(ranks, str) else list(ranks), strata
        self.added_classes: list[str] = []  # that label sheets have brought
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
        wanted = list(dict.fromkeys(name for name in (*self._roles().values(), *columns) if name))
        if self._frame is None:
            table = read_table(self.path, wanted, self.sheet, self.charset)
        else:
            table = read_frame(self._frame, wanted)
        if self.fasta:
            fasta = Fastas(self.fasta, self.id, fasta_columns(self.modalities))
            table = fasta.fill(table)
            fasta.warn_of_unmatched()
        return table

    def _draw(self, cases: Cases, lots: np.ndarray, usable: np.ndarray) -> np.ndarray:
        if self.split_column:
            return splits.given(cases.table, self.split_column, lots)
        return splits.draw(lots, usable, self.sizes)

    def _notes(self, cases: Cases) -> list[str]:
        return []

    def _unseen(self, table: pd.DataFrame) -> np.ndarray:
        """(rows,) to test on, whose classes the model is not to know."""
        return np.zeros(len(table), bool)

    def _roles(self) -> dict[str, str | None]:
        roles = {"the id": self.id, "the label": self.label, "the group": self.group, "the split": self.split_column}
        return roles | {"the strata": self.strata} | {f"rank {place}": name for place, name in enumerate(self.ranks, 1)}

    def prepare_data(self) -> None:
        """Lightning calls this on one rank, before the others read what it has written to the cache."""
        self.read_cases()

    def setup(self, stage: str) -> None:
        """Under a Trainer, the controller draws the split, once it has read the label sheets."""
        self._seed = seeds.global_seed()
        if stage == TrainerFn.FITTING and not (self.trainer and self.trainer.state.status == TrainerStatus.RUNNING):
            self.draw_split(torch.zeros(0, dtype=torch.long))

    def draw_split(self, queried: torch.Tensor, every_class: bool = False) -> None:
        """Cases that a query strategy once chose are no random sample, so they are never held out.

        With `every_class`, a class that would have no training row gets one of its groups back.
        """
        source, self._seed = self.read_cases(), seeds.global_seed()
        checks.check_fit_to_train(source)
        fair, lots = (
            _usable(source) & ~np.isin(source.groups, source.groups[queried]),
            splits.keys(self._group_names(source), self._seed),
        )
        split = self._draw(source, lots, fair)
        if every_class and not self.split_column:
            split = splits.with_every_class(split, lots, source.labels.numpy())
        self._assign(source, split)

    def amend(self, labels: dict[int, str], classes: list[str]) -> None:
        """Take labels, by row position, as if the table had them; and classes that no row of it has."""
        source = self.read_cases()
        if labels or set(classes) - set(source.classes):
            table, column = source.table.copy(deep=False), text(source.table[self.label]).copy()
            column.iloc[list(labels)] = list(labels.values())
            table[self.label] = text(source.table[self.label]).where(lambda own: own != "", column)
            self.added_classes = classes
            self._source = self._checked(table)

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
        changed = changed_columns(
            saved["cells"], saved["keys"].numpy(), source, splits.keys(source.ids), self._other_columns()
        )
        require(
            not changed,
            f"{self.path} has other values in {some(changed)} than when this job began. Undo the change, or fit with "
            "--restart, which keeps the labels that were paid for. Adding rows and filling empty cells is fine.",
        )

    def _other_columns(self) -> list[str]:
        return [name for name in (self.label, self.group) if name]

    def restore_split(
        self, saved: dict[str, Any], classes: list[str], newcomers: Split, novelty: bool = False
    ) -> Cases:
        """The cases as a model knows them: its rows keep their split, and its classes their numbers.

        A model with `novelty` may be tested on classes that it lacks.
        """
        source, testing = self.read_cases(), newcomers == Split.TEST
        places = positions(pd.Series(source.classes, dtype="str"), classes)
        unknown = some(name for name in np.array(source.classes)[places < 0] if not name.endswith(UNNAMED))
        require(
            not unknown or novelty, f"{self.path} has classes that the checkpoint lacks: {unknown}. Fit with --restart."
        )
        renumbered = torch.tensor([*places, UNLABELLED])
        strangers = (source.labels != UNLABELLED) & (renumbered[source.labels] == UNLABELLED)
        source = replace(source, classes=classes, labels=renumbered[source.labels], unseen=strangers | source.unseen)
        if source.taxonomy and source.coarse is not None:
            source.taxonomy, source.coarse = source.taxonomy.among(classes), renumbered[source.coarse]

        traceable = bool(saved) and bool(self.id or saved["labels"] == self._labels_digest(len(saved["split"])))
        require(
            traceable or testing, f"{self.path} has changed, and has no ids to follow its rows. Fit with --restart."
        )
        self._seed = saved.get("seed", self._seed)
        if not traceable:
            self._assign(source, np.full(len(source.ids), newcomers, np.int8))
            self.cases.later = torch.ones(len(source.ids), dtype=torch.bool)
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
        self.cases.later = torch.from_numpy((old_rows < 0) & (split == Split.TEST))
        if testing and self.path.name != saved["file"] and (used := int((split != Split.TEST).sum())):
            self.cases.notes.append(f"{used:,} rows are left out, because the fit has used their ids or groups.")
        return self.cases

    def read_cases(self) -> Cases:
        """The cases before any split, read once."""
        if self._source is None:
            self._source = self._checked(self._read())
        return self._source

    def _checked(self, table: pd.DataFrame) -> Cases:
        modalities = checks.resolve_columns(table, self.modalities, self._roles())
        layout = Layout(self.id, self.empty, self.label, self.strata)
        table, unseen = checks.blanked_with_warning(table, layout, self.label), self._unseen(table)
        named = without_unnamed(table[self.label]) if self.ranks else table[self.label]
        present = {each.name: each.encoder_class.present_in(table[each.columns]) for each in modalities}
        with Problems() as problems:
            with problems.noting():
                ids = checks.ids(table, self.id)
            with problems.noting():
                classes, labels = checks.classes(named.mask(unseen), self.added_classes)
            with problems.noting():
                types = checks.column_types(table, modalities, present, self.id)
        cases = Cases.unsplit(table, layout, ids, modalities, present)
        cases = replace(cases, classes=classes, labels=labels, unseen=torch.from_numpy(unseen), column_types=types)
        if self.ranks:
            cases.taxonomy, cases.coarse = read_ranks(table, self.label, self.ranks, classes, labels, ~unseen)
            cases.classes = cases.taxonomy.names[0]
        cases.groups = torch.tensor(splits.keys(self._group_names(cases)))
        for modality in modalities:
            if (stream := modality.encoder_class.open_stream(modality, cases, self.cache, self.workers)) is not None:
                cases.streams[modality.name] = stream
        return cases

    def _assign(self, source: Cases, split: np.ndarray) -> None:
        self._split = torch.tensor(split)
        split = np.where((split != Split.TRAIN) & ~_usable(source), Split.UNUSED, split)
        split = np.where(source.unseen.numpy(), Split.UNUSED, split)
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
