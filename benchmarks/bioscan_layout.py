"""Generated specimens in BIOSCAN-5M's layout, with about its shares of splits, orders and equal reads."""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import csv

METADATA = "metadata/csv/BIOSCAN_5M_Insect_Dataset_metadata.csv"
ORDERS = {"Diptera": 50, "Hymenoptera": 16, "Coleoptera": 10, "Hemiptera": 9, "Lepidoptera": 8, "Psocodea": 2}
ORDERS |= {"Thysanoptera": 1, "Araneae": 1, "Orthoptera": 1, "Trichoptera": 1, "Mantodea": 0.01, "": 1}
SPLITS = {"pretrain": 90.8, "train": 5.6, "val": 0.3, "test": 0.8, "key_unseen": 0.7, "other_heldout": 1.8}
_DIGITS = {"pretrain": 2, "train": 1, "other_heldout": 1}  # of a chunk's name
_CHUNK, _PHOTOS_AN_ORDER, _SITES, _LETTERS = 50_000, 200, 1650, 658


def write(folder, specimens, photo_height=None):
    """The photos repeat, as hard links. Without a `photo_height` there are only their folders."""
    folder, random = Path(folder), np.random.default_rng(0)
    images, writer = folder / "images" / "cropped_256", None
    (folder / METADATA).parent.mkdir(parents=True)
    for split in SPLITS:
        for chunk in range(16 ** _DIGITS.get(split, 0)):
            (images / split / _chunk_name(split, chunk)).mkdir(parents=True)
    originals = _paint(folder / "originals", photo_height, random) if photo_height else None
    ancestors = _mutated(random.integers(4, size=(1, _LETTERS), dtype=np.uint8).repeat(len(ORDERS), 0), 0.15, random)
    sites = random.uniform([-40, -120], [60, 150], (_SITES, 2)).round(3)
    for first in range(0, specimens, _CHUNK):
        orders, table = _specimens(first, min(_CHUNK, specimens - first), ancestors, sites, random)
        writer = writer or csv.CSVWriter(str(folder / METADATA), table.schema)
        writer.write_table(table)
        names = zip(*(table[name].to_pylist() for name in ("split", "chunk", "processid")), orders, strict=True)
        for split, chunk, specimen, order in names if originals else ():
            os.link(originals[order][random.integers(_PHOTOS_AN_ORDER)], f"{images}/{split}/{chunk}/{specimen}.jpg")
    writer.close()


def _specimens(first, count, ancestors, sites, random):
    of_reads = _drawn(ORDERS, int(0.6 * count), random)  # about half of the specimens have a read of their own
    letters = np.frombuffer(b"ACGT", np.uint8)[_mutated(ancestors[of_reads], 0.2, random)]
    reads, which = (
        pa.array(letters.view(f"S{_LETTERS}")[:, 0]).cast(pa.string()),
        random.integers(len(letters), size=count),
    )
    orders, splits = of_reads[which], np.array(list(SPLITS))[_drawn(SPLITS, count, random)].tolist()
    names, site = np.array(list(ORDERS))[orders], (100 * orders + random.integers(600, size=count)) % _SITES
    ids, is_placed = [f"GEN{number:07}-26" for number in range(first, first + count)], random.random(count) > 0.002
    columns = {"processid": ids, "sampleid": ids, "taxon": names, "phylum": ["Arthropoda"] * count}
    columns |= {"class": np.where(names == "Araneae", "Arachnida", "Insecta"), "order": names}
    columns |= dict.fromkeys(["family", "subfamily", "genus", "species", "dna_bin"], pa.nulls(count, pa.string()))
    columns["dna_barcode"] = reads.take(which)
    place = {"country": np.char.mod("Country %d", site // 35), "province_state": np.char.mod("Province %d", site // 16)}
    place |= {"coord-lat": sites[site, 0], "coord-lon": sites[site, 1]}
    columns |= {name: pa.array(values, mask=~is_placed) for name, values in place.items()}
    columns |= dict.fromkeys(
        ["image_measurement_value", "area_fraction", "scale_factor"], random.random(count).round(4)
    )
    chunks = list(map(_chunk_name, splits, random.integers(256, size=count)))
    columns |= {"inferred_ranks": [0] * count, "split": splits, "index_bioscan_1M_insect": pa.nulls(count, pa.string())}
    return orders, pa.table(columns | {"chunk": chunks})


def _chunk_name(split, number):
    return f"{number:02x}"[2 - _DIGITS.get(split, 0) :]


def _drawn(shares, count, random):
    weights = np.array(list(shares.values()), float)
    return random.choice(len(weights), count, p=weights / weights.sum())


def _mutated(reads, rate, random):
    changed = random.integers(256, size=reads.shape, dtype=np.uint8) < 256 * rate
    return np.where(changed, random.integers(4, size=reads.shape, dtype=np.uint8), reads)


def _paint(folder, height, random):
    """Blotches around each order's colour, so that a photo tells the order in part."""
    folder.mkdir()
    files = [[folder / f"{order}-{number}.jpg" for number in range(_PHOTOS_AN_ORDER)] for order in range(len(ORDERS))]
    for of_order, colour in zip(files, random.uniform(50, 200, (len(ORDERS), 3)), strict=True):
        for file in of_order:
            blotches = (colour + random.normal(0, 12, 3) + random.normal(0, 25, (24, 32, 3))).clip(0, 255)
            Image.fromarray(blotches.astype(np.uint8)).resize((4 * height // 3, height)).save(file, quality=90)
    return files
