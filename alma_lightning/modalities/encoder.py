"""The interface between a kind of modality and the rest of ALMA."""

import math
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from alma_lightning.cases import Cases
from alma_lightning.errors import InputError, quote, require
from alma_lightning.files.cells import Gaps, gaps_in
from alma_lightning.files.columns import ColumnType
from alma_lightning.files.parsed import Parsed
from alma_lightning.files.problems import Values
from alma_lightning.files.table import Table
from alma_lightning.modalities.questions import Question
from alma_lightning.modality import Modality
from alma_lightning.references.index import Index

_MOST_WATCHED = 512  # features
_PLACE = re.compile(r"[/\\~]|[A-Za-z]:\\|\w+:/|(.*[/\\])?\.\.[/\\]|\S+\.[A-Za-z]\w{1,4}$")


@dataclass
class NoOptions:
    pass


class Encoder(nn.Module):
    """Turns one modality's cells into features. A subclass writes `forward`, and `fit` if it learns from the cells.

    A checkpoint rebuilds an encoder as `cls(modality, fitted)` and then loads its parameters. So `fitted` holds only
    numbers, text, lists, dicts and tensors. A kind adds the key `width`, the number of features; a user's own class is
    measured. If it has parameters, they are trained on the labels.
    """

    Options: ClassVar[type] = NoOptions  # a dataclass of the kind's settings, which checks them in `__post_init__`
    most_columns: ClassVar[int | None] = None
    takes_fasta: ClassVar[bool] = False  # can a FASTA file fill its column?
    takes_uploads: ClassVar[bool] = False  # does a request bring the files that its cells would name?
    takes_batches: ClassVar[bool] = False  # can a user's own loader give it?
    takes_plausible: ClassVar[bool] = False  # does it check its numbers against `plausible`?
    takes_questions: ClassVar[bool] = False  # can a flowchart ask about its cells?
    holds_network: ClassVar[bool] = False  # does it put a user's module to work itself?
    augmentations: ClassVar[Collection[str]] = ()  # the names that `augment` may list
    trainable = False  # does it learn from labels?

    def __init__(self, modality: Modality, fitted: dict[str, Any]) -> None:
        super().__init__()
        self.modality, self.fitted = modality, fitted
        self.options: Any = modality.kind_options()

    @classmethod
    def fit(cls, modality: Modality, cells: pd.DataFrame) -> Self:
        """Learn what is needed from the cells of the training rows that have this modality."""
        return cls(modality, {})

    def forward(self, cells: pd.DataFrame) -> Tensor:
        """Float32 features (cases, width), on a scale of about 1. From a kind, a row of NaN is a failed measurement."""
        raise NotImplementedError

    @classmethod
    def require_harmless(cls, fitted: dict[str, Any]) -> None:
        """Check what a checkpoint that is not trusted says was fitted, if a library is to build something of it."""

    @property
    def width(self) -> int:
        return self.fitted["width"]

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in chain(self.parameters(), self.buffers())), torch.device("cpu"))

    @property
    def has_network(self) -> bool:
        """Then its features are slow to make."""
        return next(self.parameters(), None) is not None

    def network_inputs(self, cells: pd.DataFrame) -> Tensor:
        """What a user's module gets, with the cases in the first dimension."""
        return self(cells)

    def tensors(self, cases: Cases, batches: Sequence[Tensor]) -> Iterator[Tensor]:
        """What a loader gives for each batch of rows, all of which have this modality."""
        return (self.network_inputs(cases.cells(self.modality, rows)) for rows in batches)

    def encode_tensor(self, inputs: Any) -> Tensor:
        """The features (cases, width) of what a loader gives."""
        self.require_shape(inputs, [self.width])
        return inputs.float().cpu()

    def reading(self) -> object:
        """All that those tensors depend on beside the cells, as numbers and text."""
        fitted = {key: value for key, value in self.fitted.items() if key not in ("tuned", "own_centre", "own_spread")}
        leaves = tree_leaves([fitted, dict(self.state_dict())])
        return [round(leaf.double().sum().item(), 4) if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def require_shape(self, inputs: Any, shape: Sequence[int]) -> None:
        found = tuple(inputs.shape) if isinstance(inputs, Tensor) else type(inputs).__name__
        wanted = f"the shape (cases, {', '.join(map(str, shape))})"
        require(found[1:] == tuple(shape), f"A batch's {quote(self.modality.name)} must have {wanted}, not {found}.")

    def doubts(self, cells: pd.DataFrame) -> dict[str, np.ndarray]:
        """Find the cases (cases,) whose cells are unlike any in training, under a sentence that says how."""
        return {}

    def measure(self, parsed: Parsed, places: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The features and the `doubts` of the rows at these places, which have this modality."""
        cells, columns = parsed.take(places), self.modality.columns
        cells = cells if cells.shape[1] == len(columns) else cells.reindex(columns=columns)
        return self(cells).numpy(), self.doubts(cells)

    def column_of(self, feature: int) -> str:
        """The column that a feature comes from."""
        return self.modality.columns[0]

    def watched_features(self) -> Tensor:
        """The places of the features in which later cases should look like the calibration rows."""
        return torch.arange(0, self.width, math.ceil(self.width / _MOST_WATCHED))

    def serve_search(self, cells: pd.DataFrame) -> None:
        """Its features are to be searched by `index_class`, not learnt from. Called once, after `fit`."""

    @property
    def index_class(self) -> type[Index]:
        return Index

    def serve_taxa(self) -> None:
        """The classes are taxa. Called once, after `fit`."""

    @property
    def is_circumstance(self) -> bool:
        """Does it describe where or when a specimen was found, and not the specimen? Then it makes no case novel."""
        return False

    def places(self, features: Tensor) -> Tensor:
        """For a circumstance, coordinates (cases, any) in which cases from one place differ by 1 at most."""
        return (2 * features).round()

    def tells(self, features: Tensor) -> Tensor:
        """Which of these cases (cases,) it says anything about. A place that training never saw says nothing."""
        return torch.ones(len(features), dtype=torch.bool)

    # For a kind that takes a flowchart's questions.

    def serve_questions(self, cells: pd.DataFrame) -> None:
        """Its features are to answer questions exactly. Called once, after `fit`."""

    def questions(self) -> list[list[Question]]:
        """What can be asked of each feature."""
        raise NotImplementedError

    # From cells as they were written to what `fit` and `forward` take.

    @classmethod
    def read_to_fit(cls, modality: Modality, table: Table) -> Parsed:
        """Decide what the columns hold, from all rows that have the modality, and read them so."""
        table = table.only(modality.columns)
        gaps = cls.gaps(table.cells, cls.results_among_marks(table.cells))
        return cls._parsed(table, cls.column_types(modality, table, gaps.present), gaps)

    def read(self, table: Table) -> Parsed:
        """Those of its columns that a later table has, read as the fit has stored."""
        table = table.only(self.modality.columns)
        return self._parsed(table, self.types, self.gaps(table.cells, self.fitted["results"]))

    @classmethod
    def _parsed(cls, table: Table, types: dict[str, ColumnType], gaps: Gaps) -> Parsed:
        typed = cls.typed_columns(table, types)
        columns = {name: typed[name].values if name in typed else table[name].array for name in table} if typed else {}
        cells = pd.DataFrame(columns, table.cells.index, copy=False) if typed else table.cells
        faulty = [values for values in typed.values() if values.faults]
        return Parsed(cells, types, gaps, faulty, partial(cls.located, folder=table.folder))

    @classmethod
    def column_types(cls, modality: Modality, table: Table, present: np.ndarray) -> dict[str, ColumnType]:
        """For a kind whose columns can be of several types. The rows that are `present` (rows,) tell them."""
        return {}

    @property
    def types(self) -> dict[str, ColumnType]:
        """Those that the fit has stored."""
        return {}

    @classmethod
    def typed_columns(cls, table: Table, types: dict[str, ColumnType]) -> dict[str, Values]:
        """Those columns that are not to stay as they were written."""
        return {}

    @classmethod
    def results_among_marks(cls, cells: pd.DataFrame) -> dict[str, list[str]]:
        """For each column, the marks of an empty or failed cell that are real results there, such as "-" beside "+"."""
        return {}

    @classmethod
    def gaps(cls, cells: pd.DataFrame, results: dict[str, list[str]]) -> Gaps:
        return gaps_in(cells, results)

    @classmethod
    def fit_cases(cls, modality: Modality, cases: Cases, rows: Tensor) -> Self:
        """`fit` on these rows of a data set."""
        return cls.fit(modality, cases.cells(modality, rows))

    def describe_columns(self) -> dict[str, str]:
        """How each column is read, in a few words for the summary."""
        return dict.fromkeys(self.modality.columns, f"kind {self.modality.kind}")

    def usual_values(self) -> dict[str, dict[str, list[Any]]]:
        """For a form: a column's `choices` if it has only a few, `suggestions`, or the `range` of its numbers."""
        return {}

    # For a cell that comes in a request, which must never name a file or an address.

    def received(self, column: str, cell: Any, store: Callable[[bytes, str], str]) -> Any:
        """The cell as it is kept, in one spelling for each value. `store` keeps a file's content under a suffix, and
        returns its name.

        A refusal's message follows the cell. There is no telling what a user's class does with its cells.
        """
        is_built_in = type(self).forward.__module__.startswith(f"{__package__}.kinds.")
        if not is_built_in and isinstance(cell, str) and (_PLACE.match(cell) or os.path.lexists(cell)):
            raise InputError("looks like the name of a file or an address. Send the measurement itself.")
        return cell

    # For a kind whose cells name files that are too large for memory.

    @classmethod
    def open_stream(cls, modality: Modality, cases: Cases, cache: Path, workers: int) -> Any:
        """What this returns is kept in `cases.streams`, unless it is None. It tells its `bytes_to_write`."""

    @classmethod
    def fill_stream(cls, modality: Modality, cases: Cases) -> None:
        """Prepare the files in the cache."""

    @classmethod
    def located(cls, cells: pd.DataFrame, folder: Path) -> pd.DataFrame:
        """Some rows, with the files that their cells name from that folder."""
        return cells

    def files_named(self, table: Table) -> pd.DataFrame:
        """The files that its cells of a later table name. None is opened."""
        return pd.DataFrame()

    def read_ahead(self, tables: Iterator[Table], workers: int) -> Iterator[Table]:
        """The same tables, whose files so many processes may have read meanwhile."""
        return tables

    @classmethod
    def picture_files(cls, cells: pd.DataFrame) -> dict[int, Path]:
        """For a label sheet: a picture of each case that has one, by its position."""
        return {}

    # For a whole data set.

    def distinct_rows(self, cases: Cases) -> tuple[Tensor, Tensor]:
        """The rows to encode, and each case's place (cases,) among them, or -1 if it lacks the modality."""
        present = cases.present[self.modality.name]
        return present.nonzero()[:, 0], (present.cumsum(0) - 1).where(present, -1)

    def encode_cases(self, cases: Cases, shards: Sequence[Tensor]) -> Iterator[Tensor]:
        """The features (rows, width) of each shard's rows, all of which have this modality."""
        return (self(cases.cells(self.modality, rows)) for rows in shards)

    # For a kind that learns from labels.

    def add_head(self, classes: int) -> None:
        """Register the parameters that only training needs. Called on a trainable encoder, before any is loaded."""

    @property
    def recipe(self) -> str:
        """How it trains alone: finetune, scratch, or own for a user's module."""
        return str(self.modality.training)

    @property
    def learning_rate(self) -> float:
        """AdamW's. A transformer takes far smaller steps than a convolution."""
        is_transformer = any(isinstance(layer, nn.Embedding | nn.LayerNorm) for layer in self.modules())
        is_pretrained = self.modality.training == "finetune"
        return self.modality.training_options().learning_rate or (5e-5 if is_transformer and is_pretrained else 1e-3)

    def examples(self, cases: Cases, batches: Sequence[Tensor]) -> Iterator[Any]:
        """What the next two take, for each batch of rows. All of those have this modality."""
        raise NotImplementedError

    def for_head(self, examples: Any, augmentations: Sequence[str] = ()) -> tuple[Tensor, Tensor]:
        """Outputs (outputs, width) with their gradient, and the case (outputs,) that each belongs to."""
        raise NotImplementedError

    def live_features(self, examples: Any) -> Tensor:
        """Features (cases, width) with their gradient. In training mode, the examples may be augmented."""
        raise NotImplementedError

    def settle(self, cases: Cases, rows: Tensor) -> None:
        """Its weights have changed. Measure again, on these rows, whatever rests on them."""
