"""Images through a timm backbone. Estimators see its embedding, so any of them works on images."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, layer_norm

from alma_lightning import seeds
from alma_lightning.errors import InputError, quote, require, require_choice, require_positive, suggest, warn
from alma_lightning.files import pictures
from alma_lightning.files.atomic import replacing
from alma_lightning.files.tables import require_file
from alma_lightning.modalities.encoder import Encoder, Learner

if TYPE_CHECKING:
    from alma_lightning.cases import Cases
    from alma_lightning.files.shards import Shards
    from alma_lightning.modalities.modality import Modality

BATCH = 100
_EMBEDDING_BATCH = 32


@dataclass
class ImageOptions:
    backbone: str = "resnet18.a1_in1k"
    training: Literal["frozen", "finetune", "scratch"] = "frozen"
    weights: str | None = None
    size: int = 224
    epochs: int = 10

    def __post_init__(self) -> None:
        require_choice("training", self.training, ("frozen", "finetune", "scratch"))
        require(16 <= self.size <= 1024, f"size must be from 16 to 1024, not {self.size}.")
        require_positive(epochs=self.epochs)


def create_backbone(options: ImageOptions, pretrained: bool) -> Any:
    import timm  # slow to import

    name = options.backbone
    # A registered name only: timm would also follow "hf-hub:" and "local-dir:".
    known = ":" not in name and timm.is_model(name)
    require(known, f"timm has no backbone {quote(name)}.{'' if known else suggest(name, timm.list_models())}")
    source = None
    if pretrained and options.weights:
        require_file(Path(options.weights))
        source = {"file": options.weights}
    sized: dict[str, Any] = (
        {"img_size": options.size} if timm.get_pretrained_cfg_value(name, "fixed_input_size") else {}
    )
    try:
        backbone = timm.create_model(name, pretrained, pretrained_cfg_overlay=source, num_classes=0, **sized)
    except Exception as error:  # the hub's client and the file's readers share no base class
        remedy = "Run `alma prepare` where there is a network, or name a file that fits under `weights`."
        raise InputError(f"Cannot load the weights of {quote(name)} ({type(error).__name__}). {remedy}") from error
    return backbone.to(memory_format=torch.channels_last)


class ImageEncoder(Encoder):
    Options = ImageOptions
    most_columns = 1

    def __init__(self, modality: "Modality", fitted: dict[str, Any], pretrained: bool = False) -> None:
        from torchvision.transforms import v2  # slow to import

        super().__init__(modality, fitted)
        self.backbone = create_backbone(self.options, pretrained).requires_grad_(self.trainable)
        config = self.backbone.pretrained_cfg
        self.transform = v2.Compose(
            [v2.ToDtype(torch.float32, scale=True), v2.Normalize(config["mean"], config["std"])]
        )
        self.fitted = fitted | {"width": getattr(self.backbone, "head_hidden_size", None) or self.backbone.num_features}

    @classmethod
    def fit(cls, modality: "Modality", cells: pd.DataFrame) -> Self:
        return cls(modality, {}, pretrained=modality.kind_options().training != "scratch")

    @classmethod
    def download(cls, modality: "Modality") -> None:
        cls.fit(modality, pd.DataFrame())

    @classmethod
    def open_stream(cls, modality: "Modality", cases: "Cases", cache: Path, workers: int) -> "Shards":
        """A case whose image cannot be read is named, and goes on without it."""
        from alma_lightning.files.shards import write_shards  # webdataset is slow to import
        from alma_lightning.files.sheets import write_table

        rows = cases.present[modality.name].nonzero()[:, 0]
        files = pictures.paths(cases.cells(modality, rows).iloc[:, 0])
        shards, faults = write_shards(files, rows, cases.ids, modality.kind_options().size, cache, workers)
        if faults:
            cases.present[modality.name][list(faults)] = False
            listed = pd.DataFrame({"id": cases.ids.iloc[list(faults)].to_numpy(), "fault": list(faults.values())})
            write_table(file := shards.folder / "unreadable.csv", [listed])
            for case, fault in listed.head(10).itertuples(index=False):
                warn(f"Case {quote(case)} goes on without {quote(modality.name)}: {fault}.")
            cases.notes.append(f"{len(faults):,} images could not be read. They are listed in {file}.")
        return shards

    @property
    def trainable(self) -> bool:
        return self.options.training != "frozen"

    def add_head(self, classes: int) -> None:
        self.head = nn.Linear(self.width, classes)

    def begin(self, cases: "Cases", rows: Tensor, labels: Tensor, seed: int) -> Learner:
        return BackboneLearner(self, cases.streams[self.modality.name], rows, labels, seed)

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
                    packed[place] = pictures.pack(file, self.options.size)
                except InputError as error:
                    warn(f"Row {cells.index[place]}: {error}. The case goes on without {quote(self.modality.name)}.")
            if packed:
                features[list(packed)] = self.embed(pictures.stack(map(pictures.unpack, packed.values())))
        return features

    def encode_cases(self, cases: "Cases") -> Tensor:
        """Each rank embeds its share. A frozen backbone's features stay beside the shards, for every later job."""
        shards, rows = cases.streams[self.modality.name], cases.present[self.modality.name].nonzero()[:, 0]
        content = hashlib.blake2b(rows.numpy().tobytes() + str(len(cases.ids)).encode(), digest_size=12)
        for tensor in self.backbone.state_dict().values():
            content.update(tensor.cpu().numpy().tobytes())
        kept, distributed = shards.folder / f"features-{content.hexdigest()}.npy", torch.distributed.is_initialized()
        found = [kept.exists()]
        if distributed:
            torch.distributed.broadcast_object_list(found)
        if found[0]:
            return torch.from_numpy(np.load(kept))
        features = torch.zeros(len(cases.ids), self.width)
        for images, own in shards.in_order(rows, _EMBEDDING_BATCH):
            features[own] = self.embed(images)
        if distributed:
            shared = features.to(self.device)
            torch.distributed.all_reduce(shared)
            features = shared.cpu()
        if not self.trainable and not (distributed and torch.distributed.get_rank()):
            with replacing(kept) as draft:
                np.save(draft, features.numpy())
        return features


