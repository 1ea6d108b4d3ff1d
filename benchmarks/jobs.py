"""Whole commands: start-up, and ten times the usual of everything. Generated data but Wine."""

import numpy as np
import pandas as pd
import yaml

from benchmarks.common import measured, table
from benchmarks.data import SCRATCH

USUAL = {"rows": 5000, "columns": 30, "classes": 5, "modalities": 3}


def alma(*arguments):
    return measured("-m", "alma_lightning", *arguments)


def generated(rows, columns, classes, **_):
    random, centres = np.random.default_rng(rows), np.random.default_rng(0).normal(size=(classes, columns))
    labels = random.integers(classes, size=rows)
    values = (centres[labels] * 3 / columns**0.5 + random.normal(size=(rows, columns))).round(3)
    return pd.DataFrame(values).add_prefix("x").assign(label=labels, id=[f"case{row}" for row in range(rows)])


def job(name, size, model=None, **settings):
    generated(**size).to_csv(SCRATCH / f"{name}.csv", index=False)
    parts = np.array_split(np.arange(size["columns"]), size["modalities"])
    modalities = [{"name": f"m{n}", "cost": n + 1, "columns": [f"x{c}" for c in part]} for n, part in enumerate(parts)]
    source = {"path": str(SCRATCH / f"{name}.csv"), "label": "label", "id": "id", "modalities": modalities} | settings
    config = {"data": {"class_path": "TableDataModule", "init_args": source}} | ({"model": model} if model else {})
    (SCRATCH / "job.yaml").write_text(yaml.safe_dump(config))
    return alma("fit", "--config", SCRATCH / "job.yaml", "--trainer.default_root_dir", SCRATCH / name)[:2]


def start_up():
    wine = ["-m", "alma_lightning", "fit", "--config", "wine", "--trainer.default_root_dir"]
    turns = [
        [
            measured(*c)[0]
            for c in (["-c", "import lightning.pytorch"], [*wine, SCRATCH / f"wine{n}"], [*wine[:2], "--help"])
        ]
        for n in range(3)
    ]
    lightning, whole, helping = np.min(turns, 0)
    print(
        f"The Wine job: {whole:.1f} s, {whole / lightning:.1f} times importing Lightning ({lightning:.1f} s). "
        f"--help: {helping:.2f} s."
    )


def scale():
    sizes = {"usual": USUAL} | {
        name: USUAL | {name: 10 * usual} for name, usual in USUAL.items() if name != "modalities"
    }
    rows = [[name, *size.values(), "{:.0f} | {:.2f}".format(*job(name, size))] for name, size in sizes.items()]
    table("`alma fit`", ["ten times the", *USUAL, "seconds", "peak GiB"], rows)


def report():
    job("tested", USUAL | {"rows": 1_005_000, "columns": 6}, test=1_000_000, calibration=1000, validation=1000)
    print(f"The report at a million test rows: {(SCRATCH / 'tested' / 'report.html').stat().st_size / 1e6:.2f} MB.")


if __name__ == "__main__":
    start_up()
    scale()
    report()
