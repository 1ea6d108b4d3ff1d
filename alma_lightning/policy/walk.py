"""The one walk. Deciding, calibrating and testing all take it, so what is calibrated is what runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import NOTHING, Routes, limits_of, runner_up
from alma_lightning.policy.base import Advice, Policy
from alma_lightning.predictors.opinions import REST, Believe, place_of, places_for


class Reading(IntEnum):
    """What became of a row's request for a modality."""

    PRESENT = 0
    ABSENT = 1  # not measured yet: the case waits
    FAILED = 2  # cannot be had: the case goes on without it
    LATER = 3  # the walk should ask again, once the other rows have caught up


Read = Callable[[Tensor, Tensor], Tensor]  # rows, and the modality that each asks for -> each one's Reading


@dataclass
class Steps:
    """What each row bought at each step, and what was then believed of it."""

    modality: Tensor  # (steps, rows); NOTHING after the row has stopped
    spent: Tensor  # (steps, rows)
    offsets: Tensor  # (steps, rows)
    aleatoric: Tensor  # (steps, rows)
    epistemic: Tensor  # (steps, rows)
    probabilities: Tensor  # (steps, rows, places)
    scores: Tensor  # (steps, rows, places)
    shortlist: Tensor | None  # (steps, rows, places) among many classes, each place's class
    awaiting: Tensor  # (rows,) the modality that is still to be measured, or NOTHING
    failed: Tensor  # (rows, modalities) those that a row asked for and could not have
    widening: float  # the policy's

    @property
    def final(self) -> tuple[Tensor, Tensor]:
        """The index of each row's last step. A row that took none gets the blank first one."""
        taken = (self.modality != NOTHING).sum(0)
        return (taken - 1).clamp_min(0), torch.arange(len(taken))

    @property
    def bought(self) -> Tensor:
        """(rows, modalities)"""
        marks = torch.zeros(self.modality.shape[1], len(self.modality) + 1, dtype=torch.bool)
        return marks.scatter_(1, self.modality.T % (len(self.modality) + 1), True)[:, :-1]

    def routes(self, labels: Tensor, groups: Tensor) -> Routes:
        places = place_of(labels, self.shortlist)
        routes = Routes.of(labels, groups, self.modality, self.spent, self.offsets, self.scores, places)
        return replace(routes, widening=self.widening)


def walk(
    policy: Policy,
    count: int,
    classes: int,
    believe: Believe,
    thresholds: Tensor | None = None,
    read: Read | None = None,
    margins: Tensor | None = None,
    strata: Tensor | None = None,
) -> Steps:
    """Take `count` rows along their routes, each until its set holds one class.

    Without `thresholds` ([strata,] modalities, classes or 1), every row goes to the end of its route.
    Without `read`, every modality is present.
    After a failure, a row's offsets are lowered by the largest of its failed modalities' `margins` (modalities,).
    """
    steps = _blank_steps(policy, count, classes)
    bought, taken = torch.zeros_like(steps.failed), torch.zeros(count, dtype=torch.long)
    latest = torch.full((count, places_for(classes)), 1 / classes, dtype=torch.float64)
    heading = torch.full((count,), first_modality(policy, classes))
    row_strata = torch.zeros_like(taken) if strata is None else strata

    def wait(rows: Tensor) -> None:
        steps.awaiting[rows] = heading[rows]
        heading[rows] = NOTHING

    def go_without(rows: Tensor) -> None:
        steps.failed[rows, heading[rows]] = True
        look_ahead(rows)  # going on may now cost so much more that the case answers with what it has

    def buy(rows: Tensor) -> None:
        modality, here = heading[rows], (taken[rows], rows)
        bought[rows, modality] = True
        belief = believe(rows, bought[rows])
        steps.modality[here], steps.spent[here] = modality, policy.prices.total(bought[rows])
        steps.probabilities[here], steps.aleatoric[here], steps.epistemic[here] = belief[:3]
        if steps.shortlist is not None and belief.shortlist is not None:
            steps.shortlist[here] = belief.shortlist
        steps.scores[here], steps.offsets[here] = policy.scores(belief.probabilities), -math.inf
        latest[rows] = belief.probabilities
        taken[rows] += 1
        look_ahead(rows)

    def look_ahead(rows: Tensor) -> None:
        heading[rows], offset = _advice(policy, latest[rows], bought[rows], steps.failed[rows])
        if policy.closing > -math.inf:
            offset = offset.masked_fill(heading[rows] == NOTHING, policy.closing)
        if margins is not None:
            offset = offset - margins.where(steps.failed[rows], 0).amax(1)
        begun = taken[rows] > 0
        rows, offset = rows[begun], offset[begun]
        here = taken[rows] - 1, rows
        scores = steps.scores[here]
        if policy.floor > -math.inf:
            offset = policy.floored(offset, runner_up(scores), steps.spent[here])
        steps.offsets[here] = offset = offset.maximum(steps.offsets[here])
        if thresholds is not None:
            sets = scores + offset[:, None] <= limits_of(thresholds, row_strata[rows], steps.modality[here])
            heading[rows[sets.sum(1) == 1]] = NOTHING

    while len(rows := (heading != NOTHING).nonzero()[:, 0]):
        if read is None or not (readings := read(rows, heading[rows])).any():  # all are present
            buy(rows)
            continue
        for reading, act in ((Reading.ABSENT, wait), (Reading.FAILED, go_without), (Reading.PRESENT, buy)):
            if len(concerned := rows[readings == reading]):
                act(concerned)
    return steps


def first_modality(policy: Policy, classes: int) -> int:
    """What every case buys first."""
    nothing = torch.zeros(1, len(policy.prices), dtype=torch.bool)
    even = torch.full((1, places_for(classes)), 1 / classes, dtype=torch.float64)
    return int(_advice(policy, even, nothing, nothing).modality)


def _advice(policy: Policy, probabilities: Tensor, bought: Tensor, failed: Tensor) -> Advice:
    """Whatever the policy, a case reads all that is `given` before it answers or buys."""
    advice, due = policy.advise(probabilities, bought, failed), policy.prices.still_given(bought, failed)
    if due is None:
        return advice
    return Advice(advice.modality.where(due == NOTHING, due), advice.offset.masked_fill(due != NOTHING, -math.inf))


def _blank_steps(policy: Policy, count: int, classes: int) -> Steps:
    modalities = len(policy.prices)
    spent, offsets, aleatoric, epistemic = torch.zeros(4, modalities, count, dtype=torch.float64)
    probabilities, scores = torch.zeros(2, modalities, count, places_for(classes), dtype=torch.float64)
    shortlist = torch.full(scores.shape, REST) if places_for(classes) < classes else None
    modality, awaiting = torch.full((modalities, count), NOTHING), torch.full((count,), NOTHING)
    failed = torch.zeros(count, modalities, dtype=torch.bool)
    return Steps(
        modality,
        spent,
        offsets,
        aleatoric,
        epistemic,
        probabilities,
        scores,
        shortlist,
        awaiting,
        failed,
        policy.widening,
    )
