"""Random forests (Breiman, 2001), fitted by scikit-learn."""

import numpy as np
import torch

from alma_lightning.errors import require_positive
from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.plain import Rows
from alma_lightning.estimators.plain.forest import NODE_FIELDS, PlainForest


class RandomForest(PlainForest, Estimator):
    """Each tree is a member. Good on small tables, and on skewed or mixed columns.

    Args:
        trees: How many.
        max_depth: Null lets them grow.
        min_leaf: The fewest training rows in a leaf. At 1, leaves are pure and all uncertainty looks epistemic.
    """

    def __init__(self, trees: int = 100, max_depth: int | None = None, min_leaf: int = 3) -> None:
        super().__init__()
        require_positive(trees=trees, max_depth=max_depth, min_leaf=min_leaf)
        self.trees, self.max_depth, self.min_leaf = trees, max_depth, min_leaf

    def finish(self, rows: Rows) -> None:
        from sklearn.ensemble import RandomForestClassifier  # slow to import

        jobs = torch.get_num_threads() if len(rows.labels) > 500 else 1
        settings = {"max_depth": self.max_depth, "min_samples_leaf": self.min_leaf, "random_state": self.seed}
        forest = RandomForestClassifier(self.trees, n_jobs=jobs, **settings).fit(*(part.cpu().numpy() for part in rows))
        trees = [member.tree_ for member in forest.estimators_]
        nodes = np.concatenate([tree.__getstate__()["nodes"] for tree in trees])
        values = np.zeros((len(nodes), self.classes), np.float32)
        values[:, forest.classes_] = np.concatenate([tree.value[:, 0] for tree in trees])
        arrays = {name: nodes[field].copy() for name, field in NODE_FIELDS.items()}
        # Features are float32, so a threshold rounded down to that splits them alike. Apple's GPUs lack float64.
        single = arrays["threshold"].astype(np.float32)
        arrays["threshold"] = np.where(single > arrays["threshold"], np.nextafter(single, np.float32("-inf")), single)
        for name, array in (arrays | {"values": values, "sizes": [tree.node_count for tree in trees]}).items():
            setattr(self, name, torch.as_tensor(array, device=self.anchor.device))
        self._forget_derived()
