"""Signals and ready embeddings: a list of numbers in each cell, or the name of a .npy file."""

import json
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.errors import InputError, quote, require
from alma_lightning.files.cells import NO_VALUE, Gaps
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.problems import Problems, Values, by_problem
from alma_lightning.files.table import File, Table
from alma_lightning.modalities.doubts import FAR_OUTSIDE, far_outside, seen_range
from alma_lightning.modalities.encoder import Encoder
from alma_lightning.modality import Modality

MOST_NUMBERS = 1_000_000  # in a cell
_MOST_SAMPLED_NUMBERS = 20_000_000
_HOLLOW = re.compile(r"(?i)([\[\](){},;\s]|nan|null|none)*")
_FARTHEST = 10  # standard deviations


class ArrayEncoder(Encoder):
    """Estimators see the numbers flat and standardised. A user's module gets them as they are."""

    @classmethod
    def fit(cls, modality: Modality, cells: pd.DataFrame) -> Self:
        shapes = {name: _usual_shape(column) for name, column in cells.items()}
        encoder = cls(modality, {"shapes": shapes, "width": sum(int(np.prod(shape)) for shape in shapes.values())})
        values = encoder._flat(cells.iloc[:: len(cells) * encoder.width // _MOST_SAMPLED_NUMBERS + 1])
        centre = values.nanmean(0).nan_to_num()
        spread = (values - centre).square().nanmean(0).nan_to_num().sqrt()
        encoder.fitted |= {"centre": centre, "spread": spread.clamp_min(spread.median().item() / 10 + 1e-12)}
        encoder.fitted["seen"] = [seen_range(block.numpy()) for block in encoder._by_column(values)]
        return encoder

    @classmethod
    def typed_columns(cls, table: Table, types: dict[str, ColumnType]) -> dict[str, Values]:
        return {name: _parse_column(table[name], table.folder) for name in table}

    @classmethod
    def gaps(cls, cells: pd.DataFrame, results: dict[str, list[str]]) -> Gaps:
        return super().gaps(_without_hollow(cells), results)

    def files_named(self, table: Table) -> pd.DataFrame:
        def located(cell: Any) -> File | None:
            return File(table.folder, cell.strip()) if isinstance(cell, str) and _names_a_file(cell) else None

        return table.only(self.modality.columns).cells.map(located)

    def received(self, column: str, cell: Any, store: Callable[[bytes, str], str]) -> Any:
        require(not _names_a_file(str(cell)), "names a file. Send the numbers themselves, as a list.")
        return super().received(column, cell, store)

    def forward(self, cells: pd.DataFrame) -> Tensor:
        return self.encode_tensor(self._flat(cells))

    def encode_tensor(self, inputs: Any) -> Tensor:
        flat = super().encode_tensor(inputs.flatten(1) if isinstance(inputs, Tensor) and inputs.ndim > 1 else inputs)
        return ((flat - self.fitted["centre"]) / self.fitted["spread"]).nan_to_num_().clamp_(-_FARTHEST, _FARTHEST)

    def doubts(self, cells: pd.DataFrame) -> dict[str, np.ndarray]:
        blocks = zip(self.fitted["shapes"], self._by_column(self._flat(cells)), self.fitted["seen"], strict=True)
        marked = {name: far_outside(block.numpy(), np.array([seen])) for name, block, seen in blocks}
        return {FAR_OUTSIDE.format(quote(name)): np.asarray(is_far.any(1)) for name, is_far in marked.items()}

    def network_inputs(self, cells: pd.DataFrame) -> Tensor:
        """(cases, *shape) from one column, and (cases, columns, *shape) from several alike. A gap gets the mean."""
        values, (shape, *others) = self._flat(cells), self.fitted["shapes"].values()
        values = values.where(~values.isnan(), self.fitted["centre"])
        if any(other != shape for other in others):
            return values
        return values.view(len(cells), *([len(others) + 1] if others else []), *shape)

    def column_of(self, feature: int) -> str:
        ends = np.cumsum([np.prod(shape) for shape in self.fitted["shapes"].values()])
        return list(self.fitted["shapes"])[ends.searchsorted(feature, "right")]

    def describe_columns(self) -> dict[str, str]:
        return {name: f"arrays of {_spelled(shape)}" for name, shape in self.fitted["shapes"].items()}

    def _by_column(self, values: Tensor) -> tuple[Tensor, ...]:
        return values.split([int(np.prod(shape)) for shape in self.fitted["shapes"].values()], 1)

    def _flat(self, cells: pd.DataFrame) -> Tensor:
        """(cases, width), NaN where a number or a whole cell is missing."""
        with Problems() as problems:
            blocks = [_read_column(cells[name], shape, problems) for name, shape in self.fitted["shapes"].items()]
        return torch.from_numpy(np.concatenate(blocks, 1))


def _without_hollow(cells: pd.DataFrame) -> pd.DataFrame:
    """A list that holds no number is an empty cell."""

    def is_hollow(cell: Any) -> bool:
        if isinstance(cell, str):
            return bool(_HOLLOW.fullmatch(cell))
        return isinstance(cell, list | tuple | np.ndarray) and bool(np.all(pd.isna(cell)))

    return cells.mask(cells.map(is_hollow).astype(bool))


def _spelled(shape: Any) -> str:
    return " x ".join(map(str, shape))


def _usual_shape(column: pd.Series) -> list[int]:
    shapes: Counter[tuple[int, ...]] = Counter()
    sample = column.dropna()
    sample = sample.iloc[:: len(sample) // 200 + 1]
    with Problems() as problems:
        for place, cell in enumerate(sample):
            try:
                if (values := _read_cell(cell)) is not None:
                    shapes[values.shape] += 1
            except InputError as error:
                problems.check(sample, np.arange(len(sample)) == place, str(error))
    require(shapes, f"Column {quote(column.name)} holds no array in any training row. Fill it, or remove it.")
    return list(shapes.most_common(1)[0][0])


def _parse_column(column: pd.Series, folder: Path) -> Values:
    """Each cell as an array, or None. A file is left to be opened when its numbers are needed."""
    cells, faults = np.full(len(column), None), np.full(len(column), "", object)
    for row, cell in enumerate(column):
        try:
            cells[row] = (
                File(folder, cell.strip()) if isinstance(cell, str) and _names_a_file(cell) else _read_cell(cell)
            )
        except InputError as error:
            faults[row] = str(error)
    return Values(column, cells, by_problem(faults))


def _read_column(column: pd.Series, shape: list[int], problems: Problems) -> np.ndarray:
    block = np.full((len(column), int(np.prod(shape))), np.nan, np.float32)
    faults = np.full(len(column), "", object)
    for row, cell in enumerate(column):
        try:
            values = _read_cell(cell)
        except InputError as error:
            faults[row] = str(error)
            continue
        if values is None:
            continue
        if values.size != block.shape[1] or (values.ndim == len(shape) and list(values.shape) != shape):
            faults[row] = f"has {_spelled(values.shape)} numbers, and most have {_spelled(shape)}. Pad or cut it."
        else:
            block[row] = values.ravel()
    faults[np.isinf(block).any(1)] = "has a number that is not finite. Correct or empty the cell."
    for problem, bad in by_problem(faults).items():
        problems.check(column, bad, problem)
    return block


def _read_cell(cell: Any) -> np.ndarray | None:
    """None for an empty one. The message of a refusal follows the cell's value."""
    try:
        if isinstance(cell, File):
            cell = np.load(cell.path, mmap_mode="r", allow_pickle=False)
        elif isinstance(cell, str):
            cell = _read_text(cell.strip())
        elif isinstance(cell, np.ndarray) and cell.dtype == object:  # Parquet's list of lists
            cell = cell.tolist()
        if cell is None or (np.isscalar(cell) and pd.isna(cell)) or cell is pd.NA:
            return None
        if np.size(cell) > MOST_NUMBERS:
            raise InputError(f"has over {MOST_NUMBERS:,} numbers. Cut it, or resample it.")
        values = np.atleast_1d(np.asarray(cell, np.float32))
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"does not exist in {cell.folder.absolute()}. Correct or empty the cell.") from None
    except (OSError, ValueError, TypeError, EOFError):
        expected = "even list of numbers, such as [0.1, 0.2], nor a .npy file of one"
        raise InputError(f"is no {expected}. Correct it.") from None
    return values if values.size else None


def _names_a_file(cell: str) -> bool:
    return cell.strip().lower().endswith(".npy")


def _read_text(cell: str) -> Any:
    if cell.lower() in NO_VALUE:
        return None
    if "..." in cell:
        raise InputError("was cut short when it was printed. Save the table as Parquet, or its arrays as lists.")
    if cell.startswith("[[") and "," in cell:
        return json.loads(cell)
    # Between semicolons, a comma marks decimals.
    cell = cell.replace(",", ".") if ";" in cell else cell
    numbers = re.split(r"\s*[,;|]\s*|\s+", re.sub(r"[\[\](){}]", " ", cell).strip())
    return [np.nan if number.lower() in (*NO_VALUE, "none") else float(number) for number in numbers if any(numbers)]
