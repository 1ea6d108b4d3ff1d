"""Images through a backbone. Estimators see its embedding, so any of them works on images."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, layer_norm

from alma_lightning.cases import Cases
from alma_lightning.errors import InputError, quote, require, require_positive, warn
from alma_lightning.files import pictures
from alma_lightning.files.decoding import read_ahead
from alma_lightning.files.parsed import Parsed
from alma_lightning.files.problems import CellError
from alma_lightning.files.table import Table
from alma_lightning.modalities import hub
from alma_lightning.modalities.augmentation import AUGMENTATIONS, GENTLE
from alma_lightning.modalities.encoder import Encoder
from alma_lightning.modalities.networks import fetch_backbone, own_network, rebuild_backbone
from alma_lightning.modalities.precision import plain_float32
from alma_lightning.modality import Modality

if TYPE_CHECKING:  # webdataset is slow to import
    from alma_lightning.files.shards import Shards

_FEWEST_LOST = 10  # photos in a row. The fault then lies in the paths
_EMBEDDING_BATCH = 32
_IMAGENET_MEAN, _IMAGENET_SPREAD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


@dataclass
class ImageOptions:
    backbone: str
    training: str
    weights: str | None
    size: int
    epochs: int
    revision: str | None = None  # of a backbone on the hub

    def __post_init__(self) -> None:
        require(16 <= self.size <= 1024, f"size must be from 16 to 1024, not {self.size}.")
        require_positive(epochs=self.epochs)


class ImageEncoder(Encoder):
    """Each column is one view. Several give their embeddings side by side, with a flag for each that is missing."""

    Options = ImageOptions
    holds_network = takes_uploads = True
    augmentations = AUGMENTATIONS

    def __init__(self, modality: Modality, fitted: dict[str, Any], backbone: nn.Module | None = None) -> None:
        super().__init__(modality, fitted)
        self.design = fitted["design"]
        if backbone is None:
            backbone = own_network(modality, False, None) if modality.network else rebuild_backbone(self.design)
        self.backbone: Any = backbone.to(memory_format=torch.channels_last)  # type: ignore[union-attr]
        self.trainable = self.options.training != "frozen" and any(
            parameter.requires_grad for parameter in self.parameters()
        )
        if not self.trainable:
            self.backbone.requires_grad_(False)
        self.views = len(modality.columns)

    @classmethod
    def fit(cls, modality: Modality, cells: pd.DataFrame) -> Self:
        options, backbone = modality.kind_options(), own_network(modality, True, None)
        design = {"side": options.size, "mean": _IMAGENET_MEAN, "std": _IMAGENET_SPREAD}
        if backbone is None:
            pretrained = options.training != "scratch"
            with hub.for_modality(modality.name):
                backbone, design = fetch_backbone(
                    options.backbone, options.revision, options.weights, pretrained, options.size
                )
        encoder = cls(modality, {"design": design}, backbone)
        view_width = encoder.embed(torch.zeros(2, 3, options.size, options.size, dtype=torch.uint8)).shape[1]
        encoder.fitted["width"] = view_width if encoder.views == 1 else encoder.views * (view_width + 1)
        return encoder

    @classmethod
    def require_harmless(cls, fitted: dict[str, Any]) -> None:
        if "config" in fitted["design"]:
            hub.require_listed(fitted["design"]["config"])

    @classmethod
    def fit_cases(cls, modality: Modality, cases: Cases, rows: Tensor) -> Self:
        return super().fit_cases(modality, cases, rows[:0])

    @classmethod
    def located(cls, cells: pd.DataFrame, folder: Path) -> pd.DataFrame:
        return pd.DataFrame({name: pictures.in_cells(cells[name], folder) for name in cells}, cells.index, dtype=object)

    @classmethod
    def open_stream(cls, modality: Modality, cases: Cases, cache: Path, workers: int) -> "Shards":
        """The shards' rows are cases by views."""
        from alma_lightning.files.shards import Shards  # webdataset is slow to import

        parsed = cases.parsed[modality.name]
        filled = np.stack([~cls.gaps(parsed.cells[[name]], {}).empty for name in parsed.names], 1)
        filled &= cases.present[modality.name].numpy()[:, None]
        return Shards(partial(_pictures_at, parsed), filled.ravel(), modality.kind_options().size, cache, workers)

    @classmethod
    def fill_stream(cls, modality: Modality, cases: Cases) -> None:
        """A case whose image cannot be read is named, and goes on without it."""
        from alma_lightning.files.sheets import write_table

        shards, views = cases.streams[modality.name], len(modality.columns)
        if faults := shards.write():
            cases.present[modality.name] &= torch.from_numpy(shards.places >= 0).view(-1, views).any(1)
            ids = cases.ids.iloc[np.array(list(faults)) // views].to_numpy()
            listed = pd.DataFrame({"id": ids, "fault": list(faults.values())})
            write_table(file := shards.folder / "unreadable.csv", [listed], cases.mode)
            for case, fault in listed.head(10).itertuples(index=False):
                warn(f"Case {quote(case)} goes on without {_lost(modality)}: {fault}.")
            cases.notes.append(f"{len(faults):,} images could not be read. They are listed in {file}.")

    def files_named(self, table: Table) -> pd.DataFrame:
        return self.located(table.only(self.modality.columns).cells, table.folder)

    def read_ahead(self, tables: Iterator[Table], workers: int) -> Iterator[Table]:
        return read_ahead(tables, self.modality.columns, self.options.size, workers) if workers else tables

    def received(self, column: str, cell: Any, store: Callable[[bytes, str], str]) -> Any:
        return store(*pictures.from_base64(str(cell)))

    @classmethod
    def picture_files(cls, cells: pd.DataFrame) -> dict[int, Path]:
        views = cells.shape[1]
        return {slot // views: file for slot, file in reversed(_files(cells).items()) if isinstance(file, Path)}

    @property
    def embedding_width(self) -> int:
        return self.width if self.views == 1 else self.width // self.views - 1

    def column_of(self, feature: int) -> str:
        return self.modality.columns[feature * self.views // self.width]

    def add_head(self, classes: int) -> None:
        self.head = nn.Linear(self.embedding_width, classes)

    def examples(self, cases: Cases, batches: Sequence[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """The images, and which views (cases x views,) they are."""
        shards = cases.streams[self.modality.name]
        slots = list(map(self._all_slots, batches))
        seen = [torch.from_numpy(shards.places[batch.numpy()] >= 0) for batch in slots]
        return zip(shards.in_batches([batch[kept] for batch, kept in zip(slots, seen, strict=True)]), seen, strict=True)

    def tensors(self, cases: Cases, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """(cases, 3, side, side), normalised. With several views, those come second, and a missing one is zero."""
        for images, seen in self.examples(cases, batches):
            scaled = self.transform(images)
            views = scaled.new_zeros(len(seen), *scaled.shape[1:]).index_put((seen,), scaled)
            yield views if self.views == 1 else views.unflatten(0, (-1, self.views))

    def reading(self) -> object:
        return [self.design["side"], *self.design["mean"], *self.design["std"]]

    def encode_tensor(self, inputs: Any) -> Tensor:
        self.require_shape(inputs, [*[self.views] * (self.views > 1), 3, *[self.design["side"]] * 2])
        images = inputs.flatten(0, -4).float()
        seen = images.flatten(1).any(1).cpu() | (self.views == 1)
        return self._side_by_side(self._embed_scaled(images.to(self.device)) * seen[:, None], seen)

    def for_head(self, examples: tuple[Tensor, Tensor], augmentations: Sequence[str] = ()) -> tuple[Tensor, Tensor]:
        """Each view counts by itself."""
        return self.outputs(examples[0], augmentations), examples[1].nonzero()[:, 0] // self.views

    def live_features(self, examples: tuple[Tensor, Tensor]) -> Tensor:
        images, seen = examples
        augmentations = self.modality.training_options().augmentations(GENTLE, AUGMENTATIONS)
        outputs = self.outputs(images, augmentations if self.training else ()).float()
        seen, embeddings = seen.to(outputs.device), outputs.new_zeros(len(seen), outputs.shape[1])
        return self._side_by_side(embeddings.index_put((seen,), layer_norm(outputs, outputs.shape[1:])), seen)

    def outputs(self, images: Tensor, augmentations: Sequence[str] = ()) -> Tensor:
        """The backbone's (images, width), with their gradient."""
        device = self.device
        # Only from pinned memory: on Apple's GPUs, a copy that does not wait can read freed memory.
        images = images.to(device, non_blocking=device.type == "cuda" and images.is_pinned())
        for name in augmentations:
            images = AUGMENTATIONS[name](images)
        # On Apple's GPUs, batch normalisation has a wrong gradient in channels-last.
        layout = torch.contiguous_format if device.type == "mps" else torch.channels_last
        if layout == torch.contiguous_format:
            self.backbone.to(memory_format=layout)
        return self.backbone(self.transform(images).contiguous(memory_format=layout))

    def transform(self, images: Tensor) -> Tensor:
        """From bytes (images, 3, size, size) to what the backbone takes."""
        mean = torch.tensor(self.design["mean"], device=images.device)[:, None, None]
        spread = torch.tensor(self.design["std"], device=images.device)[:, None, None]
        scaled = images.float().mul_(1 / 255).sub_(mean).div_(spread)
        if self.design["side"] == images.shape[-1]:
            return scaled
        return interpolate(scaled, self.design["side"], mode="bilinear", antialias=True)

    def embed(self, images: Tensor) -> Tensor:
        return self._embed_scaled(self.transform(images.to(self.device)))

    @torch.no_grad()
    def _embed_scaled(self, images: Tensor) -> Tensor:
        self.backbone.eval()
        with plain_float32(self.device):
            embedding = self.backbone(images)
        subject = f"The backbone of modality {quote(self.modality.name)}"
        sound = isinstance(embedding, Tensor) and embedding.ndim == 2 and len(embedding) == len(images)
        require(sound, f"{subject} must give a tensor (images, features). Pool or flatten its output.")
        require(embedding.isfinite().all(), f"{subject} gives NaN. Check its weights.")
        return layer_norm(embedding, embedding.shape[1:]).cpu()

    def forward(self, cells: pd.DataFrame) -> Tensor:
        embeddings = torch.zeros(len(cells) * self.views, self.embedding_width)
        seen, files = torch.zeros(len(embeddings), dtype=torch.bool), list(_files(cells).items())
        if len(files) >= _FEWEST_LOST and not any(pictures.exists(file) for _, file in files):
            problem = "does not exist, nor does any photo near it. Paths count from the table's folder. Correct them."
            raise CellError(cells.iloc[:, 0], np.ones(len(cells), bool), problem)
        for first in range(0, len(files), _EMBEDDING_BATCH):
            images = {}
            for slot, file in files[first : first + _EMBEDDING_BATCH]:
                try:
                    images[slot] = pictures.pixels(file, self.options.size)
                except InputError as error:
                    row = cells.index[slot // self.views]
                    warn(f"Row {row}: {error}. The case goes on without {_lost(self.modality)}.")
            if images:
                embeddings[list(images)] = self.embed(
                    torch.from_numpy(np.stack([*images.values()])).permute(0, 3, 1, 2)
                )
                seen[list(images)] = True
        return self._side_by_side(embeddings, seen).masked_fill_(~seen.view(-1, self.views).any(1, True), math.nan)

    def encode_cases(self, cases: Cases, shards: Sequence[Tensor]) -> Iterator[Tensor]:
        """One stream serves them all, so that its workers start once."""
        batches = [rows.split(_EMBEDDING_BATCH) for rows in shards]
        examples = self.examples(cases, list(chain(*batches)))
        for count in map(len, batches):
            yield torch.cat([self._features(*batch) for batch in islice(examples, count)])

    def _features(self, images: Tensor, seen: Tensor) -> Tensor:
        embeddings = torch.zeros(len(seen), self.embedding_width).index_put((seen,), self.embed(images))
        return self._side_by_side(embeddings, seen)

    def _all_slots(self, rows: Tensor) -> Tensor:
        return (rows[:, None] * self.views + torch.arange(self.views)).flatten()

    def _side_by_side(self, embeddings: Tensor, seen: Tensor) -> Tensor:
        if self.views == 1:
            return embeddings
        return torch.cat([embeddings, seen[:, None]], 1).view(-1, self.width)


def _files(cells: pd.DataFrame) -> dict[int, Any]:
    """By row times the number of views, plus the view. Empty cells are left out."""
    files = cells.to_numpy(object).ravel()
    return {slot: files[slot] for slot in np.flatnonzero(cells.notna().to_numpy()).tolist()}


def _pictures_at(parsed: Parsed, slots: np.ndarray) -> list[pictures.Picture]:
    rows, views = np.divmod(slots, len(parsed.names))
    return parsed.take(rows).to_numpy(object)[np.arange(len(rows)), views].tolist()


def _lost(modality: Modality) -> str:
    return quote(modality.name) if len(modality.columns) == 1 else f"a view of {quote(modality.name)}"
