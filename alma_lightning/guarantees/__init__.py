"""One file for each guarantee. The file's name is the setting's value, and the file defines one Guarantee."""

from typing import Any

from alma_lightning import plugins
from alma_lightning.errors import require_choice
from alma_lightning.guarantees.base import Census, Guarantee, Part, Trial
from alma_lightning.policy import Terms


def guarantee_for(terms: Terms, **tuned: Any) -> Guarantee:
    """Make the guarantee that the terms name, or refuse terms that it cannot keep. `tuned` is from a checkpoint."""
    require_choice("guarantee", terms.guarantee, plugins.names_in(__name__))
    kind = plugins.class_in(f"{__name__}.{terms.guarantee}", having="statement")
    guarantee = kind(terms, **{"weights": terms.weights} | tuned)
    guarantee.check()
    return guarantee
