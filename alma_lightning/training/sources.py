"""Where a call of the Trainer gets its cases: from a table, or from the user's own loaders."""

from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities import move_data_to_device
from lightning.pytorch.utilities.model_helpers import is_overridden

from alma_lightning import upstream
from alma_lightning.cases import Source, Split
from alma_lightning.errors import require
from alma_lightning.training.loaders import Loader, LoaderSource

_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_SOURCES: WeakKeyDictionary[Trainer, Source] = WeakKeyDictionary()
_PASSED: WeakKeyDictionary[Trainer, dict[str, Any]] = WeakKeyDictionary()


def is_a_table(data: Any) -> bool:
    return hasattr(data, "restore_split") or hasattr(data, "table_data")


def as_source(data: Any) -> Source:
    if hasattr(data, "restore_split"):
        return data
    usable = "a TableDataModule, or one of your own with a method `table_data` that returns one"
    require(is_a_table(data), f"This needs `datamodule=`: {usable}.")
    table = data.table_data()
    require(hasattr(table, "restore_split"), "`table_data` must return a TableDataModule.")
    return table


def begin_call(trainer: Trainer) -> None:
    """Once for each call of the Trainer."""
    _SOURCES.pop(trainer, None)
    _PASSED[trainer] = upstream.take_batches_from_module(trainer)


def users_loader(trainer: Trainer, stage: str) -> Any:
    """The loader that was passed for this stage, or that of the user's data module. None means a table's rows."""
    data, hook = upstream.datamodule_of(trainer), f"{stage}_dataloader"
    if (passed := _PASSED[trainer].get(stage)) is not None or is_a_table(data):
        return passed
    has_one = getattr(type(data), hook, None) not in (None, getattr(LightningDataModule, hook, None))
    is_optional = stage == "calibration" or (stage == "val" and (data is None or trainer.state.fn == "fit"))
    require(has_one or is_optional, f"A Cascade needs a loader, or `datamodule=` with a `{hook}` or a table.")
    return getattr(data, hook)() if has_one else None


def hooked(trainer: Trainer, batch: Any, is_training: bool = False, loader: int = 0) -> Any:
    """A batch of the user's, after any of their data module's hooks for its transfer. Encoders move what they take."""
    data = upstream.datamodule_of(trainer)
    if not any(is_overridden(hook, data, LightningDataModule) for hook in _TRANSFER_HOOKS) or is_a_table(data):
        return batch
    stage = trainer.state.stage
    if trainer.state.fn == "fit":  # a hook may ask, and augment only for training
        trainer.state.stage = RunningStage.TRAINING if is_training else RunningStage.VALIDATING
    try:
        batch = data.on_before_batch_transfer(batch, loader)
        batch = data.transfer_batch_to_device(batch, trainer.strategy.root_device, loader)
        return move_data_to_device(data.on_after_batch_transfer(batch, loader), "cpu")
    finally:
        trainer.state.stage = stage


def users_batches(trainer: Trainer, stage: str) -> Loader | None:
    loader = users_loader(trainer, stage)
    return None if loader is None else Loader(loader, partial(hooked, trainer, is_training=stage == "train"))


def users_classes(trainer: Trainer) -> list[str] | None:
    """Of which a batch's `label` is a place."""
    data = upstream.datamodule_of(trainer)
    classes = None if is_a_table(data) else getattr(data, "classes", None)
    return None if classes is None else list(map(str, classes))


def source_of_job(trainer: Trainer) -> Source:
    """It is made after the data module's own `setup`."""
    if trainer not in _SOURCES:
        data, modalities = upstream.datamodule_of(trainer), trainer.lightning_module.modalities
        if trainer.state.fn == "fit" and (not is_a_table(data) or _PASSED[trainer].keys() & {"train", "val"}):
            remedy = "Name them as Cascade(modalities=[{name, cost, encoder}]), or pass a table as `datamodule=`."
            require(modalities, f"A Cascade that learns from loaders must know its modalities. {remedy}")
            stages = {Split.TRAIN: "train", Split.VALIDATION: "val", Split.CALIBRATION: "calibration"}
            loaders = {split: users_batches(trainer, stage) for split, stage in stages.items()}
            _SOURCES[trainer] = LoaderSource(cast(list, modalities), loaders, getattr(data, "classes", None))
        else:
            twice = "The table names its own modalities. Remove those of the Cascade."
            require(trainer.state.fn != "fit" or not modalities, twice)
            _SOURCES[trainer] = as_source(data)
    return _SOURCES[trainer]


def end_call(trainer: Trainer) -> None:
    """A source refers to the Trainer, and would keep it alive."""
    _SOURCES.pop(trainer, None)
