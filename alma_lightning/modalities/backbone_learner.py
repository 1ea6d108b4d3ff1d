"""Training a backbone under a linear head, as the paper does from scratch. Each round goes on from the last."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from alma_lightning import seeds, world
from alma_lightning.errors import quote, require
from alma_lightning.schedule import cosine_decay

MOST_VALIDATION_CASES = 500


class Examples(Protocol):
    """A backbone's inputs, in batches with their rows. Each rank gets a share of its own."""

    def in_order(self, rows: Tensor, batch: int) -> Iterator[tuple[Any, Tensor]]: ...

    def shuffled(self, rows: Tensor, batch: int, seed: int) -> Iterator[tuple[Any, Tensor]]: ...


class BackboneLearner:
    """Its encoder has a `head`, and gives `outputs` with their gradient for a batch of examples."""

    deals_rows_to_ranks = True
    usual_batch_size: ClassVar[int] = 100
    usual_augmentations: ClassVar[Sequence[str]] = ("flip",)
    label_smoothing: ClassVar[float] = 0

    def __init__(
        self, encoder: Any, examples: Examples, rows: Tensor, validation: Tensor, labels: Tensor, seed: int
    ) -> None:
        self._encoder, self._examples, self._seed = encoder, examples, seed
        self._rows, self._validation, self._labels = rows, validation, labels
        options, self._epochs = encoder.modality.training_options(), encoder.options.epochs
        self._batch_size = options.batch_size or self.usual_batch_size
        self._learning_rate = options.learning_rate or self.usual_learning_rate()
        self._augmentations = options.augmentations(self.usual_augmentations, encoder.augmentations)
        self.progress: dict[str, Any] = {"epoch": 0}
        self.validation_loss: float | None = None

    def usual_learning_rate(self) -> float:
        return 0.1

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self._encoder.parameters(), lr=self._learning_rate, momentum=0.9, weight_decay=5e-4)

    def learning_rate_now(self) -> float:
        return self._learning_rate * cosine_decay(self.progress["epoch"], self._epochs)

    def batches(self) -> Iterator[tuple[Any, Tensor]]:
        seed = seeds.derive(self._seed, self.progress["epoch"])
        self._encoder.train()
        torch.manual_seed(seed)  # for augmentation and dropout
        for inputs, rows in self._examples.shuffled(self._rows, self._batch_size, seed):
            yield inputs, self._labels[rows].to(self._encoder.device)

    def training_step(self, batch: tuple[Any, Tensor], batch_index: int) -> Tensor:
        logits = self.logits(self._encoder.outputs(batch[0], self._augmentations))
        return cross_entropy(logits, batch[1], label_smoothing=self.label_smoothing)

    def logits(self, outputs: Tensor) -> Tensor:
        return self._encoder.head(outputs)

    @torch.no_grad()
    def end_epoch(self) -> bool:
        encoder, remedy = self._encoder.eval(), "Set a lower `learning_rate` under its `options`."
        finite = encoder.head.weight.isfinite().all()
        require(finite, f"The loss of {quote(encoder.modality.name)} turned to NaN. {remedy}")
        if len(self._validation):
            total = torch.zeros((), device=encoder.device)
            for inputs, rows in self._examples.in_order(self._validation, self._batch_size):
                logits = self.logits(encoder.outputs(inputs))
                total += cross_entropy(logits, self._labels[rows].to(encoder.device), reduction="sum")
            self.validation_loss = world.summed(total, encoder.device).item() / len(self._validation)
        self.progress["epoch"] += 1
        return self.progress["epoch"] >= self._epochs

    def conclude(self) -> None:
        self.progress = {}
        world.copy_from_first_rank(self._encoder.buffers())  # each has gathered batch statistics of its own
