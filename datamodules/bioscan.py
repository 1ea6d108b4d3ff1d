"""BIOSCAN-5M (Gharaee et al., 2024), as its download is laid out."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from alma_lightning.cases import Cases, Sizes, Split
from alma_lightning.errors import require, require_choice, require_positive, some
from alma_lightning.files.bioscan import METADATA, PLACE, USUAL_IMAGES, read_metadata, root_of, splits_at_hand
from alma_lightning.files.cells import hashes
from alma_lightning.files.mapped import by_slices, gathered
from alma_lightning.files.opening import require_file
from alma_lightning.files.table import Table
from alma_lightning.modalities import Modality

from .table import TableDataModule

_FINER = ["species", "genus", "family"]
_UNSEEN = "test_unseen"
_OF_UNSEEN_SPECIES = ("key_unseen", "val_unseen")  # they hold the species of test_unseen


class BioscanDataModule(TableDataModule):
    """The orders of BIOSCAN-5M or their species, all or an even sample: photo, place and barcode.

    Args:
        path: The download's folder `bioscan5m`, or the folder that holds it.
        modalities: Over the columns file, coord-lat, coord-lon, country, province_state and dna_barcode.
        orders: The insect orders to tell apart, or how many of the commonest. Null takes every specimen, and those
            without an order make the pool.
        per_order: The most specimens of one order. Null takes all.
        images: Which of the download's image folders to read. Splits that are not in it are passed over.
        split: At random, as in the paper; with equal barcodes kept together; or the official train, val and test.
        label: With species, only named specimens are read, and the official test_unseen split is tested apart.
    """

    def __init__(
        self,
        path: str | Path,
        modalities: Sequence[Modality] | None = None,
        orders: int | list[str] | None = 10,
        per_order: int | None = 5500,
        images: str = USUAL_IMAGES,
        split: Literal["random", "barcode", "official"] = "barcode",
        label: Literal["order", "species"] = "order",
        **settings: Any,
    ) -> None:
        require_choice("split", split, ("random", "barcode", "official"))
        require_choice("label", label, ("order", "species"))
        require_positive(per_order=per_order, orders=len(orders) if isinstance(orders, list) else orders)
        modalities = modalities or [
            Modality("photo", 1, ["file"], "image"),
            Modality("place", 2, PLACE, "geo"),
            Modality("barcode", 40, ["dna_barcode"], "dna"),
        ]
        group: Any = split != "random" and "dna_barcode"  # the official splits keep equal barcodes together too
        super().__init__(path, label=label, modalities=modalities, id="processid", group=group, **settings)
        self.orders, self.per_order, self.images, self.split = orders, per_order, images, split

    @property
    def has_own_split(self) -> bool:
        return self.split == "official" or super().has_own_split

    def _read(self) -> Table:
        require_file(metadata := root_of(self.path) / METADATA)
        photos, finer = root_of(self.path).absolute() / "images" / self.images, _FINER * (self.label == "species")
        chosen, columns = self._chosen(photos), ["processid", "order", *finer, "split", *PLACE, "dna_barcode", "file"]
        chunks = (chunk.only(columns).cells for chunk in read_metadata(photos))
        return Table.in_file(metadata, gathered((rows[chosen[rows.index]] for rows in chunks), self.cache))

    def _chosen(self, photos: Path) -> np.ndarray:
        """A mask by the metadata's row numbers."""
        is_species, splits = self.label == "species", set(splits_at_hand(photos))
        splits -= {*_OF_UNSEEN_SPECIES} if is_species else set()
        splits &= {"train", "val", "test", *[_UNSEEN] * is_species} if self.split == "official" else splits
        parts = []
        for chunk in read_metadata(photos, ["processid", "split", "class", "order", self.label]):
            usable = chunk["split"].isin(splits) & (chunk.column(self.label, "the label").notna() | (not is_species))
            usable &= ((chunk["class"] == "Insecta") & chunk["order"].notna()) | (self.orders is None)
            parts.append(chunk.cells.loc[usable, ["processid", "order"]])
        rows = pd.concat(parts)
        known = rows["order"].value_counts().sort_index().sort_values(ascending=False, kind="stable").index.tolist()
        orders = list(map(str.capitalize, self.orders)) if isinstance(self.orders, list) else known[: self.orders]
        unknown = some(name for name in orders if name not in known)
        found = f"{photos.parent.parent} has no insects with images{f' in {unknown}' if unknown else ''}."
        require(orders and not unknown, found)
        rows = rows if self.orders is None else rows[rows["order"].isin(orders)]
        if self.per_order:
            rows = rows.iloc[by_slices(_lots, rows["processid"]).argsort()]
            rows = rows.groupby("order", dropna=False).head(self.per_order)
        return np.bincount(rows.index, minlength=chunk.cells.index.stop) > 0

    def _unseen(self, table: Table) -> np.ndarray:
        return (table["split"] == _UNSEEN).to_numpy() & (self.label == "species")

    def _draw(self, cases: Cases, lots: np.ndarray, usable: np.ndarray, sizes: Sizes) -> np.ndarray:
        if self.split != "official":
            return super()._draw(cases, lots, usable, sizes)
        official, held = cases.table["split"], np.where(lots % 2, Split.CALIBRATION, Split.VALIDATION)
        return np.select([official == "train", official == "val"], [Split.TRAIN, held], Split.TEST).astype(np.int8)

    def _notes(self, cases: Cases) -> list[str]:
        reads = cases.groups.numpy() if self.group else hashes(cases.table["dna_barcode"])
        train, test = (reads[cases.rows(part).numpy()] for part in (Split.TRAIN, Split.TEST))
        if not len(test):
            return []
        notes = [f"{np.isin(test, train).mean():.1%} of the test rows share their barcode with a training row."]
        if self.split == "official":
            notes.append(
                "The official splits differ in distribution: calibrating on val guarantees nothing about test."
            )
        return notes


def _lots(ids: pd.Series) -> np.ndarray:
    """The same specimens are drawn whatever the seed."""
    return np.frombuffer(
        b"".join(hashlib.md5(name.encode(), usedforsecurity=False).digest()[:8] for name in ids), ">u8"
    )
