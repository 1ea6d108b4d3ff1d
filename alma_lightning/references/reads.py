"""The search among DNA reads, on either strand and of any length.

A read is its set of 8-mers, each taken as the lesser of itself and its reverse complement. The distance is the share of
the shorter read's 8-mers that the other lacks. One matrix product over hashed sketches finds the candidates, and only
those are compared exactly.
"""

from functools import cache
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from alma_lightning.references.index import Index

LETTERS_A_FEATURE = 8  # of three bits each, which float32 holds exactly
UNKNOWN = 4  # a letter that is not A, C, G or T
_K = 8
_NONE = 4**_K - 1  # TTTTTTTT, which is never the lesser
_SKETCH = 256
_CHUNK_READS = 500
_CANDIDATES = (10, 6, 4, 2, 2, 1, 1, 1, 1, 1)  # references compared exactly, of the nearest class and the next
_TIE_BREAK = 1e-4  # far less than one 8-mer. A partial read that fits two species goes to the commoner
_FEWEST_KMERS = 100  # a shorter match counts as incomplete, unless the references are that short too


def pack(letters: np.ndarray) -> Tensor:
    """Features (reads, width) from letters (reads, 8 x width). Unknown letters are zeros."""
    words = ((letters + 1) * (letters != UNKNOWN)).view("<u8")  # eight letters, a byte each
    for shift, mask in ((5, 0x003F003F003F003F), (10, 0x00000FFF00000FFF), (20, 0xFFFFFF)):  # each step halves the gaps
        words = (words | words >> np.uint64(shift)) & np.uint64(mask)
    return torch.from_numpy(words.astype(np.float32))


class ReadIndex(Index):
    most_listed = len(_CANDIDATES)

    def __init__(self, points: Tensor, labels: Tensor, groups: Tensor) -> None:
        """An unusually long reference, such as a whole gene, counts as overlapping parts of the usual length."""
        used = _used_features(points)
        usual = min(int(1.1 * used.double().quantile(0.95)) + 2, points.shape[1])
        steps = torch.arange(0, points.shape[1] + 1, max(usual // 2, 1))
        owners, parts = ((steps == 0) | (steps - steps[1] + usual < used[:, None])).nonzero().T
        starts = steps[parts].minimum(used[owners] - usual).clamp_min(0)
        super().__init__(points.unfold(1, usual, 1)[owners, starts], labels[owners], groups[owners])

    @staticmethod
    def coordinates(points: Tensor) -> Tensor:
        return _sketch(_kmer_sets(points)) if len(points) else torch.zeros(0, _SKETCH)

    def _prepare(self, points: Tensor) -> None:
        self._kmers = np.concatenate([_kmer_sets(chunk) for chunk in points.split(_CHUNK_READS)])
        starts = range(0, len(points), _CHUNK_READS)
        self._sketches = torch.cat([_sketch(self._kmers[row : row + _CHUNK_READS]) for row in starts])
        counts = (self._kmers != _NONE).sum(1)
        self._fewest = max(min(_FEWEST_KMERS, int(np.median(counts)) // 2), 1)
        self._counts = counts.clip(self._fewest)
        self._starts = np.searchsorted(self.owners.numpy(), np.arange(len(self.classes) + 1))

    def _search(self, queries: Tensor, excluded: Tensor | None) -> tuple[Tensor, Tensor]:
        kmers = _kmer_sets(queries)
        counts = (kmers != _NONE).sum(1).clip(self._fewest)
        # The sketches hold small whole numbers, so the product is exact whatever the batch.
        rough = _sketch(kmers) @ self._sketches.T
        rough /= torch.minimum(torch.from_numpy(counts).float()[:, None], torch.from_numpy(self._counts).float())
        if excluded is not None:
            rough.masked_fill_(excluded, -torch.inf)
        best = torch.from_numpy(np.maximum.reduceat(rough.numpy(), self._starts[:-1], axis=1))
        best, places = best.topk(self.listed)
        distances, held = np.empty(places.shape), np.zeros(_NONE + 1, np.uint8)
        bounds = np.stack([self._starts[places.numpy()], self._starts[places.numpy() + 1]], 2).tolist()
        for row, (own, similar) in enumerate(zip(kmers, rough.numpy(), strict=True)):
            of_classes = zip(bounds[row], _CANDIDATES, strict=False)
            chosen = [first + similar[first:last].argsort()[-count:] for (first, last), count in of_classes]
            references = np.concatenate(chosen)
            held[own], held[_NONE] = 1, 0
            shared = held.take(self._kmers[references]).sum(1, dtype=np.uint16) * (similar[references] > -np.inf)
            held[own] = 0
            firsts = [0, *accumulate(map(len, chosen[:-1]))]
            distances[row] = 1 - np.maximum.reduceat(shared / self._counts[references].clip(max=counts[row]), firsts)
        distances += _TIE_BREAK / np.diff(self._starts)[places.numpy()]
        ranked, order = torch.from_numpy(distances).masked_fill(best.isinf(), torch.inf).sort(dim=1, stable=True)
        return ranked, places.gather(1, order)


@cache
def _tables() -> tuple[np.ndarray, np.ndarray]:
    """For each 8-mer: the lesser of it and its reverse complement, and its signed bucket in a sketch."""
    codes = np.arange(4**_K)
    reverse = sum((3 - (codes >> 2 * place & 3)) << 2 * (_K - 1 - place) for place in range(_K))
    mixed = (codes.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(0xBF58476D1CE4E5B9)
    buckets = (mixed >> np.uint64(40)).astype(np.int32) % (2 * _SKETCH)
    buckets[_NONE] = 2 * _SKETCH
    return np.minimum(codes, reverse).astype(np.uint16), buckets


def _used_features(packed: Tensor) -> Tensor:
    """(reads,) up to each read's last letter."""
    return packed.shape[1] - (packed != 0).flip(1).byte().argmax(1)


def _kmer_sets(packed: Tensor) -> np.ndarray:
    """(reads, places) Each read's distinct 8-mers, and _NONE in the other places."""
    words = packed.numpy().astype(np.int32)
    digits = np.stack([(words >> 3 * place & 7).astype(np.uint16) for place in range(LETTERS_A_FEATURE)], 2)
    digits = digits.reshape(len(words), -1)
    codes, unknown = (digits - 1) & 3, digits == 0
    for span in (1, 2, 4):  # each step joins two neighbours
        codes, unknown = codes[:, :-span] << 2 * span | codes[:, span:], unknown[:, :-span] | unknown[:, span:]
    kmers = _tables()[0].take(codes)
    kmers[unknown] = _NONE
    kmers = np.sort(kmers.astype(np.int32), 1).astype(np.uint16)  # more processors sort 32 bits quickly
    kmers[:, 1:][kmers[:, 1:] == kmers[:, :-1]] = _NONE
    return kmers


def _sketch(kmers: np.ndarray) -> Tensor:
    """(reads, _SKETCH) The product of two is about the number of 8-mers that they share."""
    width = 2 * _SKETCH + 1
    bins = _tables()[1].take(kmers) + np.arange(len(kmers))[:, None] * width
    counts = np.bincount(bins.ravel(), minlength=len(kmers) * width).reshape(-1, width)
    return torch.from_numpy((counts[:, :_SKETCH] - counts[:, _SKETCH:-1]).astype(np.float32))
