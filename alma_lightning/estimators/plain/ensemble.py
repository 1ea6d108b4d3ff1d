"""The members of a deep ensemble, asked in one batched product."""

import torch
from torch import Tensor

from alma_lightning.estimators.plain.base import Belief
from alma_lightning.estimators.plain.layers import CHUNK_CASES
from alma_lightning.estimators.plain.network import PlainNetwork
from alma_lightning.uncertainty import Measure, entropy

_CHUNK_PROBABILITIES = 25_000  # of each member, which then stay in the processor's cache


class PlainEnsemble(PlainNetwork):
    def forward(self, features: Tensor) -> Tensor:
        logits = [self.net(chunk.T.expand(self.members, -1, -1)) for chunk in features.split(CHUNK_CASES)]
        return torch.cat(logits, 2).softmax(1).double().mT.contiguous()  # a measure's sums are then quicker

    @property
    def chunk_rows(self) -> int:
        return min(super().chunk_rows, max(_CHUNK_PROBABILITIES // self.classes, CHUNK_CASES))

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
