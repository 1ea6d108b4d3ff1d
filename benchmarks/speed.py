"""Everyday work, beside release 1.2.0 on the same checkpoints and files; and `fit` with 30 modalities."""

import os
import subprocess
import sys
from contextlib import chdir
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import yaml

from benchmarks import data
from benchmarks.common import measured, table
from benchmarks.data import ROOT, SCRATCH
from benchmarks.jobs import USUAL, alma, generated, job

RELEASE = "08ed7e6"
DECIDING = """
import sys, time, timeit, pandas, alma_lightning
model, cases = alma_lightning.load("thyroid/alma.ckpt"), pandas.read_csv(sys.argv[1])
rows, many = [cases.iloc[[row]] for row in range(200)], cases.sample(200_000, replace=True, ignore_index=True)
best = lambda work: min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3))
print(best(lambda: list(map(model.decide, rows))) / len(rows), best(lambda: model.decide(many)) / len(many))
"""


def as_released():
    """Within the block, child processes import the release."""
    if not (folder := SCRATCH / RELEASE).exists():
        folder.mkdir()
        archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
        subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
        for name in ("datamodules", "configs"):
            (folder / name).rename(folder / "alma_lightning" / name)
    return patch.dict(os.environ, PYTHONPATH=str(folder))


def beside_the_release(title, names, figures):
    """The lower of two turns each. `figures` gets a name for its output."""
    now, before = [], []
    for turn in range(2):
        with as_released():
            before.append(figures(f"before{turn}"))
        now.append(figures(f"now{turn}"))
    lowest = zip(names, pd.DataFrame(now).min(), pd.DataFrame(before).min(), strict=True)
    rows = [[name, f"{own:.2f}", f"{old:.2f}", f"{own / old:.2f}"] for name, own, old in lowest]
    table(title, ["work", "now", "release 1.2.0", "ratio"], rows)


def write_config(name, source, **model):
    modalities = [
        {key: getattr(each, key) for key in ("name", "cost", "kind", "columns")} for each in source.modalities
    ]
    settings = {"path": str(source.path), "label": source.label, "id": source.id, "modalities": modalities}
    settings["calibration"] = 0.2
    config = {"data": {"class_path": "TableDataModule", "init_args": settings}, "model": model}
    Path(f"{name}.yaml").write_text(yaml.safe_dump(config))


def fit_as_released(name, source, **model):
    write_config(name, source, **model)
    with as_released():
        alma("fit", "--config", f"{name}.yaml", "--trainer.default_root_dir", name)


@cache
def usual_job():
    with as_released():
        job("usual", USUAL)
    return "usual/alma.ckpt"


def deciding():
    source = data.thyroid()
    fit_as_released("thyroid", source, order="adaptive", alpha=0.015)

    def figures(_):
        one, many = map(float, measured("-c", DECIDING, source.path)[2].split())
        return 1e3 * one, 1e6 * many

    beside_the_release("`decide`, on real thyroid records", ["one case, ms", "each of 200,000, µs"], figures)


def predicting():
    generated(**USUAL | {"rows": 1_000_000}).to_csv("million.csv", index=False)
    command = "predict", "--ckpt_path", usual_job(), "--input", "million.csv", "--output"
    beside_the_release("A million generated rows", ["s", "GiB"], lambda name: alma(*command, f"{name}.csv")[:2])
    seconds = alma(*command, "unread0.csv", "--read_all", "false")[0]
    decided = (pd.read_csv(f"{name}0.csv", usecols=["decision", "set", "bought"]) for name in ("before", "unread"))
    print(f"With results on hand unread: {seconds:.1f} s, and {len(pd.DataFrame.compare(*decided))} decisions differ")


def starting():
    generated(**USUAL | {"rows": 20}).to_csv("few.csv", index=False)
    command = "predict", "--ckpt_path", usual_job(), "--input", "few.csv", "--output"
    beside_the_release("`predict` on 20 generated rows", ["s"], lambda name: alma(*command, f"few-{name}.csv")[:1])


def fitting():
    """Both get the same settings, since their defaults differ."""
    for name, source in (("thyroid", data.thyroid()), ("mfeat", data.mfeat())):
        write_config(name, source, order="adaptive", guarantee="cascade", min_probability=None)

    def figures(turn):
        configs = "thyroid.yaml", "mfeat.yaml", "wine"
        return [
            alma("fit", "--config", config, "--trainer.default_root_dir", f"{turn}-{config}")[0] for config in configs
        ]

    beside_the_release("`alma fit` on real data", ["thyroid, s", "mfeat, s", "wine, s"], figures)


def planning():
    write_config("spam", data.spam(), order="adaptive", guarantee="cascade", min_probability=None)

    def figures(turn):
        again = "calibrate", "--ckpt_path", f"spam-{turn}/alma.ckpt", "--output"
        return [
            alma("fit", "--config", "spam.yaml", "--trainer.default_root_dir", f"spam-{turn}")[0],
            alma(*again, f"alpha-{turn}.ckpt", "--alpha", 0.08)[0],
            alma(*again, f"priced-{turn}.ckpt", "--abstention_cost", 60)[0],
        ]

    beside_the_release("Real spam", ["fit, s", "another alpha, s", "another plan, s"], figures)


def drafting():
    generated(rows=2000, columns=600, classes=5).to_csv("wide.csv", index=False)
    command = "init", "wide.csv", "--label", "label", "--output"
    beside_the_release("`init` on 2,000 generated rows of 600", ["s"], lambda name: alma(*command, f"{name}.yaml")[:1])


def calibrating():
    insects = data.insects_table()
    insects[insects.species.isin(insects.species.unique()[:835])].to_parquet("insects.parquet")
    source = data.insects(Path("insects.parquet"), place=True)
    fit_as_released("insects", source, estimator="NearestReference", order="adaptive")
    command = "calibrate", "--ckpt_path", "insects/alma.ckpt", "--guarantee", "classwise", "--output"
    beside_the_release("`classwise` for 835 real species", ["s"], lambda name: alma(*command, f"{name}.ckpt")[:1])


def monitoring():
    later = generated(**USUAL | {"rows": 100_000})
    later.assign(id="later" + later.id).to_csv("later.csv", index=False)
    command = "test", "--ckpt_path", usual_job(), "--config", "job.yaml", "--data.path", "later.csv"
    folder = "--trainer.default_root_dir"
    beside_the_release("The monitor on 100,000 generated cases", ["s"], lambda name: alma(*command, folder, name)[:1])


def modalities():
    rows = []
    for order in ("listed", "adaptive"):
        few, many = (job(f"{order}{count}", USUAL | {"modalities": count}, {"order": order})[0] for count in (3, 30))
        rows.append([order, f"{few:.0f}", f"{many:.0f}", f"{many / few:.1f}"])
    table("`alma fit`, in seconds", ["order", "3 modalities", "30", "ratio"], rows)


if __name__ == "__main__":
    with chdir(SCRATCH):
        parts = deciding, predicting, starting, fitting, planning, drafting, calibrating, monitoring, modalities
        for part in sys.argv[1:] or [part.__name__ for part in parts]:
            globals()[part]()
