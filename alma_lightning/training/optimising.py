"""The optimiser and the scheduler of one training: the learner's own, or those that the user has set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from alma_lightning import upstream
from alma_lightning.learner import Training


@dataclass
class Optimising:
    make_optimizer: Callable[..., Optimizer] | None = None
    make_scheduler: Callable[..., Any] | None = None
    saved_schedule: dict[str, Any] | None = None  # from which an interrupted training goes on
    _optimizer: Optimizer | None = None
    _scheduler: Any = None

    def unused(self) -> "Optimising":
        return Optimising(self.make_optimizer, self.make_scheduler)

    def configure(self, learner: Training, clipping: bool) -> Optimizer:
        optimizer = learner.configure_optimizers()
        parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
        if self.make_optimizer:
            optimizer = self.make_optimizer(parameters)
        elif clipping:  # under mixed precision, Lightning cannot clip for an optimiser that unscales by itself
            upstream.leave_unscaling_to_lightning(optimizer)
        self._optimizer, self._scheduler = optimizer, self.make_scheduler and self.make_scheduler(optimizer)
        if self._scheduler and self.saved_schedule:
            self._scheduler.load_state_dict(self.saved_schedule)
        return optimizer

    def before_epoch(self, learner: Training) -> None:
        is_its_own = not (self.make_optimizer or self.make_scheduler)
        if self._optimizer and is_its_own and (rate := learner.learning_rate_now()):
            for group in self._optimizer.param_groups:
                group["lr"] = rate * group.get("relative_rate", 1)

    def after_epoch(self, loss: float) -> None:
        if self._scheduler:
            self._scheduler.step(*([loss] if isinstance(self._scheduler, ReduceLROnPlateau) else []))

    def schedule(self) -> dict[str, Any] | None:
        return self._scheduler and self._scheduler.state_dict()
