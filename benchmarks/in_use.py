"""Models in use, with audits and updates, beside the same models left alone. The loop was tuned on seeds from 100."""

import copy
import sys
from contextlib import chdir
from functools import partial
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score

from alma_lightning import DeepEnsemble, NearestReference, TableDataModule
from alma_lightning.files.table import Table
from alma_lightning.inference.audits import TIMES_IF_UNFAMILIAR
from alma_lightning.study.replaying import replay
from benchmarks import data, trays
from benchmarks.common import fit_as_given, show, table, without_verdict
from benchmarks.jobs import alma
from benchmarks.speed import write_config

SEEDS = 5
FIGURES = ["wrong", "answered", "labelled", "cost"]


def fitted(source, seed, **terms):
    with without_verdict():
        return fit_as_given(source, seed, **{"audit": 0.05} | terms)[0]


def runs(cascade, history, every, price):
    """With the loop, and left alone."""
    model, history = cascade.fitted, Table(history.reset_index(drop=True))
    alone = replay(copy.deepcopy(model), None, history, every, price)
    return replay(model, cascade.record.split, history, every, price), alone


def gas_table():
    return pd.read_csv(data.folder() / "gas" / "gas.csv.gz")


def gas(seeds, guarantee="cascade", times_if_unfamiliar=None, audit=0.05):
    found, later = [], gas_table().query("batch > 2")
    for seed in seeds:
        history = later.sample(frac=1, random_state=seed).sort_values("batch", kind="stable")
        cascade = fitted(data.gas(test=0), seed, guarantee=guarantee, audit=audit)
        with patch("alma_lightning.inference.audits.TIMES_IF_UNFAMILIAR", times_if_unfamiliar or TIMES_IF_UNFAMILIAR):
            both = dict(zip(("in use", "left alone"), runs(cascade, history, 100, 8), strict=True))
        worst = lambda run, by: run.wrong.groupby(by.to_numpy()).mean().max()  # noqa: E731
        found.append(
            {
                name: run[FIGURES].mean().to_dict()
                | {"worst batch": worst(run, history.batch), "worst class": worst(run, history.gas)}
                for name, run in both.items()
            }
        )
    show(f"Real gas sensors, {guarantee}, audits of {audit}{', uniform' * (times_if_unfamiliar == 1)}", found)


def beetles(seeds, guarantee="cascade"):
    """The barcodes are stand-ins. Traps arrive in random order, and the first 300 beetles have labels."""
    whole, (site, photo, barcode), found = trays.beetles(), trays.MODALITIES, []
    modalities = [site | {"given": True}, photo, barcode | {"settles": True}]
    terms = {"guarantee": guarantee, "alpha_new": None if guarantee == "cascade" else "auto"}
    for seed in seeds:
        traps = np.random.default_rng(seed).permutation(whole.trap.nunique())[whole.trap.factorize()[0]]
        arriving = whole.iloc[traps.argsort(kind="stable")]
        source = TableDataModule(arriving[:300], "species", modalities, id="id", group="trap", test=0)
        estimators = [DeepEnsemble(), DeepEnsemble(), NearestReference()]
        both = runs(fitted(source, seed, estimator=estimators, **terms), arriving[300:], 96, 40)
        figures = (run.rename(columns={"measured barcode": "sequenced"})[[*FIGURES, "sequenced"]] for run in both)
        found.append(dict(zip(("in use", "left alone"), (run.mean().to_dict() for run in figures), strict=True)))
    show(f"Real beetles with stand-in barcodes, {guarantee}", found)


def thyroid(seeds, guarantee="cascade"):
    """No drift: half the records, at random, come later. `tests` is what the routes ask for."""
    source, found = data.thyroid(), []
    for seed in seeds:
        records = pd.read_csv(source.path).sample(frac=1, random_state=seed)
        first = TableDataModule(records[:3600], source.label, source.modalities, id=source.id, test=0)
        both = runs(fitted(first, seed, guarantee=guarantee), records[3600:], 200, 0)
        found.append(
            {
                name: run[["wrong", "answered", "labelled"]].mean().to_dict()
                | {"tests, of those left alone": run.tests.mean() / both[1].tests.mean()}
                for name, run in zip(("in use", "left alone"), both, strict=True)
            }
        )
    show(f"Real thyroid records, {guarantee}", found)


def unfamiliar(seeds):
    """With every sensor bought. The nearest training row is what `novelty` goes by."""
    whole, found = gas_table(), []
    for seed in seeds:
        early = whole.query("batch <= 2").sample(frac=1, random_state=seed)
        stranger = sorted(early.gas.unique())[seed % early.gas.nunique()]
        tasks = {
            "drift": (early[400:], early[:400], whole.query("batch > 2").sample(1000, random_state=seed)),
            "a class left out": (
                *(own[own.gas != stranger] for own in (early[400:], early[:400])),
                early[early.gas == stranger],
            ),
        }
        found.append({name: aurocs(seed, *parts) for name, parts in tasks.items()})
    show("AUROC on real gas sensors", found)


def aurocs(seed, known, usual, odd):
    source = TableDataModule(known, "gas", data.gas().modalities, id="id", test=0)
    cascade, cases = fitted(source, seed, guarantee="cascade", order="listed", novelty=0.05), pd.concat([usual, odd])
    beliefs, model = cascade.beliefs(cases), cascade.fitted
    features = model.decider().measure_all(Table(cases)).features
    distances = (index.nearest(own).distances[:, 0] for index, own in zip(model.indexes(), features, strict=True))
    nearest = torch.stack([model.calibrated.novelty.strangeness(*own) for own in enumerate(distances)]).amax(0)
    scores = {"unfamiliar": beliefs.unfamiliar, "nearest row": nearest, "EU": beliefs.epistemic}
    return {name: roc_auc_score(np.arange(len(cases)) >= len(usual), own) for name, own in scores.items()}


def timing(_):
    """Whole commands, the quicker of two turns each."""
    whole = gas_table()
    whole.query("batch <= 2").to_csv("early.csv", index=False)
    later = whole.query("batch == 3").sample(100, random_state=0)
    later.to_csv("later.csv", index=False)
    write_config("gas", TableDataModule("early.csv", "gas", data.gas().modalities, id="id"), audit=0.05)
    times = []
    for turn in range(2):
        fitting = alma("fit", "--config", "gas.yaml", "--trainer.default_root_dir", f"gas{turn}")[0]
        given = "--ckpt_path", f"gas{turn}/alma.ckpt", "--input", "later.csv", "--output"
        alma("predict", *given, f"decisions{turn}.csv")
        times.append([fitting, alma("update", *given, f"new{turn}.ckpt", "--decisions", f"decisions{turn}.csv")[0]])
    fitting, updating = np.min(times, 0)
    table(
        "Real gas sensors, s",
        ["fit", "update", "ratio"],
        [[f"{own:.2f}" for own in (fitting, updating, updating / fitting)]],
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (gas, beetles, thyroid, unfamiliar, timing)}
    parts["gas_uniform"] = partial(gas, times_if_unfamiliar=1)
    parts["gas_as_many"] = partial(gas, times_if_unfamiliar=1, audit=0.065)  # the share that `unfamiliar` leads to
    loops = ("gas", "gas_uniform", "gas_as_many", "beetles", "thyroid")
    parts |= {f"{name}_balanced": partial(parts[name], guarantee="balanced") for name in loops}
    with chdir(data.SCRATCH):
        for part in sys.argv[1:] or parts:
            parts[part](range(SEEDS))
