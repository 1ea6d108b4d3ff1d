"""The search, on validation rows, for the listed policy that keeps the promise at the lowest bill."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import Routes
from alma_lightning.policy.backtest import Backtest
from alma_lightning.policy.bills import bills, clearly_cheaper, marginal_error_price
from alma_lightning.policy.calibration import self_calibrated
from alma_lightning.policy.listed import ListedPolicy
from alma_lightning.policy.prices import Prices
from alma_lightning.policy.terms import Terms
from alma_lightning.policy.widening import widened
from alma_lightning.predictors.prefix import LONGEST_SKIP

FEWEST_TUNING_ROWS = 50
_MOST_FORKS = 100
_MOST_WORK, _WORK_OF_A_STEP = 2_500_000, 3000  # in probabilities scored
_FEWEST_ROWS_AT_A_FORK = 4
_NUDGES = (2.0, -2.0, 1.0, -1.0, 0.5, -0.5)


def choose_listed_policy(terms: Terms, prices: Prices, tuning: Backtest) -> ListedPolicy:
    """A change is kept only if it saves more than its own standard error, so noise does not steer."""
    terms = replace(terms, calibration_groups=0)  # its steps are sized for bills that the tuning rows alone give
    plain = plain_policy(terms, prices, tuning.classes)
    if not terms.skipping:
        return plain
    # A stage should answer the more readily, the dearer it is to go on.
    onward = onward_prices(terms, prices).clamp_min(prices.full / 1000 + 1e-9).log()
    starts = [weight * (onward - onward.mean()) for weight in (0.5, 0, 1)]
    if terms.guarantee == "none":
        starts = [plain.offsets]
    if len(tuning) < FEWEST_TUNING_ROWS:
        return replace(plain, offsets=starts[0])
    tuning = tuning.remembering()
    plain, routes = widened(terms, plain, tuning.routes(plain))
    candidates = [_with_offsets(plain, routes, offsets) for offsets in starts]
    search = _Search(terms, *min(candidates, key=lambda candidate: bills(terms, *candidate).mean()))
    search.nudge_offsets()
    work_of_a_walk = len(prices) * (_WORK_OF_A_STEP + routes.scores[0].numel())
    for stage, likeliest in islice(search.forks(), min(_MOST_FORKS, _MOST_WORK // work_of_a_walk)):
        skips, give_up = range(stage + 2, min(stage + 2 + LONGEST_SKIP, len(prices))), len(prices)
        for target in [*skips, give_up]:
            following = search.policy.following.clone()
            following[stage, likeliest] = target
            detour = replace(search.policy, following=following)
            search.consider(detour, tuning.routes(detour))
    search.nudge_offsets()
    return search.policy


def plain_policy(terms: Terms, prices: Prices, classes: int) -> ListedPolicy:
    """Every modality in turn. Where no calibration follows, the offsets must be true prices."""
    policy = replace(ListedPolicy.plain(terms.guarantee, prices, classes), **terms.policy_settings())
    if terms.guarantee != "none":
        return policy
    return replace(policy, offsets=(onward_prices(terms, prices) + prices.negligible).log())


def onward_prices(terms: Terms, prices: Prices) -> Tensor:
    """What it costs when each stage does not answer (stages,)."""
    return torch.cat([prices.costs[1:], prices.costs.new_tensor([terms.price_of_abstaining(prices.full)])])


def _with_offsets(policy: ListedPolicy, routes: Routes, offsets: Tensor) -> tuple[ListedPolicy, Routes]:
    """Offsets change no route, so the rows need not walk again."""
    own = offsets[routes.modality].where(routes.offsets.isfinite() & (routes.offsets != policy.closing), routes.offsets)
    return replace(policy, offsets=offsets), replace(routes, offsets=own)


class _Search:
    def __init__(self, terms: Terms, policy: ListedPolicy, routes: Routes) -> None:
        self.terms, self.policy, self.routes = terms, policy, routes
        self.error_price = marginal_error_price(terms, policy, routes)
        self.bills = bills(terms, policy, routes, self.error_price)

    def consider(self, policy: ListedPolicy, routes: Routes) -> None:
        candidate = bills(self.terms, policy, routes, self.error_price)
        if clearly_cheaper(candidate, self.bills):
            self.policy, self.routes, self.bills = policy, routes, candidate

    def nudge_offsets(self) -> None:
        for size in _NUDGES:
            for nudge in size * torch.eye(len(self.policy.offsets), dtype=torch.float64):
                self.consider(*_with_offsets(self.policy, self.routes, self.policy.offsets + nudge))

    def forks(self) -> Iterator[tuple[int, int]]:
        """The (stage, likeliest class) pairs from which several rows go on; within a stage, the busiest first."""
        for stage in range(len(self.policy.offsets) - 1):
            end = self_calibrated(self.policy, self.routes, self.terms.alpha)
            going_on = (self.routes.modality == stage) & (end.stage > stage)
            counts = self.routes.scores[going_on].argmin(1).bincount()
            for likeliest in counts.argsort(descending=True, stable=True).tolist():
                if counts[likeliest] >= _FEWEST_ROWS_AT_A_FORK:
                    yield stage, likeliest
