"""ALMA: classify when every measurement has a price. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from alma_lightning.cascade import Cascade
    from alma_lightning.controller import ALMAController
    from alma_lightning.datamodules import BioscanDataModule, MimicDataModule, TableDataModule, WineDataModule
    from alma_lightning.errors import AlmaWarning, InputError
    from alma_lightning.estimators import (
        DUQ,
        DeepEnsemble,
        Estimator,
        EvidentialKNN,
        LaplaceNetwork,
        RandomForest,
        Rows,
    )
    from alma_lightning.modalities import Modality
    from alma_lightning.single_case import trace_case

__all__ = [
    "DUQ",
    "ALMAController",
    "AlmaWarning",
    "BioscanDataModule",
    "Cascade",
    "DeepEnsemble",
    "Estimator",
    "EvidentialKNN",
    "InputError",
    "LaplaceNetwork",
    "MimicDataModule",
    "Modality",
    "RandomForest",
    "Rows",
    "TableDataModule",
    "WineDataModule",
    "trace_case",
]

_HOMES = ("errors", "modalities", "estimators", "cascade", "controller", "datamodules", "single_case")


def __getattr__(name: str) -> Any:
    """Imported on first use, because Lightning takes seconds and `alma --help` needs none of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = (import_module(f"{__name__}.{home}") for home in _HOMES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))
