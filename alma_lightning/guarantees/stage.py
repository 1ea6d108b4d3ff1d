"""The paper's: each stage is calibrated alone. Each then gets its own chance to be wrong, so nothing is guaranteed."""

from torch import Tensor

from alma_lightning.conformal.routes import Outcome, Routes
from alma_lightning.conformal.scores import reachable, threshold
from alma_lightning.errors import require
from alma_lightning.guarantees.base import Guarantee, percent, spread


class EachStage(Guarantee):
    promises = False
    allows_any_route = False
    if_nothing_is_answered = ""

    def statement(self) -> str:
        least = percent(1 - self.terms.alpha)
        return f"Each stage alone covers {least}, as in the paper. This guarantees nothing about the cascade."

    def check(self) -> None:
        super().check()
        remedy = "Remove them, or use another guarantee."
        require(not self.terms.error_costs, f"`guarantee: stage` is the paper's, which has no `error_costs`. {remedy}")

    def count(self, groups: Tensor) -> int:
        return len(groups)

    def rehearse(self, routes: Routes, alpha: float) -> Outcome:
        return self.outcome(routes, spread(self.threshold(routes, reachable(alpha, len(routes.labels))), routes))

    def threshold(self, routes: Routes, alpha: float) -> Tensor:
        scores, stages = routes.label_score + routes.offsets, range(routes.bought.shape[1])
        return scores.new_tensor([[threshold(scores[routes.stage == stage], alpha)] for stage in stages])
