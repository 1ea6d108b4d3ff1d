"""Naming a case after its nearest reference, as a barcode lab does."""

import torch
from torch import Tensor

from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.plain import Rows
from alma_lightning.estimators.plain.reference import PlainReference
from alma_lightning.references import voting

_MOST_FITTED_ROWS = 2000


class NearestReference(PlainReference, Estimator):
    """For DNA, and for thousands of rare classes: one specimen is enough for a class. Its checkpoint holds the rows."""

    def __init__(self) -> None:
        super().__init__()
        self._given_groups: Tensor | None = None

    def begin_as_part(self, rows: Rows, groups: Tensor) -> None:
        """Of a predictor, which weighs all its modalities' distances together."""
        self.begin(rows)
        self._given_groups = groups

    def finish(self, rows: Rows) -> None:
        groups = torch.arange(len(rows.labels)) if self._given_groups is None else self._given_groups
        self.points, self.labels = rows.features.clone(), rows.labels.clone()
        self.row_groups = groups.to(self.anchor.device)
        self._forget_index()
        if self._given_groups is None:
            sample = slice(None, None, len(groups) // _MOST_FITTED_ROWS + 1)
            nearest = self.index.nearest(rows.features.cpu()[sample], groups[sample])
            votes = voting.ballot([nearest], torch.ones(len(nearest.classes), 1, dtype=torch.bool))
            sharpness = voting.fit_sharpness(votes, rows.labels.cpu()[sample], self.classes)
            self.sharpness = sharpness.float().to(self.anchor.device)
        self._given_groups = None
