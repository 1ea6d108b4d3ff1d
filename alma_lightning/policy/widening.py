"""Larger sets for the cases that abstain, so that the error allowed can be spent on answers.

With many classes, the full measurement may itself be wrong more often than alpha. One threshold for answers and sets
then rises until nothing is answered. The widening is fixed before calibration, so the sets stay one nested family.
"""

import math
from dataclasses import replace
from typing import TypeVar

from alma_lightning.conformal.guarantees import Routes
from alma_lightning.policy.base import Policy
from alma_lightning.policy.bills import bills
from alma_lightning.policy.terms import Terms

_WIDENINGS = (0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 7, math.inf)
AnyPolicy = TypeVar("AnyPolicy", bound=Policy)


def widened(terms: Terms, policy: AnyPolicy, routes: Routes) -> tuple[AnyPolicy, Routes]:
    """With the least widening whose bill is within a standard error of the best."""
    if terms.guarantee != "cascade" or routes.scores.shape[2] == 2:
        return policy, routes
    tried = [bills(terms, policy, replace(routes, widening=widening)) for widening in _WIDENINGS]
    best = min(tried, key=lambda own: own.mean())
    bound = best.mean() + best.std() / len(best) ** 0.5 + 1e-12
    widening = next(widening for widening, own in zip(_WIDENINGS, tried, strict=True) if own.mean() <= bound)
    return replace(policy, widening=widening), replace(routes, widening=widening)
