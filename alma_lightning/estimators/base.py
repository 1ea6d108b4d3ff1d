"""What the training of every estimator shares."""

import inspect
from typing import Any, Self

import torch
from torch import Tensor, nn

from alma_lightning import seeds
from alma_lightning.batches import Epoch, listed
from alma_lightning.errors import require
from alma_lightning.estimators.plain import Belief, PlainEstimator, Rows
from alma_lightning.learner import validate
from alma_lightning.own_classes import import_classes
from alma_lightning.upstream import LeanModule, early_train_dataloader

_CHECKED_ROWS = 500


class Estimator(PlainEstimator, LeanModule):
    """Subclass this and write `build`, `finish` and `forward`. Keep what is learnt in buffers or parameters.

    The constructor's arguments are saved in checkpoints, so they must be numbers, text or lists of them.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        estimator = super().__new__(cls)
        given = inspect.signature(cls.__init__).bind_partial(estimator, *args, **kwargs).arguments
        named = {name: value for name, value in given.items() if name in _named_parameters(cls)}
        estimator.__dict__["settings"] = cls.default_settings() | named | kwargs
        return estimator

    def __init__(self) -> None:
        super().__init__()
        self.seed = 0
        self.rows: Rows | None = None
        self.progress: dict[str, Any] = {}
        self.validation_loss: float | None = None
        self.is_averaged = False  # by a callback, whose weights are then the ones to keep
        self._checks: Rows | None = None

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(**settings)

    @classmethod
    def default_settings(cls) -> dict[str, Any]:
        """With those that a built-in constructor passes on, so that a checkpoint depends on no default."""
        constructors = [kind for kind in cls.__mro__ if issubclass(kind, Estimator) and "__init__" in vars(kind)]
        if not constructors[0].__module__.startswith(f"{__package__}."):
            del constructors[1:]  # a user's constructor may pass on anything
        parameters = [parameter for kind in constructors for parameter in _named_parameters(kind).values()]
        return {
            parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
        }

    def finish(self, rows: Rows) -> None:
        """Learn from the training rows in closed form, after any gradient descent. Draw from `self.seed`."""

    def begin(self, rows: Rows, validation: Rows | None = None, seed: int = 0, warm: bool = False) -> None:
        """Take the rows for one training. `Trainer.fit` then needs no loader."""
        self._checks, self.validation_loss = validation and Rows(*(part[:_CHECKED_ROWS] for part in validation)), None
        if not self.width:  # so it is made by hand, and not from a checkpoint
            import_classes(self.settings)
            self.shape(rows.features.shape[1], int(rows.labels.max()) + 1)
        self.rows, self.seed, self.progress = Rows(rows.features.float(), rows.labels), seed, {}

    @property
    def weights_trained(self) -> nn.Module | None:
        """None if it learns in closed form."""
        return None if type(self).training_step is Estimator.training_step else self

    def batches(self) -> Epoch:
        return listed([()])

    def validation_batches(self) -> Epoch:
        return listed([])

    def validation_losses(self, batch: Any) -> Tensor:
        raise NotImplementedError

    def end_validation(self, losses: Tensor) -> None:
        self.validation_loss = losses.mean().item()

    def end_epoch(self) -> bool:
        """Is the training over?"""
        return True

    def conclude(self) -> None:
        assert self.rows is not None
        self.finish(Rows(*(part.to(self.anchor.device) for part in self.rows)))
        if self.validation_loss is None and self._checks and len(self._checks.labels):
            right = self.predict(self._checks.features).probabilities.gather(1, self._checks.labels[:, None])
            self.validation_loss = -right.clamp_min(1e-9).log().mean().item()
        self.rows, self.progress, self._checks = None, {}, None

    def learning_rate_now(self) -> float | None:
        """For the coming epoch, if it follows a schedule."""
        return None

    # The rest serves a Trainer that fits this estimator alone, and wants a step even where there is no gradient.

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        return self.anchor * 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.anchor])

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.rows is None:
            features, labels = zip(*early_train_dataloader(self.trainer), strict=True)
            self.begin(Rows(torch.cat(features), torch.cat(labels)), seed=seeds.global_seed())

    def train_dataloader(self) -> Epoch:
        require(self.rows is not None, "Give `fit` a loader of (features, labels), or call `begin` first.")
        return Epoch(self.batches)

    def on_train_epoch_end(self) -> None:
        if self.weights_trained is not None:
            validate(self)
        self.trainer.should_stop |= self.end_epoch()

    def on_train_end(self) -> None:
        self.conclude()

    def predict_step(self, batch: Any, batch_index: int) -> Belief:
        return self.predict(batch if isinstance(batch, Tensor) else batch[0])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(hyper_parameters=self.settings, shape=[self.width, self.classes])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self.width:
            self.shape(*checkpoint["shape"])


def _named_parameters(kind: type[Estimator]) -> dict[str, inspect.Parameter]:
    _, *parameters = inspect.signature(kind.__init__).parameters.values()
    return {
        parameter.name: parameter
        for parameter in parameters
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }
