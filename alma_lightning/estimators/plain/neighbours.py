"""The search for neighbours, and the evidence that they give."""

import math

import torch
from torch import Tensor

from alma_lightning.estimators.plain.base import Belief, PlainEstimator
from alma_lightning.uncertainty import Measure
from alma_lightning.uncertainty.evidential import dempster, evidential, pignistic

_BLOCK = 32  # training rows that one minimum stands for
_TILE = 64 * _BLOCK  # training rows in one product, which then stays in the processor's cache


class PlainNeighbours(PlainEstimator):
    own_measure = True
    keeps_training_rows = True
    neighbours: int
    discount: float
    points: Tensor  # (training rows, width)
    labels: Tensor  # (training rows,)
    gamma: Tensor  # one over the square of the mean distance

    def build(self, width: int, classes: int) -> None:
        for name in ("points", "labels", "gamma"):
            self.register_buffer(name, torch.empty(0))

    @property
    def chunk_rows(self) -> int:
        return min(max(8_000_000 // self.classes, 16), 8192)

    def forward(self, features: Tensor) -> Tensor:
        return pignistic(*self._masses(features))[None]

    def believe(self, features: Tensor, measure: Measure) -> Belief:
        masses = self._masses(features)
        return Belief(pignistic(*masses), *evidential(*masses))

    def _masses(self, features: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.gamma.double().sqrt()
        squares, nearest = nearest_rows(features * scale, self.points.double() * scale, self.neighbours)
        return dempster(self.discount * (-squares).exp(), self.labels[nearest], self.classes)


def nearest_rows(
    queries: Tensor, points: Tensor, count: int, rough: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """Squared distances to the `count` nearest points, and their rows, each (queries, count). Ties go to the first.

    The nearest points lie in the `count` blocks with the lowest minima. Those are found in `rough` precision and
    searched exactly. A query for which rounding could have hidden a block is done again in float64.
    """
    padding = points.new_full((-len(points) % _BLOCK,), math.inf)
    norms = torch.cat([points.square().sum(1), padding])
    blocks = torch.cat([points, points.new_zeros(len(padding), points.shape[1])]).unflatten(0, (-1, _BLOCK))
    tiles = list(zip(blocks.flatten(0, 1).to(rough).split(_TILE), norms[:, None].to(rough).split(_TILE), strict=True))
    found = []
    for chunk in queries.split(max(min(256, 2**23 // (count * _BLOCK * points.shape[1])), 1)):
        query_norms, probes = chunk.square().sum(1, keepdim=True), -2 * chunk.T.to(rough)
        of_tiles = [(tile @ probes).add_(norm).unflatten(0, (-1, _BLOCK)).amin(1) for tile, norm in tiles]
        minima = torch.cat(of_tiles).T + query_norms
        ranked = _lowest(minima, count + 1)
        chosen = ranked[:, :count].sort().values
        rows = (chosen[..., None] * _BLOCK + torch.arange(_BLOCK, device=chosen.device)).flatten(1)
        near = blocks.index_select(0, chosen.flatten()).view(*rows.shape, -1)
        squares = (norms[rows] + query_norms - 2 * (chunk[:, None] @ near.mT)[:, 0]).clamp_min(0)
        best = _lowest(squares, count)
        squares = squares.gather(1, best)
        doubtful = minima.gather(1, ranked[:, count:]) < squares[:, -1:] + 1e-5 * (1 + query_norms + squares[:, -1:])
        found.append((squares, rows.gather(1, best), doubtful.any(1)))
    squares, rows, doubtful = map(torch.cat, zip(*found, strict=True))
    if rough != torch.float64 and doubtful.any():
        squares[doubtful], rows[doubtful] = nearest_rows(queries[doubtful], points, count, torch.float64)
    return squares, rows


def _lowest(values: Tensor, count: int) -> Tensor:
    """As `topk`, but values that differ by rounding alone are tied, and a tie goes to the first."""
    width = values.shape[1]
    keys = (values * 1e9).round().clamp(0, 2**62 // width).long() * width + torch.arange(width, device=values.device)
    return keys.topk(min(count, width), largest=False).indices
