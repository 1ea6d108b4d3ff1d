"""The members of a deep ensemble, asked in one batched product."""

import torch
from torch import Tensor

from alma_lightning.estimators.plain.base import Belief
from alma_lightning.estimators.plain.network import PlainNetwork
from alma_lightning.uncertainty import Measure, entropy


class PlainEnsemble(PlainNetwork):
    def forward(self, features: Tensor) -> Tensor:
        return self.net(features.T.expand(self.members, -1, -1)).softmax(1).double().mT

    def predict_roughly(self, features: Tensor, measure: Measure = entropy) -> Belief:
        return self._predict(features, measure, torch.float32)
