"""What people write on a sheet: a class, a coarser taxon, or a new one of either with its lineage."""

import re
from typing import NamedTuple

import pandas as pd

from alma_lightning.cases import Cases
from alma_lightning.files.cells import fold
from alma_lightning.files.lineages import rank_of
from alma_lightning.labelling.oracles import NEW

_OPEN = re.compile(r"(?i)[\s_]+spp?\.?$")  # after a taxon, whose species is left open
_BINOMIAL = re.compile(r"([A-Z][a-z]+)[\s_]\S.*")


class Answer(NamedTuple):
    name: str  # of a class. It is empty where only a coarser taxon is named
    is_new: bool
    above: dict[str, str]  # the taxa that it names, by their ranks


def read_answers(written: pd.Series, cases: Cases) -> list[Answer]:
    ranks, names = (cases.taxonomy.ranks[1:], cases.taxonomy.names[1:]) if cases.taxonomy else ([], [])
    known = {fold(name): (rank, name) for rank, taxa in reversed(list(zip(ranks, names, strict=True))) for name in taxa}
    classes = set(map(fold, cases.classes))

    def read(cell: str) -> Answer:
        name = re.sub(NEW, "", cell)
        is_new, parts = name != cell, [part.strip() for part in reversed(name.split(";")) if part.strip()]
        if not (parts and ranks):
            return Answer(name if parts else cell, is_new and bool(parts), {})
        name, *above = parts if is_new else [name]
        taxon = _OPEN.sub("", name)
        if (is_new and taxon != name) or (fold(taxon) in known and (taxon != name or fold(name) not in classes)):
            return Answer("", False, _placed([taxon, *above], ranks, known))
        if is_new and rank_of(ranks[0]) == "genus":
            if name[0].islower() and above:  # an epithet
                name = f"{above[0]} {name}"
            if (binomial := _BINOMIAL.fullmatch(name)) and above[:1] != [binomial[1]]:
                above.insert(0, binomial[1])
        return Answer(name, is_new, _placed(above, ranks, known))

    return list(map(read, written))


def _placed(taxa: list[str], ranks: list[str], known: dict[str, tuple[str, str]]) -> dict[str, str]:
    """They come finest first. A taxon that is known has its own rank, and another takes the next."""
    placed, left = {}, ranks
    for taxon in taxa:
        if left:
            found = known.get(fold(taxon), ("", ""))
            rank, name = found if found[0] in left else (left[0], taxon)
            placed[rank], left = name, left[left.index(rank) + 1 :]
    return placed
