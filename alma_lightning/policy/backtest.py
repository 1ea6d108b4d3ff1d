"""Trying a policy on rows whose labels and measurements are all known."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import Routes
from alma_lightning.estimators.plain import Belief
from alma_lightning.policy.base import Policy
from alma_lightning.policy.walk import Believe, Steps, walk
from alma_lightning.predictors.base import CompleteRows, Predictor
from alma_lightning.predictors.masks import by_subset, codes_of, subsets_of


class Outcome(NamedTuple):
    """How each row ends."""

    step: Tensor  # (rows,)
    stage: Tensor  # (rows,) the modality last bought
    sets: Tensor  # (rows, classes)
    answered: Tensor  # (rows,)
    covered: Tensor  # (rows,)
    cost: Tensor  # (rows,)

    def take(self, rows: Tensor) -> "Outcome":
        return Outcome(*(part[rows] for part in self))


def outcome(routes: Routes, thresholds: Tensor) -> Outcome:
    step, sets = routes.stop(thresholds)
    rows = torch.arange(len(step))
    covered = sets[rows, routes.labels]
    return Outcome(step, routes.modality[step, rows], sets, sets.sum(1) == 1, covered, routes.spent[step, rows])


@dataclass
class Backtest:
    believe: Believe
    labels: Tensor  # (rows,)
    groups: Tensor  # (rows,)
    classes: int

    @classmethod
    def of(cls, predictor: Predictor, known: CompleteRows) -> Self:
        def believe(rows: Tensor, bought: Tensor) -> Belief:
            return predictor.believe([features[rows] for features in known.features], bought)

        return cls(believe, known.labels, known.groups, predictor.classes)

    @classmethod
    def of_tuning(cls, predictor: Predictor, known: CompleteRows) -> Self:
        """For the predictor's own tuning rows, from some of which it may have learnt."""

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            return predictor.believe_tuning([features[rows] for features in known.features], bought, known.groups[rows])

        return cls(believe, known.labels, known.groups, predictor.classes)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: Tensor) -> "Backtest":
        """These rows, by position. One may be taken twice."""

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            return self.believe(chosen[rows], bought)

        return Backtest(believe, self.labels[chosen], self.groups[chosen], self.classes)

    def one_of_each_group(self) -> "Backtest":
        """The rows come in random order, so a group's first is a random one."""
        return self.take(torch.from_numpy(np.unique(self.groups.numpy(), return_index=True)[1]))

    def walk(self, policy: Policy, thresholds: Tensor | None = None) -> Steps:
        return walk(policy, len(self), self.classes, self.believe, thresholds)

    def routes(self, policy: Policy) -> Routes:
        return self.walk(policy).routes(self.labels, self.groups)

    def believe_all(self, subset: Tensor) -> Belief:
        """Of every row, had it bought this `subset` (modalities,)."""
        return self.believe(torch.arange(len(self)), subset.expand(len(self), -1))

    def remembering(self) -> Self:
        """For a search that asks about the same few subsets again and again."""

        @cache
        def of_all(subset: tuple[bool, ...]) -> Belief:
            return self.believe_all(torch.tensor(subset))

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            belief = Belief.blank(len(rows), self.classes)
            for subset, alike in by_subset(bought):
                belief.put(alike, of_all(tuple(subset.tolist())).take(rows[alike]))
            return belief

        return replace(self, believe=believe)

    def tabulated(self, modalities: int) -> Self:
        """For a search that asks about every subset of a few modalities."""
        beliefs = [self.believe_all(subset) for subset in subsets_of(torch.arange(1, 2**modalities), modalities)]
        table = [torch.stack(parts) for parts in zip(*beliefs, strict=True)]

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            subsets = codes_of(bought) - 1
            return Belief(*(part[subsets, rows] for part in table))

        return replace(self, believe=believe)