class BackboneLearner:
    """Trains a backbone under a linear head, with the paper's optimiser. Each round goes on from the last."""

    def __init__(self, encoder: ImageEncoder, shards: "Shards", rows: Tensor, labels: Tensor, seed: int) -> None:
        self._encoder, self._shards, self._rows, self._labels, self._seed = encoder, shards, rows, labels, seed
        self.progress: dict[str, Any] = {"epoch": 0}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self._optimizer = torch.optim.SGD(self._encoder.parameters(), lr=0.1, momentum=0.9, weight_decay=5e-4)
        return self._optimizer

    def batches(self) -> Iterator[tuple[Tensor, Tensor]]:
        encoder, epoch = self._encoder, self.progress["epoch"]
        peak = 0.1 if encoder.options.training == "scratch" else 0.01
        self._optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * epoch / encoder.options.epochs)) / 2
        encoder.backbone.train()
        torch.manual_seed(seeds.derive(self._seed, epoch))  # for the flips, and for a backbone's dropout
        for images, rows in self._shards.shuffled(self._rows, BATCH, seeds.derive(self._seed, epoch)):
            yield images.to(encoder.device, non_blocking=True), self._labels[rows].to(encoder.device, non_blocking=True)

    def training_step(self, batch: tuple[Tensor, Tensor], batch_index: int) -> Tensor:
        encoder, (images, labels) = self._encoder, batch
        flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
        images = torch.where(flipped, images.flip(-1), images)
        images = encoder.transform(images).contiguous(memory_format=torch.channels_last)
        return cross_entropy(encoder.head(encoder.backbone(images)), labels)

    def end_epoch(self) -> bool:
        name, finite = quote(self._encoder.modality.name), self._encoder.head.weight.isfinite().all()
        require(finite, f"The loss of {name} turned to NaN. Try `training: frozen`.")
        self.progress["epoch"] += 1
        return self.progress["epoch"] >= self._encoder.options.epochs

    def conclude(self) -> None:
        self.progress = {}
        if torch.distributed.is_initialized():  # each rank has gathered batch statistics of its own
            for buffer in self._encoder.buffers():
                torch.distributed.broadcast(buffer, 0)
