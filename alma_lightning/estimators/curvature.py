"""The last layer's Kronecker factors in closed form, as a backend for laplace-torch.

Its own takes a backward pass, and a matrix for every row, for each class: 17 GB at 1,000 classes.
"""

from typing import Any

import torch
from laplace.curvature import GGNInterface
from laplace.utils import Kron
from torch import Tensor


class LastLayerCurvature(GGNInterface):
    @torch.no_grad()
    def kron(self: Any, x: Any, y: Tensor, N: int, **_: Any) -> tuple[Tensor, Kron]:
        logits, hidden = self.model.forward_with_features(x)
        probabilities = logits.softmax(1)
        outputs = probabilities.sum(0).diag() - probabilities.T @ probabilities  # (classes, classes)
        factors: Any = [[outputs, hidden.T @ hidden / N], [outputs.clone()]]  # of the weights, and of the biases
        return self.lossfunc(logits, y), Kron(factors)
