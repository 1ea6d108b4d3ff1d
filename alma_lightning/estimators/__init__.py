"""Estimators: features to class probabilities, with aleatoric and epistemic uncertainty.

Each method has two classes. The one in `plain/` predicts, and needs only torch. The public one here inherits from it,
and is the LightningModule that trains it. They stand in two files so that loading a model imports no Lightning.
"""

from importlib import import_module
from typing import Any

from alma_lightning.estimators.plain import BUILT_IN, Belief, Rows


def __getattr__(name: str) -> Any:
    """A public class stands in the file of the same name as its plain one's."""
    if name not in (*BUILT_IN, "Estimator"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = BUILT_IN[name].__module__.replace(".plain.", ".") if name in BUILT_IN else f"{__name__}.base"
    return getattr(import_module(home), name)
