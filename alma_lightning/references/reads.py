"""The search among DNA reads, on either strand and of any length.

A read is its set of 8-mers, each taken as the lesser of itself and its reverse complement. The distance is the share of
the shorter read's 8-mers that the other lacks. Hashed sketches find the candidates, which are compared exactly.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alma_lightning.references.clusters import CANDIDATES, Clusters
from alma_lightning.references.index import Index

LETTERS_A_FEATURE = 8  # of three bits each, which float32 holds exactly
UNKNOWN = 4  # a letter that is not A, C, G or T
_K = 8
_NONE = 4**_K - 1  # TTTTTTTT, which is never the lesser
_SKETCH = 256
_CHUNK_READS = 500
_TIE_BREAK = 1e-4  # far less than one 8-mer. Of two species that fit alike, the commoner is listed first
_FEWEST_KMERS = 100  # a shorter match counts as incomplete, unless the references are that short too


def pack(letters: np.ndarray) -> Tensor:
    """Features (reads, width) from letters (reads, 8 x width). Unknown letters are zeros."""
    words = ((letters + 1) * (letters != UNKNOWN)).view("<u8")  # eight letters, a byte each
    for shift, mask in ((5, 0x003F003F003F003F), (10, 0x00000FFF00000FFF), (20, 0xFFFFFF)):  # each step halves the gaps
        words = (words | words >> np.uint64(shift)) & np.uint64(mask)
    return torch.from_numpy(words.astype(np.float32))


class ReadIndex(Index):
    most_listed = len(CANDIDATES)
    fewest_queries = 128  # with fewer, the product mostly waits for the sketches to come from memory
    nearly_equal = 0.035  # about one letter in 200
    farthest_match = 0.2  # about 97% identity

    def __init__(self, points: Tensor, labels: Tensor, groups: Tensor, **settings: Any) -> None:
        """An unusually long reference, such as a whole gene, counts as overlapping parts of the usual length."""
        used = _used_features(points)
        usual = min(int(1.1 * used.double().quantile(0.95)) + 2, points.shape[1])
        steps = torch.arange(0, points.shape[1] + 1, max(usual // 2, 1))
        owners, parts = ((steps == 0) | (steps - steps[1] + usual < used[:, None])).nonzero().T
        starts = steps[parts].minimum(used[owners] - usual).clamp_min(0)
        super().__init__(points.unfold(1, usual, 1)[owners, starts], labels[owners], groups[owners], **settings)
        self.rows = owners[self.rows]

    @staticmethod
    def similarity(distances: np.ndarray) -> np.ndarray:
        return (1 - distances).clip(0).round(3)

    @staticmethod
    def opposed(queries: Tensor, references: Tensor) -> np.ndarray:
        query_kmers, reference_kmers = _kmers(queries), _kmers(references)
        strands = np.stack([query_kmers, _tables().reverse.take(query_kmers)], 1)  # (rows, 2, places)
        shared = [
            (np.isin(both, reference) & (both[0] != _NONE)).sum(1)
            for both, reference in zip(strands, reference_kmers, strict=True)
        ]
        return np.array([forward < backward for forward, backward in shared], bool)

    @staticmethod
    def coordinates(points: Tensor) -> Tensor:
        return _sketch(_kmer_sets(points)) if len(points) else torch.zeros(0, _SKETCH)

    def _prepare(self, points: Tensor) -> None:
        self._kmers = np.concatenate([_kmer_sets(chunk) for chunk in points.split(_CHUNK_READS)])
        starts = range(0, len(points), _CHUNK_READS)
        sketches = torch.cat([_sketch(self._kmers[row : row + _CHUNK_READS]) for row in starts])
        counts = (self._kmers != _NONE).sum(1)
        self._fewest = max(min(_FEWEST_KMERS, int(np.median(counts)) // 2), 1)
        self._counts, self._sizes = counts.clip(self._fewest), self.owners.bincount().numpy()
        self._clusters = Clusters(sketches, self._counts, self.owners.numpy(), self.device)

    def _search(
        self, queries: Tensor, of_queries: Tensor | None, of_references: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        kmers = _kmer_sets(queries[:, : max(int(_used_features(queries).max()), 2)])
        counts = (kmers != _NONE).sum(1).clip(self._fewest)
        places, candidates, is_out = self._clusters.candidates(_sketch(kmers), counts, of_queries, of_references)
        shares = _shared(kmers, self._kmers, candidates) / np.minimum(self._counts[candidates], counts[:, None])
        shares[is_out] = -np.inf
        owners = np.repeat(np.arange(self.listed), CANDIDATES[: self.listed])  # of the candidates
        exact = 1 - np.maximum.reduceat(shares, owners.searchsorted(np.arange(self.listed)), axis=1)
        distances = exact + _TIE_BREAK / self._sizes[places]
        order = distances.argsort(1, kind="stable")
        closest = candidates[np.arange(len(order)), np.where(owners == order[:, :1], shares, -1).argmax(1)]
        # Classes that fit alike get one distance, so that no threshold can part them.
        distances = np.where(exact[:, :, None] == exact[:, None], distances[:, None], np.inf).min(2)
        ranked = torch.from_numpy(np.sort(distances, 1))
        return ranked, torch.from_numpy(np.take_along_axis(places, order, 1)), torch.from_numpy(closest)


def _shared(queries: np.ndarray, references: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Count the 8-mers (rows, candidates) that each query has in common with each of its candidates."""
    shared, held = np.empty(candidates.shape), np.zeros(_NONE + 1, np.uint8)
    for row, kmers in enumerate(queries):
        held[kmers], held[_NONE] = 1, 0
        shared[row] = held.take(references[candidates[row]]).sum(1, dtype=np.uint16)
        held[kmers] = 0
    return shared


