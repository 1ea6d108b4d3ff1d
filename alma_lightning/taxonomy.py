"""The coarser labels above the classes."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.beliefs import REST, Belief
from alma_lightning.files.taxa import UNNAMED, Taxa

NO_TAXON = -1


class Taxonomy(NamedTuple):
    ranks: list[str]  # the label's column, then the coarser ones
    names: list[list[str]]  # of each rank's taxa. The first rank's are the classes
    lineage: Tensor  # (classes, ranks) each class's taxa. An unnamed class has none in the first rank
    spelled: list[list[str]]  # the names as the reference spells them
    written: list[list[str]] | None = None  # the lineage down to each, where the reference writes one

    @classmethod
    def of(cls, classes: list[str], taxa: Taxa, places: np.ndarray) -> "Taxonomy":
        """Each class has the lineage of its first row. `places` (rows,) are the rows' classes, or -1."""
        lines = taxa.names.set_axis(places)[~pd.Index(places).duplicated()].reindex(range(len(classes)))
        codes, coarser = zip(*(pd.factorize(lines[rank]) for rank in lines), strict=True)
        names = [classes, *map(list, coarser[1:])]
        lineage = torch.tensor(np.stack(codes, 1))
        lineage[:, 0] = _of_the_first_rank(classes)
        as_read = [list(lines.iloc[:, 0].fillna(pd.Series(classes))), *names[1:]]
        spelled = [
            [known.get(name, name) for name in level] for level, known in zip(as_read, taxa.spelled, strict=True)
        ]
        written = [[known.get(name, "") for name in level] for level, known in zip(as_read, taxa.written, strict=True)]
        return cls(list(lines), names, lineage, spelled, written if any(taxa.written) else None)

    def as_cells(self) -> pd.DataFrame:
        """A row for each class, as a table would have it."""
        of_ranks = zip(self.ranks, self.spelled, self.lineage.T.numpy(), strict=True)
        cells = {rank: np.array([*names, ""], object)[taxa] for rank, names, taxa in of_ranks}
        return pd.DataFrame(cells, ["the model"] * len(self.lineage), dtype="str")

    def lineages(self) -> list[str]:
        """Each class's, as the reference writes it, or empty."""
        if not self.written:
            return [""] * len(self.lineage)
        ranks, taxa = lowest_of(self.lineage, self.lineage != NO_TAXON)
        return [self.written[rank][taxon] for rank, taxon in zip(ranks.tolist(), taxa.tolist(), strict=True)]

    def of_classes(self, classes: Tensor) -> Tensor:
        """(..., ranks) A class of -1 stands for all classes, and has the taxa that all share."""
        shared = self.lineage[0].where((self.lineage == self.lineage[0]).all(0), NO_TAXON)
        return torch.cat([self.lineage, shared[None]])[classes]

    def among(self, classes: list[str], places: np.ndarray) -> "Taxonomy":
        """For a model's classes, among which its own have these `places`. One that it lacks has no taxa."""
        old_places = np.full(len(classes) + 1, -1)
        old_places[places] = np.arange(len(places))
        lineage = torch.cat([self.lineage, torch.full_like(self.lineage[:1], NO_TAXON)])[old_places[:-1]]
        lineage[:, 0] = _of_the_first_rank(classes)

        def renumbered(words: list[list[str]], lacking: list[str]) -> list[list[str]]:
            firsts = [
                words[0][place] if place >= 0 else other for other, place in zip(lacking, old_places, strict=False)
            ]
            return [firsts, *words[1:]]

        written = self.written and renumbered(self.written, [""] * len(classes))
        return Taxonomy(self.ranks, [classes, *self.names[1:]], lineage, renumbered(self.spelled, classes), written)

    def support(self, belief: Belief, taxa: Tensor) -> Tensor:
        """The probability (rows, ranks) of each of these taxa: that of all its classes."""
        support = torch.zeros(taxa.shape, dtype=torch.float64)
        for rank, (of_classes, row_taxa) in enumerate(zip(self.lineage.T, taxa.T, strict=True)):
            if belief.shortlist is None:
                within = of_classes == row_taxa[:, None]
            else:
                within = (of_classes[belief.shortlist] == row_taxa[:, None]) & (belief.shortlist != REST)
                sizes = (of_classes + 1).bincount()[row_taxa.clamp_min(0) + 1] if self.names[rank] else 0
                support[:, rank] = (sizes - within.sum(1)) * belief.probabilities[:, -1]
            support[:, rank] += (belief.probabilities * within).sum(1)
        return support.clamp(0, 1)

    def lowest(self, sets: Tensor, shortlist: Tensor | None) -> tuple[Tensor, Tensor]:
        """The rank and the taxon (rows,) that hold each whole set (rows, places); -1 where none does."""
        classes = torch.arange(sets.shape[1]).expand_as(sets) if shortlist is None else shortlist
        first = self.of_classes(classes.gather(1, sets.byte().argmax(1, keepdim=True))[:, 0])  # (rows, ranks)
        rows, places = sets.nonzero().T
        strays = (self.of_classes(classes[rows, places]) != first[rows]).long()
        return lowest_of(first, (torch.zeros_like(first).index_add_(0, rows, strays) == 0) & (first != NO_TAXON))


def lowest_of(taxa: Tensor, allowed: Tensor) -> tuple[Tensor, Tensor]:
    """The first rank that is allowed (rows, ranks), and its taxon."""
    rank, found = allowed.byte().argmax(1), allowed.any(1)
    return rank.where(found, -1), taxa.gather(1, rank[:, None])[:, 0].where(found, NO_TAXON)


def _of_the_first_rank(classes: list[str]) -> Tensor:
    return torch.tensor([NO_TAXON if name.endswith(UNNAMED) else place for place, name in enumerate(classes)])
