"""DNA on either strand: as k-mer frequencies, which need no alignment, or as letters for NearestReference."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import Cases
from alma_lightning.errors import quote, require, some, warn
from alma_lightning.files.cells import hashes, strings
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.mapped import by_slices
from alma_lightning.files.problems import CellError
from alma_lightning.files.table import Table
from alma_lightning.modalities.encoder import Encoder
from alma_lightning.modalities.primers import Cut, Primers
from alma_lightning.modality import Modality
from alma_lightning.references.index import Index
from alma_lightning.references.reads import LETTERS_A_FEATURE, UNKNOWN, ReadIndex, pack

MOST_KMERS = 4096  # above k = 6, the commonest in the training rows
_CHUNK_LETTERS = 200_000  # small enough to stay in the processor's cache
_MOST_SEARCHED_LETTERS = 4000
_FEWEST_LETTERS = 30
_SAMPLED_READS = 5000
_FAR_SHORTER = 0.7  # of the median length
_SHARE_DOUBTED = 0.015  # of the training reads, at most
_BY_CHANCE = 0.002  # the share of references that wrong primers may match
_TOO_SHORT = "Column {} is far shorter than the reads that calibrated. Fit with `primers` for such reads."
_AMBIGUOUS, _FOREIGN = UNKNOWN, 5
_UNKNOWN = bytes([_AMBIGUOUS])
_COMPLEMENT = bytes.maketrans(bytes([0, 1, 2, 3]), bytes([3, 2, 1, 0]))
_LETTERS = dict(zip("ACGTU", (0, 1, 2, 3, 3), strict=True)) | dict.fromkeys("NRYSWKMBDHV?", _AMBIGUOUS)
_CODES = bytes(_LETTERS.get(chr(byte).upper(), _FOREIGN) for byte in range(256))
_RECORD = re.compile(r"(?m)^ *(>|LOCUS\b)")
_AROUND_A_READ = re.compile(r"(?m)\A(?s:.*)^ *ORIGIN\b.*|^ *[>;].*|^ *\d+ |^ *//|[-.~\s]")
_DROPPED = b"-.~ \t\r\n\xa0"


@dataclass
class DnaOptions:
    k: int
    primers: list[str] | None = None  # the forward and the reverse one

    def __post_init__(self) -> None:
        require(1 <= self.k <= 15, f"k must be from 1 to 15, not {self.k}.")
        if self.primers is not None:
            Primers(self.primers)


class DnaEncoder(Encoder):
    """Gaps and spaces are dropped, and a k-mer with an ambiguity code is not counted."""

    Options = DnaOptions
    most_columns = 1
    takes_fasta = True

    @classmethod
    def column_types(cls, modality: Modality, table: Table, present: np.ndarray) -> dict[str, ColumnType]:
        """It has none, but names all its bad reads at once."""
        column = table[modality.columns[0]]
        lengths, clear, foreign = by_slices(_lengths_and_faults, column)
        _require_dna(column, present & (foreign > 0))
        _require_length(column, present & (clear < (shortest := _shortest(lengths[present]))), shortest)
        return {}

    @classmethod
    def fit_cases(cls, modality: Modality, cases: Cases, rows: Tensor) -> Self:
        if primers := modality.kind_options().primers:
            reads, ids = letters_of(cases.cells(modality, rows).iloc[:, 0]), cases.ids.iloc[rows.numpy()]
            _check_primers(Primers(primers).cut(reads), ids, cases.written.source)
        return super().fit_cases(modality, cases, rows[:: max(len(rows) // _SAMPLED_READS, 1)])

    @classmethod
    def fit(cls, modality: Modality, cells: pd.DataFrame) -> Self:
        options, reads, amplicon = modality.kind_options(), letters_of(_sample(cells)), None
        if options.primers:
            primers = Primers(options.primers)
            amplicon = _amplicon_length(primers.cut(reads))
            reads = primers.cut(reads, amplicon).reads
        lengths = _clear_letters(reads)
        fewest = min(_FAR_SHORTER * np.median(lengths), np.quantile(lengths, _SHARE_DOUBTED))
        strand = _strand_axis(reads)
        reads = _oriented(reads, strand)
        kmers = _commonest(reads, options.k)
        frequencies = _frequencies(count_kmers(reads, options.k, kmers))
        mean = frequencies.nanmean(0).nan_to_num()
        spread = (frequencies - mean).square().nanmean(0).nan_to_num().sqrt()
        # The floor keeps a k-mer that training hardly saw from swamping the rest.
        spread = spread.clamp_min(spread.mean().item() / 4 + 1e-9)
        fitted = {"kmers": torch.from_numpy(kmers), "mean": mean, "spread": spread, "width": len(kmers)}
        of_lengths = {
            "shortest": _shortest(np.array(list(map(len, reads)))),
            "fewest_letters": int(fewest),
            "amplicon": amplicon,
        }
        return cls(modality, fitted | {"strand": strand} | of_lengths)

    def serve_search(self, cells: pd.DataFrame) -> None:
        """Then the features are the letters themselves."""
        longest = max(map(len, self._reads(_sample(cells))))
        width = int(min(1.05 * longest, _MOST_SEARCHED_LETTERS)) // LETTERS_A_FEATURE + 2
        kept = {name: value for name, value in self.fitted.items() if not isinstance(value, Tensor)}
        self.fitted = kept | {"letters": True, "width": width}

    @property
    def index_class(self) -> type[Index]:
        return ReadIndex if "letters" in self.fitted else Index

    def distinct_rows(self, cases: Cases) -> tuple[Tensor, Tensor]:
        """Equal reads are encoded once."""
        rows, places = super().distinct_rows(cases)
        which, firsts = _kinds(hashes(cases.parsed[self.modality.name].cells.iloc[:, 0])[rows.numpy()])
        return rows[firsts], places.index_put((rows,), torch.from_numpy(which))

    def forward(self, cells: pd.DataFrame) -> Tensor:
        which, firsts = _kinds(strings(column := cells.iloc[:, 0]).dictionary_encode().indices.to_numpy())
        reads, shortest = self._reads(column), self.fitted["shortest"]
        _require_length(column, _clear_letters(reads) < shortest, shortest, bool(self.options.primers))
        return self._features([reads[row] for row in firsts])[which]

    def _features(self, reads: list[bytes]) -> Tensor:
        if "letters" in self.fitted:
            length = self.width * LETTERS_A_FEATURE
            padded = b"".join(_middle(read.strip(_UNKNOWN), length).ljust(length, _UNKNOWN) for read in reads)
            return pack(np.frombuffer(padded, np.uint8).reshape(len(reads), length))
        reads = _oriented(reads, self.fitted["strand"])
        frequencies = _frequencies(count_kmers(reads, self.options.k, self.fitted["kmers"].numpy()))
        return frequencies.sub_(self.fitted["mean"]).div_(self.fitted["spread"]).nan_to_num_().clamp_(-10, 10)

    def received(self, column: str, cell: Any, store: Callable[[bytes, str], str]) -> Any:
        """It may be pasted from a FASTA or a GenBank file."""
        require(len(_RECORD.findall(written := str(cell))) < 2, "holds several records. Paste one.")
        letters = _AROUND_A_READ.sub("", written).upper()
        require(re.fullmatch(f"[{''.join(_LETTERS)}]+", letters), "is no DNA. Paste its letters, or its whole record.")
        return letters

    def watched_features(self) -> Tensor:
        """A read is its taxon, so a tray of one population looks like no mix of classes. `novelty` judges reads."""
        return torch.arange(0)

    def doubts(self, cells: pd.DataFrame) -> dict[str, np.ndarray]:
        is_short = _clear_letters(self._reads(cells.iloc[:, 0])) < self.fitted["fewest_letters"]
        return {_TOO_SHORT.format(quote(self.modality.columns[0])): is_short}

    def _reads(self, column: pd.Series) -> list[bytes]:
        reads, primers = letters_of(column), self.options.primers
        return Primers(primers).cut(reads, self.fitted["amplicon"]).reads if primers else reads


def letters_of(column: pd.Series) -> list[bytes]:
    """Each read as codes from 0 to 4."""
    reads = _coded(column)
    _require_dna(column, np.array([_FOREIGN in read for read in reads]))
    return reads


def _coded(column: pd.Series) -> list[bytes]:
    return [read.encode("latin-1", "replace").translate(_CODES, _DROPPED) for read in strings(column).to_pylist()]


def _lengths_and_faults(column: pd.Series) -> np.ndarray:
    """(3, reads) All letters, the clear ones, and those that DNA does not have."""
    reads = _coded(column)
    return np.array([list(map(len, reads)), _clear_letters(reads), [_FOREIGN in read for read in reads]], np.int32)


def _kinds(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the keys as they first appear. Returns each one's number, and where each number first stands."""
    which = pd.factorize(keys)[0]
    return which, np.flatnonzero(np.diff(np.maximum.accumulate(which), prepend=-1))


