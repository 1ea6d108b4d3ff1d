"""The search, on validation rows, for the listed policy that keeps the guarantee at the lowest cost."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from alma_lightning.conformal.routes import Routes
from alma_lightning.guarantees import Guarantee
from alma_lightning.policy import Cohort, ListedPolicy, Prices, walk
from alma_lightning.predictors.prefix import LONGEST_SKIP

FEWEST_TUNING_ROWS = 50
_MOST_FORKS = 100
_MOST_WORK, _WORK_OF_A_STEP = 2_500_000, 3000  # in probabilities scored
_FEWEST_ROWS_AT_A_FORK = 4
_NUDGES = (2.0, -2.0, 1.0, -1.0, 0.5, -0.5)


def choose_listed_policy(guarantee: Guarantee, prices: Prices, tuning: Cohort) -> tuple[ListedPolicy, Guarantee]:
    """A change is kept only if it saves more than its own standard error, so noise does not steer."""
    guarantee = guarantee.under(calibration_groups=0)  # its steps are sized for costs that the tuning rows alone give
    plain = plain_policy(guarantee, prices, tuning.classes)
    if not guarantee.skipping:
        return plain, guarantee
    # A stage should answer the more readily, the dearer it is to go on.
    onward = onward_prices(guarantee, prices).clamp_min(prices.full / 1000 + 1e-9).log()
    starts = [weight * (onward - onward.mean()) for weight in (0.5, 0, 1)] if guarantee.calibrates else [plain.offsets]
    if len(tuning) < FEWEST_TUNING_ROWS:
        return replace(plain, offsets=starts[0]), guarantee
    search = _Search(guarantee, plain, tuning.remembering(), starts)
    search.nudge_offsets()
    search.try_detours()
    search.nudge_offsets()
    return search.policy, search.guarantee


def plain_policy(guarantee: Guarantee, prices: Prices, classes: int) -> ListedPolicy:
    """Buy every modality in turn. Where no calibration follows, the offsets must be true prices."""
    policy = ListedPolicy.plain(prices, classes)
    if guarantee.calibrates:
        return policy
    return replace(policy, offsets=(onward_prices(guarantee, prices) + prices.negligible).log())


def onward_prices(guarantee: Guarantee, prices: Prices) -> Tensor:
    """What it costs when each stage does not answer (stages,)."""
    return torch.cat([prices.costs[1:], prices.costs.new_tensor([guarantee.price_of_abstaining(prices.full)])])


def clearly_cheaper(candidate: Tensor, incumbent: Tensor) -> bool:
    """Do the same rows' costs fall by more than the standard error of that fall?"""
    savings = incumbent - candidate
    return bool(savings.mean() > savings.std() / len(savings) ** 0.5 + 1e-12)


class _Search:
    def __init__(self, guarantee: Guarantee, plain: ListedPolicy, tuning: Cohort, starts: list[Tensor]) -> None:
        self.policy, self.tuning = plain, tuning
        self.routes = walk(tuning, plain, guarantee)
        self.guarantee = guarantee.tune_sets(self.routes)
        tried = map(self._with_offsets, starts)
        self.policy, self.routes = min(tried, key=lambda candidate: self.guarantee.bills(candidate[1]).mean())
        self.error_price = self.guarantee.saving_of_an_error(self.routes)
        self.bills = self.guarantee.bills(self.routes, self.error_price)

    def nudge_offsets(self) -> None:
        for size in _NUDGES:
            for nudge in size * torch.eye(len(self.policy.offsets), dtype=torch.float64):
                self._consider(*self._with_offsets(self.policy.offsets + nudge))

    def try_detours(self) -> None:
        """From each fork, try to skip some stages, and to give up."""
        stages = len(self.policy.offsets)
        work_of_a_walk = stages * (_WORK_OF_A_STEP + self.routes.scores[0].numel())
        for stage, likeliest in islice(self._forks(), min(_MOST_FORKS, _MOST_WORK // work_of_a_walk)):
            for target in [*range(stage + 2, min(stage + 2 + LONGEST_SKIP, stages)), stages]:
                detour = replace(self.policy, following=self.policy.following.clone())
                detour.following[stage, likeliest] = target
                routes = walk(self.tuning, detour, self.guarantee)
                if not self.guarantee.refers_too_soon(routes, self.routes):
                    self._consider(detour, routes)

    def _consider(self, policy: ListedPolicy, routes: Routes) -> None:
        bills = self.guarantee.bills(routes, self.error_price)
        if clearly_cheaper(bills, self.bills):
            self.policy, self.routes, self.bills = policy, routes, bills

    def _with_offsets(self, offsets: Tensor) -> tuple[ListedPolicy, Routes]:
        advised = offsets[self.routes.stage].where(self.routes.offsets.isfinite(), self.routes.offsets)
        return replace(self.policy, offsets=offsets), self.guarantee.readvised(self.routes, advised)

    def _forks(self) -> Iterator[tuple[int, int]]:
        """The (stage, likeliest class) pairs from which several rows go on; within a stage, the busiest first."""
        for stage in range(len(self.policy.offsets) - 1):
            end = self.guarantee.rehearse(self.routes, self.guarantee.terms.alpha)
            going_on = (self.routes.stage == stage) & (end.stage > stage)
            counts = self.routes.scores[going_on].argmin(1).bincount()
            for likeliest in counts.argsort(descending=True, stable=True).tolist():
                if counts[likeliest] >= _FEWEST_ROWS_AT_A_FORK:
                    yield stage, likeliest
