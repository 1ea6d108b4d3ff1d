"""A stack of multi-layer perceptrons."""

from typing import Any

from torch import nn

from alma_lightning.estimators.plain.base import PlainEstimator
from alma_lightning.estimators.plain.layers import stacked_mlp
from alma_lightning.estimators.plain.own_members import OwnMembers


class PlainNetwork(PlainEstimator):
    """Every tensor of `net` has the members in its first dimension."""

    keeps_training_rows = False
    members = 1
    hidden: list[int]
    network: dict[str, Any] | None = None  # the user's own

    @property
    def weights_a_feature(self) -> int:
        return 0 if self.network else self.members * self.hidden[0]

    def build(self, width: int, classes: int) -> None:
        self.net: Any = self.layers(classes)

    def layers(self, outputs: int) -> nn.Module:
        """From (members, width, cases) to (members, outputs, cases)."""
        if self.network:
            return OwnMembers(self.network, self.members, self.width, self.classes, outputs)
        return stacked_mlp(self.members, [self.width, *self.hidden, outputs])