def _require_dna(column: pd.Series, is_foreign: np.ndarray) -> None:
    if is_foreign.any():
        raise CellError(column, is_foreign, "has letters that DNA does not. Is it a protein? Correct or empty it.")


def _sample(cells: pd.DataFrame) -> pd.Series:
    return cells.iloc[:: max(len(cells) // _SAMPLED_READS, 1), 0]


def _clear_letters(reads: list[bytes]) -> np.ndarray:
    return np.array([len(read) - read.count(_UNKNOWN) for read in reads])


def _amplicon_length(cut: Cut) -> int | None:
    """Of the reads that had both primers."""
    lengths = np.array(list(map(len, cut.reads)))[cut.ends == 2]
    return int(np.median(lengths)) if len(lengths) else None


def _check_primers(cut: Cut, ids: pd.Series, source: str) -> None:
    remedy = "Write both from 5' to 3', without adapters. If the references are cut already, remove `primers`."
    found = f"{source}: the `primers` match none of the references, {some(ids, 3)}."
    require(cut.ends.mean() > _BY_CHANCE, f"{found} {remedy}")
    lengths = _clear_letters(cut.reads)
    usual = np.median(lengths[cut.ends > 0])
    if len(uncut := ids[(cut.ends == 0) & (_FAR_SHORTER * lengths > usual)]):
        warn(f"{source}: the `primers` mark no region in {some(uncut, 3)}, which stay uncut.")


def _middle(read: bytes, length: int) -> bytes:
    """The same part of either strand."""
    return read[max(len(read) - length, 0) // 2 :][:length]


def _shortest(lengths: np.ndarray) -> int:
    return min(_FEWEST_LETTERS, int(np.median(lengths) if len(lengths) else 0) // 4)


def _require_length(column: pd.Series, short: np.ndarray, shortest: int, were_cut: bool = False) -> None:
    if short.any():
        where = " between the primers" if were_cut else ""
        raise CellError(column, short, f'has under {shortest} clear letters{where}. Write "failed", or leave it out.')


def _asymmetry(reads: list[bytes]) -> Tensor:
    """(reads, 256) The frequencies of a read's 4-mers less those of its reverse complement."""
    frequencies = _frequencies(count_kmers(reads, 4, np.arange(4**4))).nan_to_num_().double()
    return frequencies - frequencies.view(-1, 4, 4, 4, 4).flip(1, 2, 3, 4).permute(0, 4, 3, 2, 1).flatten(1)


def _strand_axis(reads: list[bytes]) -> Tensor:
    """(256,) The direction in which the two strands differ most. Most training reads lie on its positive side."""
    asymmetry = _asymmetry(reads)
    axis = torch.linalg.eigh(asymmetry.T @ asymmetry).eigenvectors[:, -1].clone()
    return axis if (asymmetry @ axis).sign().sum() >= 0 else -axis


def _oriented(reads: list[bytes], strand: Tensor) -> list[bytes]:
    backwards = (_asymmetry(reads) @ strand < 0).tolist()
    return [read[::-1].translate(_COMPLEMENT) if turn else read for read, turn in zip(reads, backwards, strict=True)]


def count_kmers(reads: list[bytes], k: int, kmers: np.ndarray) -> np.ndarray:
    """Count how often each of the sorted `kmers`, written in base 4, occurs in each read: (reads, kmers)."""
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


def _commonest(reads: list[bytes], k: int) -> np.ndarray:
    if 4**k <= MOST_KMERS:
        return np.arange(4**k)
    seen = np.concatenate([[0], *(codes[codes < 4**k] for _, _, codes in _windows(reads, k))])
    kmers, counts = np.unique(seen, return_counts=True)
    return np.sort(kmers[np.argsort(-counts, kind="stable")[:MOST_KMERS]])


def _windows(reads: list[bytes], k: int) -> Iterator[tuple[int, list[int], np.ndarray]]:
    """Chunks of reads: the first one's position, their lengths, and the k-mer at each letter (4**k for none)."""
    step = min(max(_CHUNK_LETTERS * len(reads) // (sum(map(len, reads)) + 1), 1), 2000)
    for first in range(0, len(reads), step):
        coded = [read + _UNKNOWN for read in reads[first : first + step]]  # so that no window runs into the next
        joined = b"".join(coded) + bytes(k - 1)
        letters = np.frombuffer(joined, np.uint8)
        size = len(letters) - k + 1
        codes, seen = np.zeros(size, np.min_scalar_type(4**k)), np.zeros(size, np.uint8)
        for shift in range(k):
            codes *= 4
            codes += letters[shift : shift + size]
            seen |= letters[shift : shift + size]
        codes[seen >= _AMBIGUOUS] = 4**k
        yield first, list(map(len, coded)), codes
