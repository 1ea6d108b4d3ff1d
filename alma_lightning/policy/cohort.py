"""Some cases that are ready to walk: new ones, or held-out rows on which a policy is tried."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from alma_lightning.beliefs import Belief, Believe
from alma_lightning.predictors.base import CompleteRows, Predictor
from alma_lightning.predictors.masks import by_subset, codes_of, subsets_of
from alma_lightning.predictors.panel import PanelPredictor
from alma_lightning.predictors.recognition import Recognise, Recognition, Specimens


@dataclass
class Cohort:
    believe: Believe
    labels: Tensor  # (rows,) UNLABELLED where it is not known
    groups: Tensor  # (rows,)
    classes: int
    features: Sequence[Tensor] = ()  # for each modality, (rows, width)
    strata: Tensor | None = None  # (rows,)
    available: Tensor | None = None  # (rows, modalities) what each case may buy. None allows everything
    strange: Tensor | None = None  # (rows, modalities) what makes each case novel, where that is known ahead
    recognition: Recognition | None = None  # under `alpha_new`
    recognise: Recognise | None = None  # these rows by it

    @classmethod
    def of(cls, predictor: Predictor | PanelPredictor, rows: CompleteRows, tuning: bool = False) -> Self:
        """With `tuning`, the predictor may have learnt from these rows, and believes them out of fold."""
        ordered, groups = rows.ordered, rows.groups if tuning else None
        unlimited = predictor.believer(rows.features, groups, ordered)

        def believe(chosen: Tensor, bought: Tensor) -> Belief:
            bought = bought if ordered is None else bought & ordered[chosen]
            return unlimited(chosen, predictor.telling(rows.features, chosen, bought))

        cohort = cls(believe, rows.labels, rows.groups, predictor.classes, rows.features, available=ordered)
        if isinstance(predictor, Predictor) and (recognition := predictor.recognition):
            specimens = Specimens(
                predictor.encoders, predictor.indexes, rows.features, groups, ordered, recognition.kin
            )
            cohort.recognition, cohort.recognise = recognition, recognition.recogniser(specimens)
        return cohort

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, chosen: Tensor) -> "Cohort":
        """Pick rows by position. One may be taken twice."""

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            return self.believe(chosen[rows], bought)

        features = [block[chosen] for block in self.features]
        optional = (None if part is None else part[chosen] for part in (self.strata, self.available, self.strange))
        taken = Cohort(believe, self.labels[chosen], self.groups[chosen], self.classes, features)
        taken.strata, taken.available, taken.strange = optional
        if recognise := self.recognise:
            taken.recognition, taken.recognise = self.recognition, lambda rows, *had: recognise(chosen[rows], *had)
        return taken

    def without_recognition(self) -> Self:
        return replace(self, recognition=None, recognise=None)

    def first(self, count: int) -> "Cohort":
        """Held-out rows come in random order, so these are a fair sample."""
        return self if count >= len(self) else self.take(torch.arange(count))

    def able_to_buy(self, subset: Tensor) -> "Cohort":
        """The rows that may buy all of this `subset` (modalities,), or every row if none may."""
        is_able = self.within_reach(subset)[:, subset].all(1)
        return self.take(is_able.nonzero()[:, 0]) if is_able.any() else self

    def within_reach(self, subset: Tensor) -> Tensor:
        """As much (rows, modalities) of this `subset` (modalities,) as each row may buy."""
        return subset.expand(len(self), -1) if self.available is None else subset & self.available

    def believe_all(self, subset: Tensor) -> Belief:
        """What would be believed of every row, had it bought all that it may of this `subset` (modalities,)."""
        return self.believe(torch.arange(len(self)), subset.expand(len(self), -1))

    def believe_each(self, subsets: Tensor) -> Belief:
        """As `believe_all`, for several (subsets, modalities). The result is (subsets, rows)."""
        belief = self.believe(torch.arange(len(self)).repeat(len(subsets)), subsets.repeat_interleave(len(self), 0))
        return belief.take(torch.arange(len(subsets) * len(self)).view(len(subsets), -1))

    def probabilities(self, rows: Tensor, masks: Tensor) -> Tensor:
        """(rows, classes) had each of these `rows` bought just its own of the `masks` (rows, modalities)."""
        return self.believe(rows, masks).in_full(self.classes)

    def accuracy(self, subset: Tensor) -> float:
        return (self.believe_all(subset).likeliest == self.labels).double().mean().item()

    def remembering(self) -> Self:
        """Cache the beliefs, for a search that asks about the same few subsets again and again."""

        @cache
        def of_all(subset: tuple[bool, ...]) -> Belief:
            return self.believe_all(torch.tensor(subset))

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            belief = Belief.blank([len(rows)], self.classes, shortlisted=True)
            for subset, alike in by_subset(bought):
                belief.put(alike, of_all(tuple(subset.tolist())).take(rows[alike]))
            return belief

        return replace(self, believe=believe)

    def replaying(self) -> Self:
        """Keep each answer, for walks that take the very same routes again."""
        kept: dict[bytes, Belief] = {}

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            if (key := rows.numpy().tobytes() + bought.numpy().tobytes()) not in kept:
                kept[key] = self.believe(rows, bought)
            return kept[key]

        return replace(self, believe=believe)

    def tabulated(self, modalities: int) -> Self:
        """Work out all beliefs now, for a search that asks about every subset of a few modalities."""
        subsets = subsets_of(torch.arange(1, 2**modalities), modalities)
        table = Belief.blank([len(subsets), len(self)], self.classes, shortlisted=True)
        for number, subset in enumerate(subsets):
            table.put(number, self.believe_all(subset))

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            codes = codes_of(bought)
            return table.take((codes - 1, rows)) if codes.all() else self.believe(rows, bought)

        return replace(self, believe=believe)
