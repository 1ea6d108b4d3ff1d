"""DUQ's kernels: how near a case falls to each class's centroid."""

import math

import torch
from torch import Tensor, nn

from alma_lightning.estimators.plain.base import Belief
from alma_lightning.estimators.plain.network import PlainNetwork
from alma_lightning.uncertainty import Measure
from alma_lightning.uncertainty.measures import bits

_MOMENTUM = 0.99


class PlainDUQ(PlainNetwork):
    own_measure = True
    most_classes = 1000
    centroid_size: int
    length_scale: float | None
    paper: bool

    def build(self, width: int, classes: int) -> None:
        projection = self.layers(classes * self.centroid_size)
        self.net: Kernels = Kernels(projection, classes, self.centroid_size, self.length_scale)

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

    def __init__(self, project: nn.Module, classes: int, size: int, length_scale: float | None) -> None:
        super().__init__()
        self.project = project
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
        projections = self.project(features.mT).mT
        projections = projections.unflatten(2, self.totals.shape[1:])  # (members, cases, classes, size)
        if targets is not None:
            with torch.no_grad():
                self.totals.mul_(_MOMENTUM).add_((projections * targets[..., None]).sum(1))
                self.counts.mul_(_MOMENTUM).add_(targets.sum(1)[..., None]).clamp_min_(1e-6)
        distances = (projections - (self.totals / self.counts)[:, None]).square().mean(3)
        return -distances / (2 * (2 * self.log_scale).exp())
