"""Places: coordinates, and names such as country and province."""

import re
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.errors import quote, require
from alma_lightning.files.cells import CellError, fold, kind_of, numbers, results_among_marks
from alma_lightning.modalities.encoder import Encoder
from alma_lightning.modalities.kinds.table import fit_categories, one_hot

if TYPE_CHECKING:
    from alma_lightning.modalities.modality import Modality

_WAVES = np.array([1, 4, 16, 64])[:, None]  # whole numbers, so that each closes at the date line
_AXES = {"latitude": (r"lat(itude)?", 90), "longitude": (r"lon(g|gitude)?|lng", 180)}


class GeoEncoder(Encoder):
    """A coordinate becomes sines and cosines, from the whole globe down to some 600 km. Its column's name tells it."""

    @classmethod
    def results_among_marks(cls, cells: pd.DataFrame) -> dict[str, list[str]]:
        return results_among_marks(cells, place=True)

    @classmethod
    def fit(cls, modality: "Modality", cells: pd.DataFrame) -> Self:
        axes = {name: axis for name in cells if (axis := _axis(name))}
        places = {name: fit_categories(cells[name]) for name in cells if name not in axes}
        for name in places:
            amounts = name not in modality.categorical and kind_of(cells[name]) == "number"
            remedy = 'Put "lat" or "lon" in its name, or list it under `categorical`.'
            require(not amounts or not places[name]["names"], f"Column {quote(name)} is no coordinate. {remedy}")
        width = len(axes) * (2 * len(_WAVES) + 1) + sum(place["width"] for place in places.values())
        return cls(modality, {"axes": axes, "places": places, "width": width})

    def forward(self, cells: pd.DataFrame) -> Tensor:
        blocks = [_waves(cells[name], axis) for name, axis in self.fitted["axes"].items()]
        blocks += [one_hot(cells[name], fitted) for name, fitted in self.fitted["places"].items()]
        return torch.from_numpy(np.concatenate(blocks, dtype=np.float32)).T.contiguous()


def _axis(name: str) -> str | None:
    words = re.findall(r"[a-z]+", fold(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)))
    return next((axis for axis, (word, _) in _AXES.items() if any(re.fullmatch(word, w) for w in words)), None)


def _waves(column: pd.Series, axis: str) -> np.ndarray:
    degrees, limit = numbers(column), _AXES[axis][1]
    impossible = np.abs(degrees) > limit
    if impossible.any():
        raise CellError(column, impossible, f"is no {axis}. Give decimal degrees from -{limit} to {limit}.")
    angles = _WAVES * np.radians(degrees)
    return np.nan_to_num(np.concatenate([np.sin(angles), np.cos(angles), np.isnan(degrees)[None]]))
