"""The set that a case ends with holds its class with probability at least 1 - alpha.

With many classes, the full measurement may itself be wrong more often than alpha. One threshold for answers and sets
would then rise until nothing is answered. So a case that abstains gets a wider set, and the error allowed is spent on
answers. The widening is fixed before calibration, so the sets stay one nested family.
"""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from alma_lightning.conformal.routes import Outcome, Routes, cascade_scores
from alma_lightning.conformal.scores import threshold
from alma_lightning.guarantees.base import Guarantee, percent

_WIDENINGS = (0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 7, math.inf)


@dataclass(frozen=True)
class FinalSet(Guarantee):
    widening: float = 0

    def statement(self) -> str:
        return f"On average, the final set holds the true class for at least {percent(1 - self.terms.alpha)} of cases."

    def threshold(self, routes: Routes, alpha: float) -> float:
        return threshold(cascade_scores(routes, self.widening), alpha, routes.weights)

    def outcome(self, routes: Routes, thresholds: Tensor) -> Outcome:
        return routes.outcome(thresholds, self.widening)

    def for_comparing(self, labels: Tensor) -> Self:
        """With the widest sets, a long tail of classes counts against no policy."""
        return replace(self, widening=math.inf)

    def tune_sets(self, routes: Routes) -> Self:
        return least_widening(self, routes)


def least_widening(guarantee: Any, routes: Routes) -> Any:
    """Give a guarantee the least `widening` whose cost is within a standard error of the widest's."""
    if routes.scores.shape[2] == 2:
        return replace(guarantee, widening=0)
    best = replace(guarantee, widening=math.inf).bills(routes)
    bound = best.mean() + best.std() / len(best) ** 0.5 + 1e-12

    def is_enough(widening: float) -> bool:
        return bool(replace(guarantee, widening=widening).bills(routes).mean() <= bound)

    # Wider sets only lower the thresholds, and mostly none are needed.
    place = 0 if is_enough(0) else bisect_left(_WIDENINGS, True, 1, len(_WIDENINGS) - 1, key=is_enough)
    return replace(guarantee, widening=_WIDENINGS[place])
