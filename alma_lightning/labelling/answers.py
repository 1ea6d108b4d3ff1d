"""What people write on a sheet: a class, a new one with its lineage, or a coarser taxon."""

import re

import pandas as pd

from alma_lightning.cases import Cases
from alma_lightning.files.cells import positions
from alma_lightning.labelling.oracles import NEW

_OPEN = r"(?i)[\s_]+spp?\.?$"  # after a taxon, whose species is left open
_BINOMIAL = re.compile(r"([A-Z][a-z]+)[\s_]\S.*")


def read_answers(written: pd.Series, cases: Cases) -> pd.DataFrame:
    """Each answer's `name`, the `column` that it belongs in, whether it `is_new`, and the taxa `above` it."""
    names, ranks = written.str.replace(NEW, "", regex=True), cases.taxonomy.ranks if cases.taxonomy else []
    answers = pd.DataFrame({"name": names, "column": cases.layout.label, "is_new": (names != written) & (names != "")})
    lines = [_lineage(name, ranks) if is_new else [name] for name, is_new in zip(names, answers.is_new, strict=True)]
    answers["name"] = pd.Series([line[0] for line in lines], names.index, dtype="str")
    answers["above"] = pd.Series([line[1:] for line in lines], names.index, dtype=object)
    if not cases.taxonomy:
        return answers
    bare = answers["name"].str.replace(_OPEN, "", regex=True)
    is_left = (bare != answers["name"]).to_numpy() | (positions(answers["name"], cases.classes) < 0)
    for rank, taxa in zip(ranks[1:], cases.taxonomy.names[1:], strict=True):
        places = positions(bare, taxa)
        found = is_left & (places >= 0)
        answers.loc[found, ["column", "is_new"]] = rank, False
        answers.loc[found, "name"] = [taxa[place] for place in places[found]]
        is_left &= ~found
    if len(ranks) > 1:  # as in "new: Aus sp."
        is_of_a_new_taxon = answers.is_new & (bare != answers["name"])
        answers.loc[is_of_a_new_taxon, ["column", "is_new"]] = ranks[1], False
        answers["name"] = answers["name"].mask(is_of_a_new_taxon, bare)
    return answers


def _lineage(written: str, ranks: list[str]) -> list[str]:
    """Finest first, of one that is written from the top down. A binomial tells its genus."""
    if len(ranks) < 2:
        return [written]
    name, *above = [part.strip() for part in reversed(written.strip("; ").split(";"))]
    if ranks[1].casefold() == "genus" and (binomial := _BINOMIAL.fullmatch(name)) and above[:1] != [binomial[1]]:
        above.insert(0, binomial[1])
    return [name, *above]
