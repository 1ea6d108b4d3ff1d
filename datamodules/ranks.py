"""A table's columns of coarser labels, as a taxonomy."""

from itertools import islice, pairwise

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED
from alma_lightning.errors import quote
from alma_lightning.files.cells import NO_VALUE, spellings, text
from alma_lightning.files.problems import Problems, rows_named, source_of
from alma_lightning.taxonomy import UNNAMED, Taxonomy

_MOST_CONFLICTS_NAMED = 5


def without_unnamed(labels: pd.Series) -> pd.Series:
    """The label "Aus sp." names no species. "Aus sp. 3" does."""
    return labels.mask(text(labels).str.contains(r"(?i)\sspp?\.?$"))


def read_ranks(
    table: pd.DataFrame, label: str, ranks: list[str], classes: list[str], labels: Tensor, counted: np.ndarray
) -> tuple[Taxonomy, Tensor]:
    """The taxonomy, with an unnamed class for each taxon that some row stops at; and each such row's class (rows,).

    Only the `counted` rows (rows,) are read.
    """
    taxa = pd.DataFrame({rank: _names(table[rank]) for rank in ranks})
    taxa.insert(0, label, np.array([*classes, None], object)[labels.numpy()])
    known = taxa[counted]
    _require_one_parent(known, source_of(table))
    stop = known[known[label].isna()].dropna(how="all")
    rank_of = stop.notna().idxmax(axis=1) if len(stop) else pd.Series(dtype="str")
    unnamed = stop.bfill(axis=1).iloc[:, 0].astype("str") + UNNAMED
    lines = pd.DataFrame({label: classes})
    firsts = ~unnamed.duplicated()
    lowest = [{rank_of[row]: stop.loc[row, rank_of[row]]} for row in unnamed.index[firsts]]
    extra = pd.DataFrame(lowest, columns=taxa.columns)
    lines = pd.concat([lines, extra], ignore_index=True).reindex(columns=taxa.columns).astype(object)
    for place, coarser in enumerate(ranks, 1):  # a rank that a row leaves empty is taken from the other rows
        for finer in taxa.columns[:place]:
            parents = known.dropna(subset=[finer, coarser]).drop_duplicates(finer).set_index(finer)[coarser]
            if finer == label and coarser.casefold() == "genus":  # a binomial tells its genus
                first_words = pd.Series([name.split()[0] for name in classes], classes)
                parents = parents.combine_first(first_words[first_words.isin(known[coarser])])
            lines[coarser] = lines[coarser].where(lines[coarser].notna(), lines[finer].map(parents))
    coded = [pd.factorize(lines[rank]) for rank in taxa.columns]
    names = [[*classes, *unnamed[firsts]], *(list(each) for _, each in coded[1:])]
    lineage = torch.tensor(np.stack([codes for codes, _ in coded], 1))
    coarse = unnamed.map({name: place for place, name in enumerate(names[0])}).reindex(table.index).fillna(UNLABELLED)
    return Taxonomy(list(taxa.columns), names, lineage), torch.tensor(coarse.to_numpy(np.int64))


def _names(column: pd.Series) -> pd.Series:
    names = text(column)
    filled = names[~names.str.lower().isin(NO_VALUE)]
    return names.map(spellings(filled)).astype(object)


def _require_one_parent(taxa: pd.DataFrame, source: str) -> None:
    with Problems() as problems:
        for finer, coarser in pairwise(taxa.columns):
            pairs = taxa[[finer, coarser]].dropna()
            torn = pairs[pairs.groupby(finer)[coarser].transform("nunique") > 1]
            for name, own in islice(torn.groupby(finer, sort=False), _MOST_CONFLICTS_NAMED):
                where = (f"{quote(parent)} in {rows_named(rows.index, 3)}" for parent, rows in own.groupby(coarser))
                problems.add(f"{source}: {finer} {quote(name)} has the {coarser} {' and '.join(where)}. Keep one.")
