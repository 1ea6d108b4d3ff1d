"""What a job needs of the Trainer, so that a user's plain one will do."""

import os
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer, callbacks
from lightning.pytorch.callbacks import ModelSummary, RichProgressBar, TQDMProgressBar
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from alma_lightning import upstream
from alma_lightning.checkpoint import storage
from alma_lightning.checkpoint.rows import rows_file
from alma_lightning.errors import InputError, require, warn
from alma_lightning.training.distributed import BackboneSync

_GPU_GRANTS = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "CUDA_VISIBLE_DEVICES")
_NOT_HONOURED = {
    (callbacks.StochasticWeightAveraging,): "it replaces the optimiser's schedule. Use WeightAveraging.",
    (callbacks.LearningRateFinder, callbacks.BatchSizeFinder): (
        "each training has its own rate and batches. Remove it, and set `learning_rate` or `batch_size`."
    ),
    (callbacks.ModelPruning,): "it would change weights that are calibrated. Remove it.",
}


class SafeCheckpointIO(TorchCheckpointIO):
    """Lightning's own drops a checkpoint silently when the folder is read-only, and may unpickle anything."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        storage.save(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, map_location: Any = None, weights_only: Any = None) -> dict[str, Any]:
        return storage.load(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        super().remove_checkpoint(path)
        rows_file(Path(path)).unlink(missing_ok=True)


@contextmanager
def refusing_bad_settings() -> Iterator[None]:
    try:
        yield
    except (MisconfigurationException, ValueError, TypeError, ImportError) as error:
        raise InputError(f"The `trainer` settings do not work here: {error}") from error


def require_honoured_callbacks(trainer: Trainer) -> None:
    for callback in upstream.callbacks_of(trainer):
        for kinds, reason in _NOT_HONOURED.items():
            require(not isinstance(callback, kinds), f"ALMA cannot honour {type(callback).__name__}: {reason}")


def take_over(trainer: Trainer) -> bool:
    """Drop the displays that count epochs, which mean little in a job of many trainings. Returns whether to show
    progress.
    """
    usable = trainer.precision == "32-true" or str(trainer.precision).endswith("mixed")
    require(usable, f"ALMA trains in 32-true, bf16-mixed or 16-mixed precision, not {trainer.precision}.")
    warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device` in `LightningModule` but")
    bars = upstream.drop_callbacks(trainer, lambda callback: type(callback) in (TQDMProgressBar, RichProgressBar))
    upstream.drop_callbacks(trainer, lambda callback: isinstance(callback, ModelSummary))
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = SafeCheckpointIO()
    if isinstance(trainer.strategy, DDPStrategy):
        # One learner trains at a time, and buffers change shape when an estimator finishes.
        upstream.set_ddp_options(trainer.strategy, find_unused_parameters=True, broadcast_buffers=False)
        upstream.replace_layer_sync(trainer.strategy, BackboneSync())
    return (bool(bars) or trainer.progress_bar_callback is not None) and trainer.is_global_zero


def warn_of_idle_settings(trainer: Any) -> None:
    reasons = {
        "min_epochs": (trainer.min_epochs, "each training ends by its own `epochs` and `patience`"),
        "min_steps": (trainer.min_steps, "each training ends by its own `epochs` and `patience`"),
        "reload_dataloaders_every_n_epochs": (
            trainer.reload_dataloaders_every_n_epochs,
            "each training has its own loaders",
        ),
    }
    for flag, (given, reason) in reasons.items():
        if given:
            warn(f"The Trainer's `{flag}` has no effect: {reason}.")
    warn_of_an_idle_gpu(trainer)


def warn_of_an_idle_gpu(trainer: Trainer) -> None:
    """`accelerator: auto` would fall back to the CPU, and hold a GPU idle for hours."""
    granted = [name for name in _GPU_GRANTS if os.environ.get(name, "") not in ("", "-1", "NoDevFiles")]
    if trainer.strategy.root_device.type == "cpu" and granted and not torch.cuda.is_available():
        found = f"{granted[0]} grants a GPU, but torch {torch.__version__} cannot use it, so the job runs on the CPU."
        warn(f"{found} An older driver or a V100 needs torch's cu126 wheel.")
    elif trainer.strategy.root_device.type == "cpu" and trainer.precision != "32-true":
        warn(f"The job runs on the CPU, where {trainer.precision} can be far slower. Without a GPU, use 32-true.")


def device_name(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    name = {"cpu": "the CPU", "mps": "Apple's GPU"}.get(device.type, str(device))
    if device.type == "cuda" and torch.cuda.is_available():
        name = torch.cuda.get_device_name(device)
    ranks = f", {trainer.world_size} ranks" if trainer.world_size > 1 else ""
    return f"{name}{ranks}, {trainer.precision}"


def mark_as_terminated(exception: BaseException) -> None:
    """After SIGTERM Lightning exits with 0, and a pipeline would take the job for finished."""
    if isinstance(exception, SIGTERMException):
        exception.code = 128 + signal.SIGTERM
