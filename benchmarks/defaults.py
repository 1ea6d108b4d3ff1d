"""What a user gets who gives a table and prices and nothing else, beside release 1.2's defaults. Real data.

The defaults were tuned on seeds from 100. Each figure is of `decide` on test rows, with results on hand unread.
"""

import sys
from collections import defaultdict

import numpy as np
import pandas as pd
import torch

from alma_lightning.cases import Split
from alma_lightning.policy import Prices
from benchmarks import data
from benchmarks.common import fit_as_given, spread, table, without_verdict

SPLITS = 10
SETS = {
    "thyroid": data.thyroid,
    "liver": lambda calibration="auto": data.liver(calibration=calibration),
    "diabetes": data.diabetes,
    "diagnosis": data.appendicitis,
    "severity": lambda **settings: data.appendicitis("Severity", **settings),
    "mfeat": data.mfeat,
    "wine": data.wine,
    "families": data.families,
}
BY_ORDERS = ("diagnosis", "severity")  # `init` sets `within_orders` for these
_BATCHES, _BATCH_SIZES = 5, (20, 100)


def fitted(name, seed, as_before=False):
    settings, source = {"within_orders": name in BY_ORDERS}, SETS[name]()
    if as_before:  # the lines of docs/upgrading.md
        source = SETS[name](calibration=source.usual_calibration)
        settings |= {
            "guarantee": "cascade",
            "min_probability": 0,
            "abstention_cost": 2 * Prices(source.modalities).full,
        }
        settings["order"] = "adaptive" if name in BY_ORDERS else "listed"
    with without_verdict():
        cascade, store = fit_as_given(source, seed, **settings)
    rows = store.held_out(Split.TEST)
    cases = store.cases.table.iloc[rows.numpy()].reset_index(drop=True)
    if store.ordered is not None:
        cases["ordered"] = ["|".join(np.array(cascade.fitted.names)[own]) for own in store.ordered[rows].numpy()]
    return cascade, cases, store.labels[rows]


def coverages(cascade, decided, labels):
    """Of each class or pool that a guarantee is stated for: the covered rows, all rows, and the share stated."""
    model = cascade.fitted
    covered = np.array(
        [model.classes[own] in found.split("|") for own, found in zip(labels, decided["set"], strict=True)]
    )
    parts = [(each.name, each.classes, each.alpha) for each in model.calibrated.guarantee.stated_parts() if each.name]
    for name, classes, alpha in parts or [(f'"{name}"', [label], 0.05) for label, name in enumerate(model.classes)]:
        if (rows := np.isin(labels, classes)).any():
            yield name, (covered[rows].mean(), 1 - alpha)


def ordinary_batches(cases, decided, labels, seed):
    """Random ones, each class alone, the cases that were still open after each step, and those that needed a test."""
    random, steps = np.random.default_rng(seed), decided.bought.str.count(r"\|")
    yield "all", cases
    for size in (size for size in _BATCH_SIZES if size < len(cases) for _ in range(_BATCHES)):
        yield "random", cases.sample(size, random_state=random)
    for label in labels.bincount().argsort(descending=True)[:_BATCHES].tolist():
        yield "one class", cases[(labels == label).numpy()]
    for step in range(steps.max()):
        yield "open", cases[(steps > step) | (decided.decision != "answer")]
    for name in decided.bought.str.split("|").explode().unique():
        yield "one test", cases[[name in own.split("|") for own in decided.bought]]


def has_drifted(cascade, cases):
    return cascade.decide(cases, read_all=False).note.str.contains("have drifted").any()


def measure(name, seeds):
    found, covered, doubted, drifted = defaultdict(list), defaultdict(lambda: defaultdict(list)), [], defaultdict(list)
    for seed in seeds:
        for way in ("1.2", "now"):
            cascade, cases, labels = fitted(name, seed, as_before=way == "1.2")
            decided = cascade.decide(cases, read_all=False)
            found[way].append(
                [decided.cost.mean() / cascade.results.test.full_cost, (decided.decision == "answer").mean()]
            )
            for part, figures in coverages(cascade, decided, labels):
                covered[way][part].append(figures)
        doubted.append(pd.DataFrame({"label": labels, "doubted": cascade.decide(cases).reason == "implausible"}))
        for kind, batch in ordinary_batches(cases, decided, labels, seed):
            drifted[kind] += [has_drifted(cascade, batch)] * (len(batch) >= 10)
    rows = []
    for way in ("now", "1.2"):
        parts = {part: np.array(own) for part, own in covered[way].items() if len(own) > 1}
        worst = min(parts, key=lambda part: np.subtract(*parts[part].mean(0)))
        short = [own[:, 0] - own[:, 1] for own in parts.values()]
        failing = sum(own.mean() + 2 * own.std(ddof=1) / len(own) ** 0.5 < 0 for own in short)
        figures = [
            f"{worst} {spread(parts[worst][:, 0])}",
            f"{parts[worst][:, 1].mean():.3f}",
            f"{failing} of {len(parts)}",
        ]
        rows.append([name, way, *figures, *map(spread, np.transpose(found[way]))])
    table(f"{len(seeds)} splits", ["data", "defaults", "worst", "stated", "short by 2 SE", "cost", "answered"], rows)
    doubted = pd.concat(doubted)
    by_class = doubted.groupby("label").doubted.mean()
    batches = ", ".join(f"{kind} {sum(own)} of {len(own)}" for kind, own in drifted.items())
    print(
        f"Range checks: {doubted.doubted.mean():.2%}, and {by_class.max():.2%} of the worst class. Drifted: {batches}."
    )


def later(seeds):
    """Sensors that have aged, and the survey after the three that were fitted."""
    rows = []
    for name, make, parts in (("gas", data.gas, (3, 4, 5, 6, 8, 9)), ("diabetes", data.diabetes, (2011,))):
        with without_verdict():
            models = [fit_as_given(make(), seed)[0] for seed in seeds]
        for part in dict.fromkeys([parts, *((each,) for each in parts)]):
            source, figures = make(part), []
            cases = source.read_cases().table
            for decided in (model.decide(cases, read_all=False) for model in models):
                wrong = (decided.decision == "answer") & (decided.label != cases[source.label])
                promised = decided.promised == "yes"
                figures.append([wrong.mean(), promised.mean(), (wrong & promised).mean()])
            rows.append([name, ", ".join(map(str, part)), len(cases), *map(spread, np.transpose(figures))])
    table(f"{len(seeds)} splits", ["data", "later part", "cases", "wrong", "promised", "both"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for part in sys.argv[1:] or [*SETS, "later"]:
        later(range(SPLITS)) if part == "later" else measure(part, range(SPLITS))
