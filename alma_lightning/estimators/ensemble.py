"""Deep ensembles (Lakshminarayanan et al., 2017)."""

from typing import Any

from alma_lightning.errors import require_positive
from alma_lightning.estimators.network import Network
from alma_lightning.estimators.plain.ensemble import PlainEnsemble


class DeepEnsemble(PlainEnsemble, Network):
    """Networks that start apart and disagree where data is scarce. The default, and a safe choice.

    Args:
        members: How many networks.
    """

    def __init__(self, members: int = 5, **training: Any) -> None:
        super().__init__(**training)
        require_positive(members=members)
        self.members = members
