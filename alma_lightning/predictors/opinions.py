"""What a predictor believes, in a form that stays small among thousands of classes."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from alma_lightning.estimators.plain import Belief

MOST_CLASSES_IN_FULL = 1000
SHORTLIST = 100  # beyond that, the classes that are named
REST = -1  # in a shortlist: each class that is not named


class Opinion(NamedTuple):
    """A belief over places. Without a shortlist, a place is a class."""

    probabilities: Tensor  # (rows, places)
    aleatoric: Tensor  # (rows,)
    epistemic: Tensor  # (rows,)
    shortlist: Tensor | None = None  # (rows, places) each place's class, likeliest first. The last is REST

    @classmethod
    def blank(cls, rows: int, classes: int) -> Self:
        shortlist = torch.full((rows, places_for(classes)), REST) if classes > MOST_CLASSES_IN_FULL else None
        return cls(*Belief.blank(rows, places_for(classes)), shortlist)

    @classmethod
    def of(cls, belief: Belief) -> Self:
        """The classes that are not named share what is left evenly, so a set holds all of them or none."""
        classes = belief.probabilities.shape[1]
        if classes <= MOST_CLASSES_IN_FULL:
            return cls(*belief)
        named, shortlist = belief.probabilities.topk(SHORTLIST)
        rest = ((1 - named.sum(1, keepdim=True)) / (classes - SHORTLIST)).clamp_min(0).minimum(named[:, -1:])
        return cls(torch.cat([named, rest], 1), belief.aleatoric, belief.epistemic, pad(shortlist, (0, 1), value=REST))

    @property
    def likeliest(self) -> Tensor:
        """(rows,)"""
        return self.probabilities.argmax(1) if self.shortlist is None else self.shortlist[:, 0]

    def take(self, rows: Tensor) -> "Opinion":
        shortlist = None if self.shortlist is None else self.shortlist[rows]
        return Opinion(self.probabilities[rows], self.aleatoric[rows], self.epistemic[rows], shortlist)

    def put(self, rows: Tensor | slice, opinion: "Opinion") -> None:
        for whole, part in zip(self, opinion, strict=True):
            if whole is not None and part is not None:
                whole[rows] = part


Believe = Callable[[Tensor, Tensor], Opinion]  # rows, and what they have bought (rows, modalities)


def places_for(classes: int) -> int:
    return classes if classes <= MOST_CLASSES_IN_FULL else SHORTLIST + 1


def place_of(labels: Tensor, shortlist: Tensor | None) -> Tensor:
    """Where each row's class (rows,) stands in its shortlist (..., rows, places)."""
    if shortlist is None:
        return labels
    found = shortlist == labels[:, None]
    return found.byte().argmax(-1).where(found.any(-1), shortlist.shape[-1] - 1)


def classes_at(places: Tensor, shortlist: Tensor | None) -> Tensor:
    """The classes at some places (rows, any) of each row."""
    return places if shortlist is None else shortlist.gather(1, places)


def set_sizes(sets: Tensor, classes: int) -> Tensor:
    """(rows,) of sets (rows, places)."""
    return sets.sum(1) if classes <= MOST_CLASSES_IN_FULL else sets.sum(1).masked_fill(sets[:, -1], classes)
