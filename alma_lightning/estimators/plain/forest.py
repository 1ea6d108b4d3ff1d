"""A forest kept as tensors, so that a checkpoint holds no pickle and suits any version of scikit-learn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from alma_lightning.checkpoint.classifiers import require_sound_tree
from alma_lightning.estimators.plain.base import Belief, PlainEstimator
from alma_lightning.uncertainty import Measure, entropy, variance

# Each buffer, and scikit-learn's name for that field of a node.
NODE_FIELDS = {"left": "left_child", "right": "right_child", "feature": "feature", "threshold": "threshold"}
_DESCENDING_ROWS, _LEVELS_AT_ONCE = 256, 4


class PlainForest(PlainEstimator):
    keeps_training_rows = False
    most_classes = 2000
    chunk_rows = 16384
    trees: int
    sizes: Tensor  # (trees,) their numbers of nodes
    values: Tensor  # (nodes, classes)

    def build(self, width: int, classes: int) -> None:
        for name in ("sizes", "values", *NODE_FIELDS):
            self.register_buffer(name, torch.empty(0))
        self._derived: dict[Any, Any] = {}
        self.register_load_state_dict_post_hook(PlainForest._forget_derived)

    def _forget_derived(self, *_: Any) -> None:
        self._derived = {}

    def forward(self, features: Tensor) -> Tensor:
        return _normalised(self.values[self._leaves(features).T])

    def believe(self, features: Tensor, measure: Measure) -> Belief:
        if measure not in (entropy, variance):
            parts = [PlainEstimator.believe(self, chunk, measure) for chunk in features.split(256)]
            return Belief(*map(torch.cat, zip(*parts, strict=True)))
        # For an additive split, a leaf's AU is known in advance and the members never need to be laid out.
        if measure not in self._derived:
            values = _normalised(self.values)
            self._derived[measure] = torch.cat([values, measure(values[None]).aleatoric[:, None]], 1).float()
        # Float32 has the fast kernel, and each row's sum has one order whatever its batch.
        sums = embedding_bag(self._leaves(features), self._derived[measure].to(features.device), mode="sum")
        probabilities, aleatoric = _normalised(sums[:, :-1]), sums[:, -1].double() / self.trees
        return Belief(probabilities, aleatoric, (measure(probabilities[None]).aleatoric - aleatoric).clamp_min(0))

    def _leaves(self, features: Tensor) -> Tensor:
        """(cases, trees). All descend together, and those that have arrived drop out now and then."""
        if "nodes" not in self._derived:
            self._derived["nodes"] = self._nodes()
        roots, children, columns, thresholds, is_leaf = self._derived["nodes"]
        rows = features.float().cpu().numpy()
        leaves = np.tile(roots, (len(rows), 1))
        for first in range(0, len(rows), _DESCENDING_ROWS):
            cells, arrived = (part[first : first + _DESCENDING_ROWS].ravel() for part in (rows, leaves))
            going, nodes = np.arange(len(arrived)), arrived
            starts = going // len(roots) * self.width
            while len(going):
                for _ in range(_LEVELS_AT_ONCE):
                    nodes = children.take(
                        2 * nodes + (cells.take(starts + columns.take(nodes)) > thresholds.take(nodes))
                    )
                arrived[going], left = nodes, np.flatnonzero(~is_leaf.take(nodes))
                going, nodes, starts = going.take(left), nodes.take(left), starts.take(left)
        return torch.from_numpy(leaves).to(features.device)

    def _nodes(self) -> tuple[np.ndarray, ...]:
        """Numbered through all trees. A leaf is its own child."""
        left, right, columns, thresholds = (getattr(self, name).cpu().numpy() for name in NODE_FIELDS)
        sizes, is_leaf = self.sizes.cpu().numpy(), left == -1
        roots = sizes.cumsum() - sizes
        children = np.stack([left, right]) + roots.repeat(sizes)
        require_sound_tree(children[0], children[1], columns, is_leaf, self.width)  # or a descent might never end
        children = np.where(is_leaf, np.arange(len(left)), children)
        return roots, children.T.ravel(), np.where(is_leaf, 0, columns), thresholds, is_leaf


def _normalised(values: Tensor) -> Tensor:
    return values.double() / values.double().sum(-1, keepdim=True)
