"""What several ranks need of each other, and how a job takes a signal."""

import signal
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import LayerSync
from lightning.pytorch.plugins.environments import SLURMEnvironment
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from alma_lightning import requeue, upstream, world
from alma_lightning.errors import InputError
from alma_lightning.learner import Training

Result = TypeVar("Result")
_PATIENCE = timedelta(days=30)


def on_first_rank(trainer: Trainer, work: Callable[[], Result]) -> Result:
    """Do `work` once. Every rank gets its result, or its complaint, so none is left waiting."""
    group = _group()  # all ranks make it together, so before the work
    result: Any = None
    if trainer.is_global_zero:
        try:
            result = work()
        except InputError as error:
            result = error
    result = world.agreed(result, group)
    if isinstance(result, InputError):
        raise result
    return result


def gathered_patiently(value: Result) -> list[Result]:
    """Every rank's, however long the last one takes."""
    return world.gathered(value, _group())


def _group() -> Any:
    return _patient_group(torch.distributed.group.WORLD) if torch.distributed.is_initialized() else None


@lru_cache(maxsize=1)
def _patient_group(ranks: Any) -> Any:
    """An oracle may take days, and the usual collectives give up after half an hour."""
    return torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)


def share_gradients(trainer: Trainer, learner: Training | None) -> None:
    """Only where each rank has rows of its own. DDP would send the idle backbone's zeros at every estimator's step."""
    if isinstance(wrapper := trainer.strategy.model, DistributedDataParallel):
        wrapper.require_backward_grad_sync = getattr(learner, "deals_rows_to_ranks", False)
        for parameter in wrapper.parameters() if wrapper.require_backward_grad_sync else ():
            if parameter.requires_grad and parameter.grad is None:  # DDP asks once for all that trained meanwhile
                parameter.grad = torch.zeros_like(parameter)


def handle_requeue(trainer: Trainer, last: Path) -> None:
    environment = upstream.cluster_environment_of(trainer)
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        requeue.on_signal(environment.requeue_signal, last)
    else:
        requeue.never()


def end_at_once_on_sigterm(trainer: Trainer) -> None:
    """Among several ranks, Lightning's handler starts a collective, wherever the others are."""
    if trainer.world_size > 1 and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


class BackboneSync(LayerSync):
    """torch's converter drops the activation inside timm's BatchNormAct2d, and so does Lightning's way back."""

    def apply(self, model: nn.Module) -> nn.Module:
        from timm.layers import convert_sync_batchnorm  # slow to import

        for owner in [module for module in model.modules() if hasattr(module, "backbone")]:
            owner.backbone = convert_sync_batchnorm(owner.backbone)
        return model

    def revert(self, model: nn.Module) -> nn.Module:
        return model  # outside training, such a layer needs no other rank
