"""Generated cases, and short ways to run a job."""

import contextlib
import io
import subprocess
import sys
from inspect import signature
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
import yaml
from lightning.pytorch import Trainer, seed_everything
from packaging.version import Version

from alma_lightning import ALMAController, Cascade, DeepEnsemble, TableDataModule, files
from alma_lightning.cases import Cases, Layout
from alma_lightning.cli import main
from alma_lightning.files.table import Table
from alma_lightning.modalities.own import fit_encoder

ROOT = Path(__file__).parent.parent
CLASSES = ["1", "NA", "bee"]
MODALITIES = [
    {"name": "look", "cost": 1, "columns": ["length", "colour"]},
    {"name": "scale", "cost": 3, "columns": ["weight"]},
    {"name": "lab", "cost": 10, "columns": ["gene_a", "gene_b"]},
]
with_stored_classifier = pytest.mark.skipif(
    Version(sklearn.__version__) < Version("1.9"), reason="scikit-learn 1.9 saved it, and older ones cannot read it"
)
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
EVERY_KIND = pytest.param("every-kind", marks=with_stored_classifier)
QUICK = {"members": 3, "hidden": [16], "epochs": 30, "learning_rate": 0.02}
# The quickest kind of job, for the tests of whatever does not depend on it. tests/defaults has the defaults' own.
PLAIN = {"order": "listed", "guarantee": "cascade", "min_probability": 0, "alpha_new": None}
DEFAULTS = {name: signature(Cascade).parameters[name].default for name in PLAIN}


def specimens(rows=400, seed=0):
    """Three classes, which each dearer modality tells apart better."""
    random = np.random.default_rng(seed)
    kind = random.integers(3, size=rows)
    noisy = lambda signal, noise: (signal + noise * random.normal(size=rows)).round(2)  # noqa: E731
    return pd.DataFrame(
        {
            "specimen": [f"{seed}{number:04}" for number in range(rows)],
            "kind": np.array(CLASSES)[kind],
            "length": noisy(kind + 5, 0.5),
            "colour": np.array(["red", "green", "blue"])[
                np.where(random.random(rows) < 0.4, kind, random.integers(3, size=rows))
            ],
            "weight": noisy(kind == 1, 0.5),
            "gene_a": noisy(kind == 0, 0.3),
            "gene_b": noisy(kind == 2, 0.3),
        }
    )


def source(table, folder=".", **settings):
    path = Path(folder) / "specimens.csv"
    table.to_csv(path, index=False)
    defaults = {"label": "kind", "modalities": MODALITIES, "id": "specimen", "cache": Path(folder) / "cache"}
    defaults["calibration"] = 0.2
    return TableDataModule(path, **defaults | settings)


def trainer(folder="out", callbacks=(), **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu", "max_epochs": -1}
    return Trainer(default_root_dir=folder, callbacks=list(callbacks), **quiet | settings)


def fit(data, folder="out", controller=None, seed=0, resume=None, callbacks=(), **settings):
    seed_everything(seed, verbose=False)
    model = Cascade(**PLAIN | {"estimator": DeepEnsemble(**QUICK)} | settings)
    trainer(folder, [controller or ALMAController(), *callbacks]).fit(model, datamodule=data, ckpt_path=resume)
    return model


def config(table=None, model=None, controller=None, **data):
    """Write specimens.csv and job.yaml in the working folder."""
    (specimens() if table is None else table).to_csv("specimens.csv", index=False)
    data = {
        "path": "specimens.csv",
        "label": "kind",
        "id": "specimen",
        "modalities": MODALITIES,
        "cache": "cache",
        "calibration": 0.2,
    } | data
    job = {
        "trainer": {"default_root_dir": "out", "accelerator": "cpu"},
        "data": {"class_path": "TableDataModule", "init_args": data},
        "model": PLAIN | {"estimator": {"class_path": "DeepEnsemble", "init_args": QUICK}} | (model or {}),
        "controller": controller or {"rounds": 0},
    }
    Path("job.yaml").write_text(yaml.safe_dump(job))
    return "job.yaml"


class Result(NamedTuple):
    out: str
    err: str
    error: str | None


def alma(*arguments):
    """The command, in this process. An exception other than its own exit fails the test, as a traceback would."""
    out, err, error = io.StringIO(), io.StringIO(), None
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main(list(map(str, arguments)))
        except SystemExit as stop:
            error = str(stop.code) if stop.code else None
    return Result(out.getvalue(), err.getvalue(), error)


def succeeds(*arguments):
    result = alma(*arguments)
    assert result.error is None, result.error
    return result


def refusal(*arguments):
    error = alma(*arguments).error
    assert error and "\n" not in error, error
    return error


def program(*arguments, **options):
    """The command, as a process of its own."""
    command = [sys.executable, "-m", "alma_lightning", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def comparable(now, then):
    """Less what a release got wrong: it answered despite a cell that fails the range checks, and a failure was free."""
    failed = now.note.fillna("").str.contains("failed")
    capped = failed & (now.cost < then.cost)  # it has used up `max_cost`
    doubted = now.note.fillna("").str.contains("^(?:.* )?Column|far shorter")
    assert (now.decision[doubted] == "abstain").all() and doubted.mean() < 0.2
    kept = ~(doubted | capped)
    return now[kept], then.assign(cost=then.cost.mask(failed, now.cost))[kept]


def decides_alike(now, then, tolerance=1e-4):
    """As a release did. It promised more: unfinished and novel cases, and those with values unlike any in training."""
    now, then = comparable(now, then)
    kept = [name for name in then if name != "promised"]
    if "probability" in then:  # of a coarser answer, it gave the set's or the likeliest species', and not the taxon's
        is_coarser = (now.decision == "answer") & (now.label != now["set"])
        then = then.assign(probability=then.probability.mask(is_coarser, now.probability))
    pd.testing.assert_frame_equal(now[kept], then[kept], atol=tolerance)
    ordinary = (now.decision != "acquire") & (now.reason != "novel")
    withdrawn = now.promised != then.promised
    assert (now.promised[withdrawn] == "no").all() and (withdrawn & ordinary).sum() <= 0.1 * len(now)


def encoder_of(table, modality):
    """Fitted on all rows of the table that have the modality."""
    parsed = modality.encoder_class.read_to_fit(modality, Table(table))
    parsed.check(parsed.gaps.present)
    cases = Cases.unsplit(Table(table), Layout(None, []), pd.Series(table.index), [modality], {modality.name: parsed})
    return fit_encoder(modality, cases, cases.present[modality.name].nonzero()[:, 0])


def encoded(encoder, table):
    parsed = encoder.read(Table.of(table))
    parsed.check(parsed.gaps.present)
    return encoder(parsed.take(np.arange(len(parsed.cells))))


def numbers(column, unit="", known_range=None):
    return files.numbers.numbers(column, files.numbers.Notation(), unit, known_range).checked()


def days(column, day_first=None):
    return files.dates.days(column, day_first).checked()


def column_type(column):
    return files.columns.column_type(Table(column.to_frame("x")), "x")


def read_values(column, own):
    return files.columns.read_values(Table(column.to_frame("x")), "x", own).checked()
