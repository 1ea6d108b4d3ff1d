"""`calibration: cross` beside the split, on small real tables; and its coverage on generated ones."""

import sys
import time

import numpy as np
import pandas as pd

from alma_lightning import TableDataModule
from benchmarks import data
from benchmarks.common import fit, on_test, spread, table, without_verdict

REAL = {
    "wine": {},
    "liver": {"guarantee": "classwise", "alpha": {"sick": 0.05, "well": 0.1}},
    "cancer": {"guarantee": "classwise", "alpha": {"malignant": 0.02, "benign": 0.05}},
    "mfeat": {"guarantee": "classwise"},
}
SIZES = {"liver": {"test": 0.2}, "cancer": {"test": 0.2}}
SPLIT = {"cancer": {"calibration": 0.3}}  # its 49 malignant rows take more than a fifth
# Rows, columns in each of three modalities, and how far apart the classes lie. Noise is where a leak would show most.
WORLDS = {"clear": (150, 3, 1.2), "weak": (150, 3, 0.4), "wide and weak": (100, 30, 0.15), "noise": (100, 10, 0)}


def real(name, splits=20):
    rows = []
    for way, sizes in (("split", SPLIT.get(name, {})), ("cross", {"calibration": "cross"})):
        found, by_class, start = [], [], time.process_time()
        for seed in range(splits):
            metrics = fit(getattr(data, name)(**SIZES.get(name, {}) | sizes), seed, order="adaptive", **REAL[name])[
                0
            ].results
            test, bill = metrics.test, metrics.test.mean_cost / metrics.test.full_cost
            found.append([test.coverage, test.answered, bill, bill + 2 * (1 - test.answered)])
            by_class.append([own.coverage - (1 - metrics.terms.alpha_of(own.name)) for own in metrics.classes])
        margins = (
            min(np.transpose(by_class), key=np.mean) if metrics.guarantee.by_class else np.array(found)[:, 0] - 0.95
        )
        seconds = (time.process_time() - start) / splits
        rows.append([name, way, *map(spread, np.transpose(found)), f"{np.std(np.array(found)[:, 3], ddof=1):.3f}"])
        rows[-1] += [spread(margins), f"{seconds:.1f}"]
    header = [
        "coverage",
        "answered",
        "bill",
        "with open cases",
        "its spread",
        "least margin over the guarantee",
        "seconds",
    ]
    table(f"Real, {splits} splits", ["data", "calibration", *header], rows)


def world(name, seed, population=2000):
    rows, width, distance = WORLDS[name]
    random = np.random.default_rng(seed)
    sick = random.random(rows + population) < 0.4
    columns = {f"m{m}_{n}": random.normal(sick * distance * (m + 1) / 2) for m in range(3) for n in range(width)}
    modalities = [{"name": f"m{m}", "cost": 3**m, "columns": [f"m{m}_*"]} for m in range(3)]
    cases = pd.DataFrame(columns | {"status": np.where(sick, "sick", "well")})
    return TableDataModule(cases, "status", modalities, calibration="cross", test=population)


def coverages(name, seed):
    """At alpha = 0.1: of all cases under `cascade`, and of each class under `classwise`."""
    with without_verdict():
        model, store = fit(world(name, seed), seed, order="adaptive", alpha=0.1)
    overall = model.results.test.coverage
    end, labels = on_test(model, store, guarantee="classwise")
    return [overall, *(end.covered[labels == label].double().mean().item() for label in (0, 1))]


def generated(*names, splits=50):
    """The margin of `cross` was tried on seeds below 200."""
    for name in names or WORLDS:
        row = [name, *map(spread, np.transpose([coverages(name, seed) for seed in range(200, 200 + splits)]))]
        table(f"Generated, {splits} splits", ["world", "cascade", "classwise, sick", "classwise, well"], [row])


if __name__ == "__main__":
    for part in sys.argv[1:] or [*REAL, *WORLDS]:
        real(part) if part in REAL else generated(part)
