"""The interface of a search, and the search by Euclidean distance."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

NO_CLASS = -1
_CHUNK_DISTANCES = 4_000_000
_BEYOND = 0.02  # how much farther than the last listed class the others are taken to be


class Nearest(NamedTuple):
    """The nearest classes of each row, nearest first. The last place stands for all classes that are not listed."""

    classes: Tensor  # (rows, listed + 1) NO_CLASS past the last
    distances: Tensor  # (rows, listed + 1) float64, on a scale of about 1

    def take(self, rows: Tensor) -> "Nearest":
        return Nearest(self.classes[rows], self.distances[rows])

    def without(self, labels: Tensor) -> "Nearest":
        """As if each row's own class had no references."""
        order = (self.classes == labels[:, None]).byte().argsort(dim=1, stable=True)[:, :-1]
        return Nearest(self.classes.gather(1, order), self.distances.gather(1, order))


class Index:
    """Distances are root mean squares over the features."""

    most_listed = 100

    def __init__(self, points: Tensor, labels: Tensor, groups: Tensor) -> None:
        order = labels.argsort(stable=True)
        self.classes, self.owners = labels[order].unique(return_inverse=True)
        self.groups, self.listed = groups[order], min(self.most_listed, len(self.classes))
        self._prepare(points[order])

    def nearest(self, queries: Tensor, groups: Tensor | None = None) -> Nearest:
        """With `groups` (rows,), a row is not compared with the references of its own."""
        classes = torch.full((len(queries), self.listed + 1), NO_CLASS)
        distances = torch.full(classes.shape, math.inf, dtype=torch.float64)
        size = max(_CHUNK_DISTANCES // len(self.groups), 32)
        for first in range(0, len(queries), size):
            rows = slice(first, first + size)
            excluded = None if groups is None else groups[rows, None] == self.groups
            distances[rows, :-1], places = self._search(queries[rows], excluded)
            classes[rows, :-1] = self.classes[places]
        found = distances.isfinite()
        farthest = distances.where(found, -math.inf).amax(1, keepdim=True).nan_to_num(neginf=1)
        return Nearest(classes.where(found, NO_CLASS), distances.where(found, farthest + _BEYOND))

    @staticmethod
    def coordinates(points: Tensor) -> Tensor:
        """In which Euclidean distances roughly follow the index's own."""
        return points

    def _prepare(self, points: Tensor) -> None:
        self._points = points.double() / points.shape[1] ** 0.5
        self._norms = self._points.square().sum(1)

    def _search(self, queries: Tensor, excluded: Tensor | None) -> tuple[Tensor, Tensor]:
        """Distances (rows, listed) in rising order, and their places in `classes`."""
        queries = queries.double() / queries.shape[1] ** 0.5
        squares = torch.addmm(self._norms, queries, self._points.T, alpha=-2)
        if excluded is not None:
            squares.masked_fill_(excluded, math.inf)
        least = squares.new_full((len(queries), len(self.classes)), math.inf)
        least.scatter_reduce_(1, self.owners.expand_as(squares), squares, "amin")
        # Rounded, so that equal distances stay equal whatever the batch.
        least = least.add_(queries.square().sum(1, keepdim=True)).round_(decimals=9).clamp_min_(0)
        squares, places = least.topk(self.listed, largest=False)
        return squares.sqrt(), places
