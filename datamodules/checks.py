"""What a table must be before it becomes cases."""

from dataclasses import replace
from itertools import compress

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED, Cases, Layout
from alma_lightning.errors import quote, require, some, warn
from alma_lightning.files.cells import distinct, fold, positions, spellings, strings, text
from alma_lightning.files.parsed import Parsed
from alma_lightning.files.problems import Problems
from alma_lightning.files.table import Table
from alma_lightning.modalities import Modality

MOST_CLASSES = 100_000
_MOST_CLASSES_OF_ONE_ROW = 1000


def resolve_columns(table: Table, modalities: list[Modality], roles: dict[str, str | None]) -> list[Modality]:
    """The modalities with their patterns spelled out. A pattern never takes the label, the id or the group."""
    for role, name in roles.items():
        require(
            name in (None, *table) or "*" not in str(name), f"{quote(name)} is a pattern. Name one column as {role}."
        )
    of_modalities = [
        (f"modality {quote(modality.name)}", [*modality.columns, *modality.categorical]) for modality in modalities
    ]
    with Problems() as problems:
        for role, names in [*((role, [name]) for role, name in roles.items() if name), *of_modalities]:
            for name in names:
                with problems.noting():
                    table.expand(name, role)

    taken = {name for role, name in roles.items() if role != "the strata"}

    def spelled_out(patterns: list[str]) -> list[str]:
        found = [(pattern, name) for pattern in patterns for name in table.expand(pattern, "")]
        return list(dict.fromkeys(name for pattern, name in found if name == pattern or name not in taken))

    label = roles["the label"]
    require(roles["the strata"] != label, "`strata` is the label. The default guarantee covers each class already.")
    for modality in modalities:
        role = f"modality {quote(modality.name)}"
        require(label not in modality.columns, f"The label {quote(label)} is a column of {role}. Remove it there.")
    return [
        replace(modality, columns=spelled_out(modality.columns), categorical=spelled_out(modality.categorical))
        for modality in modalities
    ]


def blanked_with_warning(table: Table, layout: Layout, label: str) -> Table:
    blanked = layout.blanked(table)
    if len(lost := table[label][blanked[label].isna() & table[label].notna()]):
        warn(f"{len(lost):,} rows have no label, because {some(lost.unique())} is listed under `empty`.")
    return blanked


def parse(table: Table, modalities: list[Modality], id_column: str | None, strictly: bool) -> dict[str, Parsed]:
    parsed = {}
    with table.naming_cases(id_column), Problems() as problems:
        for modality in modalities:
            with problems.noting():
                cells = parsed[modality.name] = modality.encoder_class.read_to_fit(modality, table)
                cells.check(cells.gaps.present & strictly)
    return parsed


def classes(column: pd.Series, added: list[str], source: str) -> tuple[list[str], Tensor]:
    """The class names and each row's place among them. Only an empty cell is no label: NA can be a class."""
    names = text(column)
    meant = spellings(names[names != ""])
    known = sorted(set(meant.values()))
    in_table = positions(pd.Series(added, dtype="str"), known) >= 0
    known += list(compress(added, ~in_table))
    found = f"{source} has {len(known):,} classes in {quote(column.name)}"
    require(len(known) <= MOST_CLASSES, f"{found}, over the limit of {MOST_CLASSES:,}. Is that the label?")
    like_ids = len(known) > max(_MOST_CLASSES_OF_ONE_ROW, 0.95 * (names != "").sum())
    require(not like_ids, f"{found}, nearly one for each row. Is that the label?")
    if merged := [name for name, main in meant.items() if name != main]:
        warn(f"The labels {some(merged)} are read as {some(meant[name] for name in merged)}. Rename any that differ.")
    if (alike := pd.Index(map(fold, known)).duplicated(keep=False)).any():
        twins = some(pd.Index(known)[alike])
        warn(f"The classes {twins} differ only in letter case. If they are one, spell it one way.")
    places = {name: place for place, name in enumerate(known)}
    spelled, which = distinct(strings(names))
    return known, torch.tensor([places[meant[name]] if name else UNLABELLED for name in spelled])[which.astype(int)]


def check_fit_to_train(cases: Cases) -> None:
    source = cases.written.source
    for name, present in cases.present.items():
        require(present.any(), f"No row of {source} has {quote(name)}.")
    found = f"only the class {quote(cases.classes[0])}" if cases.classes else "no labels"
    remedy = "Label cases of at least two classes, or set the controller's `rounds` to get a sheet of cases to label."
    require(len(cases.classes) > 1, f"{source} has {found}. {remedy}")
