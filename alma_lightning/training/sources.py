"""The data of a job: a TableDataModule, or a user's own data module that makes one."""

from typing import Any
from weakref import WeakKeyDictionary

from lightning.pytorch import Trainer

from alma_lightning import upstream
from alma_lightning.cases import Source
from alma_lightning.errors import require

_MADE: WeakKeyDictionary[Any, Source] = WeakKeyDictionary()


def as_source(data: Any) -> Source:
    if hasattr(data, "restore_split"):
        return data
    usable = "a TableDataModule, or one of your own with a method `table_data` that returns one"
    require(hasattr(data, "table_data"), f"A Cascade needs `datamodule=`: {usable}.")
    if data not in _MADE:
        _MADE[data] = data.table_data()
        require(hasattr(_MADE[data], "restore_split"), "`table_data` must return a TableDataModule.")
    return _MADE[data]


def source_of_job(trainer: Trainer) -> Source:
    return as_source(upstream.datamodule_of(trainer))


def renew_source(trainer: Trainer) -> Source:
    """Once for each call of the Trainer, after the data module's own `setup`."""
    if (data := upstream.datamodule_of(trainer)) is not None:
        _MADE.pop(data, None)
    return source_of_job(trainer)
