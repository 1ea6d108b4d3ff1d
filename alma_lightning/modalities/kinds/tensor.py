"""Tensors as a user's own loader gives them: numbers, tokens, padded sequences, or dicts and tuples of those."""

import json
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils._pytree import tree_leaves, tree_map

from alma_lightning.cases import Cases
from alma_lightning.errors import quote, require
from alma_lightning.files.cells import NO_RESULT
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.problems import CellError, Values
from alma_lightning.files.table import Table
from alma_lightning.modalities.encoder import Encoder
from alma_lightning.modality import Modality

_MOST_SAMPLED_ROWS = 2000
_FARTHEST = 10  # standard deviations


class TensorEncoder(Encoder):
    """A user's module gets them as they are. Without one, they are flattened and standardised."""

    most_columns = 1
    takes_batches = True

    @classmethod
    def fit_cases(cls, modality: Modality, cases: Cases, rows: Tensor) -> Self:
        inputs = _collated(cases.sample(modality, rows, _MOST_SAMPLED_ROWS).iloc[:, 0].tolist())
        fitted: dict[str, Any] = {"is_integer": not tree_leaves(inputs)[0].is_floating_point()}
        if not modality.encoder:
            require(isinstance(inputs, Tensor), f"Modality {quote(modality.name)} has parts, so it needs an `encoder`.")
            flat = inputs.reshape(len(inputs), -1).float()
            centre = flat.nanmean(0).nan_to_num()
            spread = (flat - centre).square().nanmean(0).nan_to_num().sqrt()
            spread = spread.clamp_min(spread.median().item() / 10 + 1e-12)
            fitted |= {"shape": list(inputs.shape[1:]), "width": flat.shape[1], "centre": centre, "spread": spread}
        return cls(modality, fitted)

    @classmethod
    def typed_columns(cls, table: Table, types: dict[str, ColumnType]) -> dict[str, Values]:
        return {name: _parsed(table[name]) for name in table}

    def network_inputs(self, cells: pd.DataFrame) -> Any:
        if (shape := self.fitted.get("shape")) is not None:  # padding would make a case depend on its batch
            is_other = np.array([list(getattr(cell, "shape", [-1])) != shape for cell in cells.iloc[:, 0]])
            if is_other.any():
                raise CellError(cells.iloc[:, 0], is_other, f"must have the shape {tuple(shape)}. Correct it.")
        try:
            inputs = _collated(cells.iloc[:, 0].tolist())
        except (RuntimeError, ValueError) as error:
            problem = "has another number of dimensions than other cells of its column."
            raise CellError(cells.iloc[:, 0], np.ones(len(cells), bool), problem) from error
        return inputs.float() if isinstance(inputs, Tensor) and not self.fitted["is_integer"] else inputs

    @property
    def width(self) -> int:
        return self.fitted.get("width", 1)  # a user's module has its own

    def forward(self, cells: pd.DataFrame) -> Tensor:
        return self.encode_tensor(self.network_inputs(cells))

    def encode_tensor(self, inputs: Any) -> Tensor:
        self.require_shape(inputs, self.fitted["shape"])
        scores = (inputs.reshape(len(inputs), -1).float().cpu() - self.fitted["centre"]) / self.fitted["spread"]
        return scores.nan_to_num_().clamp_(-_FARTHEST, _FARTHEST)


def _parsed(column: pd.Series) -> Values:
    """Each cell as a tensor, or as a dict of them. A table may hold lists, or their JSON."""
    cells, bad = np.full(len(column), None), np.zeros(len(column), bool)
    for row, cell in enumerate(column):
        try:
            if not (cell is None or cell is pd.NA or (np.isscalar(cell) and str(cell).strip().lower() in NO_RESULT)):
                cells[row] = _as_tensor(json.loads(cell) if isinstance(cell, str) else cell)
        except (ValueError, TypeError, RuntimeError):
            bad[row] = True
    return Values(column, cells, {"is no even list of numbers, such as [4, 8]. Correct it.": bad} if bad.any() else {})


def _as_tensor(cell: Any) -> Any:
    if isinstance(cell, Mapping):
        return {name: _as_tensor(part) for name, part in cell.items()}
    tensor = torch.as_tensor(cell.tolist() if isinstance(cell, np.ndarray) else cell)
    return tensor.float() if tensor.is_floating_point() else tensor


def _collated(cells: list[Any]) -> Any:
    """Shorter ones are padded with zeros at their ends."""

    def stacked(*tensors: Tensor) -> Tensor:
        shape = np.array([tensor.shape for tensor in tensors]).max(0)
        gaps = ([end for gap in (shape - tensor.shape)[::-1] for end in (0, int(gap))] for tensor in tensors)
        return torch.stack(
            [pad(tensor, gap) if any(gap) else tensor for tensor, gap in zip(tensors, gaps, strict=True)]
        )

    return tree_map(stacked, *cells)
