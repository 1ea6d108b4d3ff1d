"""The coarser labels above the classes."""

from typing import NamedTuple

import torch
from torch import Tensor

NO_TAXON = -1
UNNAMED = " sp."  # after a taxon: the class of its specimens that match no named one


class Taxonomy(NamedTuple):
    ranks: list[str]  # the label's column, then the coarser ones
    names: list[list[str]]  # of each rank's taxa. The first rank's are the classes
    lineage: Tensor  # (classes, ranks) each class's taxa. An unnamed class has none in the first rank

    def of_classes(self, classes: Tensor) -> Tensor:
        """(..., ranks) A class of -1 stands for all classes, and has the taxa that all share."""
        shared = self.lineage[0].where((self.lineage == self.lineage[0]).all(0), NO_TAXON)
        return torch.cat([self.lineage, shared[None]])[classes]

    def among(self, classes: list[str]) -> "Taxonomy":
        """For the classes of a model. One that this taxonomy lacks has no taxa."""
        places = {name: place for place, name in enumerate(self.names[0])}
        padded = torch.cat([self.lineage, torch.full_like(self.lineage[:1], NO_TAXON)])
        lineage = padded[[places.get(name, -1) for name in classes]]
        lineage[:, 0] = torch.tensor([NO_TAXON if name.endswith(UNNAMED) else k for k, name in enumerate(classes)])
        return Taxonomy(self.ranks, [classes, *self.names[1:]], lineage)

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
