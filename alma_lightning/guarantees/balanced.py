"""The final set's guarantee for every class that has the rows for it, and for pools of the others.

Training counts alone form the pools, so no score steers them. A pool with too few calibration rows gets the least alpha
that those can certify. Each pool has a threshold, as each class has under `classwise`. A row counts only at the steps
where `min_probability` lets it answer, and at its last with a widened set. Otherwise the rarest classes would be in
every set.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from alma_lightning.beliefs import MOST_CLASSES_IN_FULL
from alma_lightning.conformal.routes import Outcome, Routes, cascade_scores
from alma_lightning.conformal.scores import reachable
from alma_lightning.errors import quote, some
from alma_lightning.guarantees.base import AMPLE, Census, Guarantee, Part, Tuning, percent
from alma_lightning.guarantees.cascade import least_widening
from alma_lightning.guarantees.classwise import EachClass

_MOST_ALONE = 30  # classes. Each has its own luck, and the unluckiest threshold holds back the others' answers
_MOST_POOLS = 2
_MOST_CLASSES_NAMED = 3


@dataclass(frozen=True)
class EveryPool(EachClass):
    """A class that has a guarantee of its own is a pool of one. The last pool has the classes that get none."""

    pools: Tensor | None = None  # (classes,) None until it has seen a census: each class is then alone
    calibrating: Tensor | None = None  # (classes,) its rows' pool. It is the last if their model never saw the class
    pool_groups: Tensor | None = None  # (pools,) the calibration groups, in the stratum that has the fewest
    widening: float = 0  # of the set of a case that is referred
    takes_new_classes = True
    if_nothing_is_answered = Guarantee.if_nothing_is_answered

    def statement(self) -> str:
        parts, names = self.stated_parts(), self.terms.classes
        usual = [part for part in parts if len(part.classes) == 1 and part.alpha == self.terms.alpha]
        if len(usual) < len(parts) and len(usual) <= _MOST_CLASSES_NAMED:
            usual = []
        whose = "every class" if len(usual) == len(parts) else f"each of the {len(usual)} commonest classes"
        shares = [f"{percent(1 - self.terms.alpha)} of {whose}"] * bool(usual)
        shares += [f"{percent(1 - part.alpha)} of {_with_size(part)}" for part in parts if part not in usual]
        words = [f"On average, the final set holds the true class for at least {', '.join(shares)}."] * bool(parts)
        if scarce := [part.name for part in parts if part.alpha > self.terms.alpha_of(names[part.classes[0]])]:
            words.append(f"There are too few calibration rows to certify more for {' or '.join(scarce)}.")
        if any(len(part.classes) > 1 for part in parts):
            words.append("A pool's guarantee says nothing of any one class in it.")
        stated = {label for part in parts for label in part.classes}
        bare = [name for label, name in enumerate(names) if label not in stated and not self.terms.is_unnamed(name)]
        return " ".join(words + [f"There are too few rows to guarantee anything for {some(bare)}."] * bool(bare))

    def stated_parts(self) -> list[Part]:
        if self.pools is None or self.pool_groups is None:
            return super().stated_parts()
        parts: list[Part] = []
        names = self.terms.classes
        for pool, groups in enumerate(self.pool_groups[:-1].tolist()):
            members = (self.pools == pool).nonzero()[:, 0].tolist()
            name, alpha = quote(names[members[0]]), self.terms.alpha_of(names[members[0]])
            if len(members) > _MOST_CLASSES_NAMED:
                name = f"pool {sum(len(part.classes) > _MOST_CLASSES_NAMED for part in parts) + 1}"
            elif len(members) > 1:
                name = f"the pool of {' and '.join(quote(names[label]) for label in members)}"
            if groups < self.rows_needed(alpha):
                alpha = math.ceil(1000 / (groups + 1)) / 1000
            parts += [Part(name, members, alpha)] * bool(groups)
        return parts

    def cautions(self, class_groups: dict[str, int], are_grouped: bool) -> Iterator[str]:
        """Its statement says which classes are scarce."""
        return iter(())

    def check(self) -> None:
        """It serves any number of classes."""

    def require_rows(self, labels: Tensor, groups: Tensor, where: str = "") -> None:
        Guarantee.require_rows(self, labels, groups, where)

    def sized_for(self, census: Census) -> Self:
        names = self.terms.classes
        trained = census.trained.masked_fill(torch.tensor(list(map(self.terms.is_unnamed, names))), 0)
        expected = (trained.double() * census.groups_a_stratum / census.trained_in_all).tolist()
        commonest_first = [label for label in trained.argsort(descending=True, stable=True).tolist() if expected[label]]
        members = self._pooled(commonest_first, expected)
        pools = torch.full([len(names)], len(members))
        for pool, labels in enumerate(members):
            pools[labels] = pool
        calibrating = pools.where(trained > census.most_left_out, len(members))
        groups = census.fewest_groups(calibrating, len(members) + 1)
        return replace(self, pools=pools, calibrating=calibrating, pool_groups=groups)

    def parts(self, labels: Tensor) -> Tensor:
        return labels if self.calibrating is None else self.calibrating[labels]

    def threshold(self, routes: Routes, alpha: float) -> Tensor:
        return self._thresholds(routes, self._reachable_alphas(routes, alpha, slice(None)), slice(None))

    def outcome(self, routes: Routes, thresholds: Tensor) -> Outcome:
        return routes.outcome(thresholds, self.widening)

    def for_comparing(self, labels: Tensor) -> Self:
        """Among many classes, weights would only hold back the common ones' answers."""
        is_few = len(self.terms.classes) <= _MOST_ALONE
        return replace(super().for_comparing(labels) if is_few else self, widening=math.inf)

    def tunings(self) -> list[Tuning]:
        is_floored = self.least_probability and len(self.terms.classes) > _MOST_ALONE  # and tuning takes long
        return [] if is_floored else super().tunings()

    def tune_sets(self, routes: Routes) -> Self:
        return least_widening(self, routes)

    def _pooled(self, commonest_first: list[int], expected: list[float]) -> list[list[int]]:
        """Each pool's classes. `expected` has the calibration groups that each class's share of training implies."""
        alphas = list(map(self.terms.alpha_of, self.terms.classes))
        times = 1 if len(commonest_first) <= _MOST_ALONE else AMPLE
        first = commonest_first[:_MOST_ALONE]
        alone = [label for label in first if expected[label] >= times * self.rows_needed(alphas[label])]
        pools, rest = [[label] for label in alone], [label for label in commonest_first if label not in alone]
        for alpha in sorted({alphas[label] for label in rest}):
            labels = torch.tensor([label for label in rest if alphas[label] == alpha])
            rows = torch.tensor(expected)[labels]
            count = min(max(int(rows.sum() / (AMPLE * self.rows_needed(alpha))), 1), _MOST_POOLS)
            places = ((rows.cumsum(0) - rows / 2) / rows.sum() * count).long()  # about as many rows in each
            pools += [labels[places == place].tolist() for place in places.unique()]
        return pools

    def _leniency(self) -> list[float]:
        if self.calibrating is None or self.pool_groups is None:
            return super()._leniency()
        labels = torch.arange(len(self.calibrating))
        members = torch.full_like(self.pool_groups, -1).scatter_reduce(0, self.calibrating, labels, "amax")[:-1]
        alphas = [
            self.terms.alpha_of(self.terms.classes[label]) if label >= 0 else math.inf for label in members.tolist()
        ]
        return [alpha / self.terms.alpha for alpha in (*alphas, math.inf)]

    def _errors_allowed(self, labels: Tensor) -> Tensor:
        allowed = super()._errors_allowed(labels)
        if self.pools is None or self.pool_groups is None:
            return allowed
        alphas = self._alphas(self.terms.alpha)
        raised = [
            reachable(alpha, groups) / alpha for alpha, groups in zip(alphas, self.pool_groups.tolist(), strict=True)
        ]
        allowed *= torch.tensor(raised)
        allowed[-1] = allowed.max()
        return allowed[self.pools]

    def _of_classes(self, thresholds: Tensor) -> Tensor:
        if len(self.terms.classes) > MOST_CLASSES_IN_FULL:  # a shortlist has no place for each class
            return thresholds.amax(0, keepdim=True)
        return thresholds if self.pools is None else thresholds[self.pools]

    def _row_scores(self, routes: Routes) -> Tensor:
        return cascade_scores(routes, self.widening)

    def _step_scores(self, routes: Routes) -> Tensor:
        scores = super()._step_scores(routes)
        if_referred = (scores - self.widening).masked_fill(~routes.is_last, -math.inf)
        return scores.where(routes.runner_up > -math.inf, if_referred)

    def _row_weights(self, routes: Routes) -> Tensor:
        return routes.weights_within(self.parts(routes.labels))


def _with_size(part: Part) -> str:
    return part.name + f" ({len(part.classes):,} classes)" * (len(part.classes) > _MOST_CLASSES_NAMED)
