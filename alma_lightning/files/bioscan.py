"""The download of BIOSCAN-5M (Gharaee et al., 2024) as one table, with a column `file` for each specimen's photo."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from alma_lightning.errors import InputError, require, some, warn
from alma_lightning.files.opening import require_file
from alma_lightning.files.table import Table

METADATA = "metadata/csv/BIOSCAN_5M_Insect_Dataset_metadata.csv"
USUAL_IMAGES = "cropped_256"
PLACE = ["coord-lat", "coord-lon", "country", "province_state"]
_COLUMNS = ["processid", "split", "class", "order", "family", "genus", "species", *PLACE, "dna_barcode"]
_RELIABLE_LETTERS = 660
_CHUNK_BYTES = 2**22  # Arrow reads some thirty ahead


def root_of(path: Path) -> Path:
    return path / "bioscan5m" if (path / "bioscan5m").is_dir() else path


def photos_of_a_download(path: Path) -> Path | None:
    """The folder of photos, if the path is the download, the folder that holds it, or one of its folders of photos."""
    if (path.absolute().parent.parent / METADATA).is_file():
        return path.absolute()
    return root_of(path).absolute() / "images" / USUAL_IMAGES if (root_of(path) / METADATA).is_file() else None


def splits_at_hand(photos: Path) -> list[str]:
    splits = [part.name for part in photos.glob("*")]
    require(splits, f"{photos} holds no images. Unpack the download's image archives, or name another of its folders.")
    return splits


def read_download(photos: Path) -> Iterator[Table]:
    """The specimens of the splits whose photos are unpacked."""
    splits, lacking = splits_at_hand(photos), set()
    for chunk in read_metadata(photos, _COLUMNS):
        lacking |= set(chunk["split"].unique()) - set(splits)
        yield chunk.take(chunk["split"].isin(splits).to_numpy())
    if lacking:
        warn(f"{photos} lacks the splits {some(sorted(map(str, lacking)), 8)}, so their specimens were left out.")


def read_metadata(photos: Path, columns: Sequence[str] = _COLUMNS) -> Iterator[Table]:
    """Those of these columns that it has. With the barcodes come the photos' files, which are as long to make."""
    require_file(file := photos.parent.parent / METADATA)
    try:
        with csv.open_csv(file) as start:
            header = start.schema.names
        missing = some(name for name in (*_COLUMNS, "chunk") if name not in (*header, "family", "genus", "species"))
        require(not missing, f"{file} has no column {missing}. Use the file as it was published.")
        wanted = dict.fromkeys([name for name in (*columns, "chunk") if name in header], pa.string())
        kinds = csv.ConvertOptions(
            column_types=wanted, include_columns=wanted, null_values=[""], strings_can_be_null=True
        )
        with csv.open_csv(
            file, csv.ReadOptions(use_threads=False, block_size=_CHUNK_BYTES), convert_options=kinds
        ) as batches:
            row = 2
            for batch in batches:
                cells = dict(zip(batch.schema.names, batch.columns, strict=True))
                if "dna_barcode" in cells:
                    name = pc.binary_join_element_wise(cells["processid"], ".jpg", "")
                    parts = cells["split"], cells["chunk"], name
                    cells["file"] = pc.binary_join_element_wise(str(photos), *parts, "/", null_handling="skip")
                    cells["dna_barcode"] = pc.utf8_slice_codeunits(cells["dna_barcode"], 0, _RELIABLE_LETTERS)
                yield Table.in_file(file, pa.table(cells).to_pandas().set_axis(range(row, row := row + len(batch))))
    except pa.ArrowInvalid:  # its message quotes the row
        raise InputError(f"{file} is cut short or has a broken row. Download it again.") from None
