"""All that calibration adds to a trained model."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from alma_lightning.inference.novelty import Novelty
from alma_lightning.policy.base import Policy
from alma_lightning.policy.orders import POLICIES
from alma_lightning.policy.prices import Prices


@dataclass
class Calibrated:
    policy: Policy
    thresholds: Tensor  # (modalities, classes or 1)
    margins: Tensor  # (modalities,) how much surer a case must be once that modality has failed
    first_modality: int  # every case buys it, so new cases can be checked for drift there
    profile: Tensor  # of the calibration rows in that modality
    forecast: dict[str, Any] | None
    strata: list[str] | None = None  # the thresholds then have these, and a last for any other, in front
    novelty: Novelty | None = None
    usual: dict[str, Any] | None = None  # what the calibration rows bought and spent, to compare later cases with

    def describe(self) -> dict[str, Any]:
        policy = {"name": type(self.policy).__name__} | self.policy.describe()
        return vars(self) | {"policy": policy, "novelty": self.novelty and vars(self.novelty)}

    @classmethod
    def rebuild(cls, saved: dict[str, Any], prices: Prices) -> Self:
        settings = dict(saved["policy"])
        policy: Any = POLICIES[settings.pop("name")](prices=prices, **settings)
        novelty: Any = saved.get("novelty") and Novelty(**saved["novelty"])
        return cls(**saved | {"policy": policy, "novelty": novelty})
