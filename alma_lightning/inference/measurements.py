"""The cells of some new cases, read and encoded only when a case's route asks for them."""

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
from alma_lightning.files.headers import expand, select_columns
from alma_lightning.files.problems import Problems, source_of
from alma_lightning.modalities import Encoder
from alma_lightning.policy import Reading

Acquire = Mapping[str, Callable[[pd.DataFrame], Any]]
_UNREAD = -1


@dataclass
class Measurements:
    encoders: Sequence[Encoder]
    cases: pd.DataFrame  # the user's table
    table: pd.DataFrame  # its columns, under the names that the model knows
    layout: Layout
    acquire: Acquire

    def __post_init__(self) -> None:
        self.problems = Problems()
        self.features = [torch.zeros(len(self.table), encoder.width) for encoder in self.encoders]
        self._readings = torch.full((len(self.table), len(self.encoders)), _UNREAD)
        self._acquirable = torch.tensor([encoder.modality.name in self.acquire for encoder in self.encoders])

    def read(self, rows: Tensor, modalities: Tensor) -> Tensor:
        """Each row's Reading of the modality that it asks for."""
        unread = self._readings[rows, modalities] == _UNREAD
        for modality in modalities[unread].unique().tolist():
            own = rows[unread & (modalities == modality)]
            self._readings[own, modality] = Reading.ABSENT  # after a bad cell, the other rows go on to find theirs
            with self.problems.noting():
                self._readings[own, modality] = self._encode(modality, self.table, own, own)
        readings = self._readings[rows, modalities]
        if not self.acquire:
            return readings
        to_acquire = (readings == Reading.ABSENT) & self._acquirable[modalities] & (not self.problems.errors)
        # A function is called only once no row can go on without one, so that it gets its cases in few batches.
        if to_acquire.all():
            first = int(modalities.min())
            self._acquire(first, rows[modalities == first])
        return readings.masked_fill(to_acquire, Reading.LATER)

    def _encode(self, modality: int, table: pd.DataFrame, places: Tensor, rows: Tensor) -> Tensor:
        """Encode the cells at these `places` of the table as the features of these `rows`. Returns their Readings."""
        encoder = self.encoders[modality]
        columns = encoder.modality.columns
        place_of = {name: place for place, name in enumerate(table.columns.tolist())}
        cells = table.take([place_of[name] for name in columns if name in place_of], axis=1)
        if len(places) < len(table):
            cells = cells.take(places.numpy())
        empty, failed = encoder.gaps(cells)
        present = ~empty & ~failed
        if present.any():
            for name in (name for name in columns if name not in place_of):
                expand(table, name, f"modality {quote(encoder.modality.name)}")
            encoded = encoder(cells if present.all() else cells[present])
            self.features[modality].numpy()[rows.numpy()[present]] = encoded.numpy()
            failed[present] = np.isnan(encoded.numpy()[:, 0])
        return torch.from_numpy(np.where(failed, Reading.FAILED, np.where(empty, Reading.ABSENT, Reading.PRESENT)))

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
