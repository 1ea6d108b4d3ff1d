"""What a table must be before it becomes cases."""

from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED, Cases
from alma_lightning.errors import InputError, quote, require, some, warn
from alma_lightning.files.cells import fold, source_of, spellings, text
from alma_lightning.files.tables import expand
from alma_lightning.modalities import Modality
from alma_lightning.predictors.masks import MOST_MODALITIES

MOST_CLASSES = 1000
_RARE = 10  # rows


def check_modalities(modalities: list[Modality]) -> None:
    names = pd.Index([modality.name for modality in modalities])
    require(0 < len(names) <= MOST_MODALITIES, f"List from 1 to {MOST_MODALITIES} modalities, not {len(names)}.")
    require(names.is_unique, f"Two modalities are named {some(names[names.duplicated()])}. Rename one.")


def resolve_columns(
    table: pd.DataFrame, modalities: list[Modality], label: str, others: list[str | None]
) -> list[Modality]:
    """The modalities with their patterns spelled out. A pattern never takes the label, the id or the group."""
    resolved = []
    for modality in modalities:
        role = f"modality {quote(modality.name)}"
        require(label not in modality.columns, f"The label {quote(label)} is a column of {role}. Remove it there.")
        lists = {}
        for field in ("columns", "categorical"):
            found = [(pattern, name) for pattern in getattr(modality, field) for name in expand(table, pattern, role)]
            lists[field] = list(dict.fromkeys(n for pattern, n in found if n == pattern or n not in (label, *others)))
        resolved.append(replace(modality, **lists))  # type: ignore[arg-type]
    return resolved


def ids(table: pd.DataFrame, column: str | None) -> pd.Series:
    require(len(table), f"{source_of(table)} has a header and no rows.")
    if column is None:
        return pd.Series(range(1, len(table) + 1), table.index).astype("str")
    names = text(table[column])
    if (names == "").any():
        raise InputError(f"{source_of(table)}, row {(names == '').idxmax()} has no {quote(column)}. Give it an id.")
    if not names.is_unique:
        twice = names[names.duplicated()].iloc[0]
        first, second, *_ = names.index[names == twice]
        raise InputError(
            f"{source_of(table)}, rows {first} and {second} share the id {quote(twice)}. Keep or rename one."
        )
    return names


def classes(table: pd.DataFrame, column: str) -> tuple[list[str], Tensor]:
    """The class names and each row's place among them. Only an empty cell is no label: NA can be a class."""
    names = text(table[column])
    meant = spellings(names[names != ""])
    known = sorted(set(meant.values()))
    require(
        len(known) <= MOST_CLASSES,
        f"{source_of(table)} has {len(known):,} classes in {quote(column)}, over the limit of {MOST_CLASSES:,}. "
        "Is that the label?",
    )
    if merged := [name for name, main in meant.items() if name != main]:
        warn(f"The labels {some(merged)} are read as {some(meant[name] for name in merged)}. Rename any that differ.")
    if (alike := pd.Index(map(fold, known)).duplicated(keep=False)).any():
        warn(
            f"The classes {some(pd.Index(known)[alike])} differ only in letter case. If they are one, spell it one way."
        )
    places = {name: place for place, name in enumerate(known)}
    return known, torch.tensor(names.map({n: places[m] for n, m in meant.items()} | {"": UNLABELLED}).to_numpy("int64"))


def check_classes(cases: Cases) -> None:
    found = f"only the class {quote(cases.classes[0])}" if cases.classes else "no labels"
    require(len(cases.classes) > 1, f"{source_of(cases.table)} has {found}. Label cases of at least two classes.")
    counts = cases.labels[cases.labels != UNLABELLED].bincount()
    if rare := [name for name, count in zip(cases.classes, counts, strict=True) if count < _RARE]:
        warn(
            f"Classes with fewer than {_RARE} rows will seldom be recognised: {some(rare)}. Label more, or merge them."
        )
