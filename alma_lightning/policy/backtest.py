"""Trying a policy on rows whose labels and measurements are all known."""

from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import Routes
from alma_lightning.policy.base import Policy
from alma_lightning.policy.walk import Read, Steps, walk
from alma_lightning.predictors.base import CompleteRows, Predictor
from alma_lightning.predictors.masks import by_subset, codes_of, subsets_of
from alma_lightning.predictors.opinions import Believe, Opinion, place_of


class Outcome(NamedTuple):
    """How each row ends."""

    step: Tensor  # (rows,)
    stage: Tensor  # (rows,) the modality last bought
    sets: Tensor  # (rows, places)
    answered: Tensor  # (rows,)
    covered: Tensor  # (rows,)
    cost: Tensor  # (rows,)

    def take(self, rows: Tensor) -> "Outcome":
        return Outcome(*(part[rows] for part in self))


def outcome(routes: Routes, thresholds: Tensor) -> Outcome:
    step, sets = routes.stop(thresholds)
    rows = torch.arange(len(step))
    covered = sets[rows, routes.label_place[step, rows]]
    return Outcome(step, routes.modality[step, rows], sets, sets.sum(1) == 1, covered, routes.spent[step, rows])


@dataclass
class Backtest:
    believe: Believe
    labels: Tensor  # (rows,)
    groups: Tensor  # (rows,)
    classes: int
    strata: Tensor | None = None  # (rows,)

    @classmethod
    def of(cls, predictor: Predictor, known: CompleteRows) -> Self:
        return cls(predictor.believer(known.features), known.labels, known.groups, predictor.classes)

    @classmethod
    def of_tuning(cls, predictor: Predictor, known: CompleteRows) -> Self:
        """For the predictor's own tuning rows, from some of which it may have learnt."""
        return cls(predictor.believer(known.features, known.groups), known.labels, known.groups, predictor.classes)

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: Tensor) -> "Backtest":
        """These rows, by position. One may be taken twice."""

        def believe(rows: Tensor, bought: Tensor) -> Opinion:
            return self.believe(chosen[rows], bought)

        strata = None if self.strata is None else self.strata[chosen]
        return Backtest(believe, self.labels[chosen], self.groups[chosen], self.classes, strata)

    def first(self, count: int) -> "Backtest":
        """The rows come in random order, so these are a fair sample."""
        return self.take(torch.arange(min(len(self), count)))

    def one_of_each_group(self) -> "Backtest":
        return self.take(first_of_each(self.groups))

    def walk(self, policy: Policy, thresholds: Tensor | None = None, read: Read | None = None) -> Steps:
        return walk(policy, len(self), self.classes, self.believe, thresholds, read, strata=self.strata)

    def routes(self, policy: Policy) -> Routes:
        if (panel := policy.only_panel) is None:
            return self.routes_of(self.walk(policy))
        # It answers only at its end, so one step stands for the whole route.
        opinion, ones = self.believe_all(panel), torch.ones(1, len(self), dtype=torch.float64)
        advice = policy.advise(
            opinion.probabilities, panel.expand(len(self), -1), torch.zeros(1, len(panel), dtype=torch.bool)
        )
        spent, offsets = ones * policy.prices.total(panel[None]), advice.offset.clamp_min(policy.closing)[None]
        scores, places = policy.scores(opinion.probabilities)[None], place_of(self.labels, opinion.shortlist)
        routes = Routes.of(self.labels, self.groups, torch.zeros_like(ones).long(), spent, offsets, scores, places)
        return replace(routes, widening=policy.widening, strata=routes.strata if self.strata is None else self.strata)

    def routes_of(self, steps: Steps) -> Routes:
        routes = steps.routes(self.labels, self.groups)
        return routes if self.strata is None else replace(routes, strata=self.strata)

    def believe_all(self, subset: Tensor) -> Opinion:
        """Of every row, had it bought this `subset` (modalities,)."""
        return self.believe(torch.arange(len(self)), subset.expand(len(self), -1))

    def remembering(self) -> Self:
        """For a search that asks about the same few subsets again and again."""

        @cache
        def of_all(subset: tuple[bool, ...]) -> Opinion:
            return self.believe_all(torch.tensor(subset))

        def believe(rows: Tensor, bought: Tensor) -> Opinion:
            opinion = Opinion.blank(len(rows), self.classes)
            for subset, alike in by_subset(bought):
                opinion.put(alike, of_all(tuple(subset.tolist())).take(rows[alike]))
            return opinion

        return replace(self, believe=believe)

    def tabulated(self, modalities: int) -> Self:
        """For a search that asks about every subset of a few modalities."""
        subsets = subsets_of(torch.arange(1, 2**modalities), modalities)
        table = Opinion.blank(len(subsets) * len(self), self.classes)
        for number, subset in enumerate(subsets):
            table.put(slice(number * len(self), (number + 1) * len(self)), self.believe_all(subset))
        return replace(self, believe=lambda rows, bought: table.take((codes_of(bought) - 1) * len(self) + rows))


def first_of_each(groups: Tensor) -> Tensor:
    """The position of each group's first row."""
    return torch.from_numpy(np.unique(groups.numpy(), return_index=True)[1])
