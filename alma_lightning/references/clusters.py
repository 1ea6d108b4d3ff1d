"""A read's candidates among the references, by sketches whose product is about the number of 8-mers that two share.

A species' references are mostly near copies. So they are clustered, and a read is compared with each cluster's
centroid, as vsearch calls its first member, and then with the members of the best clusters.
"""

import numpy as np
import torch
from torch import Tensor

CANDIDATES = (10, 6, 4, 2, 2, 1, 1, 1, 1, 1)  # references compared exactly, of the nearest class and the next
_OPENED = (10, 6, *[4] * 8, *[2] * 14)  # clusters whose members are compared, likewise
_FEWEST_CLUSTERED = 5000  # references. Among fewer, each is a centroid
_LEAST_SHARED = 0.75  # of a member's 8-mers with its centroid, which is about 96.5% identity
_MOST_ROUNDS = 20  # each gives every class one more cluster. The references that are left stay alone
_TILE = 2048  # sketches in one product, which then stays in the processor's cache
_BLOCK = 32  # classes that one maximum stands for


class Clusters:
    def __init__(self, sketches: Tensor, counts: np.ndarray, owners: np.ndarray, device: torch.device) -> None:
        """`counts` (references,) has the numbers of 8-mers, and `owners` the classes in rising order."""
        self._sketches, self._counts = sketches.numpy(), counts.astype(np.float32)
        centroids, cluster = np.unique(_centroids(self._sketches, counts, owners), return_inverse=True)
        self._members, self._first_members = cluster.argsort(kind="stable"), _starts(np.bincount(cluster))
        self._first_clusters = _starts(np.bincount(owners[centroids]))  # (classes + 1,)
        of_centroids = self._sketches[centroids], self._counts[centroids], owners[centroids]
        self._opened = _OPENED if len(centroids) < len(owners) else CANDIDATES
        self._of_centroids = [torch.from_numpy(part).to(device) for part in of_centroids]

    def candidates(
        self, sketches: Tensor, counts: np.ndarray, of_queries: Tensor | None, of_references: Tensor
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The nearest classes (rows, listed) and their references (rows, candidates), of which a small class repeats
        one. The mask marks those among them that share the row's value in `of_queries`, and so do not count.
        """
        classes, clusters, is_repeat = self._nearest_clusters(sketches, counts, of_queries, of_references)
        sizes = np.diff(self._first_members)[clusters] * ~is_repeat
        members, rows = self._members[_runs(self._first_members[clusters], sizes)], np.arange(len(counts))
        of_rows = np.split(members, sizes.sum(1).cumsum()[:-1])
        products = [self._sketches[near] @ sketch for near, sketch in zip(of_rows, sketches.numpy(), strict=True)]
        asking = rows.repeat(sizes.sum(1))
        shares = np.concatenate(products) / np.minimum(self._counts[members], counts[asking], dtype=np.float32)
        if of_queries is not None:
            shares[of_references.numpy()[members] == of_queries.numpy()[asking]] = -np.inf
        sizes = np.add.reduceat(sizes, _starts(self._opened[: classes.shape[1]])[:-1], axis=1)  # (rows, classes)
        order, starts = _ranked(shares, sizes)
        listed = (-shares[order[starts]]).argsort(1, kind="stable")[:, : len(CANDIDATES)]
        chosen = _best(order, starts[rows[:, None], listed], sizes[rows[:, None], listed], CANDIDATES)[0]
        return classes[rows[:, None], listed], members[chosen], shares[chosen] == -np.inf

    def _nearest_clusters(
        self, sketches: Tensor, counts: np.ndarray, of_queries: Tensor | None, of_references: Tensor
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The nearest classes (rows, classes), their best clusters (rows, opened), and which of those are repeats."""
        centroids, centroid_counts, owners = self._of_centroids
        device = centroids.device
        queries, query_counts = sketches.to(device), torch.from_numpy(counts).float().to(device)
        shares = torch.empty(len(centroids), len(queries), device=device)
        for tile in (slice(first, first + _TILE) for first in range(0, len(centroids), _TILE)):
            # The sketches hold small whole numbers, so the product is exact whatever the batch or the device.
            torch.mm(centroids[tile], queries.T, out=shares[tile]).div_(
                centroid_counts[tile, None].minimum(query_counts)
            )
        if of_queries is not None:
            values, starts = of_references.numpy()[self._members], self._first_members[:-1]
            least, most = (
                torch.from_numpy(way.reduceat(values, starts)).to(device) for way in (np.minimum, np.maximum)
            )
            shares.masked_fill_((least[:, None] == of_queries.to(device)) & (least == most)[:, None], -torch.inf)
        best = shares.new_full((len(self._first_clusters) - 1, len(queries)), -torch.inf)
        best.scatter_reduce_(0, owners[:, None].expand_as(shares), shares, "amax")
        classes = _highest(best.cpu(), min(len(self._opened), len(best))).numpy()  # a GPU would break ties otherwise
        sizes = np.diff(self._first_clusters)[classes]
        clusters, rows = _runs(self._first_clusters[classes], sizes), np.arange(len(sizes)).repeat(sizes.sum(1))
        order, starts = _ranked(shares[torch.from_numpy(clusters), torch.from_numpy(rows)].cpu().numpy(), sizes)
        opened, is_repeat = _best(order, starts, sizes, self._opened)
        return classes, clusters[opened], is_repeat


def _centroids(sketches: np.ndarray, counts: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Each reference's (references,). The longest of a class that is left takes all that are like it."""
    centroids, left = np.arange(len(owners)), np.lexsort((-counts, owners))
    for _ in range(_MOST_ROUNDS if len(owners) >= _FEWEST_CLUSTERED else 0):
        longest = left[owners[left].searchsorted(owners[left])]
        tiles = (slice(first, first + _TILE) for first in range(0, len(left) + 1, _TILE))
        shared = np.concatenate([np.vecdot(sketches[left[tile]], sketches[longest[tile]]) for tile in tiles])
        joins = (shared >= _LEAST_SHARED * counts[left]) | (left == longest)
        centroids[left[joins]], left = longest[joins], left[~joins]
    return centroids


def _highest(scores: Tensor, count: int) -> Tensor:
    """As `topk` of (classes, rows), by row. Of many, they are sought in the blocks with the highest maxima."""
    if len(scores) < _FEWEST_CLUSTERED:
        return scores.T.topk(count).indices
    whole = len(scores) // _BLOCK * _BLOCK
    maxima = scores[:whole].unflatten(0, (-1, _BLOCK)).amax(1).T
    firsts = _BLOCK * maxima.topk(count).indices
    within, rest = torch.arange(_BLOCK), torch.arange(whole, len(scores))
    near = torch.cat([(firsts[..., None] + within).flatten(1), rest.expand(len(firsts), -1)], 1)
    return near.gather(1, scores.T.gather(1, near).topk(count).indices)


def _starts(sizes: np.ndarray | tuple[int, ...]) -> np.ndarray:
    """Where runs of these sizes start when laid end to end, and where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes)])


def _runs(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """So many numbers from each start on, end to end."""
    return np.arange(sizes.sum()) + (starts.ravel() - _starts(sizes)[:-1]).repeat(sizes.ravel())


def _ranked(scores: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts each run of the scores, the highest first, and the runs' starts."""
    order, starts = np.arange(len(scores)), _starts(sizes)[:-1].reshape(sizes.shape)
    for size in np.unique(sizes[sizes > 1]):  # runs of one size are sorted at once
        firsts = starts[sizes == size, None]
        order[firsts + np.arange(size)] = firsts + scores[firsts + np.arange(size)].argsort(1)[:, ::-1]
    return order, starts


def _best(
    order: np.ndarray, starts: np.ndarray, sizes: np.ndarray, counts: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """So many places of each row's runs (rows, runs). A short run is taken whole and repeats its last, as marked."""
    counts = counts[: starts.shape[1]]
    ranks, wanted = np.concatenate(list(map(np.arange, counts))), np.repeat(counts, counts)
    starts, sizes = starts.repeat(counts, 1), sizes.repeat(counts, 1)
    places = starts + np.minimum(np.where(sizes > wanted, wanted - 1 - ranks, ranks), sizes - 1)
    return np.where(sizes > wanted, order[places], places), ranks >= sizes
