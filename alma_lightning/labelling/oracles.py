"""What an oracle is asked, and how its answers are read."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED, Cases
from alma_lightning.errors import quote, require, some, warn
from alma_lightning.files.aligning import align
from alma_lightning.files.cells import NO_VALUE, fold, positions, text
from alma_lightning.files.table import Table

NEW = r"(?i)^new\s*:\s*"  # before a class that a sheet adds on purpose
_CANNOT_TELL = {"cant tell", "cannot tell", "can not tell", "dont know", "unknown", "unsure", "skip", "??", *NO_VALUE}


class Request(NamedTuple):
    rows: Tensor  # (cases,)
    measure: list[str]  # for each case, the modalities that it lacks and the asking stage needs
    why: Sequence[str] = ()  # each was chosen

    def first(self, count: int) -> "Request":
        return Request(self.rows[:count], self.measure[:count], self.why[:count])


class Reply(NamedTuple):
    rows: Tensor  # (cases,)
    labels: Tensor  # (cases,) UNLABELLED where the oracle cannot tell
    cells: pd.DataFrame | None = None  # what it measured, a row for each case


def ask_function(function: Callable[[pd.DataFrame], Any], cases: Cases, request: Request) -> pd.DataFrame:
    """The function returns a label for each row, or a table with `label` and the cells that it has measured."""
    rows = request.rows.numpy()
    index = rows if cases.users_index is None else cases.users_index[rows].copy()
    asked = cases.table.iloc[rows].assign(measure=request.measure).set_axis(index)
    asked.index.names = [None if name in asked else name for name in asked.index.names]  # or a merge on it would fail
    table = function(asked)
    table = table.tolist() if isinstance(table, Tensor) else table
    sound = isinstance(table, Iterable) and not isinstance(table, str)
    require(sound, f"The oracle must return a label for each row, not {type(table).__name__}.")
    if not isinstance(table, pd.DataFrame):
        table = pd.DataFrame({"label": table if isinstance(table, pd.Series) else list(table)}, dtype=object)
    require("label" in table, "The oracle's table needs a column `label`.")
    table = align(table, asked, cases.id_column, "The oracle").set_axis(cases.table.index[rows])
    if cases.feed:
        table["label"] = [_as_in_a_batch(label, cases.classes) for label in table["label"]]
    return cases.layout.blanked(Table(table)).cells


def _as_in_a_batch(label: Any, classes: list[str]) -> Any:
    """There, a whole number is a place among the classes, and -1 is none."""
    label = label.item() if isinstance(label, Tensor | np.generic) else label
    is_place = isinstance(label, int | float) and label in range(UNLABELLED, len(classes))
    return [*classes, None][int(label)] if is_place else label


def call(function: Callable[[pd.DataFrame], Any], cases: Cases, request: Request) -> Reply:
    table = ask_function(function, cases, request)
    labels, unknown = read_classes(text(table["label"]), cases.classes)
    require(len(unknown) < len(labels), f"None of the oracle's labels is a class: {some(unknown.unique())}.")
    for row, name in unknown.items():  # the rest of the batch is paid for, so the job goes on
        warn(f"The oracle's label {quote(name)} for case {quote(cases.ids[row])} is not a class, and is not used.")
    return Reply(request.rows, torch.from_numpy(labels), table.drop(columns="label"))


def read_classes(names: pd.Series, classes: list[str]) -> tuple[np.ndarray, pd.Series]:
    """Each name's class, and the names that are neither a class nor a way to say "can't tell"."""
    labels = positions(names, classes)
    labels = np.where(labels == UNLABELLED, positions(names.str.replace(NEW, "", regex=True), classes), labels)
    return labels, names[(labels == UNLABELLED) & ~cannot_tell(names)]


def cannot_tell(names: pd.Series) -> np.ndarray:
    return names.map(fold).astype("str").str.replace("['\u2019]", "", regex=True).isin(_CANNOT_TELL).to_numpy()
