"""Evidential K nearest neighbours (Denoeux, 1995)."""

import math

import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.errors import require, require_positive
from alma_lightning.estimators.base import Belief, Estimator, Rows
from alma_lightning.uncertainty import Measure
from alma_lightning.uncertainty.evidential import dempster, evidential, pignistic

_BLOCK = 64  # training rows that one minimum stands for
_TILE = 64 * _BLOCK  # training rows in one product, which then stays in the processor's cache


class EvidentialKNN(Estimator):
    """Each neighbour is a witness whose weight fades with distance. Its checkpoint holds the training rows.

    Args:
        neighbours: How many witnesses.
        discount: The mass that a neighbour at no distance gives its class.
    """

    own_measure = True
    points: Tensor  # (training rows, width)
    labels: Tensor  # (training rows,)
    gamma: Tensor  # one over the square of the mean distance

    def __init__(self, neighbours: int = 10, discount: float = 0.8) -> None:
        super().__init__()
        require_positive(neighbours=neighbours)
        require(0 < discount < 1, f"discount must lie between 0 and 1, not {discount}.")
        self.neighbours, self.discount = neighbours, discount
        for name in ("points", "labels", "gamma"):
            self.register_buffer(name, torch.empty(0))

    @property
    def chunk_rows(self) -> int:
        return 2048

    def finish(self, rows: Rows) -> None:
        count = len(rows.labels)
        remedy = "Lower `neighbours`, or label more rows."
        require(count >= self.neighbours, f"EvidentialKNN has {count} rows for {self.neighbours} neighbours. {remedy}")
        self.points, self.labels = rows.features.clone(), rows.labels.clone()
        sample = self.points.cpu()[torch.randperm(count, generator=seeds.generator(self.seed))[:2000]]
        mean = torch.pdist(sample.double()).mean().nan_to_num().item()
        self.gamma = torch.tensor(1 / max(mean, 1e-6) ** 2, device=self.anchor.device)

    def forward(self, features: Tensor) -> Tensor:
        return pignistic(*self._masses(features))[None]

    def believe(self, features: Tensor, measure: Measure) -> Belief:
        masses = self._masses(features)
        return Belief(pignistic(*masses), *evidential(*masses))

    def _masses(self, features: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.gamma.double().sqrt()
        squares, nearest = nearest_rows(features * scale, self.points.double() * scale, self.neighbours)
        return dempster(self.discount * (-squares).exp(), self.labels[nearest], self.classes)


def nearest_rows(queries: Tensor, points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Squared distances to the `count` nearest points, and their rows, each (queries, count). Ties go to the first.

    The nearest points lie in the `count` blocks with the lowest minima, so only those are searched one by one.
    """
    padding = points.new_full((-len(points) % _BLOCK,), math.inf)
    norms = torch.cat([points.square().sum(1), padding])
    points = torch.cat([points, points.new_zeros(len(padding), points.shape[1])])
    found = []
    for chunk in queries.split(max(min(256, 2**23 // (count * _BLOCK * points.shape[1])), 1)):
        minima = [
            torch.addmm(norm[:, None], tile, chunk.T, alpha=-2).unflatten(0, (-1, _BLOCK)).amin(1)
            for tile, norm in zip(points.split(_TILE), norms.split(_TILE), strict=True)
        ]
        own = chunk.square().sum(1, keepdim=True)
        blocks = _lowest(torch.cat(minima).T + own, count).sort().values
        rows = (blocks[..., None] * _BLOCK + torch.arange(_BLOCK, device=blocks.device)).flatten(1)
        near = points.unflatten(0, (-1, _BLOCK)).index_select(0, blocks.flatten()).view(*rows.shape, -1)
        squares = (norms[rows] + own - 2 * (chunk[:, None] @ near.mT)[:, 0]).clamp_min(0)
        best = _lowest(squares, count)
        found.append((squares.gather(1, best), rows.gather(1, best)))
    return torch.cat([squares for squares, _ in found]), torch.cat([rows for _, rows in found])


def _lowest(values: Tensor, count: int) -> Tensor:
    """As `topk`, but values that differ by rounding alone are tied, and a tie goes to the first."""
    width = values.shape[1]
    keys = (values * 1e9).round().clamp(0, 2**62 // width).long() * width + torch.arange(width, device=values.device)
    return keys.topk(min(count, width), largest=False).indices
