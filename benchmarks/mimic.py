"""MIMIC-IV at size: the real demo, repeated under new ids. Its accuracy means nothing."""

import shutil
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

from alma_lightning import MimicDataModule, TableDataModule
from benchmarks import data
from benchmarks.common import fit, measured, table

SHIFTED = ("subject_id", "hadm_id", "micro_specimen_id")


def repeated(copies):
    folder = data.SCRATCH / f"hosp{copies}"
    folder.mkdir()
    for file in (data.folder() / "mimic-iv-demo" / "hosp").glob("*.csv.gz"):
        source = duckdb.read_csv(str(file), all_varchar=True)
        if shifts := [f"{name}::BIGINT + copy * 100000000 AS {name}" for name in SHIFTED if name in source.columns]:
            rows = duckdb.sql(
                f"SELECT source.* REPLACE ({', '.join(shifts)}) FROM range({copies}) copies(copy), source"
            )
            rows.write_csv(str(folder / file.name), compression="gzip")
        else:
            shutil.copyfile(file, folder / file.name)
    return folder


def prepare(folder):
    start = time.perf_counter()
    MimicDataModule(folder, cache=folder / "cache")._read()
    print(time.perf_counter() - start)


def scan(folder):
    """The least that reads every row: no column is converted."""
    start = time.perf_counter()
    counts = {file.name: duckdb.read_csv(str(file)).shape[0] for file in folder.glob("*.csv.gz")}
    return time.perf_counter() - start, counts["labevents.csv.gz"]


def paper_size(folder):
    """100,000 training stays. Values are jittered and half the labels drawn anew, so that copies are not trivial."""
    random, (prepared,) = np.random.default_rng(0), (folder / "cache" / "mimic").iterdir()
    stays = pd.read_parquet(prepared).sample(131_000, replace=True, random_state=0).reset_index(drop=True)
    measures = stays.select_dtypes("float").columns
    stays[measures] *= random.normal(1, 0.1, stays[measures].shape)
    stays["diagnosis"] = stays.diagnosis.where(random.random(len(stays)) < 0.5, random.permutation(stays.diagnosis))
    stays.to_parquet(folder / "stays.parquet")
    source = TableDataModule(
        folder / "stays.parquet",
        "diagnosis",
        MimicDataModule(folder).modalities,
        validation=3000,
        calibration=10_000,
        test=18_000,
    )
    start = time.perf_counter()
    fit(source, 0, alpha=0.5)
    print(f"Three stages on 100,000 training stays: {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    if sys.argv[1:]:
        prepare(Path(sys.argv[1]))
    else:
        rows = []
        for folder in map(repeated, (19, 190)):
            (scanning, count), (_, peak, seconds) = scan(folder), measured("-m", "benchmarks.mimic", folder)
            rows.append(
                [
                    f"{count:,}",
                    f"{float(seconds):.1f}",
                    f"{scanning:.1f}",
                    f"{float(seconds) / scanning:.2f}",
                    f"{peak:.2f}",
                ]
            )
        table("Preparation", ["laboratory rows", "ALMA, s", "DuckDB's scan, s", "ratio", "peak GiB"], rows)
        paper_size(folder)
