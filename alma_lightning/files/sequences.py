"""A FASTA or FASTQ file as a table: a row for each record, numbered by its header's line."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from alma_lightning.errors import InputError, plain, quote, require, some, warn
from alma_lightning.files.lineages import LINEAGE, marker_of, read_taxonomy_file, split_header, table_of_lineages
from alma_lightning.files.opening import lines_of, reading
from alma_lightning.files.problems import rows_named
from alma_lightning.files.table import Table

ID, SEQUENCE = "id", "sequence"
_FASTQ = (".fq", ".fastq")
_ENDINGS = (".fa", ".fasta", ".fas", ".fna", ".ffn", ".fsa", *_FASTQ)
_NO_LETTERS = "N"  # of an empty record. An empty cell would ask for the read to be measured


class Record(NamedTuple):
    line: int
    header: str
    sequence: str


def is_fasta(path: Path) -> bool:
    return _ending(path) in _ENDINGS


def read_records(path: Path, charset: str | None = None) -> Iterator[Record]:
    with reading(path):
        yield from _fastq(path) if _ending(path) in _FASTQ else _fasta(path, charset)


def _ending(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _fastq(path: Path) -> Iterator[Record]:
    """The qualities are not used."""
    import dnaio

    try:
        with dnaio.open(path, fileformat="fastq", open_threads=0) as reads:
            for number, read in enumerate(reads):
                yield Record(4 * number + 1, read.name, read.sequence.upper())
    except dnaio.FileFormatError as error:
        where = f"{path}, row {(error.line or 0) + 1}"
        raise InputError(f"{where} is no FASTQ: {plain(error.message)[:100]} Export or copy it again.") from error


def _fasta(path: Path, charset: str | None) -> Iterator[Record]:
    above, *records = re.split(r"(?m)^[ \t]*>", "".join(lines_of(path, charset)))
    require(records, f'{path} has no FASTA record: no line starts with ">".')
    line = above.count("\n") + 1
    for record in records:
        header, _, lines = record.partition("\n")
        if ";" in lines or "`" in lines:
            lines = re.sub(r"(?m)^(;|```).*", "", lines)
        yield Record(line, header.strip(), "".join(lines.split()).upper())
        line += record.count("\n")


def read_reads(path: Path, charset: str | None = None, keep_going: bool = False) -> Table:
    """The columns `id` and `sequence`. With `keep_going`, bad ids are only warned of."""
    return Table.in_file(path, _table(path, read_records(path, charset), keep_going).drop(columns=LINEAGE))


def read_references(
    path: Path, taxonomy: Path | None = None, charset: str | None = None, ranks: Sequence[str] = ()
) -> Table:
    """With a column for each rank too, from the headers or from a `taxonomy` file. `ranks` are those in use."""
    records = list(read_records(path, charset))
    table = _table(path, records if taxonomy else _of_one_marker(path, records), keep_going=False)
    require(len(table), f"{path} is empty.")
    lineages, remedy = table.pop(LINEAGE), "Write one in each header, or name a `taxonomy` file (--taxonomy)."
    if taxonomy:
        lineages = table[ID].map(read_taxonomy_file(taxonomy, charset)).fillna("")
        remedy = f"Add them to {taxonomy}, or remove them."
    else:
        lineages = _without_bare_taxa(lineages, path)
    lacking = table[ID][lineages == ""]
    require(not len(lacking), f"{path} has no lineage for {some(lacking)}. {remedy}")
    taxa = table_of_lineages(lineages, None if taxonomy else table[ID], numbered="level_1" in ranks)
    return Table.in_file(path, table.join(taxa))


def under_names(table: Table, id_column: str | None, markers: dict[str, str]) -> Table:
    """Name a FASTA file's columns as a model does. `markers` maps each of its DNA modalities to its column."""
    found = f"{table.source} is FASTA, and the model has {len(markers) or 'no'} modalities of kind dna."
    require(len(markers) == 1, f"{found} Give a table of the cases{', and the reads with --fasta' * bool(markers)}.")
    return table.holding(table.cells.rename(columns={ID: id_column or ID, SEQUENCE: next(iter(markers.values()))}))


def _of_one_marker(path: Path, records: list[Record]) -> list[Record]:
    markers = [marker_of(record.header) for record in records]
    if len(counts := Counter(filter(None, markers))) < 2:
        return records
    (kept, _), *others = counts.most_common()
    found = f"{sum(count for _, count in others):,} records of {some(marker for marker, _ in others)} are left out"
    warn(f"{path}: {found}, since most are of {quote(kept)}.")
    return [record for record, marker in zip(records, markers, strict=True) if marker in (kept, "")]


def _without_bare_taxa(lineages: pd.Series, path: Path) -> pd.Series:
    """BOLD's header does not say the rank of a name of one word. It is a genus if some record has a species of it."""
    parts = lineages.str.extract(r"^g__(\w+); s__(.*)$")
    is_bare = (parts[1] == "") & ~parts[0].isin(parts[0][parts[1] != ""])
    if is_bare.any():
        warn(f"{path}: {is_bare.sum():,} records name only {some(parts[0][is_bare].unique())}, and are not used.")
    return lineages.mask(is_bare, "g__; s__")


def _table(path: Path, records: Iterable[Record], keep_going: bool) -> pd.DataFrame:
    rows, stem = {}, path.name.partition(".")[0]
    for number, record in enumerate(records, 1):
        name, lineage = split_header(record.header)
        rows[record.line] = f"{stem}:{number}" if name is None else name, record.sequence or _NO_LETTERS, lineage
    table = pd.DataFrame(list(rows.values()), list(rows), [ID, SEQUENCE, LINEAGE], dtype="str")
    if faults := " ".join(_faults_of_ids(table[ID])):
        require(keep_going, f"{path}: {faults} Give each record an id of its own.")
        warn(f"{path}: {faults} They are decided all the same, in the file's order.")
    return table


def _faults_of_ids(ids: pd.Series) -> Iterator[str]:
    if len(nameless := ids.index[ids == ""]):
        yield f"The header has no id in {rows_named(nameless)}."
    if len(repeated := ids[ids.duplicated(keep=False) & (ids != "")]):
        first, *others = repeated.unique()
        also = f", and so {'is' if len(others) == 1 else 'are'} {some(others)}" if others else ""
        yield f"The id {quote(first)} is repeated, in {rows_named(repeated.index[repeated == first])}{also}."
