"""The search, on validation rows, for the policy that keeps the promise at the lowest bill."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from alma_lightning.acquisition.calibration import Sample, rehearse
from alma_lightning.acquisition.policy import Policy, Terms
from alma_lightning.conformal.guarantees import Routes

_FEWEST_ROWS = 50
_MOST_DETOURS = 300
_FARTHEST_SKIP = 3


def choose_policy(terms: Terms, costs: Tensor, classes: int, validation: Sample) -> Policy:
    """A change is kept only if it saves more than its own standard error, so noise does not steer."""
    policy = Policy.plain(terms.guarantee, costs, classes, terms.max_cost)
    if not terms.skipping:
        return policy
    # A stage should answer the more readily, the dearer it is to go on.
    onward = onward_costs(terms, costs).clamp_min(costs.sum() / 1000 + 1e-9).log()
    starts = [replace(policy, offsets=weight * (onward - onward.mean())) for weight in (0.5, 0, 1)]
    if len(validation.labels) < _FEWEST_ROWS:
        return starts[0]
    routes = validation.routes(policy)
    search = _Search(terms, min(starts, key=lambda start: bills(terms, start, routes).mean()), routes)
    search.nudge_offsets()
    for stage, likeliest in islice(search.open_cells(), _MOST_DETOURS // _FARTHEST_SKIP):
        for target in sorted({*range(stage + 2, min(stage + 2 + _FARTHEST_SKIP, len(costs))), len(costs)}):
            following = search.policy.following.clone()
            following[stage, likeliest] = target
            detour = replace(search.policy, following=following)
            search.consider(detour, validation.routes(detour))
    search.nudge_offsets()
    return search.policy


def onward_costs(terms: Terms, costs: Tensor) -> Tensor:
    """What it costs when each stage does not answer."""
    return torch.cat([costs[1:], costs.new_tensor([terms.price_of_abstaining(costs)])])


def bills(terms: Terms, policy: Policy, routes: Routes, error_price: float = 0) -> Tensor:
    """Each row's bill, abstention included. The mean over three alphas smooths the luck of one threshold."""
    outcomes = [rehearse(policy, routes, alpha) for alpha in _alphas(terms)]
    abstaining = terms.price_of_abstaining(policy.costs)
    return torch.stack([o.cost + abstaining * ~o.answered + error_price * ~o.covered for o in outcomes]).mean(0)


def _alphas(terms: Terms) -> list[float]:
    # Certifying the answers takes a margin, so that guarantee works at a lower error.
    centre = terms.alpha * (0.6 if terms.guarantee == "answers" else 1)
    return [centre / 1.5, centre, min(centre * 1.5, 0.99)]


class _Search:
    def __init__(self, terms: Terms, policy: Policy, routes: Routes) -> None:
        self.terms, self.policy, self.routes = terms, policy, routes
        # Errors are priced at what they save at the margin, so a change that dodges one by luck shows as noise.
        strict, _, loose = (rehearse(policy, routes, alpha) for alpha in _alphas(terms))
        errors = max(int(strict.covered.sum() - loose.covered.sum()), 1)
        self.error_price = max((strict.cost - loose.cost).sum().item(), 0) / errors
        self.bills = bills(terms, policy, routes, self.error_price)

    def consider(self, policy: Policy, routes: Routes) -> None:
        candidate = bills(self.terms, policy, routes, self.error_price)
        savings = self.bills - candidate
        if savings.mean() > savings.std() / len(savings) ** 0.5 + 1e-12:
            self.policy, self.routes, self.bills = policy, routes, candidate

    def nudge_offsets(self) -> None:
        for step in (2.0, -2.0, 1.0, -1.0, 0.5, -0.5):
            for nudge in step * torch.eye(len(self.policy.offsets), dtype=torch.float64):
                self.consider(replace(self.policy, offsets=self.policy.offsets + nudge), self.routes)

    def open_cells(self) -> Iterator[tuple[int, int]]:
        """The (stage, likeliest class) pairs from which several rows go on, the busiest first."""
        for stage in range(len(self.policy.costs) - 1):
            going_on = self.routes.visited[stage] & (rehearse(self.policy, self.routes, self.terms.alpha).stage > stage)
            counts = self.routes.scores[stage, going_on].argmin(1).bincount()
            yield from (
                (stage, label) for label in counts.argsort(descending=True, stable=True).tolist() if counts[label] >= 4
            )
