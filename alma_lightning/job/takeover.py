"""What a job needs of the Trainer, so that a user's plain one will do."""

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelSummary, ProgressBar
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from alma_lightning.checkpoint import SafeCheckpointIO
from alma_lightning.errors import require


def take_over(trainer: Trainer) -> bool:
    """Drop what counts epochs, which mean little in a job of many trainings. Returns whether to show progress."""
    usable = trainer.precision == "32-true" or str(trainer.precision).endswith("mixed")
    require(usable, f"ALMA trains in 32-true, bf16-mixed or 16-mixed precision, not {trainer.precision}.")
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    shown = trainer.progress_bar_callback is not None
    trainer.callbacks = [callback for callback in callbacks if not _per_epoch(callback)]  # type: ignore[attr-defined]
    if type(trainer.strategy.checkpoint_io) is TorchCheckpointIO:
        trainer.strategy.checkpoint_io = SafeCheckpointIO()
    if isinstance(trainer.strategy, DDPStrategy):
        # One learner trains at a time, and buffers change shape when an estimator finishes.
        trainer.strategy._ddp_kwargs.update(find_unused_parameters=True, broadcast_buffers=False)
    return shown


def lift_epoch_limit(trainer: Trainer) -> int | None:
    """A Trainer's `max_epochs` caps each training, not the job. Returns that cap."""
    cap, trainer.fit_loop.max_epochs = trainer.max_epochs, -1
    return None if cap == -1 else cap


def _per_epoch(callback: Callback) -> bool:
    unasked = isinstance(callback, ModelCheckpoint) and callback.dirpath is None and callback.monitor is None
    return unasked or isinstance(callback, ProgressBar | ModelSummary)
