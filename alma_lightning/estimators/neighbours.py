"""Evidential K nearest neighbours (Denoeux, 1995)."""

import torch

from alma_lightning import seeds
from alma_lightning.errors import require, require_positive
from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.plain import Rows
from alma_lightning.estimators.plain.neighbours import PlainNeighbours


class EvidentialKNN(PlainNeighbours, Estimator):
    """Each neighbour is a witness whose weight fades with distance. Its checkpoint holds the training rows.

    Args:
        neighbours: How many witnesses.
        discount: The mass that a neighbour at no distance gives its class.
    """

    def __init__(self, neighbours: int = 10, discount: float = 0.8) -> None:
        super().__init__()
        require_positive(neighbours=neighbours)
        require(0 < discount < 1, f"discount must lie between 0 and 1, not {discount}.")
        self.neighbours, self.discount = neighbours, discount

    def finish(self, rows: Rows) -> None:
        count = len(rows.labels)
        remedy = "Lower `neighbours`, or label more rows."
        require(count >= self.neighbours, f"EvidentialKNN has {count} rows for {self.neighbours} neighbours. {remedy}")
        self.points, self.labels = rows.features.clone(), rows.labels.clone()
        sample = self.points.cpu()[torch.randperm(count, generator=seeds.generator(self.seed))[:2000]]
        mean = torch.pdist(sample.double()).mean().nan_to_num().item()
        self.gamma = torch.tensor(1 / max(mean, 1e-6) ** 2, device=self.anchor.device)
