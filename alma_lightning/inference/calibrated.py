"""All that calibration adds to a trained model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from alma_lightning.guarantees import Guarantee, guarantee_for
from alma_lightning.inference.familiarity import Surroundings
from alma_lightning.inference.novelty import Novelty
from alma_lightning.inference.profiles import Profile
from alma_lightning.policy import Policy, Prices, Terms
from alma_lightning.policy.storing import describe_policy, rebuild_policy


@dataclass
class Calibrated:
    policy: Policy
    guarantee: Guarantee  # as it was tuned for the policy
    thresholds: Tensor  # (modalities, classes or 1)
    margins: Tensor  # (modalities,) how much surer a case must be once that modality has failed
    strata: list[str] | None = None  # the thresholds then have these, and a last for any other, in front
    novelty: Novelty | None = None
    surroundings: Sequence[Surroundings | None] = ()  # of each modality, for `unfamiliar`
    secret: int = 0  # from which audits are drawn. Whatever is made of this model keeps it
    settling: Tensor | None = None  # (modalities, 2) from which `priority` is worked out
    # These are worked out from the held-out rows when they are first needed, and then serve without those.
    forecast: dict[str, Any] | None = None
    usual: dict[str, Any] | None = None
    profiles: list[Profile | None] | None = None  # of each modality

    @property
    def always_ordered(self) -> list[int]:
        """The tests that every calibration row had in its order. They say nothing of a case without one."""
        mask = (self.usual or {}).get("always_ordered")
        return [] if mask is None else mask.nonzero()[:, 0].tolist()

    def describe(self) -> dict[str, Any]:
        profiles: Any = self.profiles
        return vars(self) | {
            "policy": describe_policy(self.policy),
            "guarantee": {name: value for name, value in vars(self.guarantee).items() if name != "terms"},
            "novelty": self.novelty and vars(self.novelty),
            "surroundings": [around and list(around) for around in self.surroundings],
            "profiles": profiles and [profile and profile._asdict() for profile in profiles],
        }

    @classmethod
    def rebuild(cls, saved: dict[str, Any], prices: Prices, terms: Terms, trust: bool) -> Self:
        parts: dict[str, Any] = {
            "policy": rebuild_policy(saved["policy"], prices, trust),
            "guarantee": guarantee_for(terms, **saved["guarantee"]),
            "novelty": saved["novelty"] and Novelty(**saved["novelty"]),
            "surroundings": [around and Surroundings(*around) for around in saved["surroundings"]],
            "profiles": saved["profiles"] and [profile and Profile(**profile) for profile in saved["profiles"]],
        }
        return cls(**saved | parts)
