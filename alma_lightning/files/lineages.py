"""Lineages as the reference databases write them: in a FASTA header, or in QIIME 2's taxonomy file."""

import re
from pathlib import Path

import pandas as pd

from alma_lightning.errors import require, some
from alma_lightning.files.delimited import BROKEN_GZIP, open_text

# From the top down, each with the letter that stands for it in a lineage.
RANKS = {rank: rank[0] for rank in ("domain", "kingdom", "phylum", "class", "order", "family", "genus", "species")}
_BY_LETTER = {letter: rank for rank, letter in RANKS.items()} | {"sk": "domain"}
_BY_POSITION = list(RANKS)[1:]

_SINTAX = re.compile(r"(?P<id>.*?)[;\s]*(?<![^;\s])tax=(?P<lineage>[^;]*)")
_PREFIXED = re.compile(r"(?:(?P<id>.*?)[|;\s]+)??(?P<lineage>(?:[dk]|sk|D_0)__[^|]*)")  # UNITE, Greengenes and GTDB
_POSITIONAL = re.compile(r"(?:(?P<id>[^\s;]+)\s+)?(?P<lineage>[A-Z][A-Za-z_]+;(?:[A-Za-z][^=]*)?)$")  # dada2 and SILVA
_BINOMIAL = re.compile(r"(\S+)\s+([A-Z][a-z]+) ([a-z]+)")  # dada2's file of species


def split_header(header: str) -> tuple[str | None, str]:
    """The id and the lineage, either of which may be empty. The id is None in a format that has none."""
    if found := _SINTAX.match(header) or _PREFIXED.match(header) or _POSITIONAL.match(header):
        return found["id"] and _first_word(found["id"]), found["lineage"].strip()
    if found := _BINOMIAL.fullmatch(header):
        return found[1], f"g__{found[2]};s__{found[3]}"
    return _first_word(header), ""


def read_taxonomy_file(path: Path, charset: str | None) -> dict[str, str]:
    """Each id's lineage. A header, a comment and a further column name no record, and so do no harm."""
    try:
        with open_text(path, charset) as file:
            rows = [[cell.strip('" \n') for cell in line.split("\t")] for line in file]
    except (*BROKEN_GZIP, OSError):
        rows = []
    lineages = pd.DataFrame([row[:2] for row in rows if len(row) > 1 and row[0]]).drop_duplicates()
    require(len(lineages), f"{path} is no taxonomy file. Each line needs an id, a tab and a lineage.")
    torn = lineages[0][lineages[0].duplicated()].unique()
    require(not len(torn), f"{path} has several lineages for {some(torn)}. Keep one.")
    return dict(lineages.to_numpy())


def table_of_lineages(lineages: pd.Series) -> pd.DataFrame:
    """A column for each rank that any lineage has, from the top down."""
    which, distinct = pd.factorize(lineages)
    table = pd.DataFrame(map(_taxa, distinct), range(len(distinct)), dtype="str")
    depth = max((key + 1 for key in table if isinstance(key, int)), default=0)
    ranks = _BY_POSITION if depth <= len(_BY_POSITION) else [f"level_{place + 1}" for place in range(depth)]
    for place, rank in enumerate(ranks[:depth]):
        taxa = table.pop(place)
        table[rank] = table[rank].fillna(taxa) if rank in table else taxa
    table = table[[rank for rank in dict.fromkeys([*RANKS, *ranks]) if rank in table]]
    return table.fillna("").take(which).set_axis(lineages.index)


def _taxa(lineage: str) -> dict[str | int, str]:
    """By rank, or by position where the lineage names no ranks. Strains and the like are left out."""
    is_sintax = re.match(r"[a-z]:", lineage)
    parts = re.split(r",(?=\s*[a-z]:)", lineage) if is_sintax else lineage.rstrip("; ").split(";")
    taxa: dict[str | int, str] = {}
    for place, part in enumerate(map(str.strip, parts)):
        letter, name = re.fullmatch(r"(?s)(?:([a-z]{1,2})(?::|__)|D_\d+__)?(.*)", part).groups()  # type: ignore[union-attr]
        if not letter or letter in _BY_LETTER:
            taxa[_BY_LETTER.get(letter, place)] = name.strip('", ')
    return taxa


def _first_word(words: str) -> str:
    return next(iter(words.split()), "")
