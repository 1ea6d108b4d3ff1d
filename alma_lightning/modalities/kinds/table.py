"""Numbers, dates and categories."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from scipy.special import ndtri
from torch import Tensor

from alma_lightning.errors import quote, require_choice, warn
from alma_lightning.files.cells import (
    NO_VALUE,
    days,
    has_day_first,
    kind_of,
    numbers,
    positions,
    results_among_marks,
    spellings,
    text,
)
from alma_lightning.modalities.encoder import Encoder

if TYPE_CHECKING:
    from alma_lightning.modalities.modality import Modality

MOST_CATEGORIES = 100
_KNOTS = 64
_FARTHEST = 10  # standard deviations


@dataclass
class TableOptions:
    encoding: Literal["rank", "standard"] = "rank"

    def __post_init__(self) -> None:
        require_choice("encoding", self.encoding, ("rank", "standard"))


class TableEncoder(Encoder):
    """A number becomes the normal score of its rank, which no wild value can upset; a category becomes one-hot."""

    Options = TableOptions

    @classmethod
    def results_among_marks(cls, cells: pd.DataFrame) -> dict[str, list[str]]:
        return results_among_marks(cells, place=False)

    @classmethod
    def fit(cls, modality: "Modality", cells: pd.DataFrame) -> Self:
        columns, encoding = {}, modality.kind_options().encoding
        for name, column in cells.items():
            kind = "category" if name in modality.categorical else kind_of(column)
            columns[name] = fit_categories(column) if kind == "category" else _fit_scale(column, kind, encoding)
        return cls(modality, {"columns": columns, "width": sum(column["width"] for column in columns.values())})

    def forward(self, cells: pd.DataFrame) -> Tensor:
        blocks = [
            (one_hot if fitted["kind"] == "category" else _scale)(cells[name], fitted)
            for name, fitted in self.fitted["columns"].items()
        ]
        return torch.from_numpy(np.concatenate(blocks, dtype=np.float32)).T.contiguous()


def fit_categories(column: pd.Series) -> dict[str, Any]:
    names = text(column)
    names = names[_filled(names)]
    counts = names.map(spellings(names)).value_counts().sort_index().sort_values(ascending=False, kind="stable")
    kept = counts[counts > 1].head(MOST_CATEGORIES)
    if kept.sum() < len(names) / 2:
        warn(f"Column {quote(column.name)} looks like ids or free text. Only its {len(kept)} commonest values count.")
    return {
        "kind": "category",
        "names": sorted(kept.index),
        "width": max(len(kept), 1),
        "whole": len(kept) == len(counts),
    }


def one_hot(column: pd.Series, fitted: dict[str, Any]) -> np.ndarray:
    """(width, cases). An empty cell and an unseen category are all zeros."""
    names = text(column)
    places = positions(names, fitted["names"])
    others = names[places < 0].drop_duplicates()
    if fitted["whole"] and len(unseen := others[_filled(others)]):
        where = f"Column {quote(column.name)}, row {unseen.index[0]}"  # not the value, which may be a patient's
        warn(f"{where} has a value that training never saw. Any such value counts as empty.")
    return places == np.arange(fitted["width"])[:, None]


def _filled(names: pd.Series) -> pd.Series:
    return ~names.str.lower().isin(set(NO_VALUE) - {"na", "-"})  # Namibia, and a negative test


def _values(column: pd.Series, form: dict[str, Any]) -> np.ndarray:
    return days(column, form["day_first"]) if form["kind"] == "date" else numbers(column)


def _fit_scale(column: pd.Series, kind: str, encoding: str) -> dict[str, Any]:
    """A piecewise linear map from values to scores."""
    form = {"kind": kind, "day_first": has_day_first(column) if kind == "date" else None}
    values = _values(column, form)
    known = np.sort(values[~np.isnan(values)])
    if not len(known) or known[0] == known[-1]:
        knots, scores = np.zeros(1), np.zeros(1)
    elif encoding == "standard":
        scores = np.array([-_FARTHEST, _FARTHEST])
        low, high = np.quantile(known, [0.05, 0.95], method="nearest")
        tame = known[np.abs(known - np.median(known)) <= 20 * (high - low)] if high > low else known
        knots = tame.mean() + scores * tame.std()
    else:
        shares = torch.special.ndtr(torch.linspace(-4, 4, _KNOTS, dtype=torch.float64)).numpy()
        knots = np.unique([known[0], *np.quantile(known, shares, method="nearest"), known[-1]])
        scores = ndtri((known.searchsorted(knots, "left") + known.searchsorted(knots, "right")) / (2 * len(known)))
    flagged = encoding == "rank" and len(known) < len(values)
    return form | {"knots": knots.tolist(), "scores": scores.tolist(), "width": 1 + flagged}


def _scale(column: pd.Series, fitted: dict[str, Any]) -> np.ndarray:
    values = _values(column, fitted)
    scores = np.nan_to_num(np.interp(values, fitted["knots"], fitted["scores"]))
    return np.stack([scores, np.isnan(values)][: fitted["width"]], dtype=np.float32)
