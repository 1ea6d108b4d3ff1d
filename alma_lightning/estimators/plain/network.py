"""A stack of multi-layer perceptrons."""

from typing import Any

from alma_lightning.estimators.plain.base import PlainEstimator
from alma_lightning.estimators.plain.layers import stacked_mlp


class PlainNetwork(PlainEstimator):
    """Every tensor of `net` has the members in its first dimension."""

    keeps_training_rows = False
    members = 1
    hidden: list[int]

    def build(self, width: int, classes: int) -> None:
        self.net: Any = stacked_mlp(self.members, [width, *self.hidden, classes])
