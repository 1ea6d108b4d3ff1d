"""What every guarantee does. A subclass writes `threshold` and `statement`, and overrides what else differs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from alma_lightning.conformal.monitoring import tolerated_rate
from alma_lightning.conformal.routes import Outcome, Routes, cascade_scores
from alma_lightning.conformal.scores import aps, on_log_scale, reachable, rows_needed, threshold
from alma_lightning.errors import require, some
from alma_lightning.policy import AUTO, Terms

_ROUNDING = 1e-9  # a score that ties with the threshold is in the set, whatever batch it was computed in
_TOO_UNSURE = "No case is answered: the model is too seldom sure enough. Add labels or modalities, or raise alpha."
_ALPHA_SPREAD = 1.5
_ERROR_PRICES = (0.2, 60)  # the least and the most that are implied, as shares of buying everything
_LEAST_SURE, _ALPHAS_OF_DOUBT = 0.5, 4  # an answer's probability is at least the one, and within so many alphas of 1
_HARDLY_EVER = 0.03  # of the referrals
_USUAL_OPTIMISM = 0.8  # where a search has not measured its own
_REFERRING = (-3, -2, -1, 1)
AMPLE = 5  # times the fewest calibration rows that work. With fewer, a threshold is mostly luck


class Part(NamedTuple):
    """Classes whose cases share one guarantee."""

    name: str  # empty where that is all of them
    classes: list[int]
    alpha: float


class Trial(NamedTuple):
    """How some tuning rows end under a plan."""

    bills: Tensor  # (rows,) abstention included
    missed: Tensor  # (rows,) from 0 to 1

    def with_errors_at(self, price: Tensor | float) -> Tensor:
        return self.bills + price * self.missed


class Census(NamedTuple):
    """How many rows there are of each kind. It has no scores, so it may shape a guarantee."""

    trained: Tensor  # (classes,) the groups of each class that the model learns from
    labels: Tensor  # (rows,) of the calibration rows
    groups: Tensor  # (rows,)
    strata: Tensor | None  # (rows,)
    stratum_count: int
    folds: Tensor | None  # (rows,) if they are training rows. Each is judged by a model that lacks its fold

    @property
    def trained_in_all(self) -> int:
        return max(int(self.trained.sum()), 1)

    @property
    def groups_a_stratum(self) -> float:
        """A group counts once for each class that it has, as in `trained`."""
        return torch.stack([self.labels, self.groups]).unique(dim=1).shape[1] / self.stratum_count

    @property
    def most_left_out(self) -> Tensor:
        """Of each class's training groups (classes,), the most that the model of any calibration row lacks."""
        most = torch.zeros_like(self.trained)
        if self.folds is None or not len(self.labels):
            return most
        distinct = torch.stack([self.labels, self.folds, self.groups]).unique(dim=1)
        (labels, _), counts = distinct[:2].unique(dim=1, return_counts=True)
        return most.scatter_reduce(0, labels, counts, "amax")

    def fewest_groups(self, part_of_class: Tensor, parts: int) -> Tensor:
        """Each part's calibration groups (parts,), in the stratum that has the fewest."""
        strata = torch.zeros_like(self.labels) if self.strata is None else self.strata
        cells = torch.stack([strata * parts + part_of_class[self.labels], self.groups]).unique(dim=1)[0]
        return cells.bincount(minlength=(self.stratum_count + 1) * parts).view(-1, parts)[:-1].amin(0)


