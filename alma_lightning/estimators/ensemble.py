"""Deep ensembles (Lakshminarayanan et al., 2017)."""

from typing import Any

import torch
from torch import Tensor

from alma_lightning.errors import require_positive
from alma_lightning.estimators.base import Belief
from alma_lightning.estimators.network import Network
from alma_lightning.uncertainty import Measure, entropy


class DeepEnsemble(Network):
    """Networks that start apart and disagree where data is scarce. The default, and a safe choice.

    Args:
        members: How many networks.
    """

    def __init__(self, members: int = 5, **training: Any) -> None:
        super().__init__(**training)
        require_positive(members=members)
        self.members = members

    def forward(self, features: Tensor) -> Tensor:
        return self.net(features.T.expand(self.members, -1, -1)).softmax(1).double().mT

    def _screen(self, features: Tensor, measure: Measure = entropy) -> Belief:
        return self._predict(features, measure, torch.float32)
