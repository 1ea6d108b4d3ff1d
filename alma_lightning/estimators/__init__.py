"""Estimators: features to class probabilities, with aleatoric and epistemic uncertainty.

Each method has two classes. The one in `plain/` predicts, and needs only torch. The public one here inherits from it,
and is the LightningModule that trains it. They stand in two files so that loading a model imports no Lightning.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "Belief": "plain.base",
    "Rows": "plain.base",
    "Estimator": "base",
    "DeepEnsemble": "ensemble",
    "DUQ": "duq",
    "EvidentialKNN": "neighbours",
    "LaplaceNetwork": "laplace",
    "NearestReference": "reference",
    "RandomForest": "forest",
    "ScikitClassifier": "scikit",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
