"""A forest kept as tensors, so that no checkpoint holds a pickle."""

from concurrent.futures import ThreadPoolExecutor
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
        """(cases, trees), from scikit-learn's compiled descent."""
        if "trees" not in self._derived:
            columns = (getattr(self, name).cpu().split(self.sizes.tolist()) for name in NODE_FIELDS)
            self._derived["trees"] = [
                self._tree(*(part.numpy() for part in nodes)) for nodes in zip(*columns, strict=True)
            ]
        rows = features.float().cpu().numpy()
        leaves, starts = np.empty((self.trees, len(rows)), np.int32), (self.sizes.cumsum(0) - self.sizes).tolist()

        def descend(number: int) -> None:
            np.add(self._derived["trees"][number].apply(rows), starts[number], out=leaves[number], casting="unsafe")

        with ThreadPoolExecutor(torch.get_num_threads() if len(rows) > 500 else 1) as threads:
            list(threads.map(descend, range(self.trees)))
        return torch.from_numpy(np.ascontiguousarray(leaves.T)).to(features.device)

    def _tree(self, left: np.ndarray, right: np.ndarray, feature: np.ndarray, threshold: np.ndarray) -> Any:
        from sklearn.tree._tree import NODE_DTYPE, Tree

        require_sound_tree(left, right, feature, left == -1, self.width)  # the compiled code checks no index
        nodes = np.zeros(len(left), NODE_DTYPE)
        for field, column in zip(NODE_FIELDS.values(), (left, right, feature, threshold), strict=True):
            nodes[field] = column
        tree = Tree(self.width, np.ones(1, np.intp), 1)
        values = np.zeros((len(nodes), 1, 1))
        tree.__setstate__({"max_depth": 0, "node_count": len(nodes), "nodes": nodes, "values": values})
        return tree


def _normalised(values: Tensor) -> Tensor:
    return values.double() / values.double().sum(-1, keepdim=True)
