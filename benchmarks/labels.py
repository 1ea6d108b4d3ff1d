"""Labels needed to reach the bill that random labelling reaches, beside scikit-activeml. Real data, 20 splits."""

import os
import sys
from unittest.mock import patch

import numpy as np
import torch
from skactiveml.base import SkactivemlClassifier
from skactiveml.pool import Badge, UncertaintySampling

from alma_lightning import ALMAController
from alma_lightning.acquisition.calibration import certify
from alma_lightning.acquisition.policy import Policy, outcome
from alma_lightning.acquisition.queries import STRATEGIES
from alma_lightning.cases import Split
from benchmarks import data
from benchmarks.common import fit, spread, table

SPLITS = int(os.environ.get("SPLITS", 20))


def first_views(**settings):
    """mfeat's three cheapest views, which settle nearly every case."""
    source = data.mfeat(**settings)
    source.modalities = source.modalities[:3]
    return source


# The data, the labels to start from, a round's labels, the rounds, and random labelling's labels.
SETUPS = {"mfeat": (first_views, 50, 50, 5, 400), "barcodes": (data.barcodes, 200, 135, 4, 1400)}


class Watched(ALMAController):
    """Notes each round's bill on the test rows, abstentions included. The rounds never see it."""

    def _assess(self):
        stages, terms = self._model._stages, self._model._terms
        calibration, test = (stages.sample(self._encoded.evidence(split)) for split in (Split.CALIBRATION, Split.TEST))
        policy = certify(Policy.plain("cascade", stages.costs, len(stages.classes)), terms, calibration, calibration)
        end = outcome(test.routes(policy), policy.thresholds, stages.costs)
        bill = (end.cost + terms.price_of_abstaining(stages.costs) * ~end.answered).mean() / stages.costs.sum()
        self.bills = [*getattr(self, "bills", []), bill.item()]
        return super()._assess()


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
        return torch.tensor(strategy.query(features, np.full(pool.size, np.nan), model, fit_clf=False, batch_size=count))

    return query


def curves(source, query, **settings):
    bills, coverage = [], []
    for seed in range(SPLITS):
        with patch.dict(STRATEGIES, diverse=query):
            controller = Watched(label_cost=0, **settings)
            coverage.append(fit(source, seed, controller)[0].metrics["test"]["coverage"])
        bills.append(controller.bills)
    return np.array(bills), coverage


def needed(bills, target, labels):
    """Where the mean curve crosses the target, with a bootstrap standard error over the splits."""

    def crossing(splits):
        return np.interp(-target[splits].mean(), -np.minimum.accumulate(bills[splits].mean(0)), labels, right=np.inf)

    draws = [crossing(splits) for splits in np.random.default_rng(0).integers(SPLITS, size=(500, SPLITS))]
    found, error = crossing(np.arange(SPLITS)), np.diff(np.quantile(np.minimum(draws, 2 * labels[-1]), [0.16, 0.84]))[0] / 2
    return f"{found:.0f} ± {error:.0f}" if np.isfinite(found) else f"over {labels[-1]}"


def strategies(name):
    make, start, step, rounds, reference = SETUPS[name]
    target = curves(make(initial_labels=reference), STRATEGIES["random"])[0][:, 0]
    source, labels, rows = make(initial_labels=start), start + step * np.arange(rounds + 1), []
    contenders = {query: (STRATEGIES[query], False) for query in STRATEGIES} | {
        "diverse, warm start": (STRATEGIES["diverse"], True),
        "scikit-activeml margin": (peer(UncertaintySampling("margin_sampling", random_state=0)), False),
        "scikit-activeml BADGE": (peer(Badge(random_state=0)), False),
    }
    for query, (function, warm) in contenders.items():
        bills, coverage = curves(source, function, rounds=rounds, labels_per_round=step, warm_start=warm)
        rows.append([query, needed(bills, target, labels), spread(bills[:, 2]), spread(bills[:, -1]), spread(coverage)])
        print(*rows[-1], file=sys.stderr)
    header = ["query", "labels needed", f"bill at {labels[2]}", f"bill at {labels[-1]}", "coverage at the end"]
    table(f"{name}: {reference} random labels reach a bill of {spread(target)} ({SPLITS} splits, real data)", header, rows)


def routing():
    """The total bill: labels at the price of one whole case each, and the future cases."""
    source, rows = first_views(initial_labels=50), []
    rules = {"no rounds": {"rounds": 0}, "paper": {"routing": "paper"}, "all 8 rounds": {"label_cost": 0}, "payoff": {}}
    for rule, settings in rules.items():
        line = [rule]
        for future in (1000, 10_000):
            if rule == "payoff" or future == 1000:  # the others do not look at the future
                runs = [Watched(**{"rounds": 8, "future_cases": future} | settings) for _ in range(SPLITS)]
                for seed, controller in enumerate(runs):
                    fit(source, seed, controller, economise=False)
            bought = np.array([50 * (len(run.bills) - 1) for run in runs])
            line += [f"{bought.mean():.0f}", spread(bought + future * np.array([run.bills[-1] for run in runs]), 0)]
        rows.append(line)
    header = ["routing", "labels bought", "total, 1,000 cases", "labels bought", "total, 10,000 cases"]
    table(f"mfeat from 50 labels, in prices of a whole case ({SPLITS} splits, real data)", header, rows)


if __name__ == "__main__":
    for name in sys.argv[1:] or [*SETUPS, "routing"]:
        routing() if name == "routing" else strategies(name)
