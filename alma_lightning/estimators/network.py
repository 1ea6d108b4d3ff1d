"""Gradient descent for a stack of members. Each has its own start, order of rows, loss and early stop."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from alma_lightning import seeds
from alma_lightning.batches import Epoch, epoch_of, listed
from alma_lightning.checkpoint import format1
from alma_lightning.errors import require, require_positive
from alma_lightning.estimators.base import Estimator
from alma_lightning.estimators.plain import Rows
from alma_lightning.estimators.plain.layers import MeanCrossEntropy, StackedLinear
from alma_lightning.estimators.plain.network import PlainNetwork
from alma_lightning.estimators.plain.own_members import OwnMembers
from alma_lightning.own_classes import PASSED, OwnClass, named
from alma_lightning.upstream import LeanAdamW

_FEWEST_STEPS = 10  # in one of Lightning's epochs, which has a fixed cost; a small table makes several passes
_MOST_VALIDATION_ROWS = 5000
_MOST_VALIDATION_LOGITS = 10_000_000


class Network(PlainNetwork, Estimator):
    """Every tensor of `net` has the members in its first dimension.

    Args:
        hidden: The widths of the hidden layers.
        epochs: The most passes over the training rows.
        batch_size: Rows in one member's batch.
        learning_rate: AdamW's.
        weight_decay: AdamW's. A plain L2 penalty drives idle weights to denormal numbers, which are slow.
        patience: A member stops after this many checks without a 1% better validation loss. Null never stops early.
        network: Your own nn.Module in place of the hidden layers, as module.Class or with `class_path`, `init_args`.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (200, 50),
        epochs: int = 200,
        batch_size: int = 256,
        learning_rate: float = 0.003,
        weight_decay: float = 0.01,
        patience: int | None = 5,
        network: OwnClass = None,
    ) -> None:
        super().__init__()
        require_positive(epochs=epochs, batch_size=batch_size, learning_rate=learning_rate, patience=patience)
        require(hidden and min(hidden) > 0, f"hidden must list widths above 0, not {hidden}.")
        require(weight_decay >= 0, f"weight_decay must be 0 or more, not {weight_decay}.")
        self.hidden, self.epochs, self.batch_size, self.patience = list(hidden), epochs, batch_size, patience
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.network = self.settings["network"] = network and dict(named(network))
        remedy = "Keep each as an attribute of the same name, or pass {'class_path': the class, 'init_args': {...}}."
        require(PASSED not in (self.network or ()), f"ALMA cannot tell the arguments of that network. {remedy}")
        # Sources are sets of rows, each shared by as many members. There is one, unless repeats train together.
        self.sources: dict[str, Rows] = {}  # features (sources, cases, width), labels (sources, cases)
        self.seeds: list[int] = []

    def build(self, width: int, classes: int) -> None:
        super().build(width, classes)
        self._weights = list(self.net.parameters())

    def loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Each member's mean loss (members,) on features (members, cases, width)."""
        if self.network:
            return cross_entropy(self.net(features.mT).float(), labels, reduction="none").mean(1)
        return MeanCrossEntropy.apply(features.mT, labels, *self._weights)

    def begin(self, rows: Rows, validation: Rows | None = None, seed: int = 0, warm: bool = False) -> None:
        super().begin(rows, validation, seed, warm)
        self.sources = {"train": Rows(rows.features[None].float(), rows.labels[None])}
        if self.patience and validation is not None and len(validation.labels):
            most = min(_MOST_VALIDATION_ROWS, _MOST_VALIDATION_LOGITS / self.classes)
            step = math.ceil(len(validation.labels) / most)
            self.sources["validation"] = Rows(*(part[None, ::step] for part in validation))
        self.seeds = [seed + member for member in range(self.members)]
        self.progress = {"seen": 0}
        if not warm:
            self.reset(seed)

    def reset(self, seed: int) -> None:
        for member in range(self.members):
            generator = seeds.generator(seed + member, "start")
            for layer in self.net.modules():
                if isinstance(layer, StackedLinear):
                    layer.reset(member, generator)
                elif isinstance(layer, OwnMembers):
                    with seeds.seeded(seed + member, "body"):
                        layer.reset_body(member)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return LeanAdamW(self.net.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True)

    def batches(self) -> Epoch:
        cases = self.sources["train"].labels.shape[1]
        steps, done = math.ceil(cases / self.batch_size), self.progress["seen"] // cases
        size = min(16 * math.ceil(cases / steps / 16), self.batch_size)  # even batches, in whole vector registers
        passes = min(math.ceil(_FEWEST_STEPS / steps), self.epochs - done)
        return epoch_of(partial(self._shuffled, done, passes, size), passes * math.ceil(cases / size))

    def _shuffled(self, done: int, passes: int, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        features, labels = self._source("train")
        cases = labels.shape[1]
        self.prepare_epoch(self.seed, done)
        generators = [seeds.generator(seed, done) for seed in self.seeds]
        starts = self._owners(len(labels))[:, None] * cases
        features, labels = features.flatten(0, 1), labels.flatten()
        for _ in range(passes):
            order = torch.stack([torch.randperm(cases, generator=generator) for generator in generators]) + starts
            for rows in order.to(labels.device).split(size, 1):
                flat = rows.flatten()
                yield features.index_select(0, flat).view(*rows.shape, -1), labels.index_select(0, flat).view_as(rows)

    def prepare_epoch(self, seed: int, epoch: int) -> None:
        if self.network:  # it may have dropout
            self.train()
            torch.manual_seed(seeds.derive(seed, "epoch", epoch))

    def training_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> Tensor:
        features, labels = batch
        if labels.ndim == 1:  # from a user's loader
            features, labels = features.float().expand(self.members, -1, -1), labels.expand(self.members, -1)
        self.progress["seen"] += labels.shape[1]
        return self.loss(features, labels).sum()  # a sum, so that no member's gradient depends on the others

    @torch.no_grad()
    def end_epoch(self) -> bool:
        finite = sum(parameter.sum() for parameter in self.net.parameters())
        require(math.isfinite(finite), f"The loss of {type(self).__name__} turned to NaN. Lower its learning_rate.")
        exhausted = self.progress["seen"] >= self.epochs * self.sources["train"].labels.shape[1]
        return exhausted or ("stale" in self.progress and bool((self.progress["stale"] >= self.patience).all()))

    def conclude(self) -> None:
        if "best" in self.progress and not self.is_averaged:
            self.net.load_state_dict(self.progress["best"])
        self.net.zero_grad()
        self.sources = {}
        super().conclude()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        inherited = format1.inherited_settings(self.settings, checkpoint.get("hyper_parameters", self.settings))
        self.settings |= inherited
        vars(self).update(inherited)
        super().on_load_checkpoint(checkpoint)

    def validation_batches(self) -> Epoch:
        """All rows at once. Without `patience`, a few serve only to log a loss."""
        if "validation" in self.sources:
            return listed([self._source("validation")])
        has_checks = self._checks is not None and len(self._checks.labels)
        return listed([Rows(*(part[None].to(self.anchor.device) for part in self._checks or ()))] if has_checks else [])

    def validation_losses(self, batch: Rows) -> Tensor:
        owners = self._owners(len(batch.labels))
        return self.loss(batch.features[owners], batch.labels[owners])[None]

    def end_validation(self, losses: Tensor) -> None:
        super().end_validation(losses)
        if "validation" not in self.sources:
            return
        state = self.net.state_dict()
        progress: dict[str, Any] = {"best": state, "lowest": losses + math.inf, "stale": torch.zeros(len(losses))}
        progress |= self.progress
        better = (losses < 0.99 * progress["lowest"] - 1e-4) & (progress["stale"] < self.patience)
        progress["lowest"] = losses.where(better, progress["lowest"])
        progress["stale"] = (progress["stale"] + 1).masked_fill(better, 0)
        progress["best"] = {
            name: now.where(_of_members(better, name, now), progress["best"][name].to(now.device))
            for name, now in state.items()
        }
        self.progress = progress

    def _source(self, name: str) -> Rows:
        self.sources[name] = Rows(*(part.to(self.anchor.device) for part in self.sources[name]))
        return self.sources[name]

    def _owners(self, sources: int) -> Tensor:
        return torch.arange(len(self.seeds)) * sources // len(self.seeds)


def _of_members(chosen: Tensor, name: str, tensor: Tensor) -> Tensor:
    """A mask of members (members,), shaped for this tensor of the network."""
    body = re.search(r"bodies\.(\d+)\.", name)
    return (chosen[int(body[1])] if body else chosen.view(-1, *[1] * (tensor.ndim - 1))).to(tensor.device)
