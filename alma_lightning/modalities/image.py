"""Images through a timm backbone. Estimators see its embedding, so any of them works on images."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import pandas as pd
import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm
from torchvision.transforms import v2

from alma_lightning import seeds
from alma_lightning.cases import ImageStream
from alma_lightning.errors import InputError, quote, require, suggest, warn
from alma_lightning.files import pictures
from alma_lightning.files.tables import require_file
from alma_lightning.modalities.base import Encoder, Modality

BATCH = 100


def create_backbone(modality: Modality, pretrained: bool) -> Any:
    name = modality.backbone
    # A registered name only: timm would also follow "hf-hub:" and "local-dir:".
    known = ":" not in name and timm.is_model(name)
    require(known, f"timm has no backbone {quote(name)}.{'' if known else suggest(name, timm.list_models())}")
    source = None
    if pretrained and modality.weights:
        require_file(Path(modality.weights))
        source = {"file": modality.weights}
    sized: dict[str, Any] = (
        {"img_size": modality.size} if timm.get_pretrained_cfg_value(name, "fixed_input_size") else {}
    )
    try:
        backbone = timm.create_model(name, pretrained, pretrained_cfg_overlay=source, num_classes=0, **sized)
    except Exception as error:  # the hub's client and the file's readers share no base class
        remedy = "Run `alma prepare` where there is a network, or name a file that fits under `weights`."
        raise InputError(f"Cannot load the weights of {quote(name)} ({type(error).__name__}). {remedy}") from error
    return backbone.to(memory_format=torch.channels_last)


class ImageEncoder(Encoder):
    def __init__(self, modality: Modality, fitted: dict[str, Any], pretrained: bool = False) -> None:
        super().__init__(modality, fitted)
        self.backbone = create_backbone(modality, pretrained).requires_grad_(modality.training != "frozen")
        config = self.backbone.pretrained_cfg
        self.transform = v2.Compose(
            [v2.ToDtype(torch.float32, scale=True), v2.Normalize(config["mean"], config["std"])]
        )
        self.fitted = fitted | {"width": getattr(self.backbone, "head_hidden_size", None) or self.backbone.num_features}

    @classmethod
    def fit(cls, modality: Modality, cells: pd.DataFrame) -> Self:
        return cls(modality, {}, pretrained=modality.training != "scratch")

    @property
    def device(self) -> torch.device:
        return next(self.backbone.parameters()).device

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """Always in float32, so that a CPU later sees the features that a GPU calibrated on."""
        self.backbone.eval()
        with (
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
            torch.autocast(self.device.type, enabled=False),
        ):
            embedding = self.backbone(self.transform(images.to(self.device)))
        return layer_norm(embedding, (self.width,)).cpu()

    def forward(self, cells: pd.DataFrame) -> Tensor:
        features = torch.full((len(cells), self.width), math.nan)
        files = pictures.paths(cells.iloc[:, 0])
        for first in range(0, len(files), BATCH):
            packed = {}
            for place, file in enumerate(files[first : first + BATCH], first):
                try:
                    packed[place] = pictures.pack(file, self.modality.size)
                except InputError as error:
                    warn(f"Row {cells.index[place]}: {error}. The case goes on without {quote(self.modality.name)}.")
            if packed:
                features[list(packed)] = self.embed(pictures.stack(map(pictures.unpack, packed.values())))
        return features


class BackboneLearner(nn.Module):
    """Trains a backbone under a linear head, with the paper's optimiser. Each round goes on from the last."""

    def __init__(self, encoder: ImageEncoder, classes: int) -> None:
        super().__init__()
        self._encoder = (encoder,)  # a tuple keeps its weights from being saved twice
        self.head = nn.Linear(encoder.width, classes)
        self.progress: dict[str, Any] = {}

    def begin(self, stream: ImageStream, rows: Tensor, labels: Tensor, seed: int) -> None:
        self._stream, self._rows, self._labels, self._seed = stream, rows, labels, seed
        self.progress = {"epoch": 0}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        parameters = [*self._encoder[0].parameters(), *self.head.parameters()]
        self._optimizer = torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=5e-4)
        return self._optimizer

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        encoder, epoch = self._encoder[0], self.progress["epoch"]
        peak = 0.1 if encoder.modality.training == "scratch" else 0.01
        self._optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * epoch / encoder.modality.epochs)) / 2
        encoder.backbone.train()
        torch.manual_seed(seeds.derive(self._seed, epoch))  # for the flips, and for a backbone's dropout
        for images, rows in self._stream.shuffled(self._rows, BATCH, seeds.derive(self._seed, epoch)):
            yield images.to(encoder.device, non_blocking=True), self._labels[rows].to(encoder.device, non_blocking=True)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> Tensor:
        encoder, (images, labels) = self._encoder[0], batch
        flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        images = torch.where(flipped, v2.functional.horizontal_flip(images), images)
        images = encoder.transform(images).contiguous(memory_format=torch.channels_last)
        return cross_entropy(self.head(encoder.backbone(images)), labels)

    def end_epoch(self) -> bool:
        name = quote(self._encoder[0].modality.name)
        require(self.head.weight.isfinite().all(), f"The loss of {name} turned to NaN. Try `training: frozen`.")
        self.progress["epoch"] += 1
        return self.progress["epoch"] >= self._encoder[0].modality.epochs

    def conclude(self) -> None:
        self.progress = {}
        if torch.distributed.is_initialized():  # each rank has gathered batch statistics of its own
            for buffer in self._encoder[0].buffers():
                torch.distributed.broadcast(buffer, 0)
