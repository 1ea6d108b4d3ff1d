"""What a data module hands to the rest of ALMA."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Self

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.files.cells import blanked
from alma_lightning.files.columns import ColumnType
from alma_lightning.modality import Modality
from alma_lightning.taxonomy import Taxonomy

UNLABELLED = -1


class Split(IntEnum):
    """The pool is the part of TRAIN that has no label yet. The numbers are stored in checkpoints."""

    TRAIN = 0
    VALIDATION = 1
    CALIBRATION = 2
    TEST = 3
    UNUSED = 4  # incomplete or unlabelled, in a group that is held out


class Layout(NamedTuple):
    """What a model must know of its table to read later ones."""

    id_column: str | None
    empty: list[str]  # the user's own spellings of an empty cell
    label: str = ""
    strata: str | None = None  # the column within whose values the promise is kept

    def blanked(self, table: pd.DataFrame) -> pd.DataFrame:
        return blanked(table, self.empty, spared=[self.id_column or "id"])


@dataclass
class Cases:
    """A table as read, with each row's label and split."""

    table: pd.DataFrame
    layout: Layout
    ids: pd.Series
    modalities: list[Modality]
    classes: list[str]
    labels: Tensor  # (cases,)
    hidden: Tensor  # (cases,) labels that a simulation keeps back for its oracle
    groups: Tensor  # (cases,)
    split: Tensor  # (cases,)
    unseen: Tensor  # (cases,) rows to test on whose class the model is not to know
    later: Tensor  # (cases,) in a test, the rows that the fit never had
    present: dict[str, Tensor]  # modality -> (cases,)
    column_types: dict[str, ColumnType] = field(default_factory=dict)  # of the columns that have one
    streams: dict[str, Any] = field(default_factory=dict)  # modality -> what its encoder reads files through
    notes: list[str] = field(default_factory=list)  # what a reader of the results must know about this data
    taxonomy: Taxonomy | None = None
    coarse: Tensor | None = None  # (cases,) the unnamed class of a row that is labelled only at a coarser rank

    @classmethod
    def unsplit(
        cls, table: pd.DataFrame, layout: Layout, ids: pd.Series, modalities: list[Modality], present: dict[str, Tensor]
    ) -> Self:
        """Make cases that have no labels, groups or split yet."""
        nothing, nobody = torch.full([len(table)], UNLABELLED), torch.zeros(len(table), dtype=torch.bool)
        return cls(table, layout, ids, modalities, [], nothing, nothing, nothing, nothing, nobody, nobody, present)

    @property
    def id_column(self) -> str | None:
        return self.layout.id_column

    def rows(self, split: Split) -> Tensor:
        return (self.split == split).nonzero()[:, 0]

    def cells(self, modality: Modality, rows: Tensor) -> pd.DataFrame:
        return self.table[modality.columns].iloc[rows.numpy()]
