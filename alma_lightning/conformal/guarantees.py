"""Thresholds that keep a promise about a whole cascade.

A case's route is the steps that it would take if no set ever held a single class. Routes do not depend on the
thresholds, which only say where along its route a case stops. That is what lets one score stand for a row.
A class is in a step's set while its score, plus the step's offset, is at most the threshold.
"""

import math
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from alma_lightning.conformal.scores import aps, group_weights, lac, rows_needed, threshold

Guarantee = Literal["cascade", "classwise", "answers", "stage", "none"]

NOTHING = -1  # in place of a modality
_HIGHEST_SCORE = 15  # makes a probability of 0 finite, tied with all that rounding cannot tell from it
_CANDIDATE_THRESHOLDS = 100


def class_scores(probabilities: Tensor, guarantee: Guarantee) -> Tensor:
    """The guarantee's score as -log(1 - score): the same order, on a scale where steps differ by an offset."""
    scores = (lac if guarantee == "classwise" else aps)(probabilities)
    # The likeliest class scores minus infinity, so that it is in the set whatever the offset.
    return (-(-scores).log1p()).clamp_max(_HIGHEST_SCORE).masked_fill(scores == 0, -math.inf)


def runner_up(scores: Tensor) -> Tensor:
    """The second lowest score of the last dimension. Under any lower threshold, the set holds one class."""
    return scores.topk(2, largest=False).values[..., 1]


def limits_of(thresholds: Tensor, strata: Tensor, modality: Tensor) -> Tensor:
    """Each row's, by the modality last bought. `thresholds` is ([strata,] modalities, classes or 1)."""
    return thresholds[modality] if thresholds.ndim == 2 else thresholds[strata, modality]


def final_sets(scores: Tensor, offsets: Tensor, limits: Tensor, widening: Tensor | float) -> Tensor:
    """The sets (rows, classes) that cases end with. One that is no answer is widened."""
    shifted = scores + offsets[:, None]
    sets = shifted <= limits
    return sets.where(sets.sum(1, keepdim=True) == 1, shifted - widening <= limits)


