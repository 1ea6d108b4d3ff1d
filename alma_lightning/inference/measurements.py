"""The cells of some new cases, read and encoded only when a case's route asks for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_numeric_dtype
from torch import Tensor

from alma_lightning.cases import Layout
from alma_lightning.errors import InputError, quote
from alma_lightning.files.aligning import align
from alma_lightning.files.cells import PENDING, says, strings
from alma_lightning.files.headers import expand, select_columns
from alma_lightning.files.orders import ORDERED, read_orders
from alma_lightning.files.problems import CellError, Problems, source_of
from alma_lightning.modalities import Encoder
from alma_lightning.modalities.doubts import is_gap
from alma_lightning.policy import Prices, Reading

Acquire = Mapping[str, Callable[[pd.DataFrame], Any]]
_UNREAD = -1


@dataclass
class Measurements:
    encoders: Sequence[Encoder]
    cases: pd.DataFrame  # the user's table
    table: pd.DataFrame  # its columns, under the names that the model knows
    layout: Layout
    acquire: Acquire
    keep_going: bool  # past a cell that cannot be read

    def __post_init__(self) -> None:
        self.problems = Problems()
        self.notes: dict[str, Tensor] = {}  # each sentence on some cases' cells, with those cases (rows,)
        self.unreadable: dict[str, Tensor] = {}  # each column with bad cells, and their cases (rows,)
        self.doubted = torch.zeros(len(self.table), dtype=torch.bool)  # a cell has failed the range checks
        self.features = [torch.zeros(len(self.table), encoder.width) for encoder in self.encoders]
        self._readings = torch.full((len(self.table), len(self.encoders)), _UNREAD)
        self.pending = torch.zeros_like(self._readings, dtype=torch.bool)  # among the results that were asked for
        self._acquirable = torch.tensor([encoder.modality.name in self.acquire for encoder in self.encoders])

    def read(self, rows: Tensor, modalities: Tensor, asked: bool = True) -> Tensor:
        """Each row's Reading of one modality. A panel that was not `asked` for may be on hand in part."""
        unread = self._readings[rows, modalities] == _UNREAD
        for modality in modalities[unread].unique().tolist():
            own = rows[unread & (modalities == modality)]
            self._readings[own, modality] = Reading.ABSENT  # after a bad cell, the other rows go on to find theirs
            with self.problems.noting():
                self._readings[own, modality] = self._encode(modality, self.table, own, own, asked)
        readings = self._readings[rows, modalities]
        if not self.acquire:
            return readings
        to_acquire = (readings == Reading.ABSENT) & self._acquirable[modalities] & (not self.problems.errors)
        to_acquire &= ~self.doubted[rows]
        # A function is called only once no row can go on without one, so that it gets its cases in few batches.
        if to_acquire.all():
            first = int(modalities.min())
            self._acquire(first, rows[modalities == first])
        return readings.masked_fill(to_acquire, Reading.LATER)

    @property
    def readings(self) -> Tensor:
        """What each case has found (rows, modalities). What it never asked for counts as absent."""
        return self._readings.masked_fill(self._readings == _UNREAD, Reading.ABSENT)

    def orders(self) -> Tensor:
        """What each case may buy (rows, modalities), under `within_orders`."""
        column = self.table[expand(self.table, ORDERED, "the modalities that were ordered, joined by |")[0]]
        modalities = [encoder.modality for encoder in self.encoders]
        unreadable = np.zeros(len(column), bool)
        try:
            orders = read_orders(column, [each.name for each in modalities])
        except CellError as error:
            unreadable = self._go_past(error, column.index, torch.arange(len(column)))
            orders = read_orders(column.mask(unreadable), [each.name for each in modalities])
        given, blank = torch.tensor([each.given for each in modalities]), np.flatnonzero(orders.blank & ~unreadable)
        if len(unsaid := blank[(self.on_hand(torch.from_numpy(blank)) & ~given).any(1).numpy()]):
            problem = "is empty, though the case has results. Name what was ordered, joined by |."
            lacking = CellError(column, np.isin(np.arange(len(column)), unsaid), problem)
            unreadable |= self._go_past(lacking, column.index, torch.arange(len(column)))
        self._note(
            "Tests were added to its order after results were seen.",
            torch.from_numpy(orders.added).any(1).nonzero()[:, 0],
        )
        return (
            Prices(modalities).orderable(torch.from_numpy(orders.named) | given)
            & torch.from_numpy(~unreadable)[:, None]
        )

    def on_hand(self, rows: Tensor) -> Tensor:
        """Which modalities (rows, modalities) these cases have results of. None of them is read yet."""
        table, found = self.table.take(rows.numpy()), []
        for encoder in self.encoders:
            empty, failed = encoder.gaps(table[[name for name in encoder.modality.columns if name in table]])
            found.append(~(empty | failed))
        return torch.from_numpy(np.stack(found, 1))

    def _encode(self, modality: int, table: pd.DataFrame, places: Tensor, rows: Tensor, asked: bool = True) -> Tensor:
        """Encode the cells at these `places` of the table as the features of these `rows`. Returns their Readings."""
        encoder = self.encoders[modality]
        columns = encoder.modality.columns
        place_of = {name: place for place, name in enumerate(table.columns.tolist())}
        cells = table.take([place_of[name] for name in columns if name in place_of], axis=1)
        if len(places) < len(table):
            cells = cells.take(places.numpy())
        empty, failed = encoder.gaps(cells)
        present = ~empty & ~failed
        if empty.any() and (pending := empty & ~failed & _pending(cells)).any():
            self.pending[rows[pending], modality] = True
            self._note(f"The result of {quote(encoder.modality.name)} is pending.", rows[pending])
        if not asked:
            cells = cells.reindex(columns=columns)
        elif present.any():
            for name in (name for name in columns if name not in place_of):
                expand(table, name, f"modality {quote(encoder.modality.name)}")
        if self.keep_going:
            empty |= self._unreadable(encoder, cells, present, rows)
            present &= ~empty
        if present.any():
            filled, own = (cells, rows) if present.all() else (cells[present], rows[present])
            features, doubts = encoder.features_and_doubts(filled)
            self.features[modality].numpy()[own.numpy()] = encoded = features.numpy()
            failed[present] = np.isnan(encoded[:, 0])
            for words, doubted in doubts.items():
                if asked or not is_gap(words):
                    self._note(words, own[doubted])
                    self.doubted[own[doubted]] = True
        return torch.from_numpy(np.where(failed, Reading.FAILED, np.where(empty, Reading.ABSENT, Reading.PRESENT)))

    def _unreadable(self, encoder: Encoder, cells: pd.DataFrame, present: np.ndarray, rows: Tensor) -> np.ndarray:
        """Find and note the cases that have a bad cell. An encoder may name only some of them at a time."""
        unreadable = np.zeros(len(cells), bool)
        while (left := present & ~unreadable).any():
            try:
                encoder(cells[left])
                break
            except CellError as error:
                unreadable |= self._go_past(error, cells.index, rows)
                if not (left & unreadable).any():
                    raise
        return unreadable

    def _go_past(self, error: CellError, index: pd.Index, rows: Tensor) -> np.ndarray:
        """Note and mark the bad ones among these `rows`, which have this `index`. Unless it keeps going, it stops."""
        if not self.keep_going:
            raise error
        found = np.zeros(len(index), bool)
        for bad in error.found:
            found |= (own := index.isin(bad.rows))
            self._note(f"The cell in column {quote(bad.column)} {bad.problem}", rows[own])
            self.unreadable.setdefault(bad.column, torch.zeros(len(self.table), dtype=torch.bool))[rows[own]] = True
        return found

    def _note(self, words: str, rows: Tensor) -> None:
        if len(rows):
            self.notes.setdefault(words, torch.zeros(len(self.table), dtype=torch.bool))[rows] = True

    def _acquire(self, modality: int, rows: Tensor) -> None:
        name, columns = self.encoders[modality].modality.name, self.encoders[modality].modality.columns
        asked = self.cases.take(rows.numpy())
        values = self.acquire[name](asked)
        if isinstance(values, pd.Series):
            values = values.to_frame(columns[0])
        try:
            if not isinstance(values, pd.DataFrame):
                values = pd.DataFrame(values, columns=columns)
        except (ValueError, TypeError) as error:
            shape = f"a row for each of its {len(asked)} cases, with {len(columns)} columns"
            raise InputError(f"The function for {quote(name)} must return {shape}.") from error
        measured = align(values, asked, self.layout.id_column, f"The function for {quote(name)}")
        measured.attrs = {"source": source_of(self.cases)}
        measured = self.layout.blanked(select_columns(measured, columns))
        expand(measured, columns[0], f"from the function for {quote(name)}")
        readings = self._encode(modality, measured, torch.arange(len(rows)), rows)
        self._readings[rows, modality] = readings.masked_fill(readings == Reading.ABSENT, Reading.FAILED)


def _pending(cells: pd.DataFrame) -> np.ndarray:
    words = [column for _, column in cells.items() if not is_numeric_dtype(column)]
    return np.any([np.zeros(len(cells), bool), *(says(strings(column), PENDING) for column in words)], 0)
