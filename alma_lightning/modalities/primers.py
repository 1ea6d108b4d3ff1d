"""Cutting references and reads to the region between two primers, on either strand."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from alma_lightning.errors import quote, require
from alma_lightning.references.reads import UNKNOWN

NOT_FOUND = -1000
_MEANINGS = {"A": "A", "C": "C", "G": "G", "T": "T", "U": "T", "R": "AG", "Y": "CT", "S": "CG", "W": "AT", "K": "GT"}
_MEANINGS |= {"M": "AC", "B": "CGT", "D": "AGT", "H": "ACT", "V": "ACG", "N": "ACGT", "I": "ACGT"}
_BITS = bytes([1, 2, 4, 8, 16]).ljust(256, b"\0")  # of a read's codes: the four letters, and an ambiguous one
_AMBIGUOUS = 16
_GAP = b"\xff" * 20  # between reads. It matches nothing
_MOST_MISMATCHED = 0.2  # of a primer's letters
_BY_CHANCE = 3e-7  # that a primer matches at any one place
_FEWEST_BESIDE_ONE = 30  # clear letters. With fewer, the sequence ends where the region only begins
_CHUNK_LETTERS = 200_000  # small enough to stay in the processor's cache


class Cut(NamedTuple):
    reads: list[bytes]
    ends: np.ndarray  # (reads,) how many of the two primers each had


class Primers:
    """Both are written from 5' to 3', as they are ordered. Reads are codes from 0 to 4."""

    def __init__(self, pair: Sequence[str]) -> None:
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2
        require(is_pair, "`primers` takes the forward and the reverse primer, as in [GTGYCAGCMGCC, GGACTACNVGGG].")
        forward, reverse = map(_letters, pair)
        self._strands = [
            (_Site(forward), _Site(_reverse_complement(reverse))),
            (_Site(reverse), _Site(_reverse_complement(forward))),
        ]

    def cut(self, reads: list[bytes], amplicon: int | None = None) -> Cut:
        """A read with only one primer keeps at most an `amplicon` of letters beside it. One with none stays whole."""
        cut, ends = list(reads), np.zeros(len(reads), int)
        for left, right in self._strands:
            rows = np.flatnonzero(ends < 2).tolist()
            waiting = [reads[row] for row in rows]
            for row, start, end in zip(rows, left.find(waiting), right.find(waiting), strict=True):
                has_start, has_end = start != NOT_FOUND, end != NOT_FOUND and end > start
                if has_start + has_end > ends[row]:
                    region = reads[row][start + len(left) if has_start else 0 : max(end, 0) if has_end else None]
                    if has_start != has_end and len(region) - region.count(UNKNOWN) < _FEWEST_BESIDE_ONE:
                        continue
                    if amplicon and has_start != has_end:
                        region = region[:amplicon] if has_start else region[-amplicon:]
                    cut[row], ends[row] = region, has_start + has_end
        return Cut(cut, ends)


class _Site:
    def __init__(self, letters: list[str]) -> None:
        """A read's ambiguous letter fits only where the primer has one too."""
        self._masks = [
            sum(1 << "ACGT".index(base) for base in bases) + _AMBIGUOUS * (len(bases) > 1) for bases in letters
        ]
        chances = np.ones(1)  # of each number of mismatches, in random letters
        for bases in letters:
            chances = np.convolve(chances, [len(bases) / 4, 1 - len(bases) / 4])
        self._allowed = max(min(int((chances.cumsum() <= _BY_CHANCE).sum()) - 1, int(_MOST_MISMATCHED * len(self))), 0)

    def __len__(self) -> int:
        return len(self._masks)

    def find(self, reads: list[bytes]) -> list[int]:
        """Where its best match in each read starts, or NOT_FOUND. It may hang a few letters over either end."""
        step = max(_CHUNK_LETTERS * len(reads) // (sum(map(len, reads)) + 1), 1)
        return [place for first in range(0, len(reads), step) for place in self._find(reads[first : first + step])]

    def _find(self, reads: list[bytes]) -> list[int]:
        bits = np.frombuffer(_GAP.join([b"", *reads, _GAP * len(self)]).translate(_BITS), np.uint8)
        size = len(bits) - len(self)
        mismatches = np.zeros(size, np.uint8)
        for shift, mask in enumerate(self._masks):
            mismatches += ((bits[shift : shift + size] & mask) == 0).view(np.uint8)
        hits = np.flatnonzero(mismatches <= self._allowed)
        hits = hits[mismatches[hits].argsort(kind="stable")]
        starts = np.cumsum([0, *(len(read) + len(_GAP) for read in reads[:-1])]) + len(_GAP)
        owners, best = np.unique(starts.searchsorted(hits + len(self) // 2, "right") - 1, return_index=True)
        places = np.full(len(reads), NOT_FOUND)
        places[owners] = hits[best] - starts[owners]
        return places.tolist()


def _letters(primer: str) -> list[str]:
    """What each of its letters may stand for."""
    bare = re.sub(r"[\s-]|[35]['\u2032\u2019]", "", str(primer)).upper()
    sound = 10 <= len(bare) <= 60 and set(bare) <= set(_MEANINGS)
    require(sound, f"The primer {quote(primer)} must have from 10 to 60 letters of DNA, such as A, Y or N.")
    return [_MEANINGS[letter] for letter in bare]


def _reverse_complement(letters: list[str]) -> list[str]:
    return [bases.translate(str.maketrans("ACGT", "TGCA")) for bases in reversed(letters)]
