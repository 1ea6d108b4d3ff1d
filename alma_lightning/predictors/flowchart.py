"""A tree of questions. A case goes down it as far as what it has bought allows, and is like the rows that got there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alma_lightning import seeds
from alma_lightning.beliefs import Belief
from alma_lightning.conformal.routes import NOTHING
from alma_lightning.errors import require
from alma_lightning.estimators.plain import PlainEstimator
from alma_lightning.modalities.questions import EMPTY, Question
from alma_lightning.predictors.base import CompleteRows, Predictor, TrainingData
from alma_lightning.predictors.masks import masked_inputs
from alma_lightning.uncertainty import MEASURES

WAS_ORDERED = -1  # in place of a feature
_MOST_CLASSES = 100
_MOST_TUNING_ROWS = 6000
_DRAWS = 200


class Tree(NamedTuple):
    """The root is node 0, and a node comes before its branches."""

    modality: Tensor  # (nodes,) that it asks about; NOTHING at a leaf
    feature: Tensor  # (nodes,) among those of all modalities, or WAS_ORDERED
    cut: Tensor  # (nodes,) the answer is yes above it
    if_empty: Tensor  # (nodes,) the answer for an empty cell
    branches: Tensor  # (nodes, 2) where no and yes lead
    shares: Tensor  # (nodes, classes)
    rows: Tensor  # (nodes,) how many training rows get there

    def says_yes(self, nodes: Tensor | int, values: Tensor) -> Tensor:
        return torch.where(values == EMPTY, self.if_empty[nodes], values > self.cut[nodes])

    def reach(self, features: Tensor, bought: Tensor, ordered: Tensor | None) -> Tensor:
        """The node (rows,) at which each case needs a modality that it lacks, or has come to a leaf."""
        ordered = torch.ones_like(bought) if ordered is None else ordered
        nodes, rows = torch.zeros(len(bought), dtype=torch.long), torch.arange(len(bought))
        for _ in self.modality:  # no path is longer
            modality, feature = self.modality[nodes[rows]], self.feature[nodes[rows]]
            lacking = ordered[rows, modality] & ~bought[rows, modality] & (feature != WAS_ORDERED)
            if not len(rows := rows[(modality != NOTHING) & ~lacking]):
                break
            here = nodes[rows]
            modality, feature = self.modality[here], self.feature[here]
            yes = self.says_yes(here, features[rows, feature].where(bought[rows, modality], EMPTY))
            nodes[rows] = self.branches[here, ordered[rows, modality].where(feature == WAS_ORDERED, yes).long()]
        return nodes

    def paths(self) -> list[list[tuple[int, bool]]]:
        """For each node, the nodes above it with their answers, from the root down."""
        paths: list[list[tuple[int, bool]]] = [[] for _ in self.modality]
        for node in (self.modality != NOTHING).nonzero()[:, 0].tolist():
            for answer, branch in enumerate(self.branches[node].tolist()):
                paths[branch] = [*paths[node], (node, bool(answer))]
        return paths


class FlowchartPredictor(Predictor):
    """It has no estimator. Its tree is grown for the prices and the terms, so `planning` does that."""

    serves_any_subset = False
    learns_from_validation = asks_questions = True

    def build(self) -> None:
        limit = f"A flowchart serves up to {_MOST_CLASSES} classes, and there are {self.classes:,}."
        require(self.classes <= _MOST_CLASSES, f"{limit} Use `order: adaptive`.")
        self.anchor = nn.Parameter(torch.zeros(()))  # DDP and optimisers want a parameter

    @classmethod
    def estimators_for(cls, templates: Sequence[PlainEstimator]) -> list[PlainEstimator]:
        return []

    @property
    def settings(self) -> dict[str, Any]:
        return {"max_questions": self.fitted["max_questions"]}

    @property
    def tree(self) -> Tree:
        return Tree(*self.fitted["tree"])

    def plant(self, tree: Tree) -> None:
        """A node's uncertainty is that of the class shares which its rows leave open."""
        with seeds.seeded("nodes"):
            counts = (tree.shares * (tree.rows[:, None] + 1)).clamp_min(1e-3)
            members = torch.distributions.Dirichlet(counts).sample([_DRAWS])
        self.fitted |= {"tree": list(tree), "uncertainty": list(MEASURES[self.measure](members))}

    def questions(self) -> list[list[Question]]:
        """What can be asked of each feature."""
        return [asked for encoder in self.encoders for asked in encoder.questions()]

    def believe(
        self, features: Sequence[Tensor], bought: Tensor, tuning_groups: Tensor | None, ordered: Tensor | None
    ) -> Belief:
        nodes = self.tree.reach(torch.cat(list(features), 1), bought, ordered)
        return Belief(self.tree.shares[nodes], *(part[nodes] for part in self.fitted["uncertainty"]))

    def describe_choice(self) -> str:
        return "flowchart"

    def tuning_rows(self, data: TrainingData) -> CompleteRows:
        """The tree has learnt from them, as far as so few questions can."""
        return data.complete_rows(growing_rows(data)[:_MOST_TUNING_ROWS])

    def inputs_for(self, subset: Tensor, features: Sequence[Tensor], present: Tensor) -> Tensor:
        return masked_inputs(features, present & subset)

    def believe_roughly(self, subset: Tensor, inputs: Tensor) -> Belief:
        *features, bought = inputs.split([*self.widths, len(self.widths)], 1)
        return self.believe(features, bought.bool(), None, None)


def growing_rows(data: TrainingData) -> Tensor:
    """The labelled rows that stand for new cases, in random order."""
    rows = torch.cat([data.fair_rows(), data.validation])
    return rows[torch.randperm(len(rows), generator=seeds.generator("tuning"))]
