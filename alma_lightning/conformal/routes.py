"""The steps that cases take, and where along them they stop.

A case's route is the steps that it would take if no set ever held a single class. Routes do not depend on the
thresholds, which only say where along its route a case stops. That is what lets one score stand for a row.
A class is in a step's set while its score, plus the step's offset, is at most the threshold.
"""

import math
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from alma_lightning.beliefs import Belief
from alma_lightning.conformal.scores import group_weights

NOTHING = -1  # in place of a modality
_ALL = slice(None)
_BY_ROW = ("labels", "groups", "strata", "purchases", "bought", "failed", "awaiting", "awaited", "requests")
_BY_STEP = ("stage", "spent", "offsets", "runner_up", "scores", "set_aside", "leader")


@dataclass
class Outcome:
    """How each case ends. Every field has the rows in its first dimension."""

    step: Tensor
    stage: Tensor  # the modality last bought
    cost: Tensor
    sets: Tensor  # (rows, places)
    answered: Tensor  # with one class
    covered: Tensor  # the set holds the label

    @property
    def wrong(self) -> Tensor:
        return self.answered & ~self.covered

    def take(self, rows: Tensor | slice) -> Self:
        return type(self)(**{name: part[rows] for name, part in vars(self).items()})


@dataclass
class Routes:
    """A step is one request, of one modality or of several. Past a route's end, its scores are minus infinity."""

    labels: Tensor  # (rows,)
    groups: Tensor  # (rows,)
    strata: Tensor  # (rows,)
    purchases: Tensor  # (rows, modalities) in their order, and then NOTHING
    bought: Tensor  # (rows, modalities)
    failed: Tensor  # (rows, modalities) those that a row asked for and could not have
    awaiting: Tensor  # (rows,) the modality that is still to be measured, or NOTHING
    awaited: Tensor  # (rows, modalities) that one and, where requests are limited, the rest that its request lacks
    requests: Tensor  # (rows,) how often each has asked for what is not `given`
    stage: Tensor  # (steps, rows) the modality last bought; NOTHING past the route's end
    spent: Tensor  # (steps, rows) up to and with that step
    offsets: Tensor  # (steps, rows)
    runner_up: Tensor  # (steps, rows) the second lowest score
    scores: Tensor  # (steps, rows, places)
    set_aside: Tensor  # (steps, rows) a case that stops here is novel, and gets no answer
    leader: Tensor  # (steps, rows) under `rank`, the place that stands for the leading taxon
    kin: Tensor | None  # (classes + 1,) under `rank`, each class's taxon
    beliefs: Belief  # (steps, rows)
    full_price: float  # of buying everything

    def take(self, rows: Tensor | slice, steps: slice = slice(None)) -> "Routes":
        by_row = {name: getattr(self, name)[rows] for name in _BY_ROW}
        by_step = {name: getattr(self, name)[steps, rows] for name in _BY_STEP}
        return replace(self, **by_row, **by_step, beliefs=self.beliefs.take((steps, rows)))

    def with_offsets(self, offsets: Tensor) -> Self:
        """Offsets change no route, so the rows need not walk again, and what else is cached stays true."""
        routes = copy(self)
        routes.offsets = offsets
        for name in ("shifted_scores", "rivals_of_doubtful_rows"):
            vars(routes).pop(name, None)
        return routes

    @cached_property
    def weights(self) -> Tensor:
        """One over the size of each row's group (rows,)."""
        return group_weights(self.groups)

    @cached_property
    def weights_in_class(self) -> Tensor:
        """As `weights`, among the rows of each row's class."""
        return self.weights_within(self.labels)

    def weights_within(self, parts: Tensor) -> Tensor:
        """As `weights`, among the rows of each row's part (rows,)."""
        if (self.weights == 1).all():
            return self.weights
        return group_weights(self.groups.unique(return_inverse=True)[1] + len(self.groups) * parts)

    @cached_property
    def label_place(self) -> Tensor:
        places = self.beliefs.place_of(self.labels).clamp_min(0)  # a row may have no label
        if self.kin is None:
            return places
        shortlist = self.beliefs.shortlist
        leading = self.leader if shortlist is None else shortlist.gather(2, self.leader[..., None])[..., 0]
        return self.leader.where(self.kin[leading] == self.kin[self.labels], places)

    @cached_property
    def label_score(self) -> Tensor:
        return self.scores.gather(2, self.label_place[..., None])[..., 0]

    @cached_property
    def shifted_scores(self) -> Tensor:
        """With their offsets. A search holds them against many thresholds."""
        return self.scores + self.offsets[..., None]

    @cached_property
    def rivals_of_doubtful_rows(self) -> tuple[Tensor, np.ndarray]:
        """The rows that some threshold would miss, and their shifted scores (classes, steps, those rows).

        A row's own class scores infinity, so the row stops with the right answer where all are above the thresholds.
        """
        rows = ((self.label_score + self.offsets) > -math.inf).any(0).nonzero()[:, 0]
        rivals = self.shifted_scores[:, rows].scatter_(2, self.label_place[:, rows, None], math.inf)
        return rows, rivals.permute(2, 0, 1).contiguous().numpy()

    @cached_property
    def is_last(self) -> Tensor:
        """Where each route ends (steps, rows)."""
        return torch.arange(len(self.stage))[:, None] == (self.stage != NOTHING).sum(0) - 1

    @property
    def confidence(self) -> Tensor:
        """A step (steps, rows) answers under any threshold below this."""
        return self.runner_up + self.offsets

    @property
    def confidence_before(self) -> Tensor:
        """Under any threshold below this (steps, rows), an earlier step has answered."""
        best = self.confidence.cummax(0).values.roll(1, 0)
        best[0] = -math.inf
        return best

    def bought_up_to(self, modality: int) -> Tensor:
        """What each row has (rows, modalities) once it has bought this one."""
        is_no_later = (self.purchases == modality).flip(1).cumsum(1).flip(1) > 0
        return torch.zeros_like(self.bought).scatter_(1, self.purchases.where(is_no_later, modality), True)

    def beliefs_at(self, end: Outcome) -> Belief:
        return self.beliefs.take((end.step, torch.arange(len(end.step))))

    def limits(self, thresholds: Tensor, steps: Any, rows: Any) -> Tensor:
        """Pick these steps' own from the `thresholds` ([strata,] modalities, classes or 1)."""
        stage = self.stage[steps, rows]
        if thresholds.ndim == 3:
            return thresholds[self.strata[rows], stage]
        return thresholds[0] if thresholds.shape[1] > 1 and (thresholds == thresholds[0]).all() else thresholds[stage]

    def sets(self, thresholds: Tensor, steps: Any, rows: Any, widening: Tensor | None = None) -> Tensor:
        if steps is _ALL and rows is _ALL:
            shifted = self.shifted_scores
        else:
            shifted = self.scores[steps, rows] + self.offsets[steps, rows][..., None]
        shifted = shifted if widening is None else shifted - widening
        return torch.from_numpy(shifted.numpy() <= self.limits(thresholds, steps, rows).numpy())  # quicker than torch

    def stops(self, thresholds: Tensor, steps: Any = _ALL, rows: Any = _ALL) -> Tensor:
        """The stopping rule: a case stops as soon as its set holds one class."""
        if thresholds.shape[-1] > 1:
            return _has_one(self.sets(thresholds, steps, rows))
        # The likeliest class is in every set, so under one threshold the runner-up alone decides.
        return self.runner_up[steps, rows] + self.offsets[steps, rows] > self.limits(thresholds, steps, rows)[..., 0]

    def outcome(self, thresholds: Tensor, widening: float = 0) -> Outcome:
        """`widening` is taken off the scores of a case that ends without an answer, and waits for nothing."""
        all_sets = self.sets(thresholds, _ALL, _ALL) if thresholds.shape[-1] > 1 else None  # its stops need them
        stops = self.stops(thresholds) if all_sets is None else _has_one(all_sets)
        here = step, rows = (stops | self.is_last).byte().argmax(0), torch.arange(len(self.labels))
        stage = self.stage[here]
        if all_sets is not None and not widening:
            sets = all_sets[here]
        else:
            row_widening = torch.full_like(self.spent[0], widening).masked_fill(stops[here] | (self.awaiting >= 0), 0)
            sets = self.sets(thresholds, step, rows, row_widening[:, None])
        # A case that has asked for nothing may be of any class. One that has had nothing of what it asked has no set.
        sets[((stage == NOTHING) & ((self.awaiting != NOTHING) | self.failed.any(1))).nonzero()[:, 0]] = False
        return Outcome(step, stage, self.spent[here], sets, _has_one(sets), sets[rows, self.label_place[here]])


def _has_one(sets: Tensor) -> Tensor:
    """Counted in two bytes, which is several times quicker than in eight. A set has at most 1,000 places."""
    return torch.as_tensor(sets.numpy().view(np.uint8).sum(-1, dtype=np.uint16) == 1)


def cascade_scores(routes: Routes, widening: float = 0) -> Tensor:
    """For each row, the largest threshold under which the cascade would still miss its label."""
    left_out_below = routes.label_score + routes.offsets
    # A step answers only under thresholds below its confidence. The last one ends the case under any, with a set.
    wrong_below = left_out_below.minimum(routes.confidence)
    missed_below = torch.where(routes.is_last, wrong_below.maximum(left_out_below - widening), wrong_below)
    never_reached = missed_below <= routes.confidence_before
    return missed_below.masked_fill(never_reached, -math.inf).amax(0)
