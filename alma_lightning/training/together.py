"""Fitting estimators outside a cascade's job: networks of one shape train as a single stack."""

import copy
import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import SingleDeviceStrategy

from alma_lightning.batches import Epoch
from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.network import Network
from alma_lightning.estimators.plain import Rows
from alma_lightning.learner import Training, validate
from alma_lightning.training.optimising import Optimising
from alma_lightning.training.trainer import mark_as_terminated
from alma_lightning.upstream import LeanModule


def fit_together(estimators: Sequence[Any]) -> None:
    """Fit estimators that have begun, on the devices where they are. Each ends as it would alone."""
    alike: dict[str, list[Network]] = defaultdict(list)
    for estimator in filter(None, estimators):
        if isinstance(estimator, Network) and not estimator.network:
            shapes = [rows.features.shape for rows in estimator.sources.values()]
            alike[repr((type(estimator), estimator.settings, estimator.classes, shapes))].append(estimator)
        elif estimator.weights_trained is None:
            estimator.conclude()
        else:
            _fit(estimator if isinstance(estimator, Estimator) else _Alone(estimator))
    for networks in alike.values():
        stack = _stack(networks)
        _fit(stack)
        for number, network in enumerate(networks):
            state = {name: tensor.chunk(len(networks))[number] for name, tensor in stack.net.state_dict().items()}
            network.net.load_state_dict(state)
            network.conclude()


class _Alone(LeanModule):
    """A learner that is no LightningModule itself."""

    def __init__(self, learner: Training) -> None:
        super().__init__()
        self._learner, self._optimising = learner, Optimising()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._optimising.configure(self._learner, clipping=False)

    def train_dataloader(self) -> Epoch:
        return Epoch(self._learner.batches)

    def on_train_epoch_start(self) -> None:
        self._optimising.before_epoch(self._learner)

    def training_step(self, batch: Any, batch_index: int) -> torch.Tensor:
        return self._learner.training_step(batch, batch_index)

    def on_train_epoch_end(self) -> None:
        validate(self._learner)
        self.trainer.should_stop |= self._learner.end_epoch()

    def on_train_end(self) -> None:
        self._learner.conclude()


def _stack(networks: list[Network]) -> Network:
    stack = copy.deepcopy(networks[0])
    states = [network.net.state_dict() for network in networks]
    for name, tensor in stack.net.state_dict(keep_vars=True).items():
        tensor.data = torch.cat([state[name] for state in states])
    for name in stack.sources:
        stack.sources[name] = Rows(*map(torch.cat, zip(*(network.sources[name] for network in networks), strict=True)))
    stack.seeds = [seed for network in networks for seed in network.seeds]
    stack.validation_loss = 0.0  # it is no model, and cannot be asked
    stack.finish = lambda rows: None  # type: ignore[method-assign]  # each network finishes on its own rows
    return stack


def quiet_trainer(accelerator: str) -> dict[str, Any]:
    """Settings for one device. In SLURM's environment, each task of an array would take itself for a rank."""
    silent = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
    return silent | {"accelerator": accelerator, "devices": 1, "max_epochs": -1, "plugins": LightningEnvironment()}


class _InPlace(SingleDeviceStrategy):
    """Moves nothing: an estimator is part of a model, and makes its batches on that model's device."""

    def model_to_device(self) -> None: ...

    def teardown(self) -> None: ...

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        return batch


def _fit(estimator: LeanModule) -> None:
    log = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    log.disabled, before = True, log.disabled
    try:
        with warnings.catch_warnings(action="ignore"):
            Trainer(**quiet_trainer("cpu"), strategy=_InPlace()).fit(estimator)
    except SystemExit as stop:
        mark_as_terminated(stop)
        raise
    finally:
        log.disabled = before
