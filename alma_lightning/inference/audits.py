"""Which answers are checked, and what the checks do to the thresholds."""

from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.beliefs import MOST_CLASSES_IN_FULL
from alma_lightning.cases import UNLABELLED
from alma_lightning.conformal import tracking
from alma_lightning.guarantees import Guarantee
from alma_lightning.inference.familiarity import UNFAMILIAR

USUAL_AUDIT, USUAL_DEADLINE = 0.05, 500
TIMES_IF_UNFAMILIAR = 4
REFERRED = 0  # in place of an answer


def chances(audit: float, unfamiliar: Tensor) -> Tensor:
    """(cases,) Rounded, so that a table holds the very number."""
    chance = torch.where(unfamiliar > UNFAMILIAR, TIMES_IF_UNFAMILIAR, 1).double() * audit
    return chance.clamp_max(1).round(decimals=6)


def are_drawn(secret: int, ids: pd.Series, chance: Tensor) -> Tensor:
    """(cases,) A keyed hash of the id is its lot, which nobody can foresee without the secret."""
    lots = seeds.keys_of(ids, secret).view(np.uint64) / 2**64
    return torch.from_numpy(lots) < chance


def places_of(keys: Tensor, among: Tensor) -> Tensor:
    return torch.from_numpy(pd.Index(among.numpy()).get_indexer(keys.numpy()))


class Track(NamedTuple):
    """The later cases that `update` was given, in that order. Each tensor is (cases,)."""

    keys: Tensor  # of the ids
    answers: Tensor  # the key of the name that was first given, or REFERRED
    chances: Tensor  # of an answer that was drawn; 1 for a referral; 0 for any other case
    outcomes: Tensor  # the class, or UNLABELLED
    wrong: Tensor  # is the outcome known, and another than the answer?
    settled: Tensor  # is the outcome the model's own?
    deadline: int = USUAL_DEADLINE  # later cases, after which an audit counts as wrong until it returns

    @classmethod
    def blank(cls, keys: Tensor) -> Self:
        count = len(keys)
        nobody = torch.zeros(count, dtype=torch.bool)
        return cls(keys, keys * 0, nobody.double(), torch.full([count], UNLABELLED), nobody, nobody.clone())

    def with_cases(self, keys: Tensor) -> Self:
        """A copy, with those of these that it lacks."""
        new = self.blank(keys[~torch.isin(keys, self.keys)])
        parts: list[Any] = [*map(torch.cat, zip(self[:-1], new[:-1], strict=True)), self.deadline]
        return type(self)(*parts)

    def places(self, keys: Tensor) -> Tensor:
        return places_of(keys, self.keys)

    def forget(self, keys: Tensor) -> None:
        """The outcomes of these cases."""
        forgotten = torch.isin(self.keys, keys)
        self.outcomes[forgotten], self.wrong[forgotten], self.settled[forgotten] = UNLABELLED, False, False

    @property
    def audits(self) -> Tensor:
        return (self.chances > 0) & (self.answers != REFERRED)

    @property
    def pending(self) -> Tensor:
        return self.audits & (self.outcomes == UNLABELLED)

    @property
    def overdue(self) -> Tensor:
        return self.pending & (torch.arange(len(self.keys)) < len(self.keys) - self.deadline)

    def shifts(self, guarantee: Guarantee) -> Tensor:
        """What the audits add to each class's threshold (classes,)."""
        terms, audit = guarantee.terms, guarantee.terms.audit or 0
        loosest = max(map(terms.alpha_of, terms.classes))

        def shift(wrong: Tensor, counted: Tensor, alpha: float) -> float:
            return tracking.shift(tracking.excess(wrong, self.chances * counted, alpha), audit)

        # Wrong answers may be the slow ones to come back, so nothing is eased unless all that are out may be wrong.
        of_all = tracking.beyond_chance(shift(self.wrong | self.overdue, ~self.pending | self.overdue, loosest))
        at_worst = shift(self.wrong | self.pending, torch.ones_like(self.wrong), loosest)
        shifts = torch.full([len(terms.classes)], max(of_all, min(at_worst, 0)), dtype=torch.float64)
        for part in guarantee.stated_parts() if guarantee.by_class else ():  # a class has too few audits to wait
            part_shift = shift(self.wrong, torch.isin(self.outcomes, torch.tensor(part.classes)), part.alpha)
            shifts[part.classes] = shifts[part.classes].clamp_min(part_shift)
        return shifts.clamp_min(0) if guarantee.certifies_answers else shifts  # no certificate covers a lower one


def following(track: Track, guarantee: Guarantee, thresholds: Tensor, least_confidence: float) -> Tensor:
    """Move the thresholds (..., classes or 1). Under the `least_confidence` of any answer, a rise would be idle."""
    shifts = track.shifts(guarantee)
    if (shifts == shifts[0]).all() or len(shifts) > MOST_CLASSES_IN_FULL:
        shifts = shifts.amax(0, keepdim=True)
    return shifts + thresholds.clamp_min(least_confidence).where(shifts > 0, thresholds)
