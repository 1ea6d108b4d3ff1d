"""Thresholds that keep a promise about a whole cascade.

A case's route is the stages that it would visit if no set ever held a single class. Routes do not depend on the
thresholds, which only say where along its route a case stops. That is what lets one score stand for a row.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from scipy.stats import binom
from torch import Tensor

from alma_lightning.conformal.scores import aps, lac, rows_needed, threshold

Guarantee = Literal["cascade", "classwise", "answers", "stage"]


def class_scores(probabilities: Tensor, guarantee: Guarantee) -> Tensor:
    """The guarantee's score as -log(1 - score): the same order, on a scale where stages differ by an offset."""
    scores = (lac if guarantee == "classwise" else aps)(probabilities)
    # The cap makes a probability of 0 finite, tied with all that rounding cannot tell from it. The likeliest class
    # scores minus infinity, so that it is in the set whatever the offset.
    return (-(-scores).log1p()).clamp_max(15).masked_fill(scores == 0, -math.inf)


@dataclass
class Routes:
    """Labelled rows, scored at every stage of their routes."""

    scores: Tensor  # (stages, rows, classes)
    visited: Tensor  # (stages, rows)
    labels: Tensor  # (rows,)

    @cached_property
    def label_score(self) -> Tensor:
        """(stages, rows)"""
        return self.scores[:, torch.arange(len(self.labels)), self.labels].masked_fill(~self.visited, -math.inf)

    @cached_property
    def confidence(self) -> Tensor:
        """The runner-up's score (stages, rows): under any lower threshold, the set holds one class."""
        return self.scores.topk(2, largest=False).values[..., 1].masked_fill(~self.visited, -math.inf)

    @cached_property
    def last(self) -> Tensor:
        """Where each route ends (stages, rows)."""
        return self.visited & (self.visited.flip(0).cumsum(0).flip(0) == 1)

    def stop(self, thresholds: Tensor) -> tuple[Tensor, Tensor]:
        """The stage (rows,) at which each row stops under (stages, classes) thresholds, and its set (rows, classes)."""
        sets = self.scores <= thresholds[:, None]
        stage = (self.visited & (sets.sum(-1) == 1) | self.last).byte().argmax(0)
        return stage, sets[stage, torch.arange(len(stage))]


def cascade_scores(routes: Routes, offsets: Tensor) -> Tensor:
    """For each row, the largest common threshold under which the cascade would still miss its label."""
    confidence = routes.confidence + offsets[:, None]
    best_before = confidence.cummax(0).values.roll(1, 0)
    best_before[0] = -math.inf
    # A stage ends the case only under thresholds below its confidence; the last one ends it under any.
    missed_below = routes.label_score + offsets[:, None]
    missed_below = torch.where(routes.last, missed_below, missed_below.minimum(confidence))
    return missed_below.masked_fill(missed_below <= best_before, -math.inf).amax(0)


def cascade_threshold(routes: Routes, offsets: Tensor, alpha: float) -> float:
    """The set that a case ends with holds its class with probability at least 1 - alpha."""
    return threshold(cascade_scores(routes, offsets), alpha)


def classwise_thresholds(routes: Routes, offsets: Tensor, alphas: list[float]) -> Tensor:
    """The same promise for each class (classes,). A row scores as at its worst stage, whatever other classes do."""
    worst = (routes.label_score + offsets[:, None]).amax(0)
    return worst.new_tensor([threshold(worst[routes.labels == label], alpha) for label, alpha in enumerate(alphas)])


def stage_thresholds(routes: Routes, alpha: float) -> Tensor:
    """Each stage calibrated alone (stages,), as in the paper. Nothing follows for the cascade."""
    scores = routes.label_score
    return scores.new_tensor([threshold(own[seen], alpha) for own, seen in zip(scores, routes.visited, strict=True)])


def answers_threshold(routes: Routes, validation: Routes, offsets: Tensor, alpha: float, delta: float) -> float:
    """With probability 1 - delta, at most alpha of the answers are wrong (Learn then Test).

    The candidates and their order come from the validation rows: from the surest to pass, to ever cheaper ones.
    The rows of `routes` must be independent.
    """
    confidence = (validation.confidence + offsets[:, None]).flatten()
    confidence = confidence[confidence.isfinite()].sort(descending=True).values
    evenly = confidence[:: max(len(confidence) // 100, 1)].unique().flip(0) - 1e-6
    candidates = torch.cat([evenly, evenly.new_tensor([-1e9])])
    candidates = candidates[_p_values(validation, offsets, candidates, alpha).argmin() :]
    passed = int((_p_values(routes, offsets, candidates, alpha) <= delta).cumprod(0).sum())
    return candidates[passed - 1].item() if passed else math.inf


def _p_values(routes: Routes, offsets: Tensor, candidates: Tensor, alpha: float) -> Tensor:
    """For each candidate, the chance of so few wrong answers if alpha of all answers were wrong."""
    confident = (routes.confidence + offsets[:, None]).cummax(0).values  # (stages, rows)
    before = confident.roll(1, 0)
    before[0] = -math.inf

    def answers_among(chosen: Tensor) -> Tensor:
        """A stage answers under the thresholds from the best confidence before it up to its own."""
        began, ended = (
            torch.searchsorted(v[chosen].sort().values, candidates, right=True) for v in (before, confident)
        )
        return began - ended

    wrong = answers_among(routes.label_score > -math.inf)
    return torch.from_numpy(binom.cdf(wrong.numpy(), answers_among(routes.visited).numpy(), alpha))


def calibration_rows_needed(guarantee: Guarantee, alpha: float, delta: float) -> int:
    return math.ceil(math.log(delta) / math.log1p(-alpha)) if guarantee == "answers" else rows_needed(alpha)
