"""The final set's guarantee for each true class, in the tighter of two proven ways.

With a threshold for each class, a row scores as at its worst step before it would stop with the right answer. With one
threshold for all, it scores as under `cascade`, and the threshold is the highest that any class needs.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.conformal.routes import Outcome, Routes, cascade_scores
from alma_lightning.conformal.scores import lac, on_log_scale, reachable, thresholds_by_class
from alma_lightning.errors import quote, require
from alma_lightning.guarantees.base import Guarantee, Part, Tuning, percent, spread

_HIGHEST_SCORE = 60  # with the far tail, where one class's threshold may come to lie
_DRAWS = 8
_MOST_REWEIGHTING = 1.5  # at once, on the log scale
_DISCOUNTS = (None, 0, 5, 10)
_FLOORS = (-1.5, -1, -0.5, 0.5, 1)  # around the confidence at which cases answer


@dataclass(frozen=True)
class EachClass(Guarantee):
    floor: float | None = None  # of confidence; below it, the set is every class
    discount: float | None = None  # above the floor, the offset is minus this times the share of the full price spent
    is_shared: bool = False  # one threshold for all classes
    by_class = True
    takes_new_classes = False
    if_nothing_is_answered = ""  # the warning of scarce classes says more

    def statement(self) -> str:
        of_classes = [
            f"{percent(1 - alpha)} of {quote(name)}" for name, alpha in (self.terms.class_alphas or {}).items()
        ]
        shares = ", ".join(of_classes) or f"{percent(1 - self.terms.alpha)} of every class"
        return f"On average, the final set holds the true class for at least {shares}."

    def stated_parts(self) -> list[Part]:
        named = [(label, name) for label, name in enumerate(self.terms.classes) if not self.terms.is_unnamed(name)]
        return [Part(quote(name), [label], self.terms.alpha_of(name)) for label, name in named]

    def cautions(self, class_groups: dict[str, int], are_grouped: bool) -> Iterator[str]:
        terms = self.terms
        named = {name: count for name, count in class_groups.items() if not terms.is_unnamed(name)}
        scarce = [
            f"{quote(n)} has {count}" for n, count in named.items() if count < self.rows_needed(terms.alpha_of(n))
        ]
        if scarce:
            needed = f"{'up to ' if terms.class_alphas else ''}{self.rows_needed(terms.alpha)} calibration"
            listed = ", ".join(scarce[:10]) + (f", and {len(scarce) - 10:,} more fall short" if scarce[10:] else "")
            yield (
                f"Each class needs {needed} {'groups' if are_grouped else 'rows'}, but {listed}. Such a class is in "
                "every set and blocks every other answer. Label more of it, or use `guarantee: balanced`."
            )

    def check(self) -> None:
        self.terms.require_few_classes()

    def scores(self, probabilities: Tensor) -> Tensor:
        if self.weights is None:
            return on_log_scale(lac(probabilities))
        weighted = probabilities * self.weights
        likeliest = weighted == weighted.amax(1, keepdim=True)
        logs = weighted.clamp_min_(math.exp(-2 * _HIGHEST_SCORE)).log_()  # the log of zero is slow
        return logs.neg_().clamp_max_(_HIGHEST_SCORE).masked_fill_(likeliest, -math.inf)

    def offsets(self, advised: Tensor, is_last: Tensor, runner_up: Tensor, share_spent: Tensor) -> Tensor:
        offsets = super().offsets(advised, is_last, runner_up, share_spent)
        if self.floor is None:
            return offsets
        offsets = offsets if self.discount is None else -self.discount * share_spent
        return offsets.where(runner_up + advised >= self.floor, -math.inf)

    def threshold(self, routes: Routes, alpha: float) -> Tensor:
        return self._thresholds(routes, self._alphas(alpha), slice(None))

    def require_rows(self, labels: Tensor, groups: Tensor, where: str = "") -> None:
        """Without strata, a class that has too few is only warned of."""
        super().require_rows(labels, groups, where)
        for label, name in enumerate(self.terms.classes if where else ()):
            needed, have = self.rows_needed(self.terms.alpha_of(name)), self.count(groups[labels == label])
            found = f"Class {quote(name)} needs {needed} calibration rows{where} and has {have}."
            remedy = "Label more, raise `calibration` or `alpha`, or merge strata."
            require(have >= needed or self.terms.is_unnamed(name), f"{found} {remedy}")

    def rehearse(self, routes: Routes, alpha: float, rows: Tensor | slice = slice(None)) -> Outcome:
        """Only these `rows` set the thresholds."""
        alphas = self._reachable_alphas(routes, alpha, rows)
        return self.outcome(routes, spread(self._thresholds(routes, alphas, rows), routes))

    def rehearsals(self, routes: Routes) -> list[Outcome]:
        """A class has few calibration rows, and one unlucky threshold blocks every other class's answers."""
        if self.terms.cross or not self.terms.calibration_groups:
            return super().rehearsals(routes)
        count = min(round(self.terms.calibration_groups / routes.weights.mean().item()), 4 * len(routes.labels))
        draws = torch.randint(len(routes.labels), (_DRAWS, count), generator=seeds.generator("calibration"))
        return [self.rehearse(routes, self.terms.alpha, rows) for rows in draws]

    def for_comparing(self, labels: Tensor) -> Self:
        """An error counts the more, the fewer of them its class is allowed."""
        if self.terms.error_costs:
            return self
        allowed = self._errors_allowed(labels)
        return replace(self, weights=allowed.mean() / allowed)

    def rescorings(self) -> list[Tuning]:
        sharing: Tuning = lambda best, _: [replace(best, is_shared=not best.is_shared)]  # noqa: E731
        if self.weights is None or self.terms.error_costs:
            return [sharing]
        return [sharing, EachClass._levelled, EachClass._repriced, EachClass._repriced]

    def tunings(self) -> list[Tuning]:
        return [*super().tunings(), EachClass._discounted, EachClass._floored]

    def _levelled(self, routes: Routes) -> list[Self]:
        """Where `min_probability` protects a rare class, its high price would only hold back other answers."""
        assert self.weights is not None
        return (
            [replace(self, weights=self.weights**power) for power in (0.5, 0)] if any(self.least_probabilities) else []
        )

    def _repriced(self, routes: Routes) -> list[Self]:
        """A class that needs a higher threshold than the others has a higher price for an error."""
        assert self.weights is not None
        needed = self._needed(routes, self._reachable_alphas(routes, self.terms.alpha, slice(None)), slice(None))
        needed = self._of_classes(needed).clamp(-_HIGHEST_SCORE, _HIGHEST_SCORE)
        change = (needed - needed.quantile(0.5)).clamp(-_MOST_REWEIGHTING, _MOST_REWEIGHTING)
        return [replace(self, weights=self.weights * (0.5 * change).exp())]

    def _discounted(self, routes: Routes) -> list[Self]:
        """Or one row that is wrong with everything bought would block all cheap answers."""
        floor = self.usual_confidence(routes) + 0.5
        return [replace(self, floor=floor, discount=discount) for discount in _DISCOUNTS]

    def _floored(self, routes: Routes) -> list[Self]:
        """Steps that are too unsure for anyone to answer need not count."""
        return [] if self.floor is None else [replace(self, floor=self.floor + shift) for shift in _FLOORS]

    def _errors_allowed(self, labels: Tensor) -> Tensor:
        """For each class (classes,), up to a common factor."""
        leniency = torch.tensor(self._leniency()).nan_to_num(posinf=1)
        return (self.parts(labels).bincount(minlength=len(leniency)).double() + 1) * leniency

    def _leniency(self) -> list[float]:
        """Each class's alpha as a multiple of the least. Nothing is guaranteed of an unnamed class."""
        terms = self.terms
        return [math.inf if terms.is_unnamed(name) else terms.alpha_of(name) / terms.alpha for name in terms.classes]

    def _alphas(self, least: float) -> list[float]:
        """They are rounded, so that a multiple gives back the very alpha that the user wrote."""
        return [1 if times == math.inf else min(round(least * times, 12), 0.99) for times in self._leniency()]

    def _reachable_alphas(self, routes: Routes, least: float, rows: Tensor | slice) -> list[float]:
        """As strict as these `rows` allow. A class with none gets an alpha above 1, and blocks no other."""
        alphas = self._alphas(least)
        groups = self.parts(routes.labels)[rows].bincount(self._row_weights(routes)[rows], minlength=len(alphas))
        return list(map(reachable, alphas, groups.round().tolist()))

    def _row_weights(self, routes: Routes) -> Tensor:
        return routes.weights_in_class

    def _step_scores(self, routes: Routes) -> Tensor:
        """Under a lower threshold, each step (steps, rows) may miss the row's class."""
        return routes.label_score + routes.offsets

    def _row_scores(self, routes: Routes) -> Tensor:
        """Under one threshold for all classes (rows,)."""
        return cascade_scores(routes)

    def _of_classes(self, thresholds: Tensor) -> Tensor:
        """From those of the parts."""
        return thresholds

    def _thresholds(self, routes: Routes, alphas: list[float], rows: Tensor | slice) -> Tensor:
        needed = self._needed(routes, alphas, rows)
        return needed.amax().view(1, 1) if self.is_shared else self._of_classes(needed)[None]

    def _needed(self, routes: Routes, alphas: list[float], rows: Tensor | slice) -> Tensor:
        """The least threshold (parts,) that keeps each part's guarantee."""
        parts, weights = self.parts(routes.labels)[rows], self._row_weights(routes)[rows]

        def quantiles(scores: Tensor) -> Tensor:
            return thresholds_by_class(scores[rows], parts, alphas, weights)

        if self.is_shared:
            return quantiles(self._row_scores(routes))
        scores = self._step_scores(routes)
        worst = scores.amax(0)
        needed = quantiles(worst)
        if routes.beliefs.shortlist is not None or (routes.weights != 1).any():  # the proof is for single rows
            return needed
        # Each pass can only lower them. A new row that the last ones miss would have left them as they are.
        doubtful, rivals = routes.rivals_of_doubtful_rows
        while True:
            is_right = (rivals > spread(self._of_classes(needed), routes)[0].numpy()[:, None, None]).all(0)
            is_past = torch.from_numpy(np.logical_or.accumulate(is_right))
            worst[doubtful] = scores[:, doubtful].masked_fill_(is_past, -math.inf).amax(0)
            if torch.equal(before := needed, needed := quantiles(worst)):
                return before
