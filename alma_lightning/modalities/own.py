"""A user's own Encoder or nn.Module, with the checks, the scaling and the training that it should not have to write."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from alma_lightning.batches import size_of, take
from alma_lightning.cases import Cases
from alma_lightning.errors import InputError, quote, require
from alma_lightning.files.cells import text
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.parsed import Parsed
from alma_lightning.files.problems import CellError
from alma_lightning.files.table import Table
from alma_lightning.modalities.encoder import Encoder
from alma_lightning.modalities.networks import own_network
from alma_lightning.modalities.precision import plain_float32
from alma_lightning.modality import Modality
from alma_lightning.own_classes import PASSED, find_class, path_of, require_harmless_call

_ENCODING_BATCH = 256
_BATCHES_READ_AT_ONCE = 32
_MOST_SAMPLED_ROWS = 2000
_LEARNING_RATE = 0.002
_FARTHEST = 10  # standard deviations
_OF_NUMPY = np.generic, np.ndarray


def fit_encoder(modality: Modality, cases: Cases, rows: Tensor) -> Encoder:
    """Of any modality, on these rows."""
    encoder = modality.encoder_class.fit_cases(modality, cases, rows)
    if any(isinstance(leaf, _OF_NUMPY) for leaf in tree_leaves(encoder.fitted)):  # or its checkpoint would not load
        encoder.fitted |= tree_map_only(_OF_NUMPY, lambda value: value.tolist(), encoder.fitted)
    encoder.fitted["results"] = encoder.results_among_marks(cases.table[modality.columns])
    if not _needs_wrapping(modality):
        return encoder
    wrapped = OwnEncoder(encoder, pretrained=True)
    wrapped.settle(cases, rows)
    return wrapped


def rebuild_encoder(modality: Modality, fitted: dict[str, Any], trust: bool) -> Encoder:
    if not trust:
        modality.encoder_class.require_harmless(fitted)
    if not trust and modality.encoder and not modality.encoder.get(PASSED):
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
        self.trainable = self.modality.training != "frozen" and any(
            parameter.requires_grad for parameter in self.parameters()
        )
        if not self.trainable:
            self.requires_grad_(False)

    @property
    def width(self) -> int:
        return len(self.fitted["own_centre"])

    def read(self, table: Table) -> Parsed:
        return self.reader.read(table)

    def files_named(self, table: Table) -> pd.DataFrame:
        return self.reader.files_named(table)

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

    @property
    def recipe(self) -> str:
        return "own"

    @property
    def learning_rate(self) -> float:
        return self.modality.training_options().learning_rate or _LEARNING_RATE

    def examples(self, cases: Cases, batches: Sequence[Tensor]) -> Iterator[Any]:
        for first in range(0, len(batches), _BATCHES_READ_AT_ONCE):
            chunk = list(batches[first : first + _BATCHES_READ_AT_ONCE])
            with cases.naming_bad_cells():
                inputs = self.inputs(cases.cells(self.modality, torch.cat(chunk)))
            yield from (take(inputs, places) for places in torch.arange(size_of(inputs)).split(list(map(len, chunk))))

    def for_head(self, examples: Any, augmentations: Sequence[str] = ()) -> tuple[Tensor, Tensor]:
        return self.outputs(examples).to(self.device), torch.arange(size_of(examples))

    def tensors(self, cases: Cases, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        return super().tensors(cases, batches) if self.network is None else self.reader.tensors(cases, batches)

    def reading(self) -> object:
        return super().reading() if self.network is None else self.reader.reading()

    @torch.no_grad()
    def encode_tensor(self, inputs: Any) -> Tensor:
        if self.network is None:
            return super().encode_tensor(inputs)
        with plain_float32(self.device):
            outputs = self.eval().outputs(inputs).cpu()
        require(outputs.isfinite().all(), f"{self._subject} gives NaN for a batch. Correct the batch or the encoder.")
        return self._scaled(outputs)

    def live_features(self, examples: Any) -> Tensor:
        """In training, a batch's own centre and spread stand in for those that are measured afterwards."""
        outputs = self.outputs(examples)
        if self.training:
            return _standardised(outputs, *_centre_and_spread(outputs))
        return _standardised(outputs.cpu(), self.fitted["own_centre"], self.fitted["own_spread"])

    def settle(self, cases: Cases, rows: Tensor) -> None:
        with cases.naming_bad_cells():
            outputs = self._unscaled(cases.sample(self.modality, rows, _MOST_SAMPLED_ROWS))
        self.fitted["own_centre"], self.fitted["own_spread"] = _centre_and_spread(outputs)

    def forward(self, cells: pd.DataFrame) -> Tensor:
        return self._scaled(self._unscaled(cells))

    def _scaled(self, outputs: Tensor) -> Tensor:
        width = outputs.shape[1]
        require(width == self.width, f"{self._subject} gave {width} features, and earlier {self.width}.")
        return _standardised(outputs, self.fitted["own_centre"], self.fitted["own_spread"])

    def inputs(self, cells: pd.DataFrame) -> Any:
        return cells if self.network is None else self.reader.network_inputs(cells)

    def outputs(self, inputs: Any) -> Tensor:
        """(cases, width) with their gradient."""
        if self.network is None:
            outputs = self.reader(inputs)
        else:
            try:
                outputs = self.network(tree_map(lambda leaf: leaf.to(self.device), inputs))
            except (RuntimeError, IndexError, ValueError) as error:
                cause = str(error).splitlines()[0].rstrip(".")
                shapes = " and ".join(str(tuple(leaf.shape)) for leaf in tree_leaves(inputs))
                raise InputError(f"{self._subject} fails on inputs of shape {shapes}: {cause}.") from error
        count = size_of(inputs)
        outputs = torch.as_tensor(outputs) if isinstance(outputs, np.ndarray) else outputs
        shape = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        sound = isinstance(outputs, Tensor) and outputs.ndim == 2 and len(outputs) == count and outputs.numel()
        require(sound, f"{self._subject} gave {shape} for {count} cases. It must give a tensor (cases, features).")
        return outputs.float()

    @property
    def _subject(self) -> str:
        kind = type(self.reader if self.network is None else self.network)
        return f"The encoder {path_of(kind)} of modality {quote(self.modality.name)}"

    @torch.no_grad()
    def _unscaled(self, cells: pd.DataFrame) -> Tensor:
        self.eval()
        batches = (cells.iloc[first : first + _ENCODING_BATCH] for first in range(0, len(cells), _ENCODING_BATCH))
        with plain_float32(self.device):
            parts = [self.outputs(self.inputs(batch)).cpu() for batch in batches]
        require(len({part.shape[1] for part in parts}) == 1, f"{self._subject} gives a number of features that varies.")
        outputs = torch.cat(parts)
        if (bad := ~outputs.isfinite().all(1)).any():
            encoder = f"the encoder of modality {quote(self.modality.name)}"
            problem = f"makes {encoder} give NaN. Correct the cell or the encoder."
            raise CellError(text(cells.iloc[:, 0]), bad.numpy(), problem)
        return outputs


def _centre_and_spread(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The floor keeps a unit that hardly moves from being blown up into noise."""
    spread = (outputs.var(0, correction=0) + 1e-18).sqrt()
    return outputs.mean(0), spread + spread.detach().median() / 10


def _standardised(outputs: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    return ((outputs - centre) / spread).clamp(-_FARTHEST, _FARTHEST)
