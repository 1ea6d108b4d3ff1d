"""Are there rows enough to calibrate? If they have gaps, it proposes the setting that makes them so."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from alma_lightning.conformal.scores import rows_needed
from alma_lightning.drafts.prices import Priced
from alma_lightning.errors import quote, some
from alma_lightning.files.cells import gaps_in, spellings, text
from alma_lightning.files.columns import results_among_marks
from alma_lightning.files.orders import ORDERED
from alma_lightning.files.problems import rows_named
from alma_lightning.files.related import NO_COPY, copies
from alma_lightning.guarantees.base import AMPLE
from alma_lightning.policy import USUAL_ALPHA

_CALIBRATING = 0.85  # of the usable rows, at most
_MOSTLY_COMPLETE = 0.75
_OFTEN_LACKING = 0.05


class Proposal(NamedTuple):
    within_orders: bool
    lines: list[str]  # for the user
    novelty: float | None = None  # for a collection of references


def propose(table: pd.DataFrame, label: str, modalities: list[Priced], group: str | None) -> Proposal:
    labels = text(table[label])
    labelled = (labels != "").to_numpy()
    present = pd.DataFrame({modality.name: _has(table[modality.columns]) for modality in modalities})
    complete = labelled & present.all(axis=1).to_numpy()
    lines = [f"{complete.sum():,} of {len(table):,} rows have a label and every modality."]
    within_orders = len(modalities) > 1 and complete.sum() < _MOSTLY_COMPLETE * labelled.sum()
    usable = labelled & present.any(axis=1).to_numpy() if within_orders else complete
    if within_orders:
        shares = present[labelled].mean().sort_values(kind="stable")
        lacking = some(shares.index[(shares < 1 - _OFTEN_LACKING) | (shares == shares.min())])
        lines.append(
            f"Many lack {lacking}, so `within_orders` is set: a case buys only what was ordered for it, and all "
            f"{usable.sum():,} with a label and any modality count. New cases then need a column {quote(ORDERED)}. "
            "If the gaps are in remarks, remove those columns instead."
        )
    measured = table[[column for modality in modalities for column in modality.columns]]
    originals = copies(measured, pd.factorize(labels.where(labelled))[0])
    if (is_copy := (originals != NO_COPY) & (originals != np.arange(len(table)))).any():
        where = rows_named(table.index[is_copy], 3)
        lines.append(f"{is_copy.sum():,} rows are copies of others: {where}. They count once.")
    units = table[usable & ~is_copy].drop_duplicates(group) if group else table[usable & ~is_copy]
    meant = spellings(labels[labelled])
    sizes = labels[units.index].map(meant).value_counts().reindex(sorted(set(meant.values())), fill_value=0)
    what = f"groups of {quote(group)}" if group else "rows"
    return Proposal(bool(within_orders), lines + _enough(sizes, what))


def _has(cells: pd.DataFrame) -> np.ndarray:
    return gaps_in(cells, results_among_marks(cells, place=False)).present


def _enough(sizes: pd.Series, what: str) -> list[str]:
    """`sizes` counts each class's usable rows or groups."""
    count, needed = round(_CALIBRATING * sizes.sum()), rows_needed(USUAL_ALPHA)
    scarce = some(sizes[sizes * _CALIBRATING < needed].sort_values(kind="stable").index)
    judgement = "Each has enough."
    if count < needed:
        judgement = f"That is TOO FEW: label {math.ceil(needed / _CALIBRATING) - sizes.sum():,} more, or raise alpha."
    elif scarce:
        judgement = f"There are too few for {scarce}, which will share a guarantee or get a weaker one."
    elif sizes.min() * _CALIBRATING < AMPLE * needed:
        judgement = "Each has enough, though more would lower the cost."
    return [
        f"Up to {count:,} {what} can calibrate, and alpha = {USUAL_ALPHA} needs {needed} of each class. {judgement}"
    ]
