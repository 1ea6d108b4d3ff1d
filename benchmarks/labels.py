"""Labels needed to reach the cost that random labelling reaches, beside scikit-activeml. Real data."""

import sys
from functools import partial
from unittest.mock import patch

import numpy as np
import torch
from skactiveml.base import SkactivemlClassifier
from skactiveml.pool import Badge, UncertaintySampling

from alma_lightning import ALMAController
from alma_lightning.cases import Split
from alma_lightning.labelling.queries import STRATEGIES
from alma_lightning.labelling.routing import payoff
from alma_lightning.policy.cohort import Cohort
from alma_lightning.policy.walking import walk
from benchmarks import data
from benchmarks.common import fit, spread, table, without_verdict

SPLITS, ADAPTIVE_SPLITS = 10, 8
FUTURES = (300, 1000, 10_000)


def first_views(**settings):
    """mfeat's three cheapest views, which settle nearly every case."""
    source = data.mfeat(**settings)
    source.modalities = source.modalities[:3]
    return source


# The data, the labels to start from, a round's labels, the rounds, and random labelling's labels.
SETUPS = {"mfeat": (first_views, 50, 50, 5, 400), "barcodes": (data.barcodes, 200, 135, 4, 1400)}

ADAPTIVE_SETUPS = {
    "mfeat": SETUPS["mfeat"],
    "barcodes": (partial(data.barcodes, place=True), *SETUPS["barcodes"][1:]),
    "fashion": (data.fashion, 100, 60, 4, 340),
}


class Watched(ALMAController):
    """Notes each round's cost on the test rows, abstentions included. The rounds never see it."""

    def _assess(self, job):
        model, prices = job.model, job.model.prices
        policy, guarantee = job.choose_plan()
        held_out = (job.store.complete_rows(part) for part in (Split.CALIBRATION, Split.TEST))
        calibration, test = (walk(Cohort.of(model.predictor, rows), policy, guarantee) for rows in held_out)
        end = guarantee.outcome(test, guarantee.calibrate(calibration, None))
        bill = (end.cost + guarantee.price_of_abstaining(prices.full) * ~end.answered).mean() / prices.full
        self.bills = [*getattr(self, "bills", []), bill.item()]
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


def fit_all(source, query, order="listed", **settings):
    runs = [Watched(label_cost=0, **settings) for _ in range(SPLITS if order == "listed" else ADAPTIVE_SPLITS)]
    with patch.dict(STRATEGIES, diverse=query):
        for seed, run in enumerate(runs):
            with without_verdict():
                fit(source, seed, run, order=order, economise=order == "adaptive")
    return runs


def crossings(bills, target, labels):
    """Where the mean curve crosses the target: over all splits, and then over 500 resamples of them."""
    resamples = np.random.default_rng(0).integers(len(target), size=(500, len(target)))
    curves = [(np.minimum.accumulate(bills[own].mean(0)), target[own].mean()) for own in [slice(None), *resamples]]
    return np.array([np.interp(-level, -curve, labels, right=2 * labels[-1]) for curve, level in curves])


def with_error(figures):
    return f"{figures[0]:.0f} ± {np.diff(np.quantile(figures[1:], [0.16, 0.84]))[0] / 2:.0f}"


def needed(bills, target, labels):
    found = crossings(bills, target, labels)
    return with_error(found) if found[0] <= labels[-1] else f"over {labels[-1]}"


