"""What a job needs of the Trainer, so that a user's plain one will do."""

import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary, ProgressBar
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import SIGTERMException

from alma_lightning import upstream
from alma_lightning.checkpoint import storage
from alma_lightning.errors import InputError, require

Result = TypeVar("Result")


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's own drops a checkpoint silently when the folder is read-only, and may unpickle anything."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        storage.save(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return storage.load(Path(path))


def take_over(trainer: Trainer) -> bool:
    """Drop what counts epochs, which mean little in a job of many trainings. Returns whether to show progress."""
    usable = trainer.precision == "32-true" or str(trainer.precision).endswith("mixed")
    require(usable, f"ALMA trains in 32-true, bf16-mixed or 16-mixed precision, not {trainer.precision}.")
    shown = trainer.progress_bar_callback is not None
    upstream.drop_callbacks(trainer, _counts_epochs)
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = SafeCheckpointIO()
    if isinstance(trainer.strategy, DDPStrategy):
        # One learner trains at a time, and buffers change shape when an estimator finishes.
        upstream.set_ddp_options(trainer.strategy, find_unused_parameters=True, broadcast_buffers=False)
    return shown and trainer.is_global_zero


def on_first_rank(trainer: Trainer, work: Callable[[], Result]) -> Result:
    """Do `work` once. Every rank gets its result, or its complaint, so none is left waiting."""
    result: Any = None
    if trainer.is_global_zero:
        try:
            result = work()
        except InputError as error:
            result = error
    if torch.distributed.is_initialized():
        result = trainer.strategy.broadcast(result)
    if isinstance(result, InputError):
        raise result
    return result


def mark_as_terminated(exception: BaseException) -> None:
    """After SIGTERM Lightning exits with 0, and a pipeline would take the job for finished."""
    if isinstance(exception, SIGTERMException):
        exception.code = 128 + signal.SIGTERM


def _counts_epochs(callback: Callback) -> bool:
    unasked = isinstance(callback, ModelCheckpoint) and callback.dirpath is None and callback.monitor is None
    return unasked or isinstance(callback, ProgressBar | ModelSummary)
