"""Labels needed to reach the cost that random labelling reaches, beside scikit-activeml. Real data."""

from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from skactiveml.base import SkactivemlClassifier
from skactiveml.pool import Badge, UncertaintySampling

from alma_lightning import ALMAController
from alma_lightning.cases import Split
from alma_lightning.labelling.queries import STRATEGIES
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.walking import walk
from benchmarks import data
from benchmarks.common import fit, spread, without_verdict


def first_views(**settings):
    """mfeat's three cheapest views, which settle nearly every case."""
    source = data.mfeat(**settings)
    source.modalities = source.modalities[:3]
    return source


# The data, the labels to start from, a round's labels, the rounds, and random labelling's labels.
SETUPS = {"barcodes": (partial(data.barcodes, place=True), 200, 135, 4, 1400), "mfeat": (first_views, 50, 50, 5, 400)}


class Watched(ALMAController):
    """Notes each round's cost on the test rows, abstentions included. The rounds never see it."""

    def _assess(self, job):
        model, prices = job.model, job.model.prices
        policy, guarantee = job.choose_plan()
        held_out = (job.store.complete_rows(part) for part in (Split.CALIBRATION, Split.TEST))
        calibration, test = (walk(Cohort.of(model.predictor, rows), policy, guarantee) for rows in held_out)
        end = guarantee.outcome(test, guarantee.calibrate(calibration, None))
        cost = (end.cost + guarantee.price_of_abstaining(prices.full) * ~end.answered).mean() / prices.full
        self.costs = [*getattr(self, "costs", []), cost.item()]
        return super()._assess(job)


class Fitted(SkactivemlClassifier):
    """The stage's own ensemble, so that only the choice of cases differs."""

    believe = None

    def fit(self, X, y, sample_weight=None):
        return self

    def predict_proba(self, X):
        return self.believe(torch.tensor(X).float()).probabilities.numpy()


def peer(strategy):
    def query(pool, count):
        model, features = Fitted(), pool.features(torch.arange(pool.size)).numpy()
        model.believe = pool.believe
        return torch.tensor(
            strategy.query(features, np.full(pool.size, np.nan), model, fit_clf=False, batch_size=count)
        )

    return query


def costs_of(source, query, seeds, **settings):
    """(seeds, rounds)"""
    runs = [Watched(label_cost=0, **settings) for _ in seeds]
    with patch.dict(STRATEGIES, diverse=query), without_verdict():
        for seed, run in zip(seeds, runs, strict=True):
            fit(source, seed, run, order="adaptive")
    return np.array([run.costs for run in runs])


def crossings(costs, target, counts):
    """Where the mean curve crosses the target: over all splits, and then over 500 resamples of them."""
    resamples = np.random.default_rng(0).integers(len(target), size=(500, len(target)))
    curves = [
        (np.minimum.accumulate(costs[splits].mean(0)), target[splits].mean()) for splits in [slice(None), *resamples]
    ]
    return np.array([np.interp(-level, -curve, counts, right=2 * counts[-1]) for curve, level in curves])


def with_error(figures):
    return f"{figures[0]:.0f} ± {np.diff(np.quantile(figures[1:], [0.16, 0.84]))[0] / 2:.0f}"


def needed(costs, target, counts):
    found = crossings(costs, target, counts)
    return with_error(found) if found[0] <= counts[-1] else f"over {counts[-1]}"


def labels(seeds):
    contenders = {
        "`diverse`, the default": STRATEGIES["diverse"],
        "scikit-activeml, margin": peer(UncertaintySampling("margin_sampling", random_state=0)),
        "scikit-activeml, BADGE": peer(Badge(random_state=0)),
    }
    rows = []
    for name, (make, start, step, rounds, reference) in SETUPS.items():
        target = costs_of(make(initial_labels=reference), None, seeds)[:, 0]
        rows.append(
            {
                "data": name,
                "query": "random",
                "labels needed": f"{reference:,}",
                "cost with referrals at 2, at the end": spread(target),
            }
        )
        for query, function in contenders.items():
            costs = costs_of(make(initial_labels=start), function, seeds, rounds=rounds, labels_per_round=step)
            found = needed(costs, target, start + step * np.arange(rounds + 1))
            rows.append(dict(zip(rows[0], [name, query, found, spread(costs[:, -1])], strict=True)))
    return rows
