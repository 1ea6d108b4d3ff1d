"""The coverage of `calibration: cross` on small generated tables."""

import numpy as np
import pandas as pd

from alma_lightning import TableDataModule
from benchmarks.common import fit, means, on_test, without_verdict

# Rows, columns in each of three modalities, and how far apart the classes lie. Noise is where a leak would show most.
WORLDS = {"clear": (150, 3, 1.2), "weak": (150, 3, 0.4), "wide and weak": (100, 30, 0.15), "noise": (100, 10, 0)}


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


def out_of_fold(seeds):
    """The margin of `cross` was tried on seeds below 200."""
    titles = "`cascade`", "`classwise`: sick", "well"
    return [
        {"signal": name} | means([dict(zip(titles, coverages(name, 200 + seed), strict=True)) for seed in seeds])
        for name in WORLDS
    ]
