"""Generated beetles, for a first try of photos, places and DNA."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw

from alma_lightning.cases import Cases
from alma_lightning.files.atomic import write_text, writing
from alma_lightning.files.table import Table

from .table import TableDataModule

_SPECIES, _KNOWN_SPECIES, _GENERA, _SITES = 30, 25, 10, 12
_CATCH, _TRAY, _IN_A_TRAP = 600, 500, 8
_TABLE = "generated-catch.csv"
_LETTERS, _SIDE = 300, 64


class DemoDataModule(TableDataModule):
    """A `TableDataModule` that first generates beetles, if `path` is a generated-catch.csv that is not there.

    Beside it go the photos, and next week's tray, with five new species: generated-tray.csv has what the lab knows on
    arrival, and generated-truth.csv adds the barcodes and the names.
    """

    def _read(self) -> Table:
        if self.path.name == _TABLE and not self.path.exists():
            beetles = _Beetles(self.path.parent)
            catch, tray = beetles.caught("a", _CATCH, _KNOWN_SPECIES), beetles.caught("b", _TRAY, _SPECIES)
            on_arrival = tray.drop(columns=["barcode", "species", "genus"])
            for name, table in {"generated-tray.csv": on_arrival, "generated-truth.csv": tray, _TABLE: catch}.items():
                if not (file := self.path.with_name(name)).exists():
                    write_text(file, table.to_csv(index=False))
        return super()._read()

    def _notes(self, cases: Cases) -> list[str]:
        note = "These beetles are generated. The figures say nothing of real specimens."
        return super()._notes(cases) + [note] * self.path.name.startswith("generated-")


class _Beetles:
    """A genus shares a shape and most of a barcode. A species has its own colours, and lives at some of the sites."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.random = folder, np.random.default_rng(0)
        genera = self.random.integers(4, size=(_GENERA, _LETTERS))
        self.barcodes = self._mutated(genera[np.arange(_SPECIES) % _GENERA], 0.06)
        self.colours = self.random.uniform(20, 235, (_SPECIES, 2, 3))  # of the body and of its spots
        self.sites = self.random.uniform([43, 0], [58, 25], (_SITES, 2)).round(2)
        self.lives_at = self.random.random((_SITES, _SPECIES)) < 0.6

    def caught(self, prefix: str, count: int, species_count: int) -> pd.DataFrame:
        rows = []
        for row in range(count):
            trap = row // _IN_A_TRAP
            species = self.random.choice(np.flatnonzero(self.lives_at[trap % _SITES, :species_count]))
            genus, (lat, lon) = f"Genus{species % _GENERA}", self.sites[trap % _SITES]
            photo = self._photograph(species, f"generated-photos/{prefix}{row}.png")
            barcode = "".join("ACGT"[letter] for letter in self._mutated(self.barcodes[species], 0.004))
            rows.append(
                [f"{prefix}{row}", f"{prefix}T{trap}", lat, lon, photo, barcode, f"{genus} species{species}", genus]
            )
        return pd.DataFrame(rows, columns=["id", "trap", "lat", "lon", "photo", "barcode", "species", "genus"])

    def _mutated(self, reads: np.ndarray, rate: float) -> np.ndarray:
        return np.where(self.random.random(reads.shape) < rate, self.random.integers(4, size=reads.shape), reads)

    def _photograph(self, species: int, name: str) -> str:
        body, spots = map(tuple, self.random.normal(self.colours[species], 10).clip(0, 255).astype(int).tolist())
        photo, (x, y) = Image.new("RGB", (_SIDE, _SIDE), "white"), self.random.normal(_SIDE / 2, 1, 2)
        pen, half_width = ImageDraw.Draw(photo), 12 + 1.5 * (species % _GENERA)
        pen.ellipse([x - 7, y - 31, x + 7, y - 19], "black")
        pen.ellipse([x - half_width, y - 22, x + half_width, y + 28], body)
        for height in np.linspace(-14, 18, 3 + species % 3)[1:-1] + y:
            pen.ellipse([x - 9, height - 4, x + 9, height + 4], spots)
        with writing(file := self.folder / name):
            file.parent.mkdir(parents=True, exist_ok=True)
            photo.save(file)
        return name
