"""A policy that has been tried on tuning rows, and whether one is really cheaper than another."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from torch import Tensor

from alma_lightning.conformal.routes import Routes
from alma_lightning.guarantees import Guarantee
from alma_lightning.policy.base import Policy
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.walk import walk


@dataclass
class Candidate:
    policy: Policy
    guarantee: Guarantee  # as it is tuned for this policy
    routes: Routes

    @classmethod
    def walked(cls, policy: Policy, guarantee: Guarantee, rows: Cohort) -> Self:
        return cls(policy, guarantee, walk(rows, policy, guarantee))

    @cached_property
    def bill(self) -> float:
        return self.guarantee.bills(self.routes).mean().item()


def cheapest(candidates: list[Candidate]) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.bill)


def clearly_cheaper(candidate: Tensor, incumbent: Tensor) -> bool:
    """Do the same rows' bills fall by more than the standard error of that fall?"""
    savings = incumbent - candidate
    return bool(savings.mean() > savings.std() / len(savings) ** 0.5 + 1e-12)
