"""What is believed of some cases, in a form that stays small among thousands of classes.

Probabilities are over *places*. A place is a class, unless the belief has a shortlist: then the likeliest classes have
a place each, and the last place stands for each of the others.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

MOST_CLASSES_IN_FULL = 1000
SHORTLIST = 100  # beyond that, the classes that are named
REST = -1  # in a shortlist: each class that is not named


class _Figures(NamedTuple):
    probabilities: Tensor  # (..., places) in float64
    aleatoric: Tensor  # (...)
    epistemic: Tensor  # (...)


class Belief(_Figures):
    """It unpacks into its three figures, as an estimator's users expect, and carries its shortlist beside them."""

    shortlist: Tensor | None = None  # (..., places) each place's class, likeliest first

    @classmethod
    def blank(cls, shape: list[int], classes: int, shortlisted: bool = False) -> Self:
        places = places_for(classes) if shortlisted else classes
        belief = cls(*(torch.zeros(size, dtype=torch.float64) for size in ([*shape, places], shape, shape)))
        return belief.over(torch.full([*shape, places], REST) if places < classes else None)

    def over(self, shortlist: Tensor | None) -> Self:
        self.shortlist = shortlist
        return self

    def shortlisted(self) -> "Belief":
        """Among many classes, those that are not named share what is left evenly, so a set holds all or none."""
        classes = self.probabilities.shape[1]
        if classes <= MOST_CLASSES_IN_FULL:
            return self
        named, shortlist = self.probabilities.topk(SHORTLIST)
        rest = ((1 - named.sum(1, keepdim=True)) / (classes - SHORTLIST)).clamp_min(0).minimum(named[:, -1:])
        return self._replace(probabilities=torch.cat([named, rest], 1)).over(pad(shortlist, (0, 1), value=REST))

    def in_full(self, classes: int) -> Tensor:
        """Each class's probability (cases, classes)."""
        if self.shortlist is None:
            return self.probabilities
        rest = self.probabilities[:, -1:].repeat(1, classes + 1)
        return rest.scatter_(1, self.shortlist.where(self.shortlist != REST, classes), self.probabilities)[:, :classes]

    @property
    def likeliest(self) -> Tensor:
        """Each case's likeliest class (cases,)."""
        return self.classes_at(self.probabilities.argmax(1, keepdim=True))[:, 0]

    def classes_at(self, places: Tensor) -> Tensor:
        """The classes at some places (cases, any) of each case."""
        return places if self.shortlist is None else self.shortlist.gather(1, places)

    def place_of(self, labels: Tensor) -> Tensor:
        """Where each case's class (cases,) stands among its places. The result has the shape of `aleatoric`."""
        if self.shortlist is None:
            return labels.expand_as(self.aleatoric)
        found = self.shortlist == labels[:, None]
        return found.byte().argmax(-1).where(found.any(-1), self.shortlist.shape[-1] - 1)

    def probability_of(self, labels: Tensor) -> Tensor:
        return self.probabilities.gather(1, self.place_of(labels)[:, None])[:, 0]

    def take(self, index: Any) -> "Belief":
        return Belief(*(part[index] for part in self)).over(None if self.shortlist is None else self.shortlist[index])

    def put(self, index: Any, belief: "Belief") -> None:
        for whole, part in zip((*self, self.shortlist), (*belief, belief.shortlist), strict=True):
            if whole is not None and part is not None:
                whole[index] = part


Believe = Callable[[Tensor, Tensor], Belief]  # from rows, and what each of them has bought (rows, modalities)


def places_for(classes: int) -> int:
    return classes if classes <= MOST_CLASSES_IN_FULL else SHORTLIST + 1


def set_sizes(sets: Tensor, classes: int) -> Tensor:
    """The number of classes (cases,) in each set (cases, places)."""
    return sets.sum(1) if classes <= MOST_CLASSES_IN_FULL else sets.sum(1).masked_fill(sets[:, -1], classes)
