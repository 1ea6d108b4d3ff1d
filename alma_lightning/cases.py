"""What a data module hands to the rest of ALMA."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Protocol

import pandas as pd
from torch import Tensor

from alma_lightning.modalities import Modality

UNLABELLED = -1


class Split(IntEnum):
    """The pool is the part of TRAIN that has no label yet. The numbers are stored in checkpoints."""

    TRAIN = 0
    VALIDATION = 1
    CALIBRATION = 2
    TEST = 3
    UNUSED = 4  # incomplete or unlabelled, in a group that is held out


class ImageStream(Protocol):
    """One modality's images. Both methods yield this rank's share as (uint8 images, their rows)."""

    folder: Path  # names the content; frozen features are kept there too

    def in_order(self, rows: Tensor, batch: int) -> Iterator[tuple[Tensor, Tensor]]: ...

    def shuffled(self, rows: Tensor, batch: int, seed: int) -> Iterator[tuple[Tensor, Tensor]]: ...


@dataclass
class Cases:
    table: pd.DataFrame
    id_column: str | None
    ids: pd.Series
    modalities: list[Modality]
    classes: list[str]
    labels: Tensor  # (cases,)
    hidden: Tensor  # (cases,) labels that a simulation keeps back for its oracle
    groups: Tensor  # (cases,)
    split: Tensor  # (cases,)
    present: dict[str, Tensor]  # modality -> (cases,)
    images: dict[str, ImageStream] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what a reader of the results must know about this data

    def rows(self, split: Split) -> Tensor:
        return (self.split == split).nonzero()[:, 0]

    def cells(self, modality: Modality, rows: Tensor) -> pd.DataFrame:
        return self.table[modality.columns].iloc[rows.numpy()]
