"""The rows that a model has learnt from, encoded, so that `update` can train it again without its table."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED
from alma_lightning.predictors.base import TrainingData

OF_THE_FIT = -1  # in place of a later case's arrival
_MOST_NUMBERS = 2**28  # a gibibyte. Of a larger fit, a random sample is kept
_AMPLE_ROWS, _AMPLE_NUMBERS = 50_000, 2**24  # for a network. A search needs all its references


class LearntRows(NamedTuple):
    """A later case that waits for its outcome is among them, with no label."""

    features: Tensor  # (rows, width) of all modalities; zero where one is absent
    present: Tensor  # (rows, modalities)
    ordered: Tensor  # (rows, modalities)
    labels: Tensor  # (rows,)
    groups: Tensor  # (rows,)
    keys: Tensor  # (rows,) of the ids
    validates: Tensor  # (rows,)
    arrival: Tensor  # (rows,) a later case's place in the track
    ids: list[str]  # empty, unless decisions name their nearest reference

    @classmethod
    def of(cls, data: TrainingData, keeps_ids: bool) -> Self:
        assert data.ids is not None
        validates = torch.zeros_like(data.labelled).index_fill(0, data.validation, True)
        rows = (data.labelled | validates).nonzero()[:, 0]
        width = sum(features.shape[1] for features in data.features)
        most = min(_MOST_NUMBERS // width, len(rows) if keeps_ids else max(_AMPLE_ROWS, _AMPLE_NUMBERS // width))
        if len(rows) > most:
            rows = rows[torch.randperm(len(rows), generator=seeds.generator("learnt"))[:most]]
        ids, ordered = data.ids.iloc[rows.numpy()], data.present if data.ordered is None else data.ordered
        parts = data.present[rows], ordered[rows], data.labels[rows], data.groups[rows]
        names, keys = ids.tolist() if keeps_ids else [""] * len(rows), torch.tensor(seeds.keys_of(ids))
        return cls(data.joined(rows), *parts, keys, validates[rows], torch.full_like(keys, OF_THE_FIT), names)

    @property
    def is_later(self) -> Tensor:
        return self.arrival != OF_THE_FIT

    def take(self, rows: Tensor) -> Self:
        """By position, or by a mask."""
        parts: list[Any] = [part[rows] for part in self[:-1]] + [np.array(self.ids, object)[rows.numpy()].tolist()]
        return type(self)(*parts)

    def followed_by(self, other: "LearntRows") -> Self:
        parts: list[Any] = [*map(torch.cat, zip(self[:-1], other[:-1], strict=True)), self.ids + other.ids]
        return type(self)(*parts)

    def training_data(self, widths: list[int], within_orders: bool) -> TrainingData:
        labelled = (self.labels != UNLABELLED) & ~self.validates
        return TrainingData(
            features=list(self.features.split(widths, 1)),
            present=self.present,
            labels=self.labels,
            groups=self.groups,
            training=~self.validates,
            labelled=labelled,
            queried=(self.ordered & ~self.present).any(1) & within_orders,
            validation=self.validates.nonzero()[:, 0],
            ordered=self.ordered if within_orders else None,
            ids=pd.Series(self.ids, dtype="str"),
        )
