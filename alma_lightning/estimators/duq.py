"""Deterministic uncertainty quantification (van Amersfoort et al., 2020)."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from alma_lightning.errors import require, require_positive
from alma_lightning.estimators.network import Network
from alma_lightning.estimators.plain.duq import PlainDUQ


class DUQ(PlainDUQ, Network):
    """One network that projects a case once per class, and asks how near it falls to that class's centroid.

    Args:
        centroid_size: The width of a projection.
        gradient_penalty: The weight of the penalty that keeps unlike cases apart.
        length_scale: The kernel's. Null fits it.
        paper: As the ALMA paper has it: a softmax over the kernels, and EU = 1 / the largest kernel.
    """

    def __init__(
        self,
        centroid_size: int = 16,
        gradient_penalty: float = 0.01,
        length_scale: float | None = None,
        paper: bool = False,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        require_positive(centroid_size=centroid_size, length_scale=length_scale)
        require(gradient_penalty >= 0, f"gradient_penalty must be 0 or more, not {gradient_penalty}.")
        self.centroid_size, self.gradient_penalty = centroid_size, gradient_penalty
        self.length_scale, self.paper = length_scale, paper

    def reset(self, seed: int) -> None:
        super().reset(seed)
        self.net.reset()

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        penalised = self.training and self.gradient_penalty > 0
        features = features.detach().requires_grad_(penalised)
        targets = one_hot(labels, self.classes).float()  # (members, cases, classes)
        near = self.net(features, targets if self.training else None).float().clamp_max(-1e-6)  # log kernels
        loss = -(targets * near + (1 - targets) * (-near.expm1()).log()).sum(2).mean(1)
        if penalised:
            (slopes,) = torch.autograd.grad(near.exp().sum(), features, create_graph=True)
            loss = loss + self.gradient_penalty * (slopes.norm(dim=2) - 1).square().mean(1)
        return loss
