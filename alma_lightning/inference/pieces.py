"""A large input is decided piece by piece, and each piece's decisions are a file. So a run can be killed and go on, and
any rank can take any piece. The pieces are the same however the run is spread, and so are the decisions.
"""

import io
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import tee
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from alma_lightning import world
from alma_lightning.errors import InputError, require
from alma_lightning.files.atomic import remove_drafts, replacing
from alma_lightning.files.locks import Lock
from alma_lightning.files.parsed import digest_of
from alma_lightning.files.table import Table
from alma_lightning.inference.deciding import Decider
from alma_lightning.inference.model import FittedModel
from alma_lightning.progress import Progress
from alma_lightning.seeds import digest

SLOW_PIECE = 1000  # cases, where a network encodes them or references are searched
_JOINED_ROWS = 50_000
_KEY, _COUNTS = b"alma.key", b"alma.counts"


@dataclass(eq=False)
class Piece:
    number: int
    first: int  # the cases of the input before it
    cases: Table
    key: str = ""  # changes with all that its decisions depend on


def in_pieces(chunks: Iterable[Table], size: int, wanted: range) -> Iterator[Piece]:
    """Of the `wanted` cases, by their places in the input. Where there are none, one piece is empty."""
    number, read = 0, 0
    for chunk in chunks:
        for first in range(read, end := read + len(chunk), size):
            if rows := range(max(first, wanted.start), min(first + size, end, wanted.stop)):
                yield Piece(number, rows.start, chunk.take(slice(rows.start - read, rows.stop - read)))
                number += 1
        read = end
    if not number:
        yield Piece(0, 0, chunk.take(slice(0)))


class Pieces:
    """The folder of one output."""

    def __init__(self, output: Path, model: FittedModel, decider: Decider, mode: int, settings: object) -> None:
        self.folder, self.model, self.decider = output.with_name(f"{output.name}.parts"), model, decider
        self._mode, self._settings = mode, (model.fingerprint, model.layout, settings)
        self._lock = Lock(self.folder / ".lock", f"Another run is writing {output}. Wait for it, or name another file.")
        self._count = self._start = 0  # of the pieces, and the place of their first case
        self._shares: Counter[int] = Counter()  # each rank's cases. Pieces differ in size, so turns would be unfair
        self.kept = 0  # cases that an earlier run had decided

    def claim(self) -> None:
        self._lock.acquire()
        remove_drafts(self.folder)

    def release(self, is_done: bool) -> None:
        """Of a folder that holds other files too, only the pieces go."""
        if not self._lock.is_held:
            return
        with suppress(OSError):
            for file in self.folder.glob(f"{'[0-9]' * 6}.parquet") if is_done else ():
                file.unlink()
        self._lock.release(tidy=True)
        with suppress(OSError):
            self.folder.rmdir()

    def undecided(self, pieces: Iterable[Piece], total: int | None, workers: int) -> Iterator[Piece]:
        """This rank's, with their files read ahead. Each is to be passed to `decide`."""
        with Progress("cases decided", total) as progress:
            asked, given = tee(filter(self._is_to_do, pieces))
            tables: Iterator[Table] = (piece.cases for piece in asked)
            for encoder in self.model.encoders:
                tables = encoder.read_ahead(tables, workers)
            for piece, cases in zip(given, tables, strict=True):
                yield replace(piece, cases=cases)
                progress.update(piece.first + len(cases) - self._start - progress.count)

    def decide(self, piece: Piece) -> None:
        decider = self.decider.anew(piece.first)
        table = decider.decide(piece.cases).infer_objects()
        table = pa.Table.from_pandas(table.astype({"id": "str"} if table.id.dtype == object else {}), None, False)
        torch.save(decider.counts(), counts := io.BytesIO())
        about = table.schema.metadata | {_KEY: piece.key.encode(), _COUNTS: counts.getvalue()}
        with replacing(self._file(piece.number), self._mode) as draft, draft.open("wb") as file:
            pq.write_table(table.replace_schema_metadata(about), file, write_page_checksum=True)

    def add_counts(self) -> None:
        """Bring the decider to where it would be, had it decided all the pieces itself."""
        require(self._count, "That strategy decides in other processes than this one. Use --trainer.strategy ddp.")
        for number in range(self._count):
            with self._reading(number) as file:
                counts = io.BytesIO(pq.read_schema(file).metadata[_COUNTS])
                self.decider.add_counts(torch.load(counts, weights_only=True))

    def tables(self) -> Iterator[pd.DataFrame]:
        """The decisions in their order, some pieces at a time."""
        tables = []
        for number in range(self._count):
            with self._reading(number) as file:
                tables.append(_read(file).to_pandas())
            if sum(map(len, tables)) >= _JOINED_ROWS or number == self._count - 1:
                yield pd.concat(tables, ignore_index=True)
                tables = []

    def _is_to_do(self, piece: Piece) -> bool:
        self._count, self._start = piece.number + 1, self._start if piece.number else piece.first
        table, rank = piece.cases, min(range(world.size()), key=self._shares.__getitem__)
        self._shares[rank] += len(table)
        if rank != world.rank():
            return False
        named = [encoder.files_named(table) for encoder in self.model.encoders]
        piece.key = digest(
            (self._settings, piece.first, table.notation, [*table], [*map(digest_of, [table.cells, *named])])
        )
        try:
            is_done = _read(self._file(piece.number)).schema.metadata[_KEY] == piece.key.encode()
        except (OSError, pa.ArrowException, LookupError, TypeError):
            return True
        self.kept += len(table) * is_done
        return not is_done

    def _file(self, number: int) -> Path:
        return self.folder / f"{number + 1:06}.parquet"

    @contextmanager
    def _reading(self, number: int) -> Iterator[Path]:
        try:
            yield self._file(number)
        except (OSError, pa.ArrowException, pickle.UnpicklingError, RuntimeError) as error:
            found = f"{self._file(number)} is missing or damaged."
            raise InputError(f"{found} All ranks must share its folder. Run this again, and it goes on.") from error


def _read(file: Path) -> pa.Table:
    with pq.ParquetFile(file, page_checksum_verification=True) as piece:
        return piece.read(use_threads=False)
