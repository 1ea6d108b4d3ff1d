"""Plans on trial, and how far the choice among them flatters the tuning rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch

from alma_lightning import seeds
from alma_lightning.conformal.routes import Routes
from alma_lightning.guarantees import Guarantee, Trial
from alma_lightning.policy import Cohort, Policy, walk

_RESAMPLES = 200
_SHORTFALL = 2  # a resample's noise competes with that of the rows, so it shows only about half of the optimism


@dataclass
class Candidate:
    policy: Any  # a Policy, of the kind that was tried
    guarantee: Guarantee  # as it is tuned for this policy
    routes: Routes
    trial: Trial

    @property
    def bill(self) -> float:
        return self.trial.bills.mean().item()

    def with_sets(self) -> Guarantee:
        return self.guarantee.tune_sets(self.routes)


def cheapest(candidates: Iterable[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.bill)


class Trials:
    """Tries plans on the same rows, and remembers how each did."""

    def __init__(self, rows: Cohort) -> None:
        self.rows, self._trials = rows, list[Trial]()

    def walked(self, policy: Policy, guarantee: Guarantee, rows: Cohort | None = None) -> Candidate:
        return self._tried(policy, guarantee, walk(rows or self.rows, policy, guarantee))

    def rescored(self, policy: Policy, guarantee: Guarantee) -> Candidate:
        """With each class's own price for an error, and the tightest way to calibrate."""
        rows = self.rows.replaying()
        best = self.walked(policy, guarantee, rows)
        for variants in guarantee.rescorings():
            for variant in variants(best.guarantee, best.routes):
                routes = best.routes if variant.weights is best.guarantee.weights else walk(rows, policy, variant)
                best = cheapest([best, self._tried(policy, variant, routes)])
        return best

    def tuned(self, best: Candidate) -> Candidate:
        """With the readiness of each step to answer. It must not be tuned yet."""
        plain = best
        for variants in best.guarantee.tunings():
            for variant in variants(best.guarantee, plain.routes):
                routes = variant.readvised(plain.routes, plain.routes.offsets)
                best = cheapest([best, self._tried(best.policy, variant, routes)])
        return best

    def with_optimism(self, winner: Candidate) -> Candidate:
        """By the bootstrap: a resample picks its own winner, which misses fewer of its rows than of all."""
        guarantee, labels = winner.guarantee, self.rows.labels
        weights = torch.ones(len(labels)) if guarantee.weights is None else guarantee.weights[labels]
        bills, missed = (torch.stack(parts) for parts in zip(*self._trials, strict=True))  # (trials, rows)
        loose, strict = (guarantee.rehearse(winner.routes, alpha) for alpha in guarantee.likely_alphas()[::-2])
        abstaining = guarantee.price_of_abstaining(winner.routes.full_price)
        saved = (strict.cost - loose.cost + abstaining * (loose.answered.double() - strict.answered.double())).sum()
        price = weights * saved.clamp_min(0) / weights[strict.covered & ~loose.covered].sum().clamp_min(weights.min())
        draws = torch.poisson(torch.ones(_RESAMPLES, len(labels)).double(), seeds.generator("optimism")) - 1
        draws -= draws.mean(0)
        winners = (bills.sum(1) + draws @ (bills + price * missed).T).argmin(1)
        hidden = _SHORTFALL * -(draws * missed[winners]).sum(1).mean()
        noise = guarantee.parts(labels).bincount(winner.trial.missed).sqrt().sum().clamp_min(1)
        optimism = max((hidden / noise).item(), 0)
        return replace(winner, guarantee=replace(guarantee, optimism=optimism))

    def _tried(self, policy: Policy, guarantee: Guarantee, routes: Routes) -> Candidate:
        self._trials.append(trial := guarantee.trial(routes))
        return Candidate(policy, guarantee, routes, trial)