@dataclass(frozen=True)
class Guarantee:
    """A subclass's further fields are what it has tuned. They are numbers or tensors, and a checkpoint stores them."""

    terms: Terms
    weights: Tensor | None  # (classes,) how much an error on each class counts, if they differ
    referring: float = 0  # how much readier a route's last step is to answer than its policy says
    optimism: float = _USUAL_OPTIMISM  # the misses that its choice hid among the tuning rows, in standard deviations

    promises: ClassVar[bool] = True  # does it guarantee anything of a case's final decision?
    calibrates: ClassVar[bool] = True  # if not, nothing makes up for offsets that are no true prices
    allows_any_route: ClassVar[bool] = True  # or must every case go down the list?
    allows_cross: ClassVar[bool] = True  # may training rows calibrate it, out of fold?
    by_class: ClassVar[bool] = False  # is it kept within each true class?
    takes_new_classes: ClassVar[bool] = True  # that no calibration row has?
    about_answers: ClassVar[bool] = False  # is it judged by the answers of one class alone, and not by every set?
    if_nothing_is_answered: ClassVar[str] = _TOO_UNSURE  # what to tell the user

    def statement(self) -> str:
        """State the guarantee, for the summary and the pages."""
        raise NotImplementedError

    def threshold(self, routes: Routes, alpha: float) -> Tensor | float:
        """Keep the guarantee by these labelled routes. A tensor is (modalities or 1, classes or 1)."""
        raise NotImplementedError

    def stated_parts(self) -> list[Part]:
        """What the guarantee is about, for the pages and the monitor."""
        return [Part("", list(range(len(self.terms.classes))), self.terms.alpha)]

    def cautions(self, class_groups: dict[str, int], are_grouped: bool) -> Iterator[str]:
        """What follows from each class's number of calibration groups."""
        if lacking := some(name for name, count in class_groups.items() if not (count or self.terms.is_unnamed(name))):
            yield f"No calibration row is of class {lacking}, so the guarantee says little about such cases."

    def check(self) -> None:
        """Refuse terms that it cannot keep."""
        sound = self.by_class or not self.terms.class_alphas
        require(
            sound, "An alpha for each class needs `guarantee: balanced` or `classwise`. Use one, or give one alpha."
        )

    def under(self, **changes: Any) -> Self:
        """The same guarantee, as it was tuned, under other terms."""
        return replace(self, terms=replace(self.terms, **changes))

    @property
    def certifies_answers(self) -> bool:
        """If so, whatever removes an answer must be part of what is certified."""
        return self.promises and self.about_answers

    @property
    def follows_audits(self) -> bool:
        return self.promises and bool(self.terms.audit)

    @property
    def skipping(self) -> bool:
        """May a case pass over a modality?"""
        return self.terms.economise and self.allows_any_route

    @property
    def refers_last(self) -> bool:
        """A user who has put no price on a referral has not said that it is cheap. The paper buys everything first."""
        return self.calibrates and not self.terms.abstention_cost

    @property
    def least_probability(self) -> float:
        """Of an answer. Covering a rare class would otherwise make many of its answers false."""
        terms = self.terms
        if terms.min_probability != AUTO and not isinstance(terms.min_probability, dict):
            return float(terms.min_probability or 0)
        if terms.error_costs or not self.promises:
            return 0
        loosest = 1 if terms.mean_cost else max((terms.class_alphas or {}).values(), default=terms.alpha)
        return max(_LEAST_SURE, round(1 - _ALPHAS_OF_DOUBT * loosest, 9))

    @property
    def least_probabilities(self) -> list[float]:
        """For each class, where the user has set some."""
        floors, usual = self.terms.class_floors, self.least_probability
        return [floors.get(name, usual) for name in self.terms.classes]

    # Scoring.

    def scores(self, probabilities: Tensor) -> Tensor:
        """The lower a class's score (rows, places), the sooner it is in the set. The likeliest's is minus infinity."""
        if self.weights is None:
            return on_log_scale(aps(probabilities))
        weighted = probabilities * self.weights
        total = weighted.sum(1, keepdim=True)
        return on_log_scale(aps(weighted / total)) - total.log()

    def floored_scores(self, probabilities: Tensor, unconfirmed: Tensor | None = None) -> Tensor:
        """With `min_probability`, every set holds the likeliest classes that add up to that, and so does any answer.

        Where the answer would be `unconfirmed` (rows, classes), the runner-up is in the set too.
        """
        scores = self.scores(probabilities)
        least: Any = self.least_probability
        if self.terms.class_floors:
            least = scores.new_tensor(self.least_probabilities)[scores.argmin(1, keepdim=True)]
        if unconfirmed is not None:
            answer, runner_up = scores.topk(2, largest=False).indices.split(1, 1)
            scores.scatter_(
                1, runner_up, scores.gather(1, runner_up).masked_fill(unconfirmed.gather(1, answer), -math.inf)
            )
        is_floored = isinstance(least, Tensor) or least
        return scores.masked_fill(aps(probabilities) < least, -math.inf) if is_floored else scores

    def offsets(self, advised: Tensor, is_last: Tensor, runner_up: Tensor, share_spent: Tensor) -> Tensor:
        """Turn the policy's offsets into those that the sets are drawn with. All five have one shape."""
        return advised.where(~is_last, advised + self.referring) if self.referring else advised

    def readvised(self, routes: Routes, advised: Tensor) -> Routes:
        """The routes as they would be, had the policy advised these offsets (steps, rows)."""
        share_spent = routes.spent / (routes.full_price or 1)
        return routes.with_offsets(self.offsets(advised, routes.is_last, routes.runner_up, share_spent))

    def outcome(self, routes: Routes, thresholds: Tensor) -> Outcome:
        return routes.outcome(thresholds)

    # Calibrating.

    def rows_needed(self, alpha: float) -> int:
        return rows_needed(alpha)

    def count(self, groups: Tensor) -> int:
        """How many calibration rows these (rows,) are worth."""
        return len(groups.unique())

    def require_rows(self, labels: Tensor, groups: Tensor, where: str = "") -> None:
        """Refuse calibration rows that are too few. `where` names their stratum."""
        alpha = max((self.terms.class_alphas or {}).values(), default=self.terms.alpha)
        needed, have = self.rows_needed(alpha), self.count(groups)
        unit, remedy = "rows", "Label and measure more rows in full"
        if have < len(groups):
            unit, remedy = "groups", "Rows of one group count once. Add groups"
        found = f"needs at least {needed:,} calibration {unit}{where} and has {have:,}"
        subject = f"The {self.terms.guarantee} guarantee at alpha = {alpha}"
        require(have >= needed, f"{subject} {found}. {remedy}, or raise `calibration` or `alpha`.")

    def parts(self, labels: Tensor) -> Tensor:
        """The part of the guarantee (rows,) that each row belongs to. One part's errors make up for no other's."""
        return labels if self.by_class else torch.zeros_like(labels)

    def sized_for(self, census: Census) -> Self:
        """Shape it to the rows that there are, before any is scored."""
        return self

    def fewest_groups(self, census: Census) -> int:
        """The least number of calibration groups that any one threshold rests on."""
        classes = len(self.terms.classes)
        part_of_class = torch.zeros(classes, dtype=torch.long)
        for number, part in enumerate(parts := self.stated_parts(), 1):
            part_of_class[part.classes] = number
        return min(census.fewest_groups(part_of_class, len(parts) + 1)[1:].tolist(), default=0)

    def has_ample_rows(self, census: Census) -> bool:
        return self.fewest_groups(census) >= AMPLE * self.rows_needed(self.terms.alpha)

    def calibrate(self, calibration: Routes, tuning: Routes) -> Tensor:
        """Set the thresholds (modalities, classes or 1). This is all that the calibration rows decide."""
        return spread(self.threshold(calibration, self.terms.alpha), calibration)

    def tolerated(self, alpha: float, calibration_groups: int, tests: int) -> float:
        """The share of later cases that may be missed before the monitor, with this many tests, takes it as a sign."""
        return tolerated_rate(alpha, calibration_groups, tests)

    # Trying it on tuning rows, which set the thresholds themselves.

    def rehearse(self, routes: Routes, alpha: float) -> Outcome:
        """Calibrate on these rows, as strictly as their number allows, and see how they end."""
        possible = reachable(alpha, round(routes.weights.sum().item()))
        return self.outcome(routes, spread(self.threshold(routes, possible), routes))

    def foresee(self, routes: Routes, alpha: float, calibration_groups: int) -> Outcome:
        """As `rehearse`, but true to a calibration of that size, where speed matters less."""
        return self.rehearse(routes, alpha)

    def likely_alphas(self, share: float = 1) -> list[float]:
        """The error that a calibration really gives strays the further from alpha, the fewer rows it may miss."""
        centre, width = share * self.terms.alpha, _ALPHA_SPREAD
        if self.terms.calibration_groups:
            width = max(math.exp(1.2 / math.sqrt(max(centre * self.terms.calibration_groups, 1))), 1.15)
        return [centre / width, centre, min(centre * min(width, _ALPHA_SPREAD), 0.99)]

    def rehearsals(self, routes: Routes) -> list[Outcome]:
        return [self.rehearse(routes, alpha) for alpha in self.likely_alphas()]

    def trial(self, routes: Routes) -> Trial:
        """A mean over several calibrations smooths the luck of one threshold."""
        abstaining, ends = self.price_of_abstaining(routes.full_price), self.rehearsals(routes)
        bills = torch.stack([end.cost + abstaining * ~end.answered for end in ends]).mean(0)
        return Trial(bills, torch.stack([~end.covered for end in ends]).double().mean(0))

    def bills(self, routes: Routes, error_price: float = 0) -> Tensor:
        return self.trial(routes).with_errors_at(error_price)

    def refers_too_soon(self, routes: Routes, longer: Routes) -> bool:
        """Would going on, as along the `longer` routes, settle more than a few of these routes' referrals?"""
        if not self.refers_last:
            return False
        referred, left = (
            sum(int((~end.answered).sum()) for end in self.rehearsals(walked)) for walked in (routes, longer)
        )
        return referred - left > _HARDLY_EVER * referred

    def price_of_abstaining(self, full_price: float) -> float:
        return self.terms.abstention_cost or 2 * full_price or 1.0

    def price_of_a_referral(self, full_price: float) -> float:
        """What the verdict charges for a case that got no answer."""
        return self.price_of_abstaining(full_price)

    def price_of_an_error(self, routes: Routes) -> float:
        """The price that the terms imply."""
        implied, unit = math.exp(min(self.usual_confidence(routes), 30)), routes.full_price or 1.0
        return min(max(implied, _ERROR_PRICES[0] * unit), _ERROR_PRICES[1] * unit)

    def saving_of_an_error(self, routes: Routes) -> float:
        """What one more error saves. With errors priced so, a policy that dodges one by luck shows as noise."""
        strict, loose = (self.rehearse(routes, alpha) for alpha in self.likely_alphas()[::2])
        errors = max(int(strict.covered.sum() - loose.covered.sum()), 1)
        return max((strict.cost - loose.cost).sum().item(), 0) / errors

    def usual_confidence(self, routes: Routes) -> float:
        """About where the threshold will lie."""
        scores, parts = cascade_scores(routes, widening=math.inf), self.parts(routes.labels)
        of_parts = [scores[parts == part] for part in parts.unique()]
        limits = torch.tensor([threshold(part, reachable(self.terms.alpha, len(part))) for part in of_parts])
        finite = routes.confidence[routes.confidence.isfinite()]
        return max(limits.quantile(0.5, interpolation="higher").item(), finite.min().item() if len(finite) else 0)

    # Tuning its own stopping rule, on tuning rows.

    def for_comparing(self, labels: Tensor) -> Self:
        """The settings under which unlike policies are compared, on rows with these labels."""
        return self

    def rescorings(self) -> list["Tuning"]:
        """The turns in which it chooses how classes are scored. Each offers variants, given the best so far."""
        return []

    def tunings(self) -> list["Tuning"]:
        """Likewise for how readily each step answers. These change only the offsets."""
        return [lambda best, _: [replace(best, referring=shift) for shift in _REFERRING]]

    def tune_sets(self, routes: Routes) -> Self:
        """Choose the sets of the cases that get no answer."""
        return self


Tuning = Callable[[Any, Routes], list[Any]]


def spread(limit: Tensor | float, routes: Routes) -> Tensor:
    """Give every modality its thresholds (modalities, classes or 1)."""
    return torch.zeros(routes.bought.shape[1], 1, dtype=torch.float64) + limit + _ROUNDING


def percent(share: float) -> str:
    return f"{100 * share:.4g}%"