@dataclass
class Routes:
    """Labelled rows, scored at every step of their routes. Past a route's end, scores are minus infinity."""

    labels: Tensor  # (rows,)
    weights: Tensor  # (rows,) one over the size of the row's group
    weights_in_class: Tensor  # (rows,) the same, among the rows of its class
    modality: Tensor  # (steps, rows) what each step buys; NOTHING past the route's end
    spent: Tensor  # (steps, rows) up to and with that step
    offsets: Tensor  # (steps, rows)
    scores: Tensor  # (steps, rows, classes)
    label_score: Tensor  # (steps, rows)
    runner_up: Tensor  # (steps, rows)
    label_place: Tensor  # (steps, rows) the label's column in `scores`
    strata: Tensor  # (rows,)
    widening: float = 0  # taken off the scores of a case that ends without an answer

    @classmethod
    def of(
        cls,
        labels: Tensor,
        groups: Tensor,
        modality: Tensor,
        spent: Tensor,
        offsets: Tensor,
        scores: Tensor,
        label_place: Tensor | None = None,
    ) -> Self:
        scores = scores.masked_fill(modality[..., None] == NOTHING, -math.inf)
        label_place = (labels if label_place is None else label_place).expand_as(modality)
        label_score = scores.gather(2, label_place[..., None])[..., 0]
        group_and_class = groups.unique(return_inverse=True)[1] + len(groups) * labels
        weights = group_weights(groups), group_weights(group_and_class)
        scored = scores, label_score, runner_up(scores), label_place
        return cls(labels, *weights, modality, spent, offsets, *scored, torch.zeros_like(labels))

    @property
    def visited(self) -> Tensor:
        """(steps, rows)"""
        return self.modality != NOTHING

    @property
    def last(self) -> Tensor:
        """Where each route ends (steps, rows)."""
        return torch.arange(len(self.modality))[:, None] == self.visited.sum(0) - 1

    @property
    def confidence(self) -> Tensor:
        """(steps, rows) A step answers under any threshold below this."""
        return self.runner_up + self.offsets

    def stop(self, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        """The step (rows,) at which each row stops, and its set (rows, classes)."""
        limits = limits_of(thresholds, self.strata, self.modality)  # (steps, rows, classes or 1)
        if limits.shape[2] == 1:
            answers = self.confidence > limits[..., 0]
        else:
            answers = (self.scores + self.offsets[..., None] <= limits).sum(2) == 1
        step = (answers | self.last).byte().argmax(0)
        there = step, torch.arange(len(step))
        return step, final_sets(self.scores[there], self.offsets[there], limits[there], self.widening)


def cascade_scores(routes: Routes) -> Tensor:
    """For each row, the largest threshold under which the cascade would still miss its label."""
    confidence = routes.confidence
    left_out_below = routes.label_score + routes.offsets
    # A step answers only under thresholds below its confidence. The last one ends the case under any, with a set.
    wrong_below = left_out_below.minimum(confidence)
    missed_below = torch.where(routes.last, wrong_below.maximum(left_out_below - routes.widening), wrong_below)
    never_reached = missed_below <= _best_before(confidence)
    return missed_below.masked_fill(never_reached, -math.inf).amax(0)


def cascade_threshold(routes: Routes, alpha: float) -> float:
    """The set that a case ends with holds its class with probability at least 1 - alpha."""
    return threshold(cascade_scores(routes), alpha, routes.weights)


def classwise_thresholds(routes: Routes, alphas: list[float], rows: Tensor | slice = slice(None)) -> Tensor:
    """The same promise for each class (classes,). A row scores as at its worst step, whatever other classes do."""
    worst = (routes.label_score + routes.offsets).amax(0)[rows]
    of_class = (routes.labels[rows] == label for label in range(len(alphas)))
    weights = routes.weights_in_class[rows]
    return worst.new_tensor(
        [threshold(worst[own], alpha, weights[own]) for own, alpha in zip(of_class, alphas, strict=True)]
    )


def stage_thresholds(routes: Routes, modalities: int, alpha: float) -> Tensor:
    """Each stage calibrated alone (modalities,), as in the paper. Nothing follows for the cascade."""
    scores = routes.label_score + routes.offsets
    return scores.new_tensor([threshold(scores[routes.modality == stage], alpha) for stage in range(modalities)])


def answers_threshold(routes: Routes, tuning: Routes, alpha: float, delta: float) -> float:
    """With probability 1 - delta, at most alpha of the answers are wrong (Learn then Test).

    The candidates and their order come from the tuning rows: from the surest to pass, to ever cheaper ones.
    The rows of `routes` must be independent.
    """
    confidence = tuning.confidence[tuning.confidence.isfinite()].sort(descending=True).values
    evenly = confidence[:: max(len(confidence) // _CANDIDATE_THRESHOLDS, 1)].unique().flip(0) - 1e-6
    answer_at_once = evenly.new_tensor([-1e9])
    candidates = torch.cat([evenly, answer_at_once])
    candidates = candidates[_p_values(tuning, candidates, alpha).argmin() :]
    passed = int((_p_values(routes, candidates, alpha) <= delta).cumprod(0).sum())
    return candidates[passed - 1].item() if passed else math.inf


def calibration_rows_needed(guarantee: Guarantee, alpha: float, delta: float) -> int:
    if guarantee == "none":
        return 0
    return math.ceil(math.log(delta) / math.log1p(-alpha)) if guarantee == "answers" else rows_needed(alpha)


def _best_before(confidence: Tensor) -> Tensor:
    """(steps, rows) Under any lower threshold, an earlier step has answered."""
    best = confidence.cummax(0).values.roll(1, 0)
    best[0] = -math.inf
    return best


def _p_values(routes: Routes, candidates: Tensor, alpha: float) -> Tensor:
    """For each candidate, the chance of so few wrong answers if alpha of all answers were wrong."""
    from scipy.stats import binom  # slow to import

    # A step answers under the thresholds from the best confidence before it up to its own.
    lowest = _best_before(routes.confidence)
    highest = lowest.maximum(routes.confidence)

    def answers_among(steps: Tensor) -> Tensor:
        began = torch.searchsorted(lowest[steps].sort().values, candidates, right=True)
        ended = torch.searchsorted(highest[steps].sort().values, candidates, right=True)
        return began - ended

    wrong, answers = answers_among(routes.label_score > -math.inf), answers_among(routes.visited)
    return torch.from_numpy(binom.cdf(wrong.numpy(), answers.numpy(), alpha))
