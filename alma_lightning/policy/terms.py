"""What the user asks of a cascade."""

from dataclasses import dataclass
from typing import get_args

from alma_lightning.conformal.guarantees import Guarantee
from alma_lightning.errors import require, require_choice, require_positive


@dataclass(frozen=True)
class Terms:
    """The settings that can change without retraining. `Cascade` documents each."""

    alpha: float
    guarantee: Guarantee
    delta: float
    max_cost: float | None
    abstention_cost: float | None
    economise: bool

    def __post_init__(self) -> None:
        for name, share in (("alpha", self.alpha), ("delta", self.delta)):
            require(1e-6 <= share < 1, f"{name} must lie between 0 and 1, such as 0.05, not {share}.")
        require_choice("guarantee", self.guarantee, get_args(Guarantee))
        require_positive(max_cost=self.max_cost, abstention_cost=self.abstention_cost)

    @property
    def skipping(self) -> bool:
        """May a case pass over a modality?"""
        return self.economise and self.guarantee != "stage"

    def price_of_abstaining(self, full_price: float) -> float:
        return self.abstention_cost or 2 * full_price or 1.0
