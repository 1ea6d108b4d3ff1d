"""Places: coordinates, and names such as country and province."""

import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import Cases
from alma_lightning.errors import quote, require
from alma_lightning.files.cells import NO_VALUE, Gaps, distinct, strings
from alma_lightning.files.columns import CATEGORY, ColumnType, column_type
from alma_lightning.files.coordinates import LIMITS, axis_of, degrees_in, point_in
from alma_lightning.files.mapped import by_slices
from alma_lightning.files.numbers import numbers
from alma_lightning.files.problems import Values
from alma_lightning.files.table import Table
from alma_lightning.modalities.encoder import Encoder, NoOptions
from alma_lightning.modalities.kinds.table import TableEncoder, fit_categories, one_hot
from alma_lightning.modality import Modality

_DEGREES, _POINT = {"kind": "number"}, {"kind": "point"}
_WAVES = np.array([1, 4, 16, 64])[:, None]  # whole numbers, so that each closes at the date line
_WIDTH = 2 * len(_WAVES) + 1  # of one coordinate's features
_SQUARE = 1  # degrees
_MOST_TYPED_ROWS = 100_000
_NO_PLACE = "is no place. Give latitude and longitude, as in 48.09, 11.29."
_NO_COORDINATE = "is no {0}. Give degrees from -{1} to {1}, as in 48.09 or 48° 5' 24\"."


