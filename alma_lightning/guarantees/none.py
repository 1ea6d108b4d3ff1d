"""No guarantee: a case answers as soon as its expected error costs less than going on."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from alma_lightning.conformal.routes import Routes
from alma_lightning.errors import require
from alma_lightning.guarantees.base import Guarantee, Trial, Tuning

_NEVER = 1000  # times the dearest other outcome: a price of abstaining that nobody pays
_ANSWER_ANYWAY = 100.0  # an offset under which any lead of one class is an answer
_WEIGHT_OF_LABELS = 0.5
_SHIFTS = (-2, -1.5, -1, -0.5, 0.5, 1)


@dataclass(frozen=True)
class LeastCost(Guarantee):
    shift: float = 0  # of the threshold, for a policy that misjudges the price of going on
    promises = False
    calibrates = False
    about_answers = True

    def statement(self) -> str:
        return "Nothing is guaranteed. The plan spends least on measurements and errors together."

    def check(self) -> None:
        super().check()
        aim = "spends least on measurements and errors together"
        require(self.terms.error_costs, f"`guarantee: none` {aim}. Price errors under `error_costs`.")
        conflict = "`guarantee: none` finds its own spending, and `mean_cost` fixes it."
        require(not self.terms.mean_cost, f"{conflict} Remove one of them.")

    def offsets(self, advised: Tensor, is_last: Tensor, runner_up: Tensor, share_spent: Tensor) -> Tensor:
        if self.terms.abstention_cost:
            return advised
        return advised.masked_fill(is_last & ~advised.isneginf(), _ANSWER_ANYWAY)  # unless the policy refers the case

    def rows_needed(self, alpha: float) -> int:
        return 0

    def require_rows(self, labels: Tensor, groups: Tensor, where: str = "") -> None:
        remedy = "Remove one (--without strata)."
        require(not where, f"`strata` keeps a guarantee, and `guarantee: none` makes none. {remedy}")

    def threshold(self, routes: Routes, alpha: float) -> float:
        return self.terms.error_prices.mean().log().item() + self.shift

    def trial(self, routes: Routes) -> Trial:
        """One dear error is mostly luck, so what the predictor expected counts too."""
        end, prices = self.rehearse(routes, self.terms.alpha), self.terms.error_prices
        expected = prices.mean() * (-routes.runner_up[end.step, torch.arange(len(end.step))]).exp()
        errors = expected.lerp(prices[routes.labels] * ~end.covered, _WEIGHT_OF_LABELS)
        bills = end.cost + errors.where(end.answered, self.price_of_abstaining(routes.full_price))
        return Trial(bills, torch.zeros_like(bills))

    def price_of_abstaining(self, full_price: float) -> float:
        return self.terms.abstention_cost or _NEVER * (full_price + self.terms.error_prices.max().item())

    def price_of_a_referral(self, full_price: float) -> float:
        """Without the user's price only a novel case goes without an answer, and it counts as an error."""
        return self.terms.abstention_cost or self.terms.error_prices.mean().item()

    def price_of_an_error(self, routes: Routes) -> float:
        return self.terms.error_prices.mean().item()

    def tunings(self) -> list[Tuning]:
        return [lambda best, _: [replace(best, shift=shift) for shift in _SHIFTS]]
