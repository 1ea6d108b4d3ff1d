"""The names of taxa, from cells as taxonomies really fill them."""

import re
from itertools import combinations
from typing import NamedTuple

import pandas as pd

from alma_lightning.errors import quote, some, warn
from alma_lightning.files.cells import NO_VALUE, spellings, text
from alma_lightning.files.lineages import cut_after, rank_of
from alma_lightning.files.problems import rows_named
from alma_lightning.files.table import Table

UNNAMED = " sp."  # after a taxon: the class of its specimens that match no named one
_PREFIX = re.compile(r"^([a-z]{1,2}|D_\d+)__")
_PLACEHOLDER = re.compile(  # "Aus sp. 3" is none
    r"(?i)(unidentified|unclassified|uncultured|incertae sedis)\b.*|unknown( (family|genus|species))?|unassigned"
    r"|(.* )?(spp?\.?|unidentified|unclassified|incertae sedis|metagenome)"
)
_OF_MIDORI = re.compile(r"(kingdom|phylum|class|order|family|genus)_.+_\d+|.+ sp\._\d+")  # where NCBI has no such rank


class Taxa(NamedTuple):
    names: pd.DataFrame  # (rows, ranks) finest first, and NaN where a rank is empty
    spelled: list[dict[str, str]]  # for each rank, how the source spells each name
    written: list[dict[str, str]]  # and the lineage that it writes down to that name, if it writes any

    def classes(self) -> pd.Series:
        """Each row's finest taxon. One that stops at a coarser rank gets that taxon's unnamed class."""
        classes = self.names.iloc[:, 0]
        taken: set[str] = set()  # a phylum and its class can have one name
        for rank in self.names.columns[1:]:
            stops = self.names[rank].where(classes.isna())
            classes = classes.fillna(stops.mask(stops.isin(taken), stops + f" ({rank})") + UNNAMED)
            taken.update(stops.dropna().unique())
        return classes


def read_taxa(table: Table, lineages: pd.Series | None = None) -> Taxa:
    """`table` has a column for each rank, finest first. `lineages` are its rows', as they were written."""
    cells = table.cells
    spelled = pd.DataFrame({rank: text(column) for rank, column in cells.items()})
    which = spelled.groupby(list(spelled), sort=False).ngroup().to_numpy()
    names = pd.DataFrame({rank: _names(column, is_label=rank == cells.columns[0]) for rank, column in spelled.items()})
    firsts = ~spelled.duplicated()
    names, spelled = names[firsts].copy(), spelled[firsts]
    _join_binomials(names)
    stated = names.notna()
    _fill_gaps(names)
    _part_homonyms(names, table.source)
    as_spelled = [dict(zip(names[rank][named], spelled[rank][named], strict=True)) for rank, named in stated.items()]
    whole = [""] * len(names) if lineages is None else lineages[firsts.to_numpy()].fillna("")
    cuts = [list(cut_after(line, row[::-1]))[::-1] for line, row in zip(whole, spelled.to_numpy(), strict=True)]
    written = [
        {name: cut[place] for name, cut in zip(names[rank], cuts, strict=True) if cut[place]}
        for place, rank in enumerate(names)
    ]
    return Taxa(names.take(which).set_axis(cells.index), as_spelled, written)


def without_prefix(name: str) -> str:
    return _PREFIX.sub("", name).strip()


def _names(cells: pd.Series, is_label: bool) -> pd.Series:
    """The label's rare spellings are merged later, with a warning."""
    bare = {cell: without_prefix(cell) for cell in cells.unique()}
    named = {cell: name for cell, name in bare.items() if not _is_placeholder(name)}
    names = cells.map(named).astype("str")
    return names if is_label else names.map(spellings(names.dropna())).astype("str")


def _is_placeholder(name: str) -> bool:
    return name.lower() in NO_VALUE or bool(
        _PLACEHOLDER.fullmatch(name.replace("_", " ")) or _OF_MIDORI.fullmatch(name)
    )


def _join_binomials(names: pd.DataFrame) -> None:
    """An epithet belongs to its genus, and a binomial tells its genus."""
    columns = {rank_of(rank): rank for rank in names}
    if "scientificname" in columns and "species" not in columns:  # Darwin Core's is a coarser name if need be
        scientific = names[columns["scientificname"]]
        first_word = scientific.str.replace(r"(?s) [(A-Z].*", "", regex=True)  # less its author
        names[scientific.name] = scientific.mask(names.drop(columns=scientific.name).eq(first_word, axis=0).any(axis=1))
    if "genus" not in columns or names.columns[0] == columns["genus"]:
        return
    finer = columns.get("species", names.columns[0])
    species, genus = names[finer], names[columns["genus"]]
    first_word = species.str.replace(r"(?s)[\s_].*", "", regex=True)
    is_epithet = species.str.match("[a-z]") & genus.str.match("[^a-z]") & (first_word != genus.str.lower())
    names[finer] = species.mask(is_epithet & ("species" in columns), genus + " " + species)
    stated = genus.groupby(names[finer]).transform("first")
    names[columns["genus"]] = genus.fillna(first_word.where(first_word.isin(genus.dropna()) & stated.isna()))


def _fill_gaps(names: pd.DataFrame) -> None:
    """A rank that a row leaves empty is taken from the other rows, if they agree in every rank."""
    torn = {
        rank: names.iloc[:, place + 1 :].groupby(names[rank].fillna("")).transform("nunique").gt(1).any(axis=1)
        for place, rank in enumerate(names.columns[:-1])
    }
    for finer, coarser in sorted(combinations(names, 2), key=lambda pair: names.columns.get_loc(pair[1])):
        parents = (
            names[[finer, coarser]][~torn[finer].to_numpy()]
            .dropna()
            .drop_duplicates()
            .drop_duplicates(finer, keep=False)
        )
        names[coarser] = names[coarser].fillna(names[finer].map(dict(parents.to_numpy())).astype("str"))


def _part_homonyms(names: pd.DataFrame, source: str) -> None:
    """One name under two parents is two taxa. Each is called after the first taxon in which they differ."""
    for finer, coarser in combinations(names, 2):
        is_torn = names[coarser].notna() & (names.groupby(finer)[coarser].transform("nunique") > 1)
        if is_torn.any():
            first, *others = names[finer][is_torn].unique()
            parents = names[coarser][is_torn & (names[finer] == first)].drop_duplicates()
            where = " and ".join(f"{quote(parent)} in {rows_named([row])}" for row, parent in parents.head(3).items())
            also = f" The same goes for {some(others)}." if others else ""
            found = f"{source}: {finer} {quote(first)} has the {coarser} {where}, so it counts as several taxa."
            warn(f"{found}{also} If that is a slip, correct it.")
            names[finer] = names[finer].mask(is_torn, names[finer] + " (" + names[coarser] + ")")
