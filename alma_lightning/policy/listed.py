"""Modalities in the order of a list, of which a case may skip some."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import NOTHING, Guarantee
from alma_lightning.policy.base import Advice, Policy
from alma_lightning.policy.prices import Prices
from alma_lightning.predictors.masks import last_bought
from alma_lightning.predictors.opinions import places_for


@dataclass
class ListedPolicy(Policy):
    following: Tensor  # (stages, places) where to go from a stage, by its likeliest class; past the end to give up
    offsets: Tensor  # (stages,) how much readier each stage is to answer

    @classmethod
    def plain(cls, guarantee: Guarantee, prices: Prices, classes: int) -> Self:
        """Every modality in turn."""
        following = torch.arange(1, len(prices) + 1)[:, None].repeat(1, places_for(classes))
        return cls(guarantee, prices, following, torch.zeros(len(prices), dtype=torch.float64))

    def advise(self, probabilities: Tensor, bought: Tensor, failed: Tensor) -> Advice:
        stage = last_bought(bought)
        heading = self.following[stage, probabilities.argmax(1)].where(stage != NOTHING, 0)
        # A modality that has failed, or that costs too much, is passed over.
        ahead = self.prices.allowed(bought, failed) & (torch.arange(len(self.prices)) >= heading[:, None])
        return Advice(ahead.byte().argmax(1).where(ahead.any(1), NOTHING), self.offsets[stage])
