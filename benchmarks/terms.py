"""Priced errors beside the best fixed panel, and budgets. Real data."""

import sys

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

from alma_lightning import TableDataModule
from benchmarks import data
from benchmarks.common import fit, on_test, spread, table, without_verdict
from benchmarks.panels import out_of_fold, panels, parts

SPLITS = range(20)
ERROR_COSTS = {"heart": (500, 5000), "nhanes": (200, 2000), "thyroid": (500, 5000)}  # a false alarm, a miss
PEERS = (LogisticRegression(max_iter=300), HistGradientBoostingClassifier(max_iter=60, max_leaf_nodes=8))


def source(name, **sizes):
    """Nothing is calibrated, so both sides learn from all but the test rows."""
    sizes = {"calibration": 0, "test": 0.25} | sizes
    if name != "thyroid":
        return getattr(data, name)(**sizes)
    cases = pd.read_csv((three := data.thyroid()).path)
    return TableDataModule(cases.assign(ill=(cases["class"] != 3).astype(int)), "ill", three.modalities, **sizes)


def best_panel(store, prices, costs):
    """The test total of the panel and the model that cost least out of fold."""

    def total(probabilities, labels, panel):
        wrong = (probabilities * costs).argmax(1) != labels
        return prices.total(panel[None]).item() + (costs[labels] * wrong).mean()

    best = (np.inf,)
    for panel in sorted(panels(prices), key=lambda panel: prices.total(panel[None])):
        features, labels = parts(store, panel)["learn"]
        for peer in PEERS if prices.total(panel[None]) < best[0] else ():
            best = min(
                best,
                (total(out_of_fold(peer, features, labels, 3), labels, panel), peer, panel),
                key=lambda own: own[0],
            )
    *_, peer, panel = best
    rows = parts(store, panel)
    return total(peer.fit(*rows["learn"]).predict_proba(rows["test"][0]), rows["test"][1], panel)


def priced(names=ERROR_COSTS):
    rows = []
    for name in names:
        costs, totals = np.array(ERROR_COSTS[name], float), []
        for seed in SPLITS:
            model, store = fit(
                source(name), seed, order="adaptive", guarantee="none", error_costs=dict(enumerate(costs))
            )
            end, labels = on_test(model, store)
            assert end.answered.all()
            ours = (end.cost.numpy() + costs[labels] * ~end.covered.numpy()).mean()
            totals.append([ours, best_panel(store, model.fitted.prices, costs)])
        ours, theirs = np.array(totals).T
        rows.append(
            [
                name,
                spread(ours, 1),
                spread(theirs, 1),
                spread(ours - theirs, 1),
                f"{ours.mean() / theirs.mean() - 1:+.0%}",
            ]
        )
        table("Tests plus errors, a case", ["data", "ALMA", "best fixed panel", "difference", ""], rows[-1:])


if __name__ == "__main__":
    with without_verdict():
        priced(sys.argv[1:] or ERROR_COSTS)
