"""The rule that takes a case from one modality to the next, and the walk that follows it."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, Self, get_args

import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import Guarantee, Routes, class_scores
from alma_lightning.errors import require, require_choice, require_positive
from alma_lightning.estimators import Belief

MOST_MODALITIES = 62  # what a case has bought is the bits of one integer

Believe = Callable[[int, Tensor, int], Belief]  # stage, rows, the modalities that they have bought
Obtain = Callable[[int, Tensor], Tensor]  # stage, rows -> each row's Supply


class Supply(IntEnum):
    PRESENT = 0
    ABSENT = 1  # not measured yet
    FAILED = 2  # cannot be had


@dataclass(frozen=True)
class Terms:
    """What the user asks of a cascade. `Cascade` documents each."""

    alpha: float
    guarantee: Guarantee
    delta: float
    max_cost: float | None
    abstention_cost: float | None
    economise: bool

    def __post_init__(self) -> None:
        for name, share in (("alpha", self.alpha), ("delta", self.delta)):
            require(1e-6 <= share < 1, f"{name} must lie between 0 and 1, such as 0.05, not {share}.")
        require_choice("guarantee", self.guarantee, get_args(Guarantee))
        require_positive(max_cost=self.max_cost, abstention_cost=self.abstention_cost)

    @property
    def skipping(self) -> bool:
        return self.economise and self.guarantee != "stage"

    def price_of_abstaining(self, costs: Tensor) -> float:
        return self.abstention_cost or 2 * costs.sum().item() or 1.0


@dataclass
class Policy:
    guarantee: Guarantee
    costs: Tensor  # (stages,)
    max_cost: float
    following: Tensor  # (stages, classes) where to go from a stage, by its likeliest class; past the end to give up
    offsets: Tensor  # (stages,) how much readier each stage is to answer
    thresholds: Tensor  # (stages, classes)

    @classmethod
    def plain(cls, guarantee: Guarantee, costs: Tensor, classes: int, max_cost: float | None = None) -> Self:
        """Every modality in turn, and no answers until thresholds are set."""
        following = torch.arange(1, len(costs) + 1)[:, None].repeat(1, classes)
        thresholds = torch.full(following.shape, math.inf, dtype=torch.float64)
        return cls(guarantee, costs, float(max_cost or math.inf), following, torch.zeros_like(costs), thresholds)


@dataclass
class Journey:
    """What each stage made of the rows that visited it."""

    visited: Tensor  # (stages, rows)
    probabilities: Tensor  # (stages, rows, classes)
    scores: Tensor  # (stages, rows, classes)
    aleatoric: Tensor  # (stages, rows)
    epistemic: Tensor  # (stages, rows)
    awaiting: Tensor  # (rows,) the stage whose modality is still to be measured, or -1
    deprived: Tensor  # (rows,) did a modality on its route fail?

    def routes(self, labels: Tensor) -> Routes:
        return Routes(self.scores, self.visited, labels)


class Outcome(NamedTuple):
    stage: Tensor  # (rows,)
    sets: Tensor  # (rows, classes)
    answered: Tensor  # (rows,)
    covered: Tensor  # (rows,)
    cost: Tensor  # (rows,)


def walk(policy: Policy, count: int, believe: Believe, obtain: Obtain | None = None) -> Journey:
    """Take `count` rows along their routes, each until its set holds one class. A stage sees only its own rows."""
    stages, classes = policy.following.shape
    probabilities, scores = torch.zeros(2, stages, count, classes, dtype=torch.float64)
    aleatoric, epistemic = torch.zeros(2, stages, count, dtype=torch.float64)
    visited, deprived = torch.zeros(stages, count, dtype=torch.bool), torch.zeros(count, dtype=torch.bool)
    (heading, bought), awaiting = torch.zeros(2, count, dtype=torch.long), torch.full((count,), -1)
    spent = torch.zeros(count, dtype=torch.float64)
    for stage, cost in enumerate(policy.costs):
        rows = ((heading <= stage) & (spent + cost <= policy.max_cost + 1e-9)).nonzero()[:, 0]
        if obtain and len(rows):
            supply = obtain(stage, rows)
            waiting = rows[supply == Supply.ABSENT]
            awaiting[waiting], heading[waiting] = stage, stages
            deprived[rows[supply == Supply.FAILED]] = True
            rows = rows[supply == Supply.PRESENT]
        visited[stage, rows] = True
        spent[rows] += cost
        bought[rows] |= 1 << stage
        for pattern in bought[rows].unique().tolist():
            alike = rows[bought[rows] == pattern]
            belief = believe(stage, alike, pattern)
            probabilities[stage, alike], aleatoric[stage, alike], epistemic[stage, alike] = belief
            scores[stage, alike] = own = class_scores(belief.probabilities, policy.guarantee)
            settled = (own <= policy.thresholds[stage]).sum(1) == 1
            heading[alike] = policy.following[stage, belief.probabilities.argmax(1)].masked_fill(settled, stages)
    return Journey(visited, probabilities, scores, aleatoric, epistemic, awaiting, deprived)


def outcome(routes: Routes, thresholds: Tensor, costs: Tensor) -> Outcome:
    stage, sets = routes.stop(thresholds)
    rows = torch.arange(len(stage))
    cost = (routes.visited * costs[:, None]).cumsum(0)[stage, rows]
    return Outcome(stage, sets, sets.sum(1) == 1, sets[rows, routes.labels], cost)
