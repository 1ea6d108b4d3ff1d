"""Models in use, with audits and updates, beside the same models left alone. The loop was tuned on seeds from 100."""

import copy

import numpy as np
import pandas as pd

from alma_lightning import DeepEnsemble, NearestReference, TableDataModule
from alma_lightning.files.table import Table
from alma_lightning.study.replaying import replay
from benchmarks import data, trays
from benchmarks.common import by_run, fitted

TITLES = {
    "wrong": "wrong",
    "answered": "answered",
    "labelled": "labelled by a person",
    "cost": "tests and labels, a case",
}


def runs(source, seed, history, every, label_price, **settings):
    cascade, history = fitted(source, seed, audit=0.05, **settings)[0], Table(history.reset_index(drop=True))
    alone = replay(copy.deepcopy(cascade.fitted), None, history, every, label_price)
    return {"in use": replay(cascade.fitted, cascade.record.split, history, every, label_price), "left alone": alone}


def figures(run, **more):
    return {title: run[column].mean() for column, title in TITLES.items()} | more


def ageing_sensors(seeds):
    found, later = [], pd.read_csv(data.folder() / "gas" / "gas.csv.gz").query("batch > 2")
    for seed in seeds:
        history = later.sample(frac=1, random_state=seed).sort_values("batch", kind="stable")
        found.append({})
        for name, run in runs(data.gas(test=0), seed, history, 100, 8).items():
            worst = {f"worst {by}": run.wrong.groupby(history[by].to_numpy()).mean().max() for by in ("batch", "gas")}
            found[-1][name] = figures(run, **worst)
    return by_run("model", found)


def growing_catch(seeds):
    """The barcodes are stand-ins. Traps arrive in random order, and the first 300 beetles have labels."""
    whole, (site, photo, barcode), found = trays.beetles(), trays.MODALITIES, []
    modalities = [site | {"given": True}, photo, barcode | {"settles": True}]
    for seed in seeds:
        traps = np.random.default_rng(seed).permutation(whole.trap.nunique())[whole.trap.factorize()[0]]
        arriving = whole.iloc[traps.argsort(kind="stable")]
        found.append({})
        for title, settings in {
            "": {},
            ", `cascade` and `alpha_new: null`": {"guarantee": "cascade", "alpha_new": None},
        }.items():
            source = TableDataModule(arriving[:300], "species", modalities, id="id", group="trap", test=0)
            estimators = [DeepEnsemble(), DeepEnsemble(), NearestReference()]
            for name, run in runs(source, seed, arriving[300:], 96, 40, estimator=estimators, **settings).items():
                found[-1][name + title] = figures(run, sequenced=run["measured barcode"].mean())
    return by_run("model", found)
