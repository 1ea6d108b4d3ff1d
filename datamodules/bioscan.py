"""BIOSCAN-5M (Gharaee et al., 2024), as its download is laid out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np

from alma_lightning.cases import Cases, Sizes, Split
from alma_lightning.errors import require, require_choice, require_positive, some
from alma_lightning.files.opening import require_file
from alma_lightning.files.sql import database
from alma_lightning.files.table import Table
from alma_lightning.modalities import Modality

from .sql import viewing
from .table import TableDataModule

METADATA = "metadata/csv/BIOSCAN_5M_Insect_Dataset_metadata.csv"
_PLACE = ["coord-lat", "coord-lon", "country", "province_state"]
_COLUMNS = ["processid", "class", "order", "dna_barcode", "split", "chunk", *_PLACE]
_FINER = ["species", "genus", "family"]
_UNSEEN = "test_unseen"
_OF_UNSEEN_SPECIES = ("key_unseen", "val_unseen")  # they hold the species of test_unseen
_RELIABLE_LETTERS = 660
_SAMPLE = f"""
    SELECT processid, "order", {{ranks}} split, "coord-lat", "coord-lon", country, province_state,
           left(dna_barcode, {_RELIABLE_LETTERS}) AS dna_barcode,
           concat_ws('/', split, chunk, processid || '.jpg') AS file
    FROM source WHERE processid IN (SELECT processid FROM chosen) ORDER BY processid
"""


class BioscanDataModule(TableDataModule):
    """An even sample of insect orders, or of their species: photo, place and barcode.

    Args:
        path: The download's folder `bioscan5m`, or the folder that holds it.
        modalities: Over the columns file, coord-lat, coord-lon, country, province_state and dna_barcode.
        orders: The orders to tell apart, or how many of the commonest.
        per_order: The most specimens of one order.
        images: Which of the download's image folders to read. Splits that are not in it are passed over.
        split: At random, as in the paper; with equal barcodes kept together; or the official train, val and test.
        label: With species, only named specimens are read, and the official test_unseen split is tested apart.
    """

    def __init__(
        self,
        path: str | Path,
        modalities: Sequence[Modality] | None = None,
        orders: int | list[str] = 10,
        per_order: int = 5500,
        images: str = "cropped_256",
        split: Literal["random", "barcode", "official"] = "barcode",
        label: Literal["order", "species"] = "order",
        **settings: Any,
    ) -> None:
        require_choice("split", split, ("random", "barcode", "official"))
        require_choice("label", label, ("order", "species"))
        require_positive(per_order=per_order, orders=orders if isinstance(orders, int) else len(orders))
        modalities = modalities or [
            Modality("photo", 1, ["file"], "image"),
            Modality("place", 2, _PLACE, "geo"),
            Modality("barcode", 40, ["dna_barcode"], "dna"),
        ]
        group: Any = (
            False if split == "random" else "dna_barcode"
        )  # the official splits keep equal barcodes together too
        super().__init__(path, label=label, modalities=modalities, id="processid", group=group, **settings)
        self.orders, self.per_order, self.images, self.split = orders, per_order, images, split

    @property
    def has_own_split(self) -> bool:
        return self.split == "official" or super().has_own_split

    def _read(self) -> Table:
        root = self.path / "bioscan5m" if (self.path / "bioscan5m").is_dir() else self.path
        require_file(root / METADATA)
        folder = (root / "images" / self.images).absolute()
        finer = _FINER if self.label == "species" else []
        official = ("train", "val", "test", *([_UNSEEN] if finer else []))
        at_hand = [part.name for part in folder.glob("*") if self.split != "official" or part.name in official]
        at_hand = [name for name in at_hand if not (finer and name in _OF_UNSEEN_SPECIES)]
        require(at_hand, f"{folder} holds no images. Unpack the download's image archives, or set `images`.")
        with database(self.cache) as db, viewing(db, root / METADATA, dict.fromkeys([*_COLUMNS, *finer], "VARCHAR")):
            insects = """SELECT processid, "order" FROM source WHERE class = 'Insecta' AND "order" IS NOT NULL"""
            insects += " AND species IS NOT NULL" if finer else ""
            db.execute(f"CREATE TABLE insects AS {insects} AND list_contains(?, split)", [at_hand])
            commonest = db.sql('SELECT "order" FROM insects GROUP BY 1 ORDER BY count(*) DESC, 1')
            known = [name for (name,) in commonest.fetchall()]
            orders = known[: self.orders] if isinstance(self.orders, int) else list(map(str.capitalize, self.orders))
            unknown = some(name for name in orders if name not in known)
            require(orders and not unknown, f"{root} has no insects with images{f' in {unknown}' if unknown else ''}.")
            db.execute(
                """CREATE TABLE chosen AS SELECT processid FROM insects WHERE list_contains(?, "order")
                   QUALIFY row_number() OVER (PARTITION BY "order" ORDER BY md5(processid)) <= ?""",
                [orders, self.per_order],
            )
            table = db.sql(_SAMPLE.format(ranks="".join(f"{rank}, " for rank in finer))).df().astype("str")
        table["file"] = f"{folder}/" + table["file"]
        return Table.in_file(root / METADATA, table)

    def _unseen(self, table: Table) -> np.ndarray:
        return (table["split"] == _UNSEEN).to_numpy() & (self.label == "species")

    def _draw(self, cases: Cases, lots: np.ndarray, usable: np.ndarray, sizes: Sizes) -> np.ndarray:
        if self.split != "official":
            return super()._draw(cases, lots, usable, sizes)
        official = cases.table["split"].to_numpy()
        held = np.where(lots % 2, Split.CALIBRATION, Split.VALIDATION)
        return np.select([official == "train", official == "val"], [Split.TRAIN, held], Split.TEST).astype(np.int8)

    def _notes(self, cases: Cases) -> list[str]:
        train, test = (cases.table["dna_barcode"].iloc[cases.rows(part).numpy()] for part in (Split.TRAIN, Split.TEST))
        notes = [f"{test.isin(train).mean():.1%} of the test rows share their barcode with a training row."]
        if self.split == "official":
            notes.append("The official splits differ in distribution: calibrating on val promises nothing about test.")
        return notes if len(test) else []
