"""Follow a tree of questions, and buy what the next one needs."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from alma_lightning.conformal.routes import NOTHING
from alma_lightning.policy.base import Advice, Policy, Situation, first_of
from alma_lightning.predictors.flowchart import Tree


@dataclass
class FlowchartPolicy(Policy):
    tree: list[Tensor]  # the parts of a Tree
    needs: Tensor  # (nodes, modalities) what a node's question takes that no earlier one has, with its prerequisites
    offsets: Tensor  # (nodes,)
    further: Tensor  # (nodes,) the first modality on the way there that was not ordered, or NOTHING

    def advise(self, situation: Situation) -> Advice:
        nodes, failed = self._reach(situation), situation.failed.any(1)
        request = first_of(self.needs[nodes] & situation.allowed & ~failed[:, None])
        # A case that has begun on a question's prerequisites does not answer midway. After a failure it is referred.
        midway = (self.needs[nodes] & situation.bought).any(1)
        return Advice(request, self.offsets[nodes].masked_fill(midway | failed, -math.inf))

    def beyond_the_order(self, situation: Situation) -> Tensor:
        return self.further[self._reach(situation)].masked_fill(situation.failed.any(1), NOTHING)

    def describe_choice(self) -> tuple[str, list[int]]:
        return "flowchart", []

    def _reach(self, situation: Situation) -> Tensor:
        features = torch.cat(list(map(situation.measured, range(len(self.prices)))), 1)
        ordered = situation.bought | situation.failed | situation.untried
        return Tree(*self.tree).reach(features, situation.bought, ordered)
