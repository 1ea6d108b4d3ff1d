"""References that are probably mislabelled: they lie nearer to one of another class than to their own."""

import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.references.index import Index

MOST_SEARCHED = 20_000  # references. Of a larger collection, only the equal ones are all found
_ASTRAY, _FEWEST_TO_STRAY_FROM = 0.6, 3  # about 89% identity; references of a class


def find_conflicts(index: Index, points: Tensor, labels: Tensor) -> pd.DataFrame:
    """The `reference` and the `other` as row numbers, with the distances `to_other` and `to_own`; the worst first.

    A reference that lies nearer to its own class is not listed, so the many that one stray resembles are not.
    """
    outvoted = _outvoted_among_equals(points, labels)
    lots = torch.rand(len(labels), generator=seeds.generator("conflicts"))
    rows = (lots - outvoted.float()).argsort()[:MOST_SEARCHED]
    others = index.nearest_outside(points[rows], labels[rows], index.labels)
    is_near = (others.distances[:, 0] <= index.nearly_equal) & (others.closest >= 0)
    may_stray = (labels.bincount()[labels[rows]] >= _FEWEST_TO_STRAY_FROM) & (others.closest >= 0)
    rows, others, is_near = rows[is_near | may_stray], others.take(is_near | may_stray), is_near[is_near | may_stray]
    neighbours = index.nearest_outside(points[rows], rows, index.rows)
    to_own = neighbours.distances.where(neighbours.classes == labels[rows, None], torch.inf).amin(1)
    to_other = others.distances[:, 0]
    columns = {"reference": rows, "other": others.closest, "to_other": to_other, "to_own": to_own}
    is_nearer = to_other.round(decimals=3) < to_own.round(decimals=3)
    listed = (outvoted[rows] | is_nearer) & is_near | is_nearer & (to_own > _ASTRAY) & ~is_near
    table = pd.DataFrame({name: column[listed].numpy() for name, column in columns.items()})
    lead = (table.to_other - table.to_own.clip(upper=1)).round(3)
    return table.assign(lead=lead).sort_values(["lead", "reference"]).drop(columns="lead")


def _outvoted_among_equals(points: Tensor, labels: Tensor) -> Tensor:
    """Mark the references (rows,) whose class has no majority among those that equal them."""
    kinds = pd.util.hash_pandas_object(pd.DataFrame(points.numpy()), index=False)
    equals = kinds.groupby(kinds).transform("size")
    agreeing = kinds.groupby([kinds, labels.numpy()]).transform("size")
    return torch.tensor((2 * agreeing <= equals).to_numpy())
