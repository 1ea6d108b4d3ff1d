"""`order: adaptive` with its defaults. Real data, 20 splits.

The defaults were tuned on thyroid, mfeat, Wine and spam, with seeds from 100. Heart and NHANES had no part in that.
"""

import sys
import time
from collections import defaultdict

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from alma_lightning.cases import Split
from alma_lightning.conformal.scores import aps, threshold
from benchmarks import data
from benchmarks.common import fit, measured, on_test, routes_of, spread, table, without_verdict
from benchmarks.panels import out_of_fold, panels, parts

SPLITS = 20
TERMS = {
    "thyroid": [("cascade", 0.05), ("cascade", 0.015), ("classwise", 0.05)],
    "mfeat": [("cascade", 0.05), ("classwise", 0.05), ("answers", 0.05)],
    "wine": [("cascade", 0.05)],
}


def adaptive(name, seed, **terms):
    with without_verdict():
        return fit(getattr(data, name)(), seed, order="adaptive", **terms)


def bills(name):
    figures, classes, winners = defaultdict(list), defaultdict(list), defaultdict(list)
    for seed in range(SPLITS):
        model, store = adaptive(name, seed)
        for guarantee, alpha in TERMS[name]:
            changes = {"guarantee": guarantee, "alpha": alpha} if (guarantee, alpha) != TERMS[name][0] else {}
            (end, labels), key = on_test(model, store, **changes), f"`{guarantee}`, {alpha}"
            shares = end.covered, end.answered, end.sets.sum(1), end.cost / model.fitted.prices.full
            figures[key].append([own.double().mean().item() for own in shares])
            classes[key].append((labels.bincount(end.covered.double()) / labels.bincount()).numpy())
            winners[key].append(model.fitted.calibrated.policy.describe_choice()[0])
    rows = []
    for key, own in figures.items():
        covered, answered, size, bill = np.array(own).T
        won = ", ".join(f"{kind} {winners[key].count(kind)}" for kind in sorted(set(winners[key])))
        worst = f"{np.mean(classes[key], 0).min():.3f}"
        rows.append([name, key, spread(covered), worst, spread(answered), f"{size.mean():.2f}", spread(bill), won])
    table(name, ["data", "terms", "coverage", "worst class", "answered", "set size", "bill", "winners"], rows)


def accuracy_at(model, store, bills):
    """In percent, at these mean costs. The threshold is swept, and every case gets its likeliest class."""
    guarantee, points = model.fitted.calibrated.guarantee, []
    calibration, test = (routes_of(model.fitted, store.complete_rows(part)) for part in (Split.CALIBRATION, Split.TEST))
    for alpha in np.arange(0.2, 0.02, -0.0025):
        end = guarantee.outcome(test, guarantee.under(alpha=alpha).calibrate(calibration, None))
        right = test.beliefs_at(end).likeliest == test.labels
        points.append([end.cost.mean().item(), right.double().mean().item()])
    costs, accuracies = np.array(points).T
    return 100 * np.interp(bills, costs, accuracies, left=np.nan)


def best_linear_panel(store, model):
    """The test costs of logistic regression on the panel that is cheapest out of fold, calibrated at the same alpha."""
    alpha, abstaining = model.terms.alpha, 2 * model.prices.full

    def sets(calibration, labels, probabilities):
        return aps(probabilities) <= threshold(aps(calibration)[range(len(labels)), labels], alpha)

    def bill(panel):
        learn, labels = parts(store, panel)["learn"]
        beliefs = torch.tensor(out_of_fold(LogisticRegression(max_iter=300), learn, labels))
        return (
            model.prices.total(panel[None]) + abstaining * (sets(beliefs, labels, beliefs).sum(1) > 1).double().mean()
        )

    panel = min(panels(model.prices), key=bill)
    rows = parts(store, panel)
    linear = LogisticRegression(max_iter=300).fit(*rows["learn"])
    calibration, test = (torch.tensor(linear.predict_proba(rows[part][0])) for part in ("calibration", "test"))
    own = sets(calibration, rows["calibration"][1], test)
    return own[range(len(own)), rows["test"][1]], own.sum(1) == 1, model.prices.total(panel[None]).expand(len(own))


def unseen():
    rows = []
    for name, alpha in (("heart", 0.15), ("nhanes", 0.1)):
        figures = defaultdict(list)
        for seed in range(SPLITS):
            model, store = adaptive(name, seed, alpha=alpha)
            end, full = on_test(model, store)[0], model.fitted.prices.full
            ends = {
                "ALMA": (end.covered, end.answered, end.cost),
                "linear panel": best_linear_panel(store, model.fitted),
            }
            for method, (covered, answered, cost) in ends.items():
                shares = covered, answered, cost / full, cost / full + 2 * ~answered
                figures[method].append([own.double().mean().item() for own in shares])
        rows += [[name, alpha, method, *map(spread, np.array(own).T)] for method, own in figures.items()]
        rows.append([name, alpha, "ALMA less the panel", *map(spread, np.subtract(*figures.values()).T)])
    table("Unseen data", ["data", "alpha", "method", "coverage", "answered", "bill", "with abstentions at 2"], rows)


def effort():
    seconds = defaultdict(list)
    for seed in range(3):
        for order in ("listed", "adaptive"):
            start = time.perf_counter()
            fit(data.thyroid(), seed, order=order)
            seconds[order].append(time.perf_counter() - start)
    listed, ours = map(np.mean, seconds.values())
    print(f"thyroid: {ours:.1f} s adaptive, {listed:.1f} s listed, {ours / listed:.1f} times.")
    seconds, peak, _ = measured(
        "-c", "from benchmarks import data, common; common.fit(data.spam(), 0, order='adaptive')"
    )
    print(f"spam: {seconds:.0f} s and {peak:.2f} GiB.")


if __name__ == "__main__":
    for part in sys.argv[1:] or [*TERMS, "unseen", "effort"]:
        bills(part) if part in TERMS else globals()[part]()
