"""The range checks: cells that are unlike any in training. A case that has one gets no answer."""

from typing import Any

import numpy as np

from alma_lightning.errors import quote
from alma_lightning.files.cells import NO_VALUE

NO_CATEGORY = set(NO_VALUE) - {"na", "-"}  # Namibia, and a negative test
FAR_OUTSIDE = "Column {} lies far outside all that training saw."
GAP = "Column {} is empty, and never was in training."
UNSEEN = "Column {} has a value that training never saw."
_IMPLAUSIBLE = "Column {} is outside `plausible`."
_SPANS_BEYOND = 1  # times the distance from the least training value to the greatest
# An amount in another unit can be a fraction of any seen, and yet lie within one span. The more orders of magnitude a
# column spans, the further below its least value a sick patient's may lie.
_LOG_SPANS_BELOW, _TIMES_BELOW = 0.2, (1.5, 4)


def is_gap(words: str) -> bool:
    return words.endswith(GAP.split("{}")[1])


def seen_range(values: np.ndarray) -> list[float]:
    """The least and the greatest of these values, which may be NaN. Without two that differ, there is no telling."""
    known = values[~np.isnan(values)]
    return [float(known.min()), float(known.max())] if len(known) and np.ptp(known) else [-np.inf, np.inf]


def usual_limits(seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest values (columns, 1) that are not far from each column's `seen` range (columns, 2)."""
    least, greatest = seen[:, :1], seen[:, 1:]
    reach = _SPANS_BEYOND * (greatest - least)
    ratio = np.divide(greatest, least, out=np.ones_like(least, float), where=least > 0)
    floor = least / np.clip(ratio**_LOG_SPANS_BELOW, *_TIMES_BELOW)
    return np.where(least >= 0, np.maximum(least - reach, floor), least - reach), greatest + reach


def far_outside(values: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Mark the `values` (columns, cases) that lie beyond those limits."""
    floor, ceiling = usual_limits(seen)
    return (values < floor) | (values > ceiling)


def doubts_about_numbers(values: np.ndarray, columns: dict[str, dict[str, Any]]) -> dict[str, np.ndarray]:
    """`values` is (columns, cases). A column has its `seen` range, whether it had `gaps`, and perhaps `plausible`."""
    names, fitted = list(columns), columns.values()
    limits = np.array([own.get("plausible", (-np.inf, np.inf)) for own in fitted])
    implausible = (values < limits[:, :1]) | (values > limits[:, 1:])
    checks = {
        _IMPLAUSIBLE: implausible,
        FAR_OUTSIDE: far_outside(values, np.array([own["seen"] for own in fitted])) & ~implausible,
        GAP: np.isnan(values) & np.array([[not own["gaps"]] for own in fitted]),
    }
    found: dict[str, np.ndarray] = {}
    for words, marked in checks.items():
        found |= {words.format(quote(names[column])): marked[column] for column in np.flatnonzero(marked.any(1))}
    return found