def strategies(name):
    make, start, step, rounds, reference = SETUPS[name]
    target = np.array([run.bills[0] for run in fit_all(make(initial_labels=reference), None)])
    source, labels, rows = make(initial_labels=start), start + step * np.arange(rounds + 1), []
    contenders = {query: (STRATEGIES[query], False) for query in STRATEGIES} | {
        "diverse, warm start": (STRATEGIES["diverse"], True),
        "scikit-activeml margin": (peer(UncertaintySampling("margin_sampling", random_state=0)), False),
        "scikit-activeml BADGE": (peer(Badge(random_state=0)), False),
    }
    for query, (function, warm) in contenders.items():
        runs = fit_all(source, function, rounds=rounds, labels_per_round=step, warm_start=warm)
        bills, coverage = (
            np.array([run.bills for run in runs]),
            [run.job.module.metrics["test"]["coverage"] for run in runs],
        )
        if (name, query) == ("mfeat", "diverse"):
            routing(source, runs)
        rows.append([query, needed(bills, target, labels), spread(bills[:, 2]), spread(bills[:, -1]), spread(coverage)])
        print(*rows[-1], file=sys.stderr)
    header = ["query", "labels needed", f"bill at {labels[2]}", f"bill at {labels[-1]}", "coverage at the end"]
    table(
        f"{name}: {reference} random labels reach a cost of {spread(target)} ({SPLITS} splits, real data)", header, rows
    )


def adaptive(name):
    """The default strategy beside the peers, on the plan that the adaptive order chooses in each round."""
    make, start, step, rounds, reference = ADAPTIVE_SETUPS[name]
    target = np.array([run.bills[0] for run in fit_all(make(initial_labels=reference), None, "adaptive")])
    source, labels, rows = make(initial_labels=start), start + step * np.arange(rounds + 1), []
    contenders = {
        "diverse": STRATEGIES["diverse"],
        "scikit-activeml margin": peer(UncertaintySampling("margin_sampling", random_state=0)),
        "scikit-activeml BADGE": peer(Badge(random_state=0)),
    }
    curves = {}
    for query, function in contenders.items():
        runs = fit_all(source, function, "adaptive", rounds=rounds, labels_per_round=step)
        curves[query] = bills = np.array([run.bills for run in runs])
        more_labels = crossings(bills, target, labels) - crossings(curves["diverse"], target, labels)
        dearer = (bills - curves["diverse"])[:, 1:].mean(1)
        rows.append([query, needed(bills, target, labels), with_error(more_labels), spread(dearer)])
        print(*rows[-1], bills.mean(0), target.mean(), file=sys.stderr)
    title = f"{name}: {reference} random labels reach a cost of {spread(target)} ({len(target)} splits, real data)"
    table(title, ["query", "labels needed", "less those of diverse", "mean cost of the rounds, less its"], rows)


def routing(source, runs):
    """The total cost: labels, each at the price of one whole case, and the future cases.

    `payoff` only chooses where to stop, so it is read off runs that went on to the end.
    """

    def payoff_stop(run, future):
        price = run.job.model.prices.full
        rounds = [each | {"spent": price * each["labels"]} for each in run.job.module.metrics["rounds"]]
        return next(
            (last for last in range(len(rounds)) if not any(payoff(rounds[: last + 1], future))), len(rounds) - 1
        )

    paper = fit_all(source, STRATEGIES["neighbours"], rounds=5, routing="paper")
    rules = {
        "no rounds": (runs, lambda run, future: 0),
        "paper": (paper, lambda run, future: len(run.bills) - 1),
        "always five rounds": (runs, lambda run, future: 5),
        "payoff": (runs, payoff_stop),
    }
    rows = []
    for rule, (own, stop) in rules.items():
        rows.append([rule])
        for future in FUTURES:
            ends = [(run, stop(run, future)) for run in own]
            total = spread([50 * last + future * run.bills[last] for run, last in ends], 0)
            rows[-1].append(f"{total} ({50 * np.mean([last for _, last in ends]):.0f})")
    title = f"mfeat from 50 labels: total cost in whole cases, and labels bought ({SPLITS} splits, real data)"
    table(title, ["routing", *(f"{future:,} future cases" for future in FUTURES)], rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or [*SETUPS, *(f"adaptive:{name}" for name in ADAPTIVE_SETUPS)]:
        adaptive(part.removeprefix("adaptive:")) if ":" in part else strategies(part)