class _Tables(NamedTuple):
    """For each 8-mer."""

    reverse: np.ndarray  # its reverse complement
    lesser: np.ndarray  # of the two
    buckets: np.ndarray  # its signed bucket in a sketch


@cache
def _tables() -> _Tables:
    codes = np.arange(4**_K)
    reverse = np.sum([(3 - (codes >> 2 * place & 3)) << 2 * (_K - 1 - place) for place in range(_K)], 0)
    mixed = (codes.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    buckets = (mixed >> np.uint64(40)).astype(np.int32) % (2 * _SKETCH)
    buckets[_NONE] = 2 * _SKETCH
    return _Tables(reverse.astype(np.uint16), np.minimum(codes, reverse).astype(np.uint16), buckets)


def _used_features(packed: Tensor) -> Tensor:
    """(reads,) up to each read's last letter."""
    return packed.shape[1] - (packed != 0).flip(1).byte().argmax(1)


def _kmers(packed: Tensor, table: np.ndarray | None = None) -> np.ndarray:
    """(reads, places) Each read's 8-mers, or what a `table` has for them; and _NONE where a letter is unknown."""
    words = packed.numpy().astype(np.int32)
    digits = np.stack([(words >> 3 * place & 7).astype(np.uint16) for place in range(LETTERS_A_FEATURE)], 2)
    digits = digits.reshape(len(words), -1)
    codes, unknown = (digits - 1) & 3, digits == 0
    for span in (1, 2, 4):  # each step joins two neighbours
        codes, unknown = codes[:, :-span] << 2 * span | codes[:, span:], unknown[:, :-span] | unknown[:, span:]
    kmers = codes if table is None else table.take(codes)
    kmers[unknown] = _NONE
    return kmers


def _kmer_sets(packed: Tensor) -> np.ndarray:
    """(reads, places) Each read's distinct 8-mers, whichever its strand, and _NONE in the other places."""
    kmers = _kmers(packed, _tables().lesser)
    kmers = np.sort(kmers.astype(np.int32), 1).astype(np.uint16)  # more processors sort 32 bits quickly
    kmers[:, 1:][kmers[:, 1:] == kmers[:, :-1]] = _NONE
    return kmers


def _sketch(kmers: np.ndarray) -> Tensor:
    """(reads, _SKETCH) The product of two is about the number of 8-mers that they share."""
    width = 2 * _SKETCH + 1
    bins = _tables().buckets.take(kmers) + np.arange(len(kmers))[:, None] * width
    counts = np.bincount(bins.ravel(), minlength=len(kmers) * width).reshape(-1, width)
    return torch.from_numpy((counts[:, :_SKETCH] - counts[:, _SKETCH:-1]).astype(np.float32))
