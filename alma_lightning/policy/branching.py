"""One modality says which order to follow, as the site of a lesion says which tests are of use."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from alma_lightning.policy.base import Advice, Policy, Situation


@dataclass
class BranchingPolicy(Policy):
    switch: int  # every order begins with this modality
    centres: Tensor  # (branches, width) of its features. A case follows the nearest
    turns: Tensor  # (branches, modalities) each modality's place in the order
    onward: Tensor  # (branches, modalities) the price of going on when each comes next
    abstaining: float

    def advise(self, situation: Situation) -> Advice:
        branch = branch_of(situation.measured(self.switch), self.centres)
        request = self.request_by(situation, self.turns[branch])
        return Advice(request, self.onward[branch].where(request, math.inf).amin(1).clamp_max(self.abstaining).log())

    def describe_choice(self) -> tuple[str, list[int]]:
        return "branches", [self.switch]


def branch_of(features: Tensor, centres: Tensor) -> Tensor:
    return torch.cdist(features.double(), centres.double(), compute_mode="donot_use_mm_for_euclid_dist").argmin(1)
