"""All that ALMA takes from Lightning and torch beyond their public API. `tests/test_upstream.py` watches each."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy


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


def set_ddp_options(strategy: DDPStrategy, **options: bool) -> None:
    """The strategy takes these only when it is made, which is the user's doing."""
    strategy._ddp_kwargs.update(options)


def callbacks_of(trainer: Trainer) -> list[Callback]:
    return trainer.callbacks  # type: ignore[attr-defined]


def drop_callbacks(trainer: Trainer, unwanted: Callable[[Callback], bool]) -> None:
    trainer.callbacks = [each for each in callbacks_of(trainer) if not unwanted(each)]  # type: ignore[attr-defined]


def datamodule_of(trainer: Trainer) -> Any:
    return trainer.datamodule  # type: ignore[attr-defined]


def lift_epoch_limit(trainer: Trainer) -> int | None:
    """Let `fit` run until it is stopped. Returns the limit that it had."""
    limit, trainer.fit_loop.max_epochs = trainer.max_epochs, -1
    return None if limit == -1 else limit


def early_train_dataloader(trainer: Trainer) -> Any:
    """The loader given to `fit`, as early as `setup`, where an estimator must know its shape."""
    trainer.fit_loop.setup_data()
    return trainer.train_dataloader
