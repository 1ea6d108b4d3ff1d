"""Guarantee by bundled config by awkward data. Each cell keeps its promise, or ends in one clear line.

A config lends its model and its shares of held-out rows. The cases are generated, so that thousands of new ones can
show what a fit really covers. One fit serves a row of guarantees, each over many draws of the calibration groups.
"""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from alma_lightning import Cascade, InputError
from alma_lightning.policy.backtest import outcome
from alma_lightning.policy.calibration import certify
from alma_lightning.predictors.base import CompleteRows
from tests.support import QUICK, ROOT, alma, config, specimens

JOBS = {file.stem: yaml.safe_load(file.read_text()) for file in sorted((ROOT / "configs").glob("*.yaml"))}
JOBS = {name: job for name, job in JOBS.items() if "data" in job and name != "bioscan-species"}  # its tests are apart
DRAWS = 40


def awkward(kind, rows, seed):
    table = specimens(rows, seed).assign(tray=np.arange(rows))
    if kind == "groups":  # of one to nine equal rows
        table = table.loc[table.index.repeat(1 + table.tray % 9)][:rows].assign(specimen=table.specimen.to_numpy())
    elif kind == "rare classes":
        table["kind"] = table.kind.mask(table.tray % 150 == 0, "wasp").mask(table.tray % 200 == 1, "moth")
    elif kind == "ties":
        table = table.round()
    elif seed == 0:  # partly measured, at random
        table.loc[table.tray % 3 == 0, ["gene_a", "gene_b"]] = np.nan
        table.loc[table.tray % 7 == 0, "weight"] = np.nan
    return table


def encoded(model, table):
    features = [encoder(table[encoder.modality.columns]) for encoder in model.encoders]
    labels = torch.tensor(pd.Index(model.classes).get_indexer(table.kind))
    return model.backtest(CompleteRows(features, labels, torch.tensor(table.tray.to_numpy())))


@pytest.mark.parametrize("kind", ["groups", "rare classes", "ties", "partly measured"])
@pytest.mark.parametrize("name", JOBS)
def test_the_promise_holds_or_is_refused(name, kind):
    shares = JOBS[name]["data"].get("init_args", {})
    shares = {key: shares[key] for key in ("validation", "calibration") if shares.get(key, 1) < 1}
    settings = JOBS[name].get("model", {}) | {"estimator": {"class_path": "DeepEnsemble", "init_args": QUICK}}
    job = config(awkward(kind, 700, 0), settings, group="tray", **shares)
    assert alma("fit", "--config", job).error is None
    cascade = Cascade.load_from_checkpoint("out/alma.ckpt")
    model, groups = cascade.fitted, len(cascade.fitted.held_out.calibration.groups.unique())
    others, new = (encoded(model, awkward(kind, 3000, seed)).remembering() for seed in (1, 2))
    for guarantee in ("cascade", "classwise", "answers"):
        try:
            cascade.recalibrate(guarantee=guarantee)
        except InputError as error:
            assert "\n" not in str(error) and f"and has {groups}" in str(error)
            continue
        policy, alpha, misses = model.calibrated.policy, model.terms.alpha, []
        routes, tuning, pool = new.routes(policy), model.backtest(model.held_out.tuning), others.groups.unique()
        for _ in range(DRAWS):
            drawn = torch.isin(others.groups, pool[torch.randperm(len(pool))[:groups]]).nonzero()[:, 0]
            end = outcome(routes, certify(policy, model.terms, tuning, others.take(drawn)))
            if guarantee == "classwise":
                weights = routes.weights_in_class
                misses.append(routes.labels.bincount(weights * ~end.covered) / routes.labels.bincount(weights))
            else:
                weights = routes.weights * (end.answered | (guarantee == "cascade"))
                misses.append((weights * ~end.covered).sum() / weights.sum().clamp_min(1e-9))
        # The new cases and the pool of calibration groups are samples too.
        noise = 3 * (2 * alpha * (1 - alpha) / len(pool) * (3 if guarantee == "classwise" else 1)) ** 0.5
        misses = torch.stack(misses)
        if guarantee == "answers":
            assert (misses > alpha + noise).double().mean() <= 2 * model.terms.delta
        else:
            assert (misses.mean(0) <= alpha + noise + 2 * misses.std(0) / DRAWS**0.5).all(), guarantee
