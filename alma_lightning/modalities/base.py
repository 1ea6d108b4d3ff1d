"""What a modality is, and what turns its cells into features."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from alma_lightning.errors import quote, require, require_choice, require_positive
from alma_lightning.files.cells import empty_and_failed, results_among_marks

if TYPE_CHECKING:
    Name = str
else:
    Name = str | int  # YAML reads a column named 2020 as a number


@dataclass
class Modality:
    """One measurement with a price.

    Args:
        name: What to call it in decisions and reports.
        cost: Its price for one case, in any unit.
        columns: The table's columns that hold it. `pix_*` stands for all that start with `pix_`.
        kind: What the cells hold.
        alone: Its stage sees this modality alone, not the ones bought before.
        categorical: Columns of a table whose numbers are codes, not amounts.
        encoding: For a table's numbers: ranks with flags for empty cells, or z-scores with the mean in empty cells.
        k: The length of DNA's k-mers.
        backbone: The timm model for images.
        training: Keep the backbone's pretrained weights, fine-tune them, or start from none.
        weights: A local file with the backbone's pretrained weights.
        size: The side of an image, in pixels, as the backbone sees it.
        epochs: Passes over the labelled images, unless the backbone is frozen.
    """

    name: Name
    cost: float
    columns: list[Name]
    kind: Literal["table", "image", "geo", "dna"] = "table"
    alone: bool = False
    categorical: list[Name] = field(default_factory=list)
    encoding: Literal["rank", "standard"] = "rank"
    k: int = 4
    backbone: str = "resnet18.a1_in1k"
    training: Literal["frozen", "finetune", "scratch"] = "frozen"
    weights: str | None = None
    size: int = 224
    epochs: int = 10

    def __post_init__(self) -> None:
        own = f"Modality {quote(self.name)}"
        require(0 <= self.cost < math.inf, f"{own} costs {self.cost}. A cost is a finite number, 0 or more.")
        require(self.columns and not isinstance(self.columns, str), f"{own} needs a list of columns.")
        require_choice(f"{own}: kind", self.kind, ("table", "image", "geo", "dna"))
        require_choice(f"{own}: encoding", self.encoding, ("rank", "standard"))
        require_choice(f"{own}: training", self.training, ("frozen", "finetune", "scratch"))
        require(self.kind in ("table", "geo") or len(self.columns) == 1, f"{own} takes one column.")
        require(1 <= self.k <= 15, f"{own}: k must be from 1 to 15, not {self.k}.")
        require(16 <= self.size <= 1024, f"{own}: size must be from 16 to 1024, not {self.size}.")
        require_positive(epochs=self.epochs)
        self.name, self.cost = str(self.name), float(self.cost)
        self.columns, self.categorical = list(map(str, self.columns)), list(map(str, self.categorical))

    @classmethod
    def of(cls, given: "Modality | dict[str, Any]") -> "Modality":
        return given if isinstance(given, Modality) else cls(**given)

    def results_among_marks(self, table: pd.DataFrame) -> dict[str, list[str]]:
        return results_among_marks(table[self.columns], self.kind == "geo") if self.kind in ("table", "geo") else {}

    def present_in(self, table: pd.DataFrame) -> Tensor:
        """(rows,)"""
        return torch.from_numpy(~np.logical_or(*empty_and_failed(table[self.columns], self.results_among_marks(table))))


class Encoder(nn.Module):
    """Turns one modality's cells into float32 features (cases, width). A row of NaN is a failed measurement."""

    def __init__(self, modality: Modality, fitted: dict[str, Any]) -> None:
        super().__init__()
        self.modality, self.fitted = modality, fitted

    @classmethod
    def fit(cls, modality: Modality, cells: pd.DataFrame) -> Self:
        """Learn what is needed from the training rows' cells."""
        raise NotImplementedError

    def gaps(self, cells: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are empty, and which failed, with marks read as they were in training."""
        return empty_and_failed(cells, self.fitted["results"])

    @property
    def width(self) -> int:
        return self.fitted["width"]

    def forward(self, cells: pd.DataFrame) -> Tensor:
        raise NotImplementedError
