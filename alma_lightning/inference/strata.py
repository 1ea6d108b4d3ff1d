"""Which stratum each case is in. A stratum is a value of a column, such as sex or site."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import Cases
from alma_lightning.errors import quote, require
from alma_lightning.files.cells import NO_VALUE, positions, spellings, text
from alma_lightning.files.table import Table

_MOST_STRATA = 100
_MOST_VALUES_KEPT = 12  # of a column that is not the strata yet, so that `calibrate` can make it so
_MOST_COLUMNS = 50  # a wider modality holds signals, not facts about the case
_SAMPLED_ROWS = 2000


def stratum_names(column: pd.Series) -> list[str]:
    names = text(column)
    return sorted(set(spellings(names[~names.str.lower().isin(set(NO_VALUE) - {"na"})]).values()))


def strata_of(column: pd.Series, names: list[str]) -> Tensor:
    """(rows,) An empty or unknown value gets the place after the last."""
    return torch.from_numpy(positions(column, names) % (len(names) + 1))


def strata_in(table: Table, column: str | None, names: list[str] | None) -> Tensor | None:
    """Of a table's rows, if the model has strata."""
    return strata_of(table.column(column, "the strata"), names) if column and names else None


def possible_strata(cases: Cases, tuning: Tensor, calibration: Tensor) -> dict[str, dict[str, Any]]:
    """For each column of few values: its `names`, and the strata of the `tuning` and `calibration` rows."""
    found, chosen = {}, cases.layout.strata
    tables = [modality.columns for modality in cases.modalities if cases.parsed[modality.name].types]
    facts = [name for columns in tables if len(columns) <= _MOST_COLUMNS for name in columns]
    for name in dict.fromkeys([chosen, *facts] if chosen else facts):
        column = cases.table[name]
        if name == chosen or column.iloc[:_SAMPLED_ROWS].nunique() <= _MOST_VALUES_KEPT:
            rows = {"tuning": column.iloc[tuning.numpy()], "calibration": column.iloc[calibration.numpy()]}
            if len(names := stratum_names(column)) <= _MOST_STRATA:
                found[name] = {"names": names} | {part: strata_of(cells, names).short() for part, cells in rows.items()}
    require(not chosen or chosen in found, f"{quote(chosen)} has over {_MOST_STRATA} values, too many for `strata`.")
    return found
