"""Sharp cuts. A network is slow to learn that a test turns abnormal at one value; a shallow tree finds it at once."""

import numpy as np
import torch
from torch import Tensor

_RAMPS_A_COLUMN = 6
_MOST_RAMPS = 64
_STEEPNESS = 50  # features are on a scale of about 1
_MOST_ROWS = 10_000
_FEWEST_ROWS_A_LEAF = 10
_LEAST_GAIN = 10  # bits over all rows. Noise seldom gains that much, so a small or noisy table gets few cuts
_JOINT_LEAVES = 24


def ramp_count(columns: int) -> int:
    return min(_RAMPS_A_COLUMN * columns, _MOST_RAMPS)


def find_cuts(features: Tensor, known: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The column and the value (cuts,) of the most telling cuts. `features` and `known` are (rows, columns).

    They come from a tree on each column, and from one on all, which finds what matters only after another cut.
    """
    from sklearn.tree import DecisionTreeClassifier  # slow to import

    step = len(labels) // _MOST_ROWS + 1
    values, present, classes = features[::step].numpy(), known[::step].numpy(), labels[::step].numpy()
    amounts = [column for column in range(values.shape[1]) if len(np.unique(values[:, column])) > 3]
    gains: dict[tuple[int, float], float] = {}
    for columns in [*([column] for column in amounts), list(range(values.shape[1]))] if amounts else []:
        rows = present[:, columns].all(1)
        if rows.sum() < 2 * _FEWEST_ROWS_A_LEAF:
            continue
        tree = DecisionTreeClassifier(
            criterion="entropy",
            max_leaf_nodes=_RAMPS_A_COLUMN + 1 if len(columns) == 1 else _JOINT_LEAVES,
            min_samples_leaf=_FEWEST_ROWS_A_LEAF,
            min_impurity_decrease=_LEAST_GAIN / rows.sum(),
            random_state=0,
        )
        nodes = tree.fit(values[:, columns][rows], classes[rows]).tree_
        bits = nodes.impurity * nodes.n_node_samples
        for node in np.flatnonzero(nodes.feature >= 0):
            if (column := columns[nodes.feature[node]]) in amounts:
                gain = bits[node] - bits[nodes.children_left[node]] - bits[nodes.children_right[node]]
                cut = column, float(nodes.threshold[node])
                gains[cut] = max(gains.get(cut, 0), gain)
    best = sorted(gains, key=lambda cut: -gains[cut])[: ramp_count(values.shape[1])]
    return torch.tensor([column for column, _ in best], dtype=torch.long), torch.tensor([value for _, value in best])


def ramps(features: Tensor, columns: Tensor, cuts: Tensor) -> Tensor:
    """(rows, cuts) From -1 below a cut to 1 above it."""
    return ((features[:, columns] - cuts) * _STEEPNESS).clamp_(-1, 1)
