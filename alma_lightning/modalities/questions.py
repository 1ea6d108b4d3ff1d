"""What a flowchart may ask of a column, in the user's own units."""

import math
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import numpy as np

EMPTY = 0.0  # the feature of an empty cell
_EVEN_CUTS, _TAIL_CUTS = 120, 80  # a rare disease lies in a tail
_NOT_EMPTY = 1e-9  # in place of a score of 0


class Question(NamedTuple):
    """Its answer is yes where the column's feature lies above `cut`."""

    column: str
    relation: Literal["above", "is", "empty"]
    value: Any  # the number that it is above, or the category that it is
    cut: float

    @property
    def digits(self) -> float:
        """How hard its number is to remember. A closing 5 counts as half a digit."""
        if self.relation != "above":
            return 1
        digits = Decimal(repr(self.value)).normalize().as_tuple().digits
        return len(digits) - (len(digits) > 1 and digits[-1] == 5) / 2


def fit_steps(values: np.ndarray) -> dict[str, list[float]]:
    """Choose round `cuts` among these values, and a score for each of the `steps` between them.

    A feature then tells exactly on which side of each cut its value lies, which a smooth float32 scale would not.
    """
    from scipy.special import ndtr, ndtri  # slow to import, and predicting does without

    known = np.sort(values[~np.isnan(values)])
    if not len(known):
        return {"cuts": [], "steps": [_NOT_EMPTY]}
    shares = np.r_[np.linspace(0, 1, _EVEN_CUTS), ndtr(np.linspace(-3.3, 3.3, _TAIL_CUTS))]
    landmarks = np.unique(np.quantile(known, shares, method="nearest")).tolist()
    cuts = [roundest(low, high) for low, high in pairwise(landmarks)]
    edges = np.r_[0, known.searchsorted(cuts, "right"), len(known)] / len(known)
    below, above = edges[:-1], edges[1:]
    scores = ndtri(((below + above) / 2).clip(1e-7, 1 - 1e-7))
    return {"cuts": cuts, "steps": np.where(scores == EMPTY, _NOT_EMPTY, scores).astype(np.float32).tolist()}


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits that is at least `low` and below `high`."""
    if low <= 0 < high:
        return 0.0
    for unit in _ever_finer_units(max(abs(low), abs(high))):
        candidate = float(math.ceil(Decimal(repr(low)) / unit) * unit)
        if low <= candidate < high:
            return candidate
    return low


def _ever_finer_units(size: float) -> Iterator[Decimal]:
    largest = math.floor(math.log10(size))
    for power in range(largest, largest - 17, -1):
        yield from (Decimal(5).scaleb(power), Decimal(1).scaleb(power))


def questions_about(name: str, column: dict[str, Any]) -> list[list[Question]]:
    """The questions on each feature of a table's fitted column, with their cuts in rising order."""
    if column["kind"] == "category":
        return [[Question(name, "is", category, 0.5)] for category in column["names"]] or [[]]
    amounts = [Question(name, "above", cut, step) for cut, step in zip(column["cuts"], column["steps"], strict=False)]
    return [amounts, [Question(name, "empty", None, 0.5)]][: column["width"]]
