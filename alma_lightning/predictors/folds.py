"""Training an ensemble whose members are folds, with new masks at every step."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from alma_lightning import seeds
from alma_lightning.batches import Epoch, epoch_of, listed
from alma_lightning.learner import Learner, tempered_losses
from alma_lightning.predictors.base import MOST_ROWS_AT_ONCE

STEPS_AN_EPOCH = 50
_FEWEST_STEPS_A_PASS, _MOST_STEPS_A_PASS = 3, 10  # a masked row shows only a part of itself, so it is seen again
_AVERAGING = 0.97  # of the weights, for each step
_AVERAGE_EVERY = 5  # steps
_CHECKED_ROWS = 800  # of each fold
_CHECKED_LOGITS = 5_000_000
_NOISE_ROWS = 4096
_MOST_NUMBERS_KEPT, _ROWS_A_READING = 2**24, 4000
_TEMPERATURES = (1, 1.3, 1.7)


class MaskedRows(NamedTuple):
    """What the members learn from."""

    inputs: Callable[[Tensor], Tensor]  # rows -> (rows, width) with nothing masked yet
    ownership: Tensor  # (modalities, width or less) 1 where an input belongs to the modality. The rest are never masked
    noise: Tensor  # (width,) the spread of what is added to each input in training
    labels: Tensor  # (rows,)
    folds: Tensor  # (rows,) the member that must not see the row
    draw_masks: Callable[[Tensor, torch.Generator], Tensor]  # rows -> (rows, modalities)


class FoldLearner(Learner):
    """The estimator gives the network, the loss and the optimiser. The weights kept are a running average's, at the
    epoch at which it did best out of fold.
    """

    _has_stepped = False  # since the last check

    def __init__(self, estimator: Any, rows: MaskedRows, seed: int, warm: bool) -> None:
        self._estimator, self._seed, device = estimator, seed, estimator.anchor.device
        self._rows, count = rows._replace(ownership=rows.ownership.to(device)), len(rows.labels)
        is_few = count <= max(MOST_ROWS_AT_ONCE, _MOST_NUMBERS_KEPT // len(rows.noise))
        self._kept = rows.inputs(torch.arange(count)).to(device) if is_few else None
        members, generator = range(estimator.members), seeds.generator(seed, "checks")
        self._member_rows = [or_all((rows.folds != member).nonzero()[:, 0], rows.folds) for member in members]
        held_out = [or_all((rows.folds == member).nonzero()[:, 0], rows.folds) for member in members]
        checked = _sample(held_out, min(_CHECKED_ROWS, _CHECKED_LOGITS // estimator.classes), generator)
        self._checks = self._masked(checked, generator)
        self._batch = min(estimator.batch_size, 16 * math.ceil(len(rows.labels) / 16))
        noise = torch.randn(_NOISE_ROWS + len(members) * self._batch, len(rows.noise), generator=generator)
        self._noise = (noise * rows.noise).to(device)
        a_pass = min(max(len(rows.labels) / estimator.batch_size, _FEWEST_STEPS_A_PASS), _MOST_STEPS_A_PASS)
        a_pass = max(a_pass, math.sqrt(len(rows.labels) / estimator.batch_size))
        epochs = math.ceil(estimator.epochs * a_pass / STEPS_AN_EPOCH)
        on_nan = f"The loss of {type(estimator).__name__} turned to NaN. Lower its learning_rate."
        super().__init__(estimator.net, epochs, estimator.learning_rate * 2, on_nan)
        self.members, self.patience = estimator.members, estimator.patience
        if not warm:
            estimator.reset(seed)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._estimator.configure_optimizers()

    def batches(self) -> Epoch:
        return epoch_of(self._masked_batches, STEPS_AN_EPOCH)

    def _masked_batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        epoch = self.progress["epoch"]
        generator = seeds.generator(self._seed, epoch)
        self._estimator.prepare_epoch(self._seed, epoch)
        rows = _sample(self._member_rows, STEPS_AN_EPOCH * self._batch, generator).view(-1, STEPS_AN_EPOCH, self._batch)
        rows = rows.transpose(0, 1).flatten(1)  # (steps, members x batch)
        device, shape = self._noise.device, (len(self._member_rows), self._batch)
        masks = self._rows.draw_masks(rows.flatten(), generator).view(*rows.shape, -1).float().to(device)
        labels = self._rows.labels[rows].to(device)
        starts = torch.randint(_NOISE_ROWS, (len(rows),), generator=generator)
        table, places = self._inputs_of(rows)
        for batch, mask, label, start in zip(places.to(device), masks, labels, starts.tolist(), strict=True):
            inputs = table.index_select(0, batch).add_(self._noise[start : start + len(batch)])
            yield self._hide(inputs, mask).view(*shape, -1), label.view(shape)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> Tensor:
        if batch_index % _AVERAGE_EVERY == 0:
            self._average()
        self._has_stepped = True
        return self._estimator.loss(*batch).sum()

    def validation_batches(self) -> Epoch:
        return listed([self._checks])

    def validation_losses(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        if self._has_stepped and not self.is_averaged:  # a sanity check on resuming must change nothing
            self._average()
        self._has_stepped = False
        logits = functional_call(self._estimator.net, self.checked_weights(), batch[0].mT)
        return tempered_losses(logits, batch[1], _TEMPERATURES)

    def checked_weights(self) -> dict[str, Tensor]:
        return {} if self.is_averaged else self.progress.get("average", {})

    def conclude(self) -> None:
        self.progress.setdefault("best", self.checked_weights())
        super().conclude()

    @torch.no_grad()
    def _average(self) -> None:
        average = self.progress.setdefault("average", {})
        weight = max(1 - _AVERAGING**_AVERAGE_EVERY, 0.5 if self.progress["epoch"] == 0 else 0)
        for name, now in self._estimator.net.named_parameters():
            average[name] = average[name].to(now.device).lerp(now, weight) if name in average else now.detach().clone()

    def _masked(self, rows: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Inputs (members, cases, width) and labels for rows (members, cases)."""
        device, (table, places) = self._rows.ownership.device, self._inputs_of(rows)
        masks = self._rows.draw_masks(rows.flatten(), generator).view(*rows.shape, -1).float().to(device)
        return self._hide(table[places], masks), self._rows.labels[rows].to(device)

    def _inputs_of(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs on the device, and these rows' places in them. Of a large table, an epoch reads only its own."""
        if self._kept is not None:
            return self._kept, rows
        distinct, places = rows.unique(return_inverse=True)
        table = torch.empty(len(distinct), len(self._rows.noise), device=self._rows.ownership.device)
        for part, part_rows in zip(table.split(_ROWS_A_READING), distinct.split(_ROWS_A_READING), strict=True):
            part.copy_(self._rows.inputs(part_rows))
        return table, places

    def _hide(self, inputs: Tensor, masks: Tensor) -> Tensor:
        """Zero, in place, what was not bought."""
        inputs[..., : self._rows.ownership.shape[1]] *= masks @ self._rows.ownership
        return inputs


def _sample(member_rows: list[Tensor], count: int, generator: torch.Generator) -> Tensor:
    """(members, count), in whole shuffled passes. Among far more rows, they are drawn one by one."""
    drawn = []
    for rows in member_rows:
        if len(rows) > max(10 * count, MOST_ROWS_AT_ONCE):
            drawn.append(rows[torch.randint(len(rows), (count,), generator=generator)])
            continue
        shuffles = torch.rand(math.ceil(count / len(rows)), len(rows), generator=generator).argsort(1)
        drawn.append(rows[shuffles.flatten()[:count]])
    return torch.stack(drawn)


def or_all(rows: Tensor, folds: Tensor) -> Tensor:
    """With very few groups, a fold can be empty or hold them all."""
    return rows if len(rows) else torch.arange(len(folds))
