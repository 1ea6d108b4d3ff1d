"""Deterministic uncertainty quantification (van Amersfoort et al., 2020)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from alma_lightning.errors import require, require_positive
from alma_lightning.estimators.base import Belief
from alma_lightning.estimators.layers import stacked_mlp
from alma_lightning.estimators.network import Network
from alma_lightning.uncertainty import Measure
from alma_lightning.uncertainty.measures import bits

_MOMENTUM = 0.99


class DUQ(Network):
    """One network that projects a case once per class, and asks how near it falls to that class's centroid.

    Args:
        centroid_size: The width of a projection.
        gradient_penalty: The weight of the penalty that keeps unlike cases apart.
        length_scale: The kernel's. Null fits it.
        paper: As the ALMA paper has it: a softmax over the kernels, and EU = 1 / the largest kernel.
    """

    own_measure = True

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

    def build(self, width: int, classes: int) -> None:
        self.net: Kernels = Kernels([width, *self.hidden], classes, self.centroid_size, self.length_scale)

    def reset(self) -> None:
        super().reset()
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

    def forward(self, features: Tensor) -> Tensor:
        return self._probabilities(self.net(features[None]))

    def believe(self, features: Tensor, measure: Measure) -> Belief:
        near = self.net(features[None])[0]
        probabilities, nearest = self._probabilities(near), near.amax(1)
        # Ours is in bits, as AU is: no centroid near means no idea of the class.
        epistemic = (-nearest).clamp_max(50).exp() if self.paper else -nearest.expm1() * math.log2(self.classes)
        return Belief(probabilities, bits(probabilities), epistemic)

    def _probabilities(self, near: Tensor) -> Tensor:
        return (near.exp() if self.paper else near).softmax(-1)


class Kernels(nn.Module):
    """Log kernels (members, cases, classes). Given targets, the centroids' moving averages take a step first."""

    totals: Tensor  # (members, classes, size)
    counts: Tensor  # (members, classes, 1)

    def __init__(self, widths: list[int], classes: int, size: int, length_scale: float | None) -> None:
        super().__init__()
        self.project = stacked_mlp(1, [*widths, classes * size])
        self.start = math.log(length_scale or 0.3)
        self.log_scale = nn.Parameter(torch.zeros(1, 1, 1), requires_grad=length_scale is None)
        self.register_buffer("totals", torch.zeros(1, classes, size))
        self.register_buffer("counts", torch.zeros(1, classes, 1))

    @torch.no_grad()
    def reset(self) -> None:
        self.log_scale.fill_(self.start)
        self.totals.zero_()
        self.counts.fill_(1e-6)

    def forward(self, features: Tensor, targets: Tensor | None = None) -> Tensor:
        projections = self.project(features.mT).mT.unflatten(
            2, self.totals.shape[1:]
        )  # (members, cases, classes, size)
        if targets is not None:
            with torch.no_grad():
                self.totals.mul_(_MOMENTUM).add_((projections * targets[..., None]).sum(1))
                self.counts.mul_(_MOMENTUM).add_(targets.sum(1)[..., None]).clamp_min_(1e-6)
        distances = (projections - (self.totals / self.counts)[:, None]).square().mean(3)
        return -distances / (2 * (2 * self.log_scale).exp())
