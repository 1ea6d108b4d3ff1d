"""The members of a deep ensemble, asked in one batched product."""

import torch
from torch import Tensor

from alma_lightning.estimators.plain.base import Belief
from alma_lightning.estimators.plain.network import PlainNetwork
from alma_lightning.uncertainty import Measure, entropy


class PlainEnsemble(PlainNetwork):
    def forward(self, features: Tensor) -> Tensor:
        return self.net(features.T.expand(self.members, -1, -1)).softmax(1).double().mT

    @property
    def chunk_rows(self) -> int:
        return min(super().chunk_rows, 256)  # the hidden layers then stay in the processor's cache

    @property
    def members_as_folds(self) -> int:
        return self.members if self.members > 1 else 0

    @torch.no_grad()
    def logits(self, features: Tensor, member: int | None = None) -> Tensor:
        """(members, cases, classes) in float64 on the CPU, of all members or of one."""
        chosen = slice(None) if member is None else slice(member, member + 1)
        device = "cpu" if self.anchor.device.type == "mps" else self.anchor.device  # Apple's GPUs lack float64
        outputs = self.net.of_members(features.to(device).T.expand(self.members, -1, -1)[chosen], chosen)
        return outputs.mT.cpu().double()

    def predict_roughly(self, features: Tensor, measure: Measure = entropy) -> Belief:
        return self._predict(features, measure, torch.float32)
