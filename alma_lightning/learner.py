"""One training by gradient descent: epochs under a falling rate, checks on validation rows, and an early stop."""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from alma_lightning import world
from alma_lightning.batches import Epoch
from alma_lightning.errors import require


class Training(Protocol):
    """What a job runs through the Trainer: a `Learner`, or an estimator by itself."""

    progress: dict[str, Any]  # plain data, from which an interrupted training goes on
    validation_loss: float | None  # at the last check
    is_averaged: bool

    @property
    def weights_trained(self) -> nn.Module | None:
        """What it changes. None if it needs no gradient, and so only has to `conclude`."""

    def configure_optimizers(self) -> torch.optim.Optimizer: ...

    def learning_rate_now(self) -> float | None:
        """For the coming epoch, if it has a schedule of its own."""

    def batches(self) -> Epoch: ...

    def training_step(self, batch: Any, batch_index: int) -> Tensor: ...

    def validation_batches(self) -> Epoch: ...

    def validation_losses(self, batch: Any) -> Tensor:
        """(cases, variants), such as temperatures or members."""

    def end_validation(self, losses: Tensor) -> None:
        """With the mean loss of each variant (variants,)."""

    def end_epoch(self) -> bool:
        """Is the training over?"""

    def conclude(self) -> None: ...


class Learner:
    """A subclass gives the batches and the losses. With `patience`, it ends with the weights that did best."""

    deals_rows_to_ranks = False  # or does every rank take the same steps?
    patience: int | None = None  # checks without a lower loss
    fewest_epochs = 0
    is_averaged = False  # by a callback, whose weights are then the ones to check and to keep

    def __init__(self, weights: nn.Module, epochs: int, learning_rate: float, on_nan: str) -> None:
        self.weights_trained, self.epochs, self.learning_rate, self._on_nan = weights, epochs, learning_rate, on_nan
        self.progress: dict[str, Any] = {"epoch": 0, "lowest": math.inf, "stale": 0}
        self.validation_loss: float | None = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(trainable(self.weights_trained), self.learning_rate)

    def learning_rate_now(self) -> float:
        return self.learning_rate * cosine_decay(self.progress["epoch"], self.epochs)

    def end_validation(self, losses: Tensor) -> None:
        progress = self.progress
        self.validation_loss = loss = losses.min().item()
        require(math.isfinite(loss), self._on_nan)
        progress["stale"] = 0 if loss < progress["lowest"] else progress["stale"] + 1
        if loss < progress["lowest"] and self.patience:
            progress |= {"lowest": loss, "best": copy_of(self.checked_weights()), "best_epoch": progress["epoch"] + 1}

    def checked_weights(self) -> dict[str, Tensor]:
        return self.weights_trained.state_dict()

    def end_epoch(self) -> bool:
        require(all(weight.isfinite().all() for weight in trainable(self.weights_trained)[-2:]), self._on_nan)
        self.progress["epoch"] += 1
        is_stale = self.progress["stale"] >= (self.patience or math.inf)
        return self.progress["epoch"] >= (self.fewest_epochs if is_stale else self.epochs)

    def conclude(self) -> None:
        if not self.is_averaged:
            self.weights_trained.load_state_dict(self.progress.get("best", {}), strict=False)
        self.weights_trained.zero_grad()
        if self.deals_rows_to_ranks:  # each has gathered batch statistics of its own
            world.copy_from_first_rank(self.weights_trained.buffers())
        self.progress = {}


@torch.no_grad()
def validate(training: Training) -> None:
    """As Lightning's validation loop does, where that does not run."""
    assert training.weights_trained is not None
    training.weights_trained.eval()
    losses = [training.validation_losses(batch).cpu() for batch in training.validation_batches()]
    training.weights_trained.train()
    end_validation(training, losses)


def end_validation(training: Training, losses: list[Tensor]) -> None:
    """The first rank's losses count, so that all ranks stop together."""
    if (mean := world.agreed(torch.cat(losses).mean(0) if losses else None)) is not None:
        training.end_validation(mean)


def tempered_losses(logits: Tensor, labels: Tensor, temperatures: Sequence[float]) -> Tensor:
    """(cases, temperatures). The best of them counts, since a temperature is fitted afterwards."""
    losses = [cross_entropy(logits / heat, labels, reduction="none").flatten() for heat in temperatures]
    return torch.stack(losses, 1)


def cosine_decay(epoch: int, epochs: int) -> float:
    """The share of the first rate, which falls from 1 to 0."""
    return (1 + math.cos(math.pi * epoch / epochs)) / 2


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def copy_of(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
