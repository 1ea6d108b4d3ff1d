"""Keeping the promise within each value of a column, such as sex or site."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import Cases
from alma_lightning.conformal.scores import rows_needed
from alma_lightning.errors import quote, require
from alma_lightning.files.cells import NO_VALUE, positions, spellings, text
from alma_lightning.files.headers import expand
from alma_lightning.policy.calibration import require_enough_rows
from alma_lightning.policy.terms import Terms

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


def strata_in(table: pd.DataFrame, column: str | None, names: list[str] | None) -> Tensor | None:
    """Of a table's rows, if the model has strata."""
    return strata_of(table[expand(table, column, "the strata")[0]], names) if column and names else None


def possible_strata(cases: Cases, tuning: Tensor, calibration: Tensor) -> dict[str, dict[str, Any]]:
    """For each column of few values: its `names`, and the strata of the `tuning` and `calibration` rows."""
    found, chosen = {}, cases.layout.strata
    tables = [
        each
        for each in cases.modalities
        if each.columns[0] in cases.column_types and len(each.columns) <= _MOST_COLUMNS
    ]
    for name in dict.fromkeys([*([chosen] if chosen else []), *(name for each in tables for name in each.columns)]):
        column = cases.table[name]
        if name == chosen or column.iloc[:_SAMPLED_ROWS].nunique() <= _MOST_VALUES_KEPT:
            rows = {"tuning": column.iloc[tuning.numpy()], "calibration": column.iloc[calibration.numpy()]}
            if len(names := stratum_names(column)) <= _MOST_STRATA:
                found[name] = {"names": names} | {part: strata_of(own, names).short() for part, own in rows.items()}
    require(not chosen or chosen in found, f"{quote(chosen)} has over {_MOST_STRATA} values, too many for `strata`.")
    return found


def require_rows_in_strata(
    terms: Terms, column: str, names: list[str], strata: Tensor, labels: Tensor, groups: Tensor
) -> None:
    """Of the calibration rows."""
    require(
        terms.guarantee != "none",
        "`strata` keeps a promise, and `guarantee: none` makes none. Remove one (--without strata).",
    )
    require(names, f"Column {quote(column)}, which `strata` names, is empty.")
    for place, name in enumerate(names):
        own, where = strata == place, f" where {quote(column)} is {quote(name)}"
        require_enough_rows(terms.within_strata(len(names)), groups[own], where)
        for label, kind in enumerate(terms.classes if terms.guarantee == "classwise" else ()):
            needed = rows_needed((terms.class_alphas or {}).get(kind, terms.alpha))
            have = len(groups[own & (labels == label)].unique())
            remedy = "Label more, raise `calibration` or `alpha`, or merge strata."
            require(
                have >= needed or terms.is_unnamed(kind),
                f"Class {quote(kind)} needs {needed} calibration rows{where} and has {have}. {remedy}",
            )
