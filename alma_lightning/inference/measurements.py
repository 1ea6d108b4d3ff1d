"""The cells of some new cases, parsed and encoded only when a case's route asks for them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import Layout
from alma_lightning.errors import InputError, quote
from alma_lightning.files.aligning import align
from alma_lightning.files.orders import ORDERED, read_orders
from alma_lightning.files.parsed import Parsed
from alma_lightning.files.problems import CellError, Problems
from alma_lightning.files.table import Table
from alma_lightning.modalities import Encoder
from alma_lightning.modalities.doubts import is_gap
from alma_lightning.policy import Prices, Reading

Acquire = Mapping[str, Callable[[pd.DataFrame], Any]]
_UNREAD = -1


@dataclass
class Measurements:
    encoders: Sequence[Encoder]
    cases: Table  # the user's
    table: Table  # its columns, under the names that the model knows
    layout: Layout
    acquire: Acquire
    keep_going: bool  # past a cell that cannot be read

    def __post_init__(self) -> None:
        self.problems = Problems()
        self.notes: dict[str, Tensor] = {}  # each sentence on some cases' cells, with those cases (rows,)
        self.unreadable: dict[int, dict[str, str]] = {}  # for each row with bad cells, their columns and problems
        self.doubted = torch.zeros(len(self.table), dtype=torch.bool)  # a cell has failed the range checks
        self.features = [torch.zeros(len(self.table), encoder.width) for encoder in self.encoders]
        self._readings = np.full((len(self.table), len(self.encoders)), _UNREAD)  # NumPy is quicker on a few rows
        self.pending = torch.zeros(self._readings.shape, dtype=torch.bool)  # among the results that were asked for
        self._as_parsed: dict[int, Parsed] = {}

    def read(self, rows: Tensor, modalities: Tensor, asked: bool = True) -> Tensor:
        """Each row's Reading of one modality. A panel that was not `asked` for may be on hand in part."""
        here = places, wanted = rows.numpy(), modalities.numpy()
        unread = self._readings[here] == _UNREAD
        for modality in np.flatnonzero(np.bincount(wanted[unread])).tolist():
            new = places[unread & (wanted == modality)]
            self._readings[new, modality] = Reading.ABSENT  # after a bad cell, the other rows go on to find theirs
            with self.problems.noting():
                self._readings[new, modality] = self._encode(
                    modality, self.table, self._parsed(modality), new, new, asked
                )
        readings = torch.from_numpy(self._readings[here])
        if not self.acquire:
            return readings
        acquirable = torch.tensor([encoder.modality.name in self.acquire for encoder in self.encoders])
        to_acquire = (readings == Reading.ABSENT) & acquirable[modalities] & (not self.problems.errors)
        to_acquire &= ~self.doubted[rows]
        # A function is called only once no row can go on without one, so that it gets its cases in few batches.
        if to_acquire.all():
            first = int(modalities.min())
            self._acquire(first, places[wanted == first])
        return readings.masked_fill(to_acquire, Reading.LATER)

    @torch.no_grad()
    def check(self, wanted: Tensor) -> None:
        """Read these modalities (rows, modalities) too, to find their bad cells."""
        if (unread := wanted & torch.from_numpy(self._readings == _UNREAD)).any():
            rows, modalities = unread.nonzero().T
            self.read(rows, modalities, asked=False)

    @property
    def readings(self) -> Tensor:
        """What each case has found (rows, modalities). What it never asked for counts as absent."""
        return torch.from_numpy(np.where(self._readings == _UNREAD, Reading.ABSENT, self._readings))

    def orders(self) -> Tensor:
        """What each case may buy (rows, modalities), under `within_orders`."""
        column = self.table.column(ORDERED, "the modalities that were ordered, joined by |")
        modalities = [encoder.modality for encoder in self.encoders]
        names, unreadable = [modality.name for modality in modalities], np.zeros(len(column), bool)
        try:
            orders = read_orders(column, names)
        except CellError as error:
            unreadable = self._go_past(error, column.index, np.arange(len(column)))
            orders = read_orders(column.mask(unreadable), names)
        given = torch.tensor([modality.given for modality in modalities])
        blank = np.flatnonzero(orders.blank & ~unreadable)
        if len(unsaid := blank[(self.on_hand(torch.from_numpy(blank)) & ~given).any(1).numpy()]):
            problem = "is empty, though the case has results. Name what was ordered, joined by |."
            lacking = CellError(column, np.isin(np.arange(len(column)), unsaid), problem)
            unreadable |= self._go_past(lacking, column.index, np.arange(len(column)))
        self._note("Tests were added to its order after results were seen.", np.flatnonzero(orders.added.any(1)))
        return (
            Prices(modalities).orderable(torch.from_numpy(orders.named) | given)
            & torch.from_numpy(~unreadable)[:, None]
        )

    def on_hand(self, rows: Tensor) -> Tensor:
        """Which modalities (rows, modalities) these cases have results of. None of them is read yet."""
        present = [self._parsed(modality).gaps.present[rows.numpy()] for modality in range(len(self.encoders))]
        return torch.from_numpy(np.stack(present, 1))

    def _parsed(self, modality: int) -> Parsed:
        if modality not in self._as_parsed:
            self._as_parsed[modality] = self.encoders[modality].read(self.table)
        return self._as_parsed[modality]

    def _encode(
        self, modality: int, table: Table, parsed: Parsed, places: np.ndarray, rows: np.ndarray, asked: bool = True
    ) -> np.ndarray:
        """Encode the cells at these `places` of the table as the features of these `rows`. Returns their Readings."""
        encoder = self.encoders[modality]
        name, columns = encoder.modality.name, encoder.modality.columns
        empty, pending, failed = (marked[places] for marked in parsed.gaps)
        if pending.any():
            self.pending[rows[pending], modality] = True
            self._note(f"The result of {quote(name)} is pending.", rows[pending])
        if asked and len(parsed.names) < len(columns) and parsed.gaps.present[places].any():
            for column in columns:
                table.expand(column, f"modality {quote(name)}")
        while (present := ~empty & ~failed).any():
            try:
                parsed.check(places[present])
                features, doubts = encoder.measure(parsed, places[present])
            except CellError as error:  # an encoder may name only some bad cells at a time
                unreadable = self._go_past(error, table.cells.index[places], rows)
                if not (present & unreadable).any():
                    raise
                empty |= unreadable
                continue
            self.features[modality].numpy()[rows[present]], failed[present] = features, np.isnan(features[:, 0])
            for words, doubted in doubts.items():
                if asked or not is_gap(words):
                    self._note(words, rows[present][doubted])
                    self.doubted[rows[present][doubted]] = True
            break
        return np.where(failed, Reading.FAILED.value, np.where(empty, Reading.ABSENT.value, Reading.PRESENT.value))

    def _go_past(self, error: CellError, index: pd.Index, rows: np.ndarray) -> np.ndarray:
        """Note and mark the bad ones among these `rows`, which have this `index`. Unless it keeps going, it stops."""
        if not self.keep_going:
            raise error
        found = np.zeros(len(index), bool)
        for bad in error.found:
            found |= (is_bad := index.isin(bad.rows))
            self._note(f"The cell in column {quote(bad.column)} {bad.problem}", rows[is_bad])
            for row in rows[is_bad].tolist():
                self.unreadable.setdefault(row, {})[bad.column] = bad.problem
        return found

    def _note(self, words: str, rows: np.ndarray) -> None:
        if len(rows):
            self.notes.setdefault(words, torch.zeros(len(self.table), dtype=torch.bool))[rows] = True

    def _acquire(self, modality: int, rows: np.ndarray) -> None:
        name, columns = self.encoders[modality].modality.name, self.encoders[modality].modality.columns
        asked = self.cases.cells.take(rows)
        values = self.acquire[name](asked)
        if isinstance(values, pd.Series):
            values = values.to_frame(columns[0])
        try:
            if not isinstance(values, pd.DataFrame):
                values = pd.DataFrame(values, columns=columns)
        except (ValueError, TypeError) as error:
            shape = f"a row for each of its {len(asked)} cases, with {len(columns)} columns"
            raise InputError(f"The function for {quote(name)} must return {shape}.") from error
        aligned = align(values, asked, self.layout.id_column, f"The function for {quote(name)}")
        measured = self.layout.blanked(Table(aligned, self.cases.source, self.cases.folder).select(columns))
        measured.expand(columns[0], f"from the function for {quote(name)}")
        readings = self._encode(modality, measured, self.encoders[modality].read(measured), np.arange(len(rows)), rows)
        self._readings[rows, modality] = np.where(readings == Reading.ABSENT, Reading.FAILED, readings)
