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


class Ranges:
    """The checks of some columns of numbers. Each has its range `seen`, its `gaps`, and perhaps `plausible`."""

    def __init__(self, columns: dict[str, dict[str, Any]]) -> None:
        self.names, fitted = list(columns), columns.values()
        plausible = np.array([column.get("plausible", (-np.inf, np.inf)) for column in fitted]).reshape(-1, 2)
        self._least, self._greatest = plausible[:, :1], plausible[:, 1:]
        self._floor, self._ceiling = usual_limits(np.array([column["seen"] for column in fitted]).reshape(-1, 2))
        self._never_empty = np.array([not column["gaps"] for column in fitted], bool)[:, None]

    def doubts(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """`values` is (columns, cases)."""
        implausible = (values < self._least) | (values > self._greatest)
        far = ((values < self._floor) | (values > self._ceiling)) & ~implausible
        marked = np.array([implausible, far, np.isnan(values) & self._never_empty])
        return {
            (_IMPLAUSIBLE, FAR_OUTSIDE, GAP)[check].format(quote(self.names[column])): marked[check, column]
            for check, column in np.argwhere(marked.any(2))
        }
