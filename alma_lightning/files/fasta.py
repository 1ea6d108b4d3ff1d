"""Sequences from a FASTA file, matched to cases by id."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from alma_lightning.errors import quote, require, some, suggest, warn
from alma_lightning.files.cells import text
from alma_lightning.files.sequences import read_records
from alma_lightning.files.table import Table


class Fastas:
    """One file for one marker; a file for each, by its modality's name; or one file whose headers name the markers."""

    def __init__(
        self, paths: str | Path | Mapping[str, Any], id_column: str | None, markers: dict[str, str], charset: str | None
    ) -> None:
        """`markers` maps each DNA modality to its column."""
        require(markers and id_column, "A FASTA file needs an `id` column and a modality of kind dna.")
        if isinstance(paths, Mapping):
            for name in paths:
                found = f"`fasta` names {quote(name)}, which is no modality of kind dna."
                require(name in markers, found + suggest(name, markers))
            self._files = [Fasta(Path(path), charset, id_column, markers[name]) for name, path in paths.items()]
        elif len(markers) == 1:
            self._files = [Fasta(Path(paths), charset, id_column, *markers.values())]
        else:
            self._files = [Fasta(Path(paths), charset, id_column, column, name) for name, column in markers.items()]
            nameless = some(sorted(set.intersection(*(file.passed_over for file in self._files))))
            remedy = f"Put one of {some(markers)} in each header, or give a file for each modality."
            require(not nameless, f"{paths} does not say which marker these are: {nameless}. {remedy}")

    def fill(self, table: Table) -> Table:
        for file in self._files:
            table = file.fill(table)
        return table

    def warn_of_unmatched(self) -> None:
        for file in self._files:
            file.warn_of_unmatched()


class Fasta:
    """A record belongs to the case whose id starts its header, or failing that is one of the header's fields."""

    def __init__(
        self, path: Path, charset: str | None, id_column: str | None, column: str, marker: str | None = None
    ) -> None:
        """With a `marker`, it takes only the records whose header has that word, or the column's name."""
        self.id_column, self.column = str(id_column), column
        self.path = path = path.expanduser()
        self._reads: dict[str, set[str]] = {}
        self._reads_by_other_names: dict[str, set[str]] = {}
        self._unmatched: dict[str, set[str]] = {}
        self.passed_over: set[str] = set()
        of_marker = re.compile(rf"(?i)(?<![^\W_])({re.escape(marker or '')}|{re.escape(column)})(?![^\W_])")
        for _, header, sequence in read_records(path, charset):
            if marker and not of_marker.search(header):
                self.passed_over.add(header)
                continue
            leading, others = _names(header)
            self._unmatched[header] = leading | others
            for names, reads in ((leading, self._reads), (others, self._reads_by_other_names)):
                for name in names:
                    reads.setdefault(name, set()).add(sequence)
        self._seen: set[str] = set()

    def fill(self, table: Table) -> Table:
        """The table with each case's sequence in its column. A cell that is already filled stays."""
        column, ids = self.column, text(table.column(self.id_column, "the id"))
        self._seen.update(ids)
        reads = ids.map(self._read).astype("str")
        written = text(table[column]) if column in table else reads
        return table.holding(table.cells.assign(**{column: written.mask(written == "", reads)}))

    def warn_of_unmatched(self) -> None:
        unmatched = [header for header, names in self._unmatched.items() if self._seen.isdisjoint(names)]
        if unmatched:
            warn(f"{self.path}: {len(unmatched):,} records match no case's id and were not used: {some(unmatched)}.")

    def _read(self, case: str) -> str:
        reads = self._reads.get(case) or self._reads_by_other_names.get(case, {""})
        require(len(reads) == 1, f"{self.path} has different sequences for case {quote(case)}. Keep one.")
        return next(iter(reads))


def _names(header: str) -> tuple[set[str], set[str]]:
    """The ids that a header starts with, and those in its other fields, as in gb|MN123456.1| or id;size=42;"""
    leading = {header, re.split(r"[\s|]", header)[0], header.split("|")[0].strip(), re.split(r"[\s|;]", header)[0]}
    fields = {field.strip() for field in header.split("|")} | leading
    without_version = {re.sub(r"(?<=\d{5})\.\d+$", "", field) for field in fields}  # GenBank's accessions have one
    return leading - {""}, (fields | without_version) - leading - {""}
