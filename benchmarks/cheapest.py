"""ALMA's plans beside a lab's reflex rule and a forward-selected cascade, on the same splits.

The search was tuned on seeds from 100. The biopsies and NHANES had no part in that.
"""

import sys
from functools import partial

import numpy as np
import torch

from alma_lightning.cases import Split
from alma_lightning.policy import Prices
from benchmarks import data
from benchmarks.common import fit_as_given, on_test, spread, table, without_verdict
from benchmarks.peers import forward_cascade, reflex_rule

SPLITS = 10
# Each one's source, and the alphas of the sick and of the well.
CLINICS = {
    "appendicitis": (data.imaged_children, {"appendicitis": 0.05, "no appendicitis": 0.2}),
    "liver": (partial(data.liver, calibration="auto"), {"sick": 0.1, "well": 0.05}),
    "diabetes": (data.diabetes, {"diabetes": 0.05, "no": 0.01}),
    "cancer": (data.cancer, {"malignant": 0.03, "benign": 0.05}),
    "nhanes": (partial(data.nhanes, complete=True), {"1": 0.1, "0": 0.2}),
}
# Prices of an error at which the plans buy about as many features as published figures do.
SINGLE_FEATURES = {"spam": (data.spam, (70, 2500)), "digits": (data.digits, (18, 800))}


def fitted(source, seed, **terms):
    with without_verdict():
        return fit_as_given(source, seed, **terms)


def rows_of(store):
    """Those that ALMA has used, and its test rows."""
    is_test = store.cases.split == Split.TEST
    return (~is_test & (store.labels >= 0)).nonzero()[:, 0].numpy(), store.held_out(Split.TEST).numpy()


def clinic_terms(name):
    source, alphas = CLINICS[name]
    source = source(test=0.25)
    return source, {"alpha": alphas, "min_probability": 0, "abstention_cost": 2 * Prices(source.modalities).full}


def figures(costs, referred, missed, sick):
    return [costs.mean(), referred.mean(), (costs + 2 * referred).mean(), missed[sick].mean(), missed[~sick].mean()]


def of_alma(name, cascade, store):
    end, labels = on_test(cascade, store)
    sick = labels.numpy() == cascade.fitted.classes.index(next(iter(CLINICS[name][1])))
    return figures(end.cost.numpy() / cascade.fitted.prices.full, ~end.answered.numpy(), ~end.covered.numpy(), sick)


def of_the_reflex_rule(name, store):
    (known, new), cases, alphas = rows_of(store), store.cases, CLINICS[name][1]
    sick, full = store.labels.numpy() == cases.classes.index(next(iter(alphas))), Prices(cases.modalities).full
    frame, lowered = cases.table.infer_objects(), [5 / 6 * alpha for alpha in alphas.values()]
    calls, costs = reflex_rule(frame.iloc[known], sick[known], frame.iloc[new], cases.modalities, lowered, 2 * full)
    return figures(costs / full, calls < 0, (calls >= 0) & (calls != sick[new]), sick[new])


def clinic(name, seeds):
    found = []
    for seed in seeds:
        source, terms = clinic_terms(name)
        cascade, store = fitted(source, seed, **terms)
        found.append([of_alma(name, cascade, store), of_the_reflex_rule(name, store)])
    ours, theirs = np.transpose(found, (1, 2, 0))
    rows = [
        [name, plan, *map(spread, own)] for plan, own in (("ALMA", ours), ("reflex", theirs), ("less", ours - theirs))
    ]
    table(f"Real, {len(seeds)} splits", ["data", "plan", "tests", "referred", "both", "missed", "false alarms"], rows)


def priced(classes, price):
    return {"guarantee": "none", "error_costs": dict.fromkeys(classes, price)}


def forward_curve(store):
    (known, new), labels = rows_of(store), store.labels.numpy()
    features = store.cases.table[[modality.columns[0] for modality in store.cases.modalities]].to_numpy(float)
    return forward_cascade(features[known], labels[known], features[new], labels[new])


def single_features(name, seeds):
    (make, prices), found = SINGLE_FEATURES[name], []
    for seed in seeds:
        classes = make().read_cases().classes
        cascade, store = fitted(make(), seed, **priced(classes, prices[0]))
        ends, peer = (
            [on_test(cascade, store)[0], on_test(cascade, store, **priced(classes, prices[1]))[0]],
            forward_curve(store),
        )
        costs, right = [end.cost.mean().item() for end in ends], np.array([end.covered.double().mean() for end in ends])
        found.append([costs, 100 * right, 100 * peer(costs), 100 * (right - peer(costs))])
    rows = [
        [name, price, *(spread(part, 1) for part in own)]
        for price, own in zip(prices, np.transpose(found, (2, 1, 0)), strict=True)
    ]
    table(f"Real, {len(seeds)} splits", ["data", "an error costs", "features", "ALMA", "forward", "difference"], rows)


def cube(seeds):
    found = []
    for seed in (seeds := seeds[:5]):
        end = on_test(*fitted(data.cube(seed), seed, **priced(map(str, range(8)), 100)))[0]
        found.append([end.cost.mean(), 100 * end.covered.double().mean()])
    table(
        f"Generated CUBE-NM, {len(seeds)} tables", ["cost", "right"], [[spread(own, 1) for own in np.transpose(found)]]
    )


def few_labels(seeds):
    """mfeat with 300 labels. The other 1,700 rows test."""
    rows = []
    for way in ("cross", 0.2):
        terms = {"guarantee": "cascade", "min_probability": 0}
        ends = [
            on_test(
                *fitted(data.mfeat(calibration=way if way == "cross" else 60, validation=0, test=1700), seed, **terms)
            )[0]
            for seed in seeds
        ]
        found = [[end.covered.double().mean(), end.answered.double().mean(), end.cost.mean() / 649] for end in ends]
        rows.append([way, *map(spread, np.transpose(found))])
    table(f"Real, {len(seeds)} splits", ["calibration", "coverage", "answered", "cost"], rows)


def budgets(seeds):
    rows = []
    for name, budget in (("spam", 5), ("thyroid", 15), ("wine", 4)):
        fits = (fitted(getattr(data, name)(), seed, mean_cost=budget)[0] for seed in seeds)
        spent, alphas, missed = np.transpose(
            [
                [fit.results.test.mean_cost / budget, fit.fitted.terms.alpha, 1 - fit.results.test.coverage]
                for fit in fits
            ]
        )
        rows.append(
            [name, budget, spread(spent, 2), f"{spent.min():.2f} to {spent.max():.2f}", spread(alphas), spread(missed)]
        )
    table(f"Real, {len(seeds)} splits", ["data", "mean_cost", "spent", "range", "alpha", "missed"], rows)


def defaults(seeds):
    rows = []
    for name in ("thyroid", "mfeat"):
        found = []
        for seed in seeds:
            cascade, store = fitted(getattr(data, name)(), seed)
            end, labels = on_test(cascade, store)
            by_class = labels.bincount(end.covered.double()) / labels.bincount()
            found.append([end.cost.mean() / cascade.fitted.prices.full, end.answered.double().mean(), *by_class])
        cost, answered, *coverages = np.transpose(found)
        rows.append([name, spread(cost), spread(answered), spread(min(coverages, key=np.mean))])
    table(f"Real, {len(seeds)} splits", ["data", "cost", "answered", "worst class"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {name: partial(clinic, name) for name in CLINICS}
    parts |= {name: partial(single_features, name) for name in SINGLE_FEATURES}
    parts |= {part.__name__: part for part in (cube, few_labels, budgets, defaults)}
    for part in sys.argv[1:] or parts:
        parts[part](range(SPLITS))
