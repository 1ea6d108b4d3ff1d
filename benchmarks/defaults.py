"""What a user gets who gives a table and prices and nothing else. Real data; it was tuned on seeds from 100."""

from collections import defaultdict

import numpy as np

from alma_lightning.cases import Split
from benchmarks import data
from benchmarks.common import fit_as_given, means, spread

SETS = {
    "thyroid": data.thyroid,
    "liver": lambda: data.liver(calibration="auto"),
    "diabetes": data.diabetes,
    "appendicitis": data.appendicitis,
    "its severity": lambda: data.appendicitis("Severity"),
    "that, with `abstention_cost: 210`": lambda: data.appendicitis("Severity"),
    "mfeat": data.mfeat,
    "Wine": data.wine,
}
BY_ORDERS = {"within_orders": True}  # as `init` proposes
SETTINGS = {
    "appendicitis": BY_ORDERS,
    "its severity": BY_ORDERS,
    "that, with `abstention_cost: 210`": BY_ORDERS | {"abstention_cost": 210},  # about twice everything, as elsewhere
}


def held_out_cases(model, store):
    rows = store.held_out(Split.TEST)
    cases = store.cases.table.iloc[rows.numpy()].reset_index(drop=True)
    if store.ordered is not None:
        cases["ordered"] = ["|".join(np.array(model.names)[order]) for order in store.ordered[rows].numpy()]
    return cases, np.array(model.classes)[store.labels[rows].numpy()]


def coverage_by_class(decided, labels):
    covered = np.array([label in found.split("|") for label, found in zip(labels, decided["set"], strict=True)])
    return {label: covered[labels == label].mean() for label in np.unique(labels)}


def one_set(name, seeds):
    found, coverage = [], defaultdict(lambda: defaultdict(list))
    for seed in seeds:
        cascade, store = fit_as_given(SETS[name](), seed, **SETTINGS.get(name, {}))
        (cases, labels), results = held_out_cases(cascade.fitted, store), cascade.results
        decided, panel, full = (
            cascade.decide(cases, read_all=False),
            results.savings.ranked()[0],
            results.test.full_cost,
        )
        ours = {"cost": decided.cost.mean() / full, "referred": (decided.decision != "answer").mean()}
        ours["by the range checks"] = (decided.reason == "implausible").mean()
        found.append(ours | {"best panel's cost": panel.mean_cost / full, "it refers": 1 - panel.answered})
        on_average = cascade.recalibrate(guarantee="cascade", min_probability=0).decide(cases, read_all=False)
        for title, decisions in (("worst class's coverage", decided), ("under `cascade`", on_average)):
            for label, share in coverage_by_class(decisions, labels).items():
                coverage[title][label].append(share)
    worst = {title: spread(min(classes.values(), key=np.mean)) for title, classes in coverage.items()}
    return {"data": name} | worst | means(found)


def defaults(seeds):
    return [one_set(name, seeds) for name in SETS]
