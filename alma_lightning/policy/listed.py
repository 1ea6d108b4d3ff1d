"""Modalities in the order of a list, of which a case may skip some."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from alma_lightning.beliefs import places_for
from alma_lightning.conformal.routes import NOTHING
from alma_lightning.policy.base import Advice, Policy, Situation, first_of
from alma_lightning.policy.prices import Prices
from alma_lightning.predictors.masks import last_bought


@dataclass
class ListedPolicy(Policy):
    following: Tensor  # (stages, places) where to go from a stage, by its likeliest class; past the end to give up
    offsets: Tensor  # (stages,) how much readier each stage is to answer
    keeps_its_order = True

    @classmethod
    def plain(cls, prices: Prices, classes: int) -> Self:
        """Buy every modality in turn."""
        following = torch.arange(1, len(prices) + 1)[:, None].repeat(1, places_for(classes))
        return cls(prices, following, torch.zeros(len(prices), dtype=torch.float64))

    def advise(self, situation: Situation) -> Advice:
        stage = last_bought(situation.bought)
        heading = self.following[stage, situation.probabilities.argmax(1)].where(stage != NOTHING, 0)
        # A modality that has failed, or that costs too much, is passed over.
        ahead = situation.allowed & (self.sequence >= heading[:, None])
        return Advice(first_of(ahead), self.offsets[stage])

    def describe_choice(self) -> tuple[str, list[int]]:
        return "listed", list(range(len(self.prices)))


def prefixes(modalities: int) -> Tensor:
    """The subsets (stages, modalities) that a case holds as it goes down the list."""
    return torch.ones(modalities, modalities, dtype=torch.bool).tril()
