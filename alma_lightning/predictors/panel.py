"""A predictor for one fixed panel, as a lab would fit it in place of ALMA: boosted trees, a linear model, or both."""

from collections.abc import Sequence
from typing import Any

import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import pad

from alma_lightning.beliefs import Belief, Believe
from alma_lightning.predictors.base import TrainingData
from alma_lightning.predictors.blending import choose_blend
from alma_lightning.predictors.linear import Discriminant

FOLDS = 5
_MOST_CLASSES = 100
_MOST_ROWS = 6000
_FEWEST_ROWS_A_FOLD = 5
_MOST_BOOSTED = 200  # features times trees in one iteration
_FEWEST_BOOSTED_ROWS = 300
_BOOSTING = {"max_iter": 40, "learning_rate": 0.2, "max_leaf_nodes": 8, "min_samples_leaf": 10, "l2_regularization": 1}
_SMOOTHING = 1e-6


class PanelPredictor:
    """Each of its `members` leaves out one fold of the groups. It lives for one verdict, and is never stored."""

    def __init__(self, data: TrainingData, panel: Tensor, classes: int, members: int, boosted: bool) -> None:
        widths = torch.tensor([features.shape[1] for features in data.features])
        self._panel, self.classes = panel, classes
        self._owners = torch.arange(int(panel.sum())).repeat_interleave(widths[panel])
        rows = _learning_rows(data, panel)
        inputs, present = self._inputs(data.features, rows, data.present[rows], data.ordered)
        labels, folds = data.labels[rows], data.groups[rows] % FOLDS
        small = len(self._owners) * (classes if classes > 2 else 1) <= _MOST_BOOSTED
        boosted = boosted and small and len(rows) >= _FEWEST_BOOSTED_ROWS
        self._log_prior = ((labels.bincount(minlength=classes).double() + 0.5) / len(labels)).log()
        self._members = []
        for outside in (folds != member for member in range(members)):
            linear = Discriminant.fit(
                inputs[outside, : len(self._owners)], present[outside], self._owners, labels[outside], classes
            )
            trees = _boost(self._for_trees(inputs[outside], present[outside]), labels[outside]) if boosted else None
            self._members.append((linear, trees))
        left_out = folds < members
        opinions = self._out_of_fold(inputs[left_out], present[left_out], folds[left_out])
        self._blend = opinions.new_tensor(choose_blend(opinions, labels[left_out], data.groups[rows][left_out])[1])

    @staticmethod
    def can_learn(data: TrainingData, panel: Tensor, classes: int) -> bool:
        folds = data.groups[_learning_rows(data, panel)] % FOLDS
        return classes <= _MOST_CLASSES and bool(folds.bincount(minlength=FOLDS).min() >= _FEWEST_ROWS_A_FOLD)

    def believer(
        self, features: Sequence[Tensor], tuning_groups: Tensor | None = None, ordered: Tensor | None = None
    ) -> Believe:
        """With `tuning_groups`, each row is believed by the member that left it out."""

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            inputs, present = self._inputs(features, rows, bought, ordered)
            if tuning_groups is None:
                opinions = torch.stack([self._opinions(member, inputs, present) for member in self._members])
            else:
                opinions = self._out_of_fold(inputs, present, tuning_groups[rows] % FOLDS)[None]
            belief = Belief.blank([len(rows)], self.classes)
            return belief._replace(probabilities=(opinions @ self._blend).softmax(2).mean(0))

        return believe

    def telling(self, features: Sequence[Tensor], rows: Tensor, bought: Tensor) -> Tensor:
        return bought

    def _inputs(
        self, features: Sequence[Tensor], rows: Tensor, bought: Tensor, ordered: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The panel's features, zero where they were not bought, then any orders; and its part of the mask."""
        joined = torch.cat([block[rows] for block, wanted in zip(features, self._panel, strict=True) if wanted], 1)
        present = bought[:, self._panel]
        joined = joined.where(present[:, self._owners], 0)
        return joined if ordered is None else torch.cat([joined, ordered[rows]], 1), present

    def _for_trees(self, inputs: Tensor, present: Tensor) -> Tensor:
        known = pad(present[:, self._owners], (0, inputs.shape[1] - len(self._owners)), value=True)
        return inputs.where(known, torch.nan)

    def _opinions(self, member: tuple[Discriminant, Any], inputs: Tensor, present: Tensor) -> Tensor:
        """What the trees, the linear model and the prior say (rows, classes, 3)."""
        linear, trees = member
        boosted = torch.zeros(len(inputs), self.classes, dtype=torch.float64)
        if trees:
            with threadpool_limits(1, "openmp"):
                probabilities = trees.predict_proba(self._for_trees(inputs, present).numpy())
            boosted[:, trees.classes_] = torch.from_numpy(probabilities)
        parts = (
            (boosted + _SMOOTHING).log(),
            linear.log_likelihoods(inputs[:, : len(self._owners)], present),
            self._log_prior,
        )
        return torch.stack(torch.broadcast_tensors(*parts), 2)

    def _out_of_fold(self, inputs: Tensor, present: Tensor, folds: Tensor) -> Tensor:
        opinions = torch.zeros(len(inputs), self.classes, 3, dtype=torch.float64)
        for fold in folds.unique().tolist():
            in_fold = folds == fold
            opinions[in_fold] = self._opinions(self._members[fold], inputs[in_fold], present[in_fold])
        return opinions


def _learning_rows(data: TrainingData, panel: Tensor) -> Tensor:
    rows = torch.cat([data.labelled.nonzero()[:, 0], data.validation])
    rows = rows[data.present[rows][:, panel].any(1)]
    return rows[:: len(rows) // _MOST_ROWS + 1]


def _boost(inputs: Tensor, labels: Tensor) -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import

    if len(labels.unique()) < 2 or inputs.isnan().all(0).any():
        return None
    with threadpool_limits(1, "openmp"):  # on so small a table, threads mostly wait for each other
        return HistGradientBoostingClassifier(early_stopping=False, **_BOOSTING).fit(inputs.numpy(), labels.numpy())
