"""The interface of a search, and the search by Euclidean distance."""

import hashlib
import math
from collections import OrderedDict
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

NO_CLASS = -1
_CHUNK_DISTANCES = 4_000_000
_MOST_REMEMBERED = 3_000_000  # classes that the searches have listed. It takes some 100 MB
_CPU = torch.device("cpu")
_BEYOND = 0.02  # how much farther than the last listed class the others are taken to be


class Nearest(NamedTuple):
    """The nearest classes of each row, nearest first. The last place stands for all classes that are not listed."""

    classes: Tensor  # (rows, listed + 1) NO_CLASS past the last
    distances: Tensor  # (rows, listed + 1) float64, on a scale of about 1
    closest: Tensor  # (rows,) the nearest reference's row, or -1

    def take(self, rows: Tensor) -> "Nearest":
        return Nearest(*(part[rows] for part in self))

    def without(self, labels: Tensor) -> "Nearest":
        """As if each row's own class had no references."""
        order = (self.classes == labels[:, None]).byte().argsort(dim=1, stable=True)[:, :-1]
        return Nearest(self.classes.gather(1, order), self.distances.gather(1, order), torch.full_like(labels, -1))


class Index:
    """Distances are root mean squares over the features. Only the product with the references runs on its device."""

    most_listed = 100
    fewest_queries = 32  # that are searched together
    nearly_equal: ClassVar[float] = 0  # a distance at which two classes' references are suspect, if there is one
    farthest_match: ClassVar[float] = math.inf  # at which a row may be taken for a reference's class

    def __init__(self, points: Tensor, labels: Tensor, groups: Tensor, device: torch.device = _CPU) -> None:
        self.built_for = device
        self.device = _CPU if device.type == "mps" else device  # Apple's GPUs lack float64
        self.rows = labels.argsort(stable=True)
        self.labels, self.groups = labels[self.rows], groups[self.rows]
        self.classes, self.owners = self.labels.unique(return_inverse=True)
        self.listed = min(self.most_listed, len(self.classes))
        self._remembered: OrderedDict[bytes, bytes] = OrderedDict()
        self._prepare(points[self.rows])

    def nearest(self, queries: Tensor, groups: Tensor | None = None) -> Nearest:
        """With `groups` (rows,), a row is not compared with the references of its own.

        The latest searches are remembered: reads repeat, and the walk, novelty and calibration ask about the same rows.
        """
        salts = [""] * len(queries) if groups is None else groups.tolist()
        keys = [_key(query, salt) for query, salt in zip(queries.numpy(), salts, strict=True)]
        known = {key: self._remembered.pop(key) for key in keys if key in self._remembered}
        if new := {key: row for row, key in enumerate(keys) if key not in known}:
            rows = list(new.values())
            found = self.nearest_outside(queries[rows], None if groups is None else groups[rows], self.groups)
            known |= zip(new, map(np.ndarray.tobytes, torch.column_stack(found).numpy()), strict=True)
        self._remembered |= known
        while len(self._remembered) * (self.listed + 10) > _MOST_REMEMBERED:
            self._remembered.popitem(last=False)
        packed = np.frombuffer(bytearray().join(known[key] for key in keys)).reshape(len(keys), 2 * self.listed + 3)
        classes, distances, closest = torch.from_numpy(packed).split([self.listed + 1, self.listed + 1, 1], 1)
        return Nearest(classes.long(), distances.contiguous(), closest[:, 0].long())

    def nearest_outside(self, queries: Tensor, of_queries: Tensor | None, of_references: Tensor) -> Nearest:
        """Leave out the references whose value (in `groups`, `labels` or `rows`) is a row's in `of_queries` (rows,)."""
        classes, closest = torch.full((len(queries), self.listed + 1), NO_CLASS), torch.full([len(queries)], -1)
        distances = torch.full(classes.shape, math.inf, dtype=torch.float64)
        size = max(_CHUNK_DISTANCES // len(self.groups), self.fewest_queries)
        for first in range(0, len(queries), size):
            rows = slice(first, first + size)
            left_out = None if of_queries is None else of_queries[rows]
            distances[rows, :-1], places, best = self._search(queries[rows], left_out, of_references)
            classes[rows, :-1], closest[rows] = self.classes[places], self.rows[best]
        found = distances.isfinite()
        farthest = distances.where(found, -math.inf).amax(1, keepdim=True).nan_to_num(neginf=1)
        distances = distances.where(found, farthest + _BEYOND)
        return Nearest(classes.where(found, NO_CLASS), distances, closest.where(found[:, 0], -1))

    @staticmethod
    def similarity(distances: np.ndarray) -> np.ndarray:
        """From 0 to 1."""
        return (1 / (1 + distances)).round(3)

    @staticmethod
    def opposed(queries: Tensor, references: Tensor) -> np.ndarray:
        """Does each query lie on the other strand than its reference?"""
        return np.zeros(len(queries), bool)

    @staticmethod
    def coordinates(points: Tensor) -> Tensor:
        """In which Euclidean distances roughly follow the index's own."""
        return points

    def _prepare(self, points: Tensor) -> None:
        self._points = points.to(self.device).double() / points.shape[1] ** 0.5
        self._norms, self._owners = self._points.square().sum(1), self.owners.to(self.device)

    def _search(
        self, queries: Tensor, of_queries: Tensor | None, of_references: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Distances (rows, listed) in rising order, their places in `classes`, and the closest's (rows,) in `rows`."""
        queries = queries.to(self.device).double() / queries.shape[1] ** 0.5
        squares = torch.addmm(self._norms, queries, self._points.T, alpha=-2)
        if of_queries is not None:
            squares.masked_fill_(of_queries.to(self.device)[:, None] == of_references.to(self.device), math.inf)
        least = squares.new_full((len(queries), len(self.classes)), math.inf)
        least.scatter_reduce_(1, self._owners.expand_as(squares), squares, "amin")
        # Rounded, so that equal distances stay equal whatever the batch.
        least = least.add_(queries.square().sum(1, keepdim=True)).round_(decimals=9).clamp_min_(0)
        least, places = least.cpu().topk(self.listed, largest=False)  # a GPU would break ties otherwise
        return least.sqrt(), places, squares.min(1).indices.cpu()


def _key(query: np.ndarray, group: int | str) -> bytes:
    return hashlib.blake2b(query.tobytes() + str(group).encode(), digest_size=16).digest()
