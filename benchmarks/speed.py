"""Deciding, beside release 1.0.0 on the same checkpoint; and `fit` with 30 modalities. Generated data."""

import os
import subprocess
from contextlib import chdir
from unittest.mock import patch

from benchmarks.common import measured, table
from benchmarks.data import ROOT, SCRATCH
from benchmarks.jobs import USUAL, alma, generated, job

RELEASE = "b10d1db"
ONE_CASE = """
import time, timeit, pandas, alma_lightning
model, cases = alma_lightning.Cascade.load_from_checkpoint("usual/alma.ckpt"), pandas.read_csv("small.csv")
rows = [cases.iloc[[row]] for row in range(len(cases))]
print(min(timeit.repeat(lambda: list(map(model.decide, rows)), timer=time.process_time, number=1)) / len(rows) * 1000)
"""


def as_released():
    """Within the block, child processes import the release."""
    if not (folder := SCRATCH / "release").exists():
        folder.mkdir()
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
        for name in ("datamodules", "configs"):
            (folder / name).rename(folder / "alma_lightning" / name)
    return patch.dict(os.environ, PYTHONPATH=str(folder))


def deciding():
    for name, rows in {"small": 20, "million": 1_000_000}.items():
        generated(**USUAL | {"rows": rows}).to_csv(f"{name}.csv", index=False)
    with as_released():
        job("usual", USUAL)

    def figures():
        command = ["predict", "--ckpt_path", "usual/alma.ckpt", "--output", "decided.csv", "--input"]
        small = min(alma(*command, "small.csv")[0] for _ in range(3))
        return [float(measured("-c", ONE_CASE)[2]), small, *alma(*command, "million.csv")[:2]]

    with as_released():
        before = figures()
    names = ["one case, ms", "a small file, s", "a million rows, s", "a million rows, GiB"]
    rows = [
        [name, f"{now:.2f}", f"{old:.2f}", f"{now / old:.2f}"]
        for name, now, old in zip(names, figures(), before, strict=True)
    ]
    table("Deciding", ["work", "now", "release 1.0.0", "ratio"], rows)
    print(f"Importing torch and pandas: {min(measured('-c', 'import torch, pandas')[0] for _ in range(3)):.2f} s.")


def modalities():
    rows = []
    for order in ("listed", "adaptive"):
        few, many = (job(f"{order}{count}", USUAL | {"modalities": count}, {"order": order})[0] for count in (3, 30))
        rows.append([order, f"{few:.0f}", f"{many:.0f}", f"{many / few:.1f}"])
    table("`alma fit`, in seconds", ["order", "3 modalities", "30", "ratio"], rows)


if __name__ == "__main__":
    with chdir(SCRATCH):
        deciding()
        modalities()
