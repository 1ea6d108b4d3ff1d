"""Labels that may not be classes. `init` and `fit` say the same of them."""

from collections.abc import Sequence

import pandas as pd

from alma_lightning.errors import InputError, quote, require, some, warn
from alma_lightning.files.cells import NO_VALUE
from alma_lightning.files.numbers import amount

_MOST_NUMBERED_CLASSES = 30  # more may be measurements
_FEWEST_ROWS_A_CLASS = 5


def check_labels(column: str, classes: Sequence[str], rows: int, rare_classes: bool) -> None:
    """`rows` have a label. With `rare_classes`, a class of one row can be learnt, so nothing is refused."""
    if marks := some(name for name in classes if name.lower() in NO_VALUE):
        remedy = "If it means that the class is unknown, empty those cells or list it under `empty`."
        warn(f"The label {marks} counts as a class. {remedy}")
    if len(classes) <= _MOST_NUMBERED_CLASSES or pd.Series(classes[:1000]).map(amount).notna().mean() < 0.9:
        return
    found = f"The label {quote(column)} holds {len(classes):,} different numbers, and ALMA classifies."
    remedy = "If they are amounts, cut them into a few classes, such as low and high, in a new column."
    if rows < _FEWEST_ROWS_A_CLASS * len(classes) and not rare_classes:
        raise InputError(f"{found} {remedy} If they are codes, use NearestReference.")
    warn(f"{found} {remedy}")


def require_no_bars(names: Sequence[str]) -> None:
    barred = some(name for name in names if "|" in name)
    require(
        not barred, f"A bar joins classes and modalities in the decisions, so it cannot stand in {barred}. Replace it."
    )
