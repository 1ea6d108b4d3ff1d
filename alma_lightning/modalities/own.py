"""A user's own Encoder or nn.Module, with the checks, the scaling and the training that it should not have to write."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from alma_lightning import seeds
from alma_lightning.cases import Cases
from alma_lightning.errors import InputError, quote, require
from alma_lightning.files.cells import text
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.parsed import Parsed
from alma_lightning.files.problems import CellError
from alma_lightning.files.table import Table
from alma_lightning.modalities.encoder import Encoder, Learner
from alma_lightning.modalities.networks import own_network
from alma_lightning.modalities.precision import plain_float32
from alma_lightning.modality import Modality
from alma_lightning.own_classes import find_class, path_of, require_harmless_call
from alma_lightning.schedule import cosine_decay

_BATCH = 32
_ENCODING_BATCH = 256
_BATCHES_READ_AT_ONCE = 32
_MOST_SAMPLED_ROWS = 2000
_LEARNING_RATE = 0.002
_PATIENCE = 15  # epochs
_FARTHEST = 10  # standard deviations


def fit_encoder(modality: Modality, cases: Cases, rows: Tensor) -> Encoder:
    """Of any modality, on these rows."""
    encoder = modality.encoder_class.fit_cases(modality, cases, rows)
    encoder.fitted["results"] = encoder.results_among_marks(cases.table[modality.columns])
    if not _needs_wrapping(modality):
        return encoder
    own = OwnEncoder(encoder, pretrained=True)
    own.settle(cases, rows)
    return own


def rebuild_encoder(modality: Modality, fitted: dict[str, Any], trust: bool) -> Encoder:
    if not trust:
        modality.encoder_class.require_harmless(fitted)
    if not trust and modality.encoder:
        options = {} if modality.network else modality.options
        kind = find_class(modality.encoder["class_path"])
        require_harmless_call(kind, options | modality.encoder["init_args"], written_for_alma=not modality.network)
    encoder = modality.encoder_class(modality, fitted)
    return OwnEncoder(encoder, pretrained=False) if _needs_wrapping(modality) else encoder


def _needs_wrapping(modality: Modality) -> bool:
    return bool(modality.encoder) and not modality.encoder_class.holds_network


class OwnEncoder(Encoder):
    def __init__(self, reader: Encoder, pretrained: bool) -> None:
        super().__init__(reader.modality, reader.fitted)
        self.reader = reader
        self.network = own_network(self.modality, pretrained, reader.fitted.get("width"))
        self.trainable = self.modality.training != "frozen" and any(own.requires_grad for own in self.parameters())
        if not self.trainable:
            self.requires_grad_(False)

    @property
    def width(self) -> int:
        return len(self.fitted["own_centre"])

    def read(self, table: Table) -> Parsed:
        return self.reader.read(table)

    @property
    def types(self) -> dict[str, ColumnType]:
        return self.reader.types

    def doubts(self, cells: pd.DataFrame) -> dict[str, np.ndarray]:
        return self.reader.doubts(cells)

    def watched_features(self) -> Tensor:
        never_drifts = self.network is not None and not len(self.reader.watched_features())
        return torch.arange(0) if never_drifts else super().watched_features()

    def describe_columns(self) -> dict[str, str]:
        if self.network is None:
            return dict.fromkeys(self.modality.columns, f"read by {type(self.reader).__name__}")
        return self.reader.describe_columns()

    def usual_values(self) -> dict[str, dict[str, list[Any]]]:
        return self.reader.usual_values()

    def received(self, column: str, cell: Any, store: Callable[[bytes, str], str]) -> Any:
        return self.reader.received(column, cell, store)

    def add_head(self, classes: int) -> None:
        self.head = nn.Linear(self.width, classes)

    def begin(self, cases: Cases, rows: Tensor, validation: Tensor, labels: Tensor, seed: int) -> Learner:
        with cases.naming_bad_cells():
            return HeadLearner(self, cases, rows, validation, labels, seed)

    @property
    def learning_rate(self) -> float:
        return self.modality.training_options().learning_rate or _LEARNING_RATE

    def examples(self, cases: Cases, batches: Sequence[Tensor]) -> Iterator[Any]:
        for first in range(0, len(batches), _BATCHES_READ_AT_ONCE):
            own = list(batches[first : first + _BATCHES_READ_AT_ONCE])
            with cases.naming_bad_cells():
                inputs = self.inputs(cases.cells(self.modality, torch.cat(own)))
            yield from (_take(inputs, places) for places in torch.arange(len(inputs)).split(list(map(len, own))))

    def live_features(self, examples: Any) -> Tensor:
        """In training, a batch's own centre and spread stand in for those that are measured afterwards."""
        outputs = self.outputs(examples)
        if self.training:
            return _standardised(outputs, *_centre_and_spread(outputs))
        return _standardised(outputs.cpu(), self.fitted["own_centre"], self.fitted["own_spread"])

    def settle(self, cases: Cases, rows: Tensor) -> None:
        with cases.naming_bad_cells():
            self.measure(cases.cells(self.modality, rows[:: len(rows) // _MOST_SAMPLED_ROWS + 1]))

    def measure(self, cells: pd.DataFrame) -> None:
        """The width of its outputs, and their centre and spread."""
        self.fitted["own_centre"], self.fitted["own_spread"] = _centre_and_spread(self._unscaled(cells))

    def forward(self, cells: pd.DataFrame) -> Tensor:
        outputs = self._unscaled(cells)
        width = outputs.shape[1]
        require(width == self.width, f"{self._own} gave {width} features, and earlier {self.width}.")
        return _standardised(outputs, self.fitted["own_centre"], self.fitted["own_spread"])

    def inputs(self, cells: pd.DataFrame) -> Any:
        return cells if self.network is None else self.reader.network_inputs(cells)

    def outputs(self, inputs: Any) -> Tensor:
        """(cases, width) with their gradient."""
        if self.network is None:
            outputs = self.reader(inputs)
        else:
            try:
                outputs = self.network(inputs.to(self.device))
            except RuntimeError as error:
                cause = str(error).splitlines()[0].rstrip(".")
                raise InputError(f"{self._own} fails on inputs of shape {tuple(inputs.shape)}: {cause}.") from error
        outputs = torch.as_tensor(outputs) if isinstance(outputs, np.ndarray) else outputs
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        sound = isinstance(outputs, Tensor) and outputs.ndim == 2 and len(outputs) == len(inputs) and outputs.numel()
        require(sound, f"{self._own} gave {shape} for {len(inputs)} cases. It must give a tensor (cases, features).")
        return outputs.float()

    @property
    def _own(self) -> str:
        kind = type(self.reader if self.network is None else self.network)
        return f"The encoder {path_of(kind)} of modality {quote(self.modality.name)}"

    @torch.no_grad()
    def _unscaled(self, cells: pd.DataFrame) -> Tensor:
        self.eval()
        batches = (cells.iloc[first : first + _ENCODING_BATCH] for first in range(0, len(cells), _ENCODING_BATCH))
        with plain_float32(self.device):
            parts = [self.outputs(self.inputs(batch)).cpu() for batch in batches]
        require(len({part.shape[1] for part in parts}) == 1, f"{self._own} gives a number of features that varies.")
        outputs = torch.cat(parts)
        if (bad := ~outputs.isfinite().all(1)).any():
            encoder = f"the encoder of modality {quote(self.modality.name)}"
            problem = f"makes {encoder} give NaN. Correct the cell or the encoder."
            raise CellError(text(cells.iloc[:, 0]), bad.numpy(), problem)
        return outputs


class HeadLearner:
    """Trains an encoder under a linear head, and keeps the weights that did best on the validation rows."""

    def __init__(
        self, encoder: OwnEncoder, cases: Cases, rows: Tensor, validation: Tensor, labels: Tensor, seed: int
    ) -> None:
        self._encoder, self._seed, self._epochs = encoder, seed, encoder.modality.epochs or 1
        self._cells, validation = cases.cells(encoder.modality, rows), validation[:_MOST_SAMPLED_ROWS]
        self._inputs, self._labels = encoder.inputs(self._cells), labels[rows]
        self._checks = encoder.inputs(cases.cells(encoder.modality, validation)) if len(validation) else None
        self._truth, options = labels[validation], encoder.modality.training_options()
        self._batch_size, self._learning_rate = options.batch_size or _BATCH, encoder.learning_rate
        self.progress: dict[str, Any] = {"epoch": 0, "lowest": math.inf, "stale": 0}
        self.validation_loss: float | None = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights = [each for each in self._encoder.parameters() if each.requires_grad]
        return torch.optim.AdamW(weights, self._learning_rate)

    def learning_rate_now(self) -> float:
        return self._learning_rate * cosine_decay(self.progress["epoch"], self._epochs)

    def batches(self) -> Iterator[tuple[Any, Tensor]]:
        self._encoder.train()
        torch.manual_seed(seeds.derive(self._seed, self.progress["epoch"]))  # for dropout too
        for rows in torch.randperm(len(self._labels)).tensor_split(math.ceil(len(self._labels) / self._batch_size)):
            yield _take(self._inputs, rows), self._labels[rows].to(self._encoder.device)

    def training_step(self, batch: tuple[Any, Tensor], batch_index: int) -> Tensor:
        return cross_entropy(self._logits(batch[0]), batch[1])

    @torch.no_grad()
    def end_epoch(self) -> bool:
        encoder, progress = self._encoder.eval(), self.progress
        remedy = "Scale its inputs, or set a lower `learning_rate` under its `options`."
        finite = encoder.head.weight.isfinite().all()
        require(finite, f"The loss of {quote(encoder.modality.name)} turned to NaN. {remedy}")
        progress["epoch"] += 1
        if self._checks is not None:
            chunks = torch.arange(len(self._truth)).split(_ENCODING_BATCH)
            logits = torch.cat([self._logits(_take(self._checks, rows)).cpu() for rows in chunks])
            self.validation_loss = loss = cross_entropy(logits, self._truth).item()
            progress["stale"] = 0 if loss < progress["lowest"] else progress["stale"] + 1
            if loss < progress["lowest"]:
                progress["lowest"] = loss
                progress["best"] = {name: weights.clone() for name, weights in encoder.state_dict().items()}
        return progress["epoch"] >= self._epochs or progress["stale"] >= _PATIENCE

    def conclude(self) -> None:
        if "best" in self.progress:
            self._encoder.load_state_dict(self.progress["best"])
        self._encoder.zero_grad()
        self._encoder.measure(self._cells.iloc[:: len(self._cells) // _MOST_SAMPLED_ROWS + 1])
        self.progress = {}

    def _logits(self, inputs: Any) -> Tensor:
        return self._encoder.head(self._encoder.outputs(inputs).to(self._encoder.device))


def _centre_and_spread(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The floor keeps a unit that hardly moves from being blown up into noise."""
    spread = (outputs.var(0, correction=0) + 1e-18).sqrt()
    return outputs.mean(0), spread + spread.detach().median() / 10


def _standardised(outputs: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    return ((outputs - centre) / spread).clamp(-_FARTHEST, _FARTHEST)


def _take(inputs: Any, rows: Tensor) -> Any:
    return inputs[rows] if isinstance(inputs, Tensor) else inputs.iloc[rows.numpy()]
