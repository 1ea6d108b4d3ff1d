"""The column `ordered`: the modalities that were ordered for each case, joined by |."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from alma_lightning.errors import some, suggest
from alma_lightning.files.cells import NO_VALUE, distinct, fold, names_in, strings
from alma_lightning.files.problems import CellError

ORDERED, NOTHING_ORDERED = "ordered", "none"
ADDED = "+"  # before a modality that was ordered only after results had been seen


class Orders(NamedTuple):
    named: np.ndarray  # (rows, modalities)
    added: np.ndarray  # (rows, modalities) those of them that were named once results were known
    blank: np.ndarray  # (rows,) the cell is empty


def read_orders(column: pd.Series, names: list[str]) -> Orders:
    spelled, which = distinct(strings(column))
    places = {fold(name): place for place, name in enumerate(names)} | {name: place for place, name in enumerate(names)}
    named, added = np.zeros((2, len(spelled), len(names)), bool)
    unknown = {}
    for number, cell in enumerate(spelled):
        for part in _parts(cell, places):
            if (name := _known(part, places) or _known(part.removeprefix(ADDED).strip(), places)) is None:
                unknown[number] = part
                continue
            named[number, places[name]] = True
            added[number, places[name]] |= _known(part, places) is None
    if unknown:
        hint = suggest(next(iter(unknown.values())), names) or f" The modalities are {some(names, 10)}."
        raise CellError(column, np.isin(which, list(unknown)), f"names something that is no modality.{hint}")
    return Orders(named[which], added[which], ~named[which].any(1))


def spell_order(named: np.ndarray, added: np.ndarray, names: list[str]) -> str:
    """One case's modalities (modalities,), as `read_orders` reads them back."""
    parts = [ADDED * bool(added[place]) + names[place] for place in np.flatnonzero(named)]
    return "|".join(parts) or NOTHING_ORDERED


def _known(name: str, places: dict[str, int]) -> str | None:
    return next((spelling for spelling in (name, fold(name)) if spelling in places), None)


def _parts(cell: str, places: dict[str, int]) -> list[str]:
    parts = names_in(cell, "|,;", lambda run: _known(run.removeprefix(ADDED), places))
    return [part for part in parts if _known(part, places) or part.lower() not in (*NO_VALUE, NOTHING_ORDERED)]
