"""Draws from a Laplace posterior, taken through the linearised network."""

import torch
from torch import Tensor

from alma_lightning.estimators.plain.layers import StackedLinear
from alma_lightning.estimators.plain.network import PlainNetwork


class PlainLaplace(PlainNetwork):
    most_classes = 2000
    weights: str
    samples: int
    draws: Tensor  # (samples, uncertain weights): departures from the trained weights

    def build(self, width: int, classes: int) -> None:
        super().build(width, classes)
        self.register_buffer("draws", torch.empty(0))

    @property
    def chunk_rows(self) -> int:
        widest = max(self.classes, *(self.hidden if self.weights == "all" else [0]))
        return max(250_000 // (self.samples * widest), 16)

    def forward(self, features: Tensor) -> Tensor:
        layers, draws = self._layers(), self.draws.double()
        hidden, shift = features.T, None  # (width, cases), and each draw's first-order change to it
        if self.network:
            hidden = self.net.hidden(hidden[None], slice(None))[0]
        for layer in layers:
            outputs = layer(hidden[None])[0]
            if self.weights == "all" or layer is layers[-1]:
                width, inputs = layer.weight.shape[1:]
                weight, bias, draws = draws.tensor_split([inputs * width, (inputs + 1) * width], 1)
                direct = torch.addmm(bias.reshape(-1, 1), weight.reshape(-1, inputs), hidden).unflatten(0, (-1, width))
                shift = direct if shift is None else direct + layer.weight[0].double() @ (shift * (hidden > 0))
            hidden = outputs.relu()
        assert shift is not None
        return shift.add_(outputs).softmax(1).mT

    def _layers(self) -> list[StackedLinear]:
        return [layer for layer in self.net.children() if isinstance(layer, StackedLinear)]
