"""ALMA: classify when every measurement has a price. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from alma_lightning.cascade import Cascade
    from alma_lightning.checks import check_encoder, check_estimator, check_policy
    from alma_lightning.controller import ALMAController
    from alma_lightning.datamodules import (
        BioscanDataModule,
        DemoDataModule,
        MimicDataModule,
        TableDataModule,
        WineDataModule,
    )
    from alma_lightning.errors import AlmaWarning, InputError
    from alma_lightning.estimators.base import Estimator
    from alma_lightning.estimators.duq import DUQ
    from alma_lightning.estimators.ensemble import DeepEnsemble
    from alma_lightning.estimators.forest import RandomForest
    from alma_lightning.estimators.laplace import LaplaceNetwork
    from alma_lightning.estimators.neighbours import EvidentialKNN
    from alma_lightning.estimators.plain import Rows
    from alma_lightning.estimators.reference import NearestReference
    from alma_lightning.estimators.scikit import ScikitClassifier
    from alma_lightning.inference.loading import load
    from alma_lightning.modalities import Encoder, Modality
    from alma_lightning.policy import Policy
    from alma_lightning.single_case import trace_case

__all__ = [
    "DUQ",
    "ALMAController",
    "AlmaWarning",
    "BioscanDataModule",
    "Cascade",
    "DeepEnsemble",
    "DemoDataModule",
    "Encoder",
    "Estimator",
    "EvidentialKNN",
    "InputError",
    "LaplaceNetwork",
    "MimicDataModule",
    "Modality",
    "NearestReference",
    "Policy",
    "RandomForest",
    "Rows",
    "ScikitClassifier",
    "TableDataModule",
    "WineDataModule",
    "check_encoder",
    "check_estimator",
    "check_policy",
    "load",
    "trace_case",
]

_HOMES = {
    "cascade": ["Cascade"],
    "checks": ["check_encoder", "check_estimator", "check_policy"],
    "controller": ["ALMAController"],
    "datamodules": [name for name in __all__ if name.endswith("DataModule")],
    "errors": ["AlmaWarning", "InputError"],
    "inference.loading": ["load"],
    "modalities": ["Encoder", "Modality"],
    "policy": ["Policy"],
    "single_case": ["trace_case"],
    "estimators": __all__,  # all the rest
}


def __getattr__(name: str) -> Any:
    """Imported on first use, because Lightning takes seconds, and neither `load` nor `alma --help` needs it."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
