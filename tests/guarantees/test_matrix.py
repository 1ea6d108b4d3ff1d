"""Guarantee by bundled config by awkward data. Each cell keeps its guarantee.

A config lends its model and its shares of held-out rows. One fit serves a row of guarantees. Calibration groups are
drawn many times from one pool of generated cases, and the rest of that pool are the new cases. The guarantee then holds
exactly, so the only noise left is that of the draws.
"""

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from alma_lightning import Cascade
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.walking import walk
from alma_lightning.predictors.base import CompleteRows
from tests.support import QUICK, ROOT, config, encoded, specimens, succeeds

JOBS = {file.stem: yaml.safe_load(file.read_text()) for file in sorted((ROOT / "configs").glob("*.yaml"))}
TESTED_APART = ("bioscan-species", "bioscan-joint", "demo")
JOBS = {name: job for name, job in JOBS.items() if "data" in job and name not in TESTED_APART}
DRAWS = 150


def awkward(kind, rows, seed):
    table = specimens(rows, seed).assign(tray=np.arange(rows))
    if kind == "groups":  # of one to nine equal rows
        table = table.loc[table.index.repeat(1 + table.tray % 9)][:rows].assign(specimen=table.specimen.to_numpy())
    elif kind == "rare classes":
        table["kind"] = table.kind.mask(table.tray % 150 == 0, "wasp").mask(table.tray % 200 == 1, "moth")
    elif kind == "long tail":  # of 40 classes, which look like the common ones
        rare = table.kind + (np.random.default_rng(seed).zipf(1.3, rows) % 13).astype(str)
        table["kind"] = table.kind.mask(table.tray % 5 == 0, rare)
    elif kind == "ties":
        table = table.round()
    elif seed == 0:  # partly measured, at random
        table.loc[table.tray % 3 == 0, ["gene_a", "gene_b"]] = np.nan
        table.loc[table.tray % 7 == 0, "weight"] = np.nan
    return table


def cohort_of(model, table):
    features = [encoded(encoder, table) for encoder in model.encoders]
    labels = torch.tensor(pd.Index(model.classes).get_indexer(table.kind))
    return Cohort.of(model.predictor, CompleteRows(features, labels, torch.tensor(table.tray.to_numpy())))


def settings_of(name):
    shares = JOBS[name]["data"].get("init_args", {})
    shares = {key: shares[key] for key in ("validation", "calibration") if shares.get(key, 1) < 1}
    settings = (
        {"order": None}
        | JOBS[name].get("model", {})
        | {"estimator": {"class_path": "DeepEnsemble", "init_args": QUICK}}
    )
    settings["alpha"] = max(settings.get("alpha", 0), 0.05)  # these rows are too few to certify less
    return settings, shares


def less_its_alpha(settings, shares):
    return yaml.safe_dump([settings | {"alpha": None}, shares])


DISTINCT = {less_its_alpha(*settings_of(name)): name for name in JOBS}.values()  # others differ only in data or alpha


def fitted(name, kind, rows=700):
    settings, shares = settings_of(name)
    succeeds(
        "fit",
        "--config",
        config(awkward(kind, 1800 if kind == "groups" else rows, 0), settings, group="tray", **shares),
    )
    return Cascade.load_from_checkpoint("out/alma.ckpt")


def keeps_the_promise(model, table, laxity=1, held_to=None):
    """`laxity` calibrates at a multiple of the alpha that is promised. `held_to` is another guarantee to judge by."""
    table = table[table.kind.isin(model.classes)]
    policy, guarantee, alpha = model.calibrated.policy, model.calibrated.guarantee, model.terms.alpha
    tuning = walk(Cohort.of(model.predictor, model.held_out.tuning, tuning=True), policy, guarantee)
    pool = walk(cohort_of(model, table), policy, guarantee)
    judged, allowed = held_to or guarantee, []
    groups, count, misses = pool.groups.unique(), len(model.held_out.calibration.groups.unique()), []
    for _ in range(DRAWS):
        drawn = torch.isin(pool.groups, groups[torch.randperm(len(groups))[:count]])
        end = guarantee.outcome(pool, guarantee.under(alpha=laxity * alpha).calibrate(pool.take(drawn), tuning))
        if judged.terms.guarantee == "balanced":  # a pool that drew too few rows gets the alpha that those certify
            parts = judged.parts(pool.labels)
            weights, stated = pool.weights_within(parts), slice(len(judged.pool_groups) - 1)
            rows = parts.bincount(weights * ~drawn)
            misses.append((parts.bincount(weights * ~drawn * ~end.covered) / rows.clamp_min(1e-9))[stated])
            allowed.append((1 / (parts.bincount(weights * drawn) + 1)).clamp_min(alpha)[stated])
        elif model.terms.guarantee == "classwise":
            weights = pool.weights_in_class * ~drawn
            misses.append(pool.labels.bincount(weights * ~end.covered) / pool.labels.bincount(weights).clamp_min(1e-9))
        else:
            weights = pool.weights * (end.answered if model.terms.guarantee == "answers" else ~drawn)
            misses.append((weights * ~end.covered).sum() / weights.sum().clamp_min(1e-9))
    misses = torch.stack(misses)
    alpha = torch.stack(allowed).mean(0) if allowed else alpha
    if model.terms.guarantee == "answers":
        delta = model.terms.delta
        return (misses > alpha).double().mean() <= delta + 3 * (delta * (1 - delta) / DRAWS) ** 0.5
    return (misses.mean(0) <= alpha + 3 * misses.std(0) / DRAWS**0.5).all()


@pytest.mark.parametrize("kind", ["groups", "rare classes", "long tail", "ties", "partly measured"])
@pytest.mark.parametrize("name", DISTINCT)
@pytest.mark.slow
def test_the_promise_holds(name, kind):
    cascade, table = fitted(name, kind), awkward(kind, 3000, 1)
    for guarantee in ("balanced", "cascade", "classwise", "answers"):
        assert keeps_the_promise(cascade.recalibrate(guarantee=guarantee).fitted, table), guarantee


@pytest.mark.parametrize(
    ("guarantee", "laxity"), [("balanced", 2), ("cascade", 1.25), ("classwise", 2), ("answers", 2), ("stage", 1)]
)
@pytest.mark.slow
def test_the_check_notices_a_promise_that_is_broken(guarantee, laxity):
    model = fitted("wine", "partly measured").recalibrate(guarantee=guarantee, alpha=0.1).fitted
    assert not keeps_the_promise(model, awkward("partly measured", 3000, 1), laxity)


@pytest.mark.parametrize("kind", ["long tail", "rare classes"])
@pytest.mark.slow
def test_cascade_does_not_keep_what_balanced_promises(kind):
    cascade, table = fitted("wine-adaptive", kind, rows=2400), awkward(kind, 6000, 1)
    balanced = cascade.recalibrate(guarantee="balanced", min_probability="auto").fitted.calibrated.guarantee
    assert len(balanced.stated_parts()) > 3 and keeps_the_promise(cascade.fitted, table)
    average = cascade.recalibrate(guarantee="cascade", min_probability=0).fitted
    assert not keeps_the_promise(average, table, held_to=balanced)
