"""DNA as k-mer frequencies, which need no alignment and do not betray a read's length."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.errors import require
from alma_lightning.files.cells import text
from alma_lightning.files.problems import CellError
from alma_lightning.modalities.encoder import Encoder

if TYPE_CHECKING:
    from alma_lightning.modalities.modality import Modality

MOST_KMERS = 4096  # above k = 6, the commonest in the training rows
_CHUNK_LETTERS = 200_000  # small enough to stay in the processor's cache
_AMBIGUOUS, _FOREIGN = 4, 5
_LETTERS = dict(zip("ACGTU", (0, 1, 2, 3, 3), strict=True)) | dict.fromkeys("NRYSWKMBDHV?", _AMBIGUOUS)
_CODES = bytes(_LETTERS.get(chr(byte).upper(), _FOREIGN) for byte in range(256))
_DROPPED = b"-.~ \t\r\n\xa0"


@dataclass
class DnaOptions:
    k: int = 4

    def __post_init__(self) -> None:
        require(1 <= self.k <= 15, f"k must be from 1 to 15, not {self.k}.")


class DnaEncoder(Encoder):
    """Gaps and spaces are dropped, and a k-mer with an ambiguity code is not counted."""

    Options = DnaOptions
    most_columns = 1
    takes_fasta = True

    @classmethod
    def fit(cls, modality: "Modality", cells: pd.DataFrame) -> Self:
        sample, k = cells.iloc[:: max(len(cells) // 5000, 1), 0], modality.kind_options().k
        kmers = _commonest(sample, k)
        frequencies = _frequencies(count_kmers(sample, k, kmers))
        mean = frequencies.nanmean(0).nan_to_num()
        spread = (frequencies - mean).square().nanmean(0).nan_to_num().sqrt()
        # The floor keeps a k-mer that training hardly saw from swamping the rest.
        spread = spread.clamp_min(spread.mean().item() / 4 + 1e-9)
        return cls(modality, {"kmers": torch.from_numpy(kmers), "mean": mean, "spread": spread, "width": len(kmers)})

    def forward(self, cells: pd.DataFrame) -> Tensor:
        frequencies = _frequencies(count_kmers(cells.iloc[:, 0], self.options.k, self.fitted["kmers"].numpy()))
        return frequencies.sub_(self.fitted["mean"]).div_(self.fitted["spread"]).nan_to_num_().clamp_(-10, 10)


def count_kmers(reads: pd.Series, k: int, kmers: np.ndarray) -> np.ndarray:
    """How often each of the sorted `kmers`, written in base 4, occurs in each read: (reads, kmers)."""
    width = len(kmers) + 1  # the last bin takes all that does not count
    counts = np.empty((len(reads), len(kmers)), np.float32)
    for first, lengths, codes in _windows(reads, k):
        if len(kmers) < 4**k:
            places = kmers.searchsorted(codes)
            codes = np.where(kmers.take(places, mode="clip") == codes, places, len(kmers))
        bins = np.repeat(np.arange(len(lengths)) * width, lengths)
        bins += codes
        counted = np.bincount(bins, minlength=len(lengths) * width)
        counts[first : first + len(lengths)] = counted.reshape(-1, width)[:, :-1]
    return counts


def _frequencies(counts: np.ndarray) -> Tensor:
    """NaN for a read too short to hold a k-mer."""
    frequencies = torch.from_numpy(counts)
    return frequencies.div_(frequencies.sum(1, keepdim=True))


def _commonest(reads: pd.Series, k: int) -> np.ndarray:
    if 4**k <= MOST_KMERS:
        return np.arange(4**k)
    seen = np.concatenate([[0], *(codes[codes < 4**k] for _, _, codes in _windows(reads, k))])
    kmers, counts = np.unique(seen, return_counts=True)
    return np.sort(kmers[np.argsort(-counts, kind="stable")[:MOST_KMERS]])


def _windows(reads: pd.Series, k: int) -> Iterator[tuple[int, list[int], np.ndarray]]:
    """Chunks of reads: the first one's position, their lengths, and the k-mer at each letter (4**k for none)."""
    sequences = text(reads).tolist()
    step = min(max(_CHUNK_LETTERS * len(sequences) // (sum(map(len, sequences)) + 1), 1), 2000)
    for first in range(0, len(sequences), step):
        # A closing N keeps a window from running into the next read.
        coded = [
            (read + "N").encode("latin-1", "replace").translate(_CODES, _DROPPED)
            for read in sequences[first : first + step]
        ]
        joined = b"".join(coded) + bytes(k - 1)
        if _FOREIGN in joined:
            foreign = np.array([False] * first + [_FOREIGN in read for read in coded])
            raise CellError(reads, foreign, "has letters that DNA does not. Is it a protein? Correct or empty it.")
        letters = np.frombuffer(joined, np.uint8)
        size = len(letters) - k + 1
        codes, seen = np.zeros(size, np.min_scalar_type(4**k)), np.zeros(size, np.uint8)
        for shift in range(k):
            codes *= 4
            codes += letters[shift : shift + size]
            seen |= letters[shift : shift + size]
        codes[seen >= _AMBIGUOUS] = 4**k
        yield first, list(map(len, coded)), codes
