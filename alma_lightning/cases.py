"""What a data module hands to the rest of ALMA."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, Self

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.files.atomic import OWNER_ONLY
from alma_lightning.files.cells import blanked
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.exports import OfTheCases
from alma_lightning.files.parsed import Parsed
from alma_lightning.files.table import Table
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


class Sizes(NamedTuple):
    """Shares of the complete, labelled rows, or numbers of them."""

    test: float
    calibration: float
    validation: float


class Layout(NamedTuple):
    """What a model must know of its table to read later ones."""

    id_column: str | None
    empty: list[str]  # the user's own spellings of an empty cell
    label: str = ""
    strata: str | None = None  # the column within whose values the guarantee is kept
    empty_in: dict[str, list[str]] | None = None  # more such spellings, for single columns
    within_orders: bool = False  # may a case buy only what was ordered for it?
    cross: bool = False  # do the training rows calibrate, out of fold?
    date: str | None = None  # the column of each case's own time
    results: dict[str, Any] | None = None  # the settings of a table of results, less its path
    units: dict[str, list[str]] | None = None  # each of its tests, with its unit if it has one
    group: str | None = None  # the column that names a case's patient or tray
    timezone: str | None = None  # of the times that name none
    fluids: dict[str, list[str]] | None = None  # of the tests whose export names one

    def for_results(self) -> OfTheCases:
        empty = {"*": self.empty} | (self.empty_in or {})
        return OfTheCases(self.id_column, self.label, self.date, self.timezone, {k: v for k, v in empty.items() if v})

    def blanked(self, table: Table) -> Table:
        if not (self.empty or self.empty_in):
            return table
        columns = table.cells.columns.difference([self.id_column or "id"])
        marks = {name: self.empty + (self.empty_in or {}).get(name, []) for name in columns}
        return table.holding(blanked(table.cells, marks))


@dataclass
class Cases:
    """A table as read, with each row's label and split."""

    written: Table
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
    parsed: dict[str, Parsed]  # modality -> its cells, as its encoder takes them
    streams: dict[str, Any] = field(default_factory=dict)  # modality -> what its encoder reads files through
    notes: list[str] = field(default_factory=list)  # what a reader of the results must know about this data
    taxonomy: Taxonomy | None = None
    coarse: Tensor | None = None  # (cases,) the unnamed class of a row that is labelled only at a coarser rank
    queried: Tensor | None = None  # (cases,) labels that a query strategy chose before this job
    account: Sequence[str] = ()  # of what became of the rows of its `results`
    likely_groups: Sequence[str] = ()  # columns that look like a patient's id, where no `group` is named
    mode: int = OWNER_ONLY  # for a file that holds any of these cases
    feed: Any = None  # the loaders that the cases came from, if they came from no table
    checksums: Sequence[float] | None = None  # of a loader's cases, whose ids are only their indexes
    users_index: pd.Index | None = None  # that of the DataFrame which they came from
    ordered: Tensor | None = None  # (cases, modalities) under `within_orders`, what each case may buy

    @classmethod
    def unsplit(
        cls, table: Table, layout: Layout, ids: pd.Series, modalities: list[Modality], parsed: dict[str, Parsed]
    ) -> Self:
        """Make cases that have no labels, groups or split yet."""
        nothing, nobody = torch.full([len(table)], UNLABELLED), torch.zeros(len(table), dtype=torch.bool)
        present = {name: torch.from_numpy(cells.gaps.present) for name, cells in parsed.items()}
        return cls(
            table, layout, ids, modalities, [], nothing, nothing, nothing, nothing, nobody, nobody, present, parsed
        )

    @property
    def table(self) -> pd.DataFrame:
        """The cells as they were written."""
        return self.written.cells

    @property
    def column_types(self) -> dict[str, ColumnType]:
        """Of the columns that have one."""
        return {name: kind for parsed in self.parsed.values() for name, kind in parsed.types.items()}

    @property
    def id_column(self) -> str | None:
        return self.layout.id_column

    def rows(self, split: Split) -> Tensor:
        return (self.split == split).nonzero()[:, 0]

    def walkable(self) -> Tensor:
        """The cases (cases,) that have all they could ask for, so that their routes can be followed to the end."""
        present = torch.stack(list(self.present.values()), 1)
        return present.all(1) if self.ordered is None else (present & self.ordered).any(1)

    def calibrating(self) -> Tensor:
        """The rows that will set the thresholds."""
        if not self.layout.cross:
            return self.rows(Split.CALIBRATION)
        fair = (self.split == Split.TRAIN) & (self.labels != UNLABELLED) & self.walkable()
        return (fair if self.queried is None else fair & ~self.queried).nonzero()[:, 0]

    def cells(self, modality: Modality, rows: Tensor) -> pd.DataFrame:
        return self.parsed[modality.name].take(rows.numpy())

    def sample(self, modality: Modality, rows: Tensor, most: int) -> pd.DataFrame:
        """The cells of some of these rows. Of a loader's cases, only the first few are kept."""
        if self.feed:
            rows = rows[self.parsed[modality.name].cells.notna().any(axis=1).to_numpy()[rows.numpy()]]
        return self.cells(modality, rows[:: len(rows) // most + 1])

    def naming_bad_cells(self) -> AbstractContextManager[None]:
        return self.written.naming_cases(self.id_column)


class Source(Protocol):
    """What a job needs of a data module."""

    modalities: list[Modality]
    sizes: Sizes
    cross: bool | None  # None leaves it to the rows
    initial_labels: int | None
    added_classes: dict[str, dict[str, str]]  # that label sheets have brought, with the taxa above them
    cases: Cases  # once they are split
    encoders: list[Any]  # by which its loaders make their tensors. A job lends it the model's

    @property
    def has_own_split(self) -> bool:
        """If so, the user has said which rows calibrate."""

    def read_cases(self) -> Cases:
        """The cases before any split, read once."""

    def follow_orders(self, within_orders: bool) -> None:
        """Say whether a case may buy only what was ordered for it, before the cases are split."""

    def follow_model(self, layout: Layout) -> None:
        """Read the cases by the rules of a model that is fitted already."""

    def amend(self, labels: dict[str, dict[int, str]], classes: dict[str, dict[str, str]]) -> None:
        """Take labels, by column and row position, as if the table had them; and classes that no row of it has."""

    def draw_split(self, queried: Tensor, every_class: bool, prefers_cross: Callable[[Cases, Cases], bool]) -> None:
        """Rows that were once `queried` are never held out. With `every_class`, each class gets a training row.

        Under `calibration: auto`, `prefers_cross` gets the cases with calibration rows of their own, and without.
        """

    def describe_split(self) -> dict[str, Any]:
        """The split, as the model's checkpoint keeps it. Ids are kept as hashes."""

    def restore_split(self, saved: dict[str, Any], classes: list[str], newcomers: Split, novel: bool = False) -> Cases:
        """A model's rows keep their split, and its classes their numbers. With `novel`, other classes may appear."""

    def require_unchanged(self, saved: dict[str, Any]) -> None:
        """What is trained already would not fit other values, and the guarantee would fail in silence."""
