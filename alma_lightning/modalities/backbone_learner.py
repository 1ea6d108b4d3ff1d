"""Training an image backbone under a linear head, with the paper's optimiser. Each round goes on from the last."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from alma_lightning import seeds
from alma_lightning.errors import quote, require

if TYPE_CHECKING:  # webdataset is slow to import
    from alma_lightning.files.shards import Shards

BATCH = 100


class BackboneLearner:
    deals_rows_to_ranks = True

    def __init__(
        self, encoder: Any, shards: "Shards", rows: Tensor, validation: Tensor, labels: Tensor, seed: int
    ) -> None:
        self._encoder, self._shards, self._rows, self._labels, self._seed = encoder, shards, rows, labels, seed
        self._validation = validation
        self.progress: dict[str, Any] = {"epoch": 0}
        self.validation_loss: float | None = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self._encoder.parameters(), lr=self._peak, momentum=0.9, weight_decay=5e-4)

    def learning_rate_now(self) -> float:
        return self._peak * (1 + math.cos(math.pi * self.progress["epoch"] / self._encoder.options.epochs)) / 2

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        device, seed = self._encoder.device, seeds.derive(self._seed, self.progress["epoch"])
        self._encoder.backbone.train()
        torch.manual_seed(seed)  # for the flips, and for a backbone's dropout
        for images, rows in self._shards.shuffled(self._rows, BATCH, seed):
            # Only from pinned memory: on Apple's GPUs, a copy that does not wait can read freed memory.
            images = images.to(device, non_blocking=device.type == "cuda" and images.is_pinned())
            yield images, self._labels[rows].to(device)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> Tensor:
        images, labels = batch
        flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        return cross_entropy(self._logits(torch.where(flipped, images.flip(-1), images)), labels)

    @torch.no_grad()
    def end_epoch(self) -> bool:
        encoder = self._encoder
        name, finite = quote(encoder.modality.name), encoder.head.weight.isfinite().all()
        require(finite, f"The loss of {name} turned to NaN. Try `training: frozen`.")
        if len(self._validation):
            encoder.backbone.eval()
            total = torch.zeros((), device=encoder.device)
            for images, rows in self._shards.in_order(self._validation, BATCH):
                logits = self._logits(images.to(encoder.device))
                total += cross_entropy(logits, self._labels[rows].to(encoder.device), reduction="sum")
            if torch.distributed.is_initialized():
                torch.distributed.all_reduce(total)
            self.validation_loss = total.item() / len(self._validation)
        self.progress["epoch"] += 1
        return self.progress["epoch"] >= encoder.options.epochs

    def conclude(self) -> None:
        self.progress = {}
        if torch.distributed.is_initialized():  # each rank has gathered batch statistics of its own
            for buffer in self._encoder.buffers():
                torch.distributed.broadcast(buffer, 0)

    @property
    def _peak(self) -> float:
        return 0.1 if self._encoder.options.training == "scratch" else 0.01

    def _logits(self, images: Tensor) -> Tensor:
        encoder = self._encoder
        # On Apple's GPUs, batch normalisation has a wrong gradient in channels-last.
        layout = torch.contiguous_format if images.device.type == "mps" else torch.channels_last
        if layout == torch.contiguous_format:
            encoder.backbone.to(memory_format=layout)
        return encoder.head(encoder.backbone(encoder.transform(images).contiguous(memory_format=layout)))
