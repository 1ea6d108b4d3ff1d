"""All that ALMA takes from Lightning and torch beyond their public API. `tests/test_upstream.py` watches each."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins import LayerSync, TorchSyncBatchNorm
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import _TunerExitException


class LeanModule(LightningModule):
    """Lightning notes the running hook on the module some forty times a step, which tells when steps are small."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)


class LeanAdamW(torch.optim.AdamW):
    def _accelerator_graph_capture_health_check(self) -> None:
        """Nothing here captures graphs, and without a GPU this check looks for a driver at every step."""


def leave_unscaling_to_lightning(optimizer: torch.optim.Optimizer) -> None:
    optimizer._step_supports_amp_scaling = False  # type: ignore[attr-defined]


def take_batches_from_module(trainer: Trainer) -> dict[str, Any]:
    """A job wraps the user's loaders, or has its own. Returns those that were passed to the Trainer, by stage."""
    validating = trainer.fit_loop.epoch_loop.val_loop if trainer.state.fn == "fit" else trainer.validate_loop
    loops: Any = {
        "train": trainer.fit_loop,
        "val": validating,
        "test": trainer.test_loop,
        "predict": trainer.predict_loop,
    }
    passed = {stage: loop._data_source.instance for stage, loop in loops.items()}
    for loop in loops.values():
        loop._data_source.instance = trainer.lightning_module
    if selector := trainer._data_connector._datahook_selector:
        selector.datamodule = None  # its hooks know only the user's own batches
    return {
        key: loader for key, loader in passed.items() if not isinstance(loader, LightningModule | LightningDataModule)
    }


def check_after_validation(stopper: EarlyStopping) -> None:
    """Lightning would call it at the epoch's end, when the job has gone on to its next training."""
    stopper._check_on_train_epoch_end = False


def leave_quietly() -> NoReturn:
    """End `fit` before it has a model, as the learning-rate finder does."""
    raise _TunerExitException


def set_ddp_options(strategy: DDPStrategy, **options: bool) -> None:
    """The strategy takes these only when it is made, which is the user's doing."""
    strategy._ddp_kwargs.update(options)


def replace_layer_sync(strategy: DDPStrategy, layer_sync: LayerSync) -> None:
    if type(strategy._layer_sync) is TorchSyncBatchNorm:
        strategy._layer_sync = layer_sync


def cluster_environment_of(trainer: Trainer) -> Any:
    return trainer._accelerator_connector.cluster_environment


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def drop_callbacks(trainer: Trainer, unwanted: Callable[[Callback], bool]) -> list[Callback]:
    """Returns them."""
    dropped = list(filter(unwanted, callbacks_of(trainer)))
    trainer.callbacks = [callback for callback in callbacks_of(trainer) if not unwanted(callback)]  # type: ignore[attr-defined]
    return dropped


def is_a_dev_run(trainer: Trainer) -> bool:
    return bool(trainer.fast_dev_run)  # type: ignore[attr-defined]


def datamodule_of(trainer: Trainer) -> Any:
    return trainer.datamodule  # type: ignore[attr-defined]


def lift_epoch_limit(trainer: Trainer) -> int | None:
    """Let `fit` run until it is stopped. Returns the limit that it had."""
    limit, trainer.fit_loop.max_epochs = trainer.max_epochs, -1
    trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
    return None if limit == -1 else limit


def early_train_dataloader(trainer: Trainer) -> Any:
    """The loader given to `fit`, as early as `setup`, where an estimator must know its shape."""
    trainer.fit_loop.setup_data()
    return trainer.train_dataloader