class GeoEncoder(TableEncoder):
    """A coordinate becomes sines and cosines, from the whole globe down to some 600 km. Its column's name tells it."""

    Options = NoOptions
    holds_places = True
    takes_plausible = takes_questions = False
    read = Encoder.read  # even a number may be no coordinate

    @classmethod
    def column_types(cls, modality: Modality, table: Table, present: np.ndarray) -> dict[str, ColumnType]:
        sample = table.take(np.flatnonzero(present)[:: present.sum() // _MOST_TYPED_ROWS + 1])
        return {name: _type_of(sample, name, name in modality.categorical) for name in table}

    @property
    def types(self) -> dict[str, ColumnType]:
        kinds = {"axes": _DEGREES, "points": _POINT, "places": CATEGORY}
        return {name: kind for part, kind in kinds.items() for name in self.fitted[part]}

    @classmethod
    def typed_columns(cls, table: Table, types: dict[str, ColumnType]) -> dict[str, Values]:
        coordinates = [name for name in table if types[name] != CATEGORY]
        return {name: _points(table[name]) if types[name] == _POINT else _degrees(table, name) for name in coordinates}

    @classmethod
    def gaps(cls, cells: pd.DataFrame, results: dict[str, list[str]]) -> Gaps:
        """One coordinate without the other is no place yet."""
        gaps, pair = super().gaps(cells, results), [name for name in cells if axis_of(name)]
        if len(pair) == 2:
            for name in pair:
                gaps.empty[super().gaps(cells.drop(columns=name), results).empty] = True
        return gaps

    @classmethod
    def fit_cases(cls, modality: Modality, cases: Cases, rows: Tensor) -> Self:
        cells, types = cases.cells(modality, rows), cases.parsed[modality.name].types
        axes = {name: axis_of(name) for name in cells if types[name] == _DEGREES}
        points = [name for name in cells if types[name] == _POINT]
        places = {name: fit_categories(cells[name]) for name in cells if types[name] == CATEGORY}
        coordinates = len(axes) + 2 * len(points)
        width = coordinates * _WIDTH + sum(place["width"] for place in places.values())
        encoder = cls(modality, {"axes": axes, "points": points, "places": places, "width": width})
        squares = by_slices(lambda rows: encoder.places(encoder(rows)).unique(dim=0).T, cells.drop_duplicates())
        encoder.fitted |= {"circumstance": True, "squares": torch.from_numpy(squares).T.unique(dim=0)}
        return encoder

    def forward(self, cells: pd.DataFrame) -> Tensor:
        blocks = [_waves(cells[name].to_numpy(float)) for name in self.fitted["axes"]]
        for points in (cells[name].to_numpy(complex) for name in self.fitted["points"]):
            blocks += [_waves(points.real), _waves(np.where(np.isnan(points), np.nan, points.imag))]
        blocks += [one_hot(cells[name], fitted) for name, fitted in self.fitted["places"].items()]
        return torch.from_numpy(np.concatenate(blocks, dtype=np.float32)).T.contiguous()

    def doubts(self, cells: pd.DataFrame) -> dict[str, np.ndarray]:
        """Every place on the globe is one."""
        return {}

    def serve_taxa(self) -> None:
        """A place is a circumstance of any case."""

    def tells(self, features: Tensor) -> Tensor:
        """By its coordinates if it has any: they lie in a square that training saw, or beside one."""
        if not (self.is_circumstance and self._coordinates):
            return super().tells(features)
        squares, which = self.places(features).unique(dim=0, return_inverse=True)
        is_near = torch.cdist(squares, self.fitted["squares"], p=math.inf).amin(1) <= 1
        return is_near[which]

    @property
    def _coordinates(self) -> int:
        return len(self.fitted["axes"]) + 2 * len(self.fitted["points"])

    def places(self, features: Tensor) -> Tensor:
        """The squares of a grid. An empty coordinate has a square of its own."""
        if not (count := self._coordinates):
            return super().places(features)
        waves = features[:, : count * _WIDTH].unflatten(1, (count, _WIDTH))
        degrees = waves[..., 0].atan2(waves[..., len(_WAVES)]).rad2deg() + 1000 * waves[..., -1]
        return (degrees / _SQUARE).round()

    def watched_features(self) -> Tensor:
        """A new place is no drift."""
        return torch.arange(0)

    def column_of(self, feature: int) -> str:
        widths = dict.fromkeys(self.fitted["axes"], _WIDTH)
        widths |= dict.fromkeys(self.fitted["points"], 2 * _WIDTH)
        widths |= {name: place["width"] for name, place in self.fitted["places"].items()}
        return [name for name, width in widths.items() for _ in range(width)][feature]

    def describe_columns(self) -> dict[str, str]:
        words = {name: f"{axis}s" for name, axis in self.fitted["axes"].items()}
        words |= dict.fromkeys(self.fitted["points"], "latitudes with longitudes")
        return words | dict.fromkeys(self.fitted["places"], "place names")

    def usual_values(self) -> dict[str, dict[str, list[Any]]]:
        """A case may come from a new place."""
        return {}

    def received(self, column: str, cell: Any, store: Callable[[bytes, str], str]) -> Any:
        if axis := self.fitted["axes"].get(column):
            degrees = cell if isinstance(cell, float) else degrees_in(str(cell), axis)
            require(degrees is not None and abs(degrees) <= LIMITS[axis], _NO_COORDINATE.format(axis, LIMITS[axis]))
            return degrees
        if column in self.fitted["points"]:
            require(point := point_in(str(cell)), _NO_PLACE)
            return ", ".join(map(np.format_float_positional, point or ()))
        return super().received(column, cell, store)


def _type_of(table: Table, name: str, categorical: bool) -> ColumnType:
    filled = [cell for cell in distinct(strings(table[name]))[0] if cell.lower() not in NO_VALUE]
    if not categorical and sum(bool(point_in(cell)) for cell in filled) > len(filled) / 2:
        return _POINT
    if axis_of(name):
        return _DEGREES
    amounts = filled and not categorical and column_type(table, name)["kind"] == "number"
    remedy = 'Put "lat" or "lon" in its name, or list it under `categorical`.'
    require(not amounts, f"Column {quote(name)} is no coordinate. {remedy}")
    return CATEGORY


def _points(column: pd.Series) -> Values:
    """As complex numbers: the latitude, and the longitude times i."""
    spelled, which = distinct(strings(column))
    degrees = np.array([point_in(cell) or (np.nan, np.nan) for cell in spelled]).reshape(-1, 2)
    filled = np.array([cell.lower() not in (*NO_VALUE, "[]") for cell in spelled], bool)
    impossible = filled & np.isnan(degrees[:, 0])
    return Values(column, degrees.view(complex)[which, 0], {_NO_PLACE: impossible[which]} if impossible.any() else {})


def _degrees(table: Table, name: str) -> Values:
    limit, column = LIMITS[axis := str(axis_of(name))], table[name]
    read = numbers(column, table.notation_of(name), "°", known_range=(-limit, limit))
    values, unread = read.values.copy(), np.any([np.zeros(len(column), bool), *read.faults.values()], 0)
    values[unread] = [degrees_in(cell, axis) for cell in strings(column[unread]).to_pylist()] if unread.any() else []
    impossible = (unread & np.isnan(values)) | (np.abs(values) > limit)
    return Values(column, values, {_NO_COORDINATE.format(axis, limit): impossible} if impossible.any() else {})


def _waves(degrees: np.ndarray) -> np.ndarray:
    angles = _WAVES * np.radians(degrees)
    return np.nan_to_num(np.concatenate([np.sin(angles), np.cos(angles), np.isnan(degrees)[None]]))
