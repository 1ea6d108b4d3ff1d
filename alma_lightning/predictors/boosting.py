"""Boosted trees. scikit-learn grows them, and they are kept as tensors, so that deciding does without it."""

from typing import NamedTuple, Self

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import pad

_DEPTH = 4
_BOOSTING = {"max_iter": 40, "learning_rate": 0.25, "max_leaf_nodes": 10, "max_depth": _DEPTH, "l2_regularization": 1}
_MOST_SPLITS = 200  # features times the trees of one iteration
_ROWS_A_LEAF = 10
_CHUNK_ROWS = 1000


class BoostedTrees(NamedTuple):
    """The nodes of all trees. A leaf is its own child."""

    roots: Tensor  # (iterations, classes), or (iterations, 1) for the second of two classes
    columns: Tensor  # (nodes,) past the width, it is that column again, with its empty cells going right
    cuts: Tensor  # (nodes,)
    children: Tensor  # (nodes, 2)
    values: Tensor  # (nodes,)
    start: Tensor  # (classes or 1,)

    @staticmethod
    def can_learn(width: int, classes: int) -> bool:
        return width * (classes if classes > 2 else 1) <= _MOST_SPLITS

    @classmethod
    def fit(cls, inputs: Tensor, labels: Tensor, classes: int, repeats: int = 1) -> Self | None:
        """`inputs` (rows, width) are NaN where not known. Each case stands in so many `repeats`."""
        from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import

        if len(labels.unique()) < classes or inputs.isnan().all(0).any():
            return None
        settings = _BOOSTING | {"min_samples_leaf": round(_ROWS_A_LEAF * repeats**0.5), "max_bins": 127}
        with threadpool_limits(1, "openmp"):  # on so small a table, threads mostly wait for each other
            model = HistGradientBoostingClassifier(early_stopping=False, **settings).fit(inputs.numpy(), labels.numpy())
        trees = [tree.nodes for iteration in model._predictors for tree in iteration]  # noqa: SLF001
        roots, nodes = np.cumsum([0, *map(len, trees[:-1])]), np.concatenate(trees)
        children = np.stack([nodes["left"], nodes["right"]], 1) + roots.repeat(list(map(len, trees)))[:, None]
        children = np.where(nodes["is_leaf"][:, None], np.arange(len(nodes))[:, None], children)
        columns = nodes["feature_idx"] + inputs.shape[1] * (nodes["missing_go_to_left"] == 0)
        cuts = nodes["num_threshold"].clip(max=np.finfo(np.float32).max / 2)  # infinite where only emptiness counts
        start = model._baseline_prediction[0]  # noqa: SLF001
        parts = roots.reshape(model.n_iter_, -1), columns, cuts, children, nodes["value"], start
        return cls(*(torch.from_numpy(part.copy()) for part in parts))

    def log_probabilities(self, inputs: Tensor) -> Tensor:
        """(rows, classes)"""
        both = torch.cat([inputs.nan_to_num(-torch.inf), inputs.nan_to_num(torch.inf)], 1).float().double().numpy()
        roots, columns, cuts, children, values, _ = (part.numpy() for part in self)
        sums = np.empty((len(both), roots.shape[1]))
        for first in range(0, len(both), _CHUNK_ROWS):
            chunk, nodes = both[first : first + _CHUNK_ROWS], roots
            starts = np.arange(len(chunk))[:, None, None] * chunk.shape[1]
            for _ in range(_DEPTH):
                nodes = children.take(2 * nodes + (chunk.take(starts + columns.take(nodes)) > cuts.take(nodes)))
            sums[first : first + _CHUNK_ROWS] = values.take(nodes).sum(1)
        return pad(torch.from_numpy(sums) + self.start, (int(len(self.start) == 1), 0)).log_softmax(1)
