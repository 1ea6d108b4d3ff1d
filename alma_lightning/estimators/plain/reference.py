"""Each class's nearest reference."""

from typing import Any

import torch
from torch import Tensor

from alma_lightning.estimators.plain.base import Belief, PlainEstimator
from alma_lightning.references import voting
from alma_lightning.references.index import Index
from alma_lightning.uncertainty import Measure, entropy


class PlainReference(PlainEstimator):
    own_measure = True
    keeps_training_rows = True
    points: Tensor  # (references, width)
    labels: Tensor  # (references,)
    row_groups: Tensor  # (references,)
    sharpness: Tensor  # (2, 1) where it is used alone

    def build(self, width: int, classes: int) -> None:
        for name in ("points", "labels", "row_groups", "sharpness"):
            self.register_buffer(name, torch.empty(0))
        self.index_class: type[Index] = Index
        self._index: Index | None = None
        self.register_load_state_dict_post_hook(PlainReference._forget_index)

    @property
    def index(self) -> Index:
        device = self.anchor.device
        if self._index is None or self._index.built_for != device:
            self._index = self.index_class(self.points.cpu(), self.labels.cpu(), self.row_groups.cpu(), device=device)
        return self._index

    def replace(self, kept: Tensor, points: Tensor, labels: Tensor, groups: Tensor) -> None:
        """All but the `kept` (references,), by these."""
        parts = zip((self.points, self.labels, self.row_groups), (points, labels, groups), strict=True)
        self.points, self.labels, self.row_groups = (torch.cat([old[kept], new.to(old.device)]) for old, new in parts)
        self._forget_index()

    def _forget_index(self, *_: Any) -> None:
        self._index = None

    def forward(self, features: Tensor) -> Tensor:
        return self.believe(features, entropy).probabilities[None].to(features.device)

    def believe(self, features: Tensor, measure: Measure) -> Belief:
        bought = torch.ones(len(features), 1, dtype=torch.bool)
        votes = voting.ballot([self.index.nearest(features.cpu())], bought)
        probabilities = voting.log_probabilities(votes, self.sharpness.cpu().double(), self.classes).exp()
        uncertainty = (
            voting.aleatoric(votes, probabilities, self.classes),
            voting.epistemic(votes.distances, self.classes),
        )
        return Belief(voting.in_full(votes, probabilities, self.classes), *uncertainty)
