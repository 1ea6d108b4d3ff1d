"""Under `rank`, the classes of one taxon count as one answer.

Each class gets the score of its whole taxon, and one class stands for the leading taxon. So a set of one class is a set
within one taxon, and every guarantee and every policy serves as it is.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from alma_lightning.beliefs import Belief

_NEVER = 1e9  # a score that no threshold reaches. Infinity would not add to an offset of minus infinity


def scored_by_taxon(belief: Belief, kin: Tensor, score: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The scores (rows, places), and the place (rows,) that stands for the leading taxon."""
    heads = _heads(belief, kin)
    places = torch.arange(heads.shape[1])
    of_heads = score(torch.zeros_like(belief.probabilities).scatter_add_(1, heads, belief.probabilities))
    leader = of_heads.masked_fill(heads != places, _NEVER).argmin(1, keepdim=True)
    return of_heads.gather(1, heads).masked_fill((heads == leader) & (places != leader), _NEVER), leader[:, 0]


def with_kin(sets: Tensor, belief: Belief, kin: Tensor) -> Tensor:
    """The sets (rows, places), with every class of each taxon that they touch."""
    heads = _heads(belief, kin)
    return torch.zeros_like(heads).scatter_add_(1, heads, sets.long()).gather(1, heads) > 0


def _heads(belief: Belief, kin: Tensor) -> Tensor:
    """For each place (rows, places), that of the likeliest class of its taxon."""
    taxa = kin[belief.classes_at(torch.arange(belief.probabilities.shape[1]).expand_as(belief.probabilities))]
    by_chance = belief.probabilities.argsort(dim=1, descending=True, stable=True)
    in_order, by_taxon = taxa.gather(1, by_chance).sort(dim=1, stable=True)
    return by_chance.gather(1, by_taxon).gather(1, torch.searchsorted(in_order, taxa))
