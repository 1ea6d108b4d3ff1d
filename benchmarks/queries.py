"""Choosing 1,000 cases from a large pool, scoring included. Generated data, 64 features."""

import sys
import time

import numpy as np
import torch

from alma_lightning import DeepEnsemble, Rows
from alma_lightning.labelling.queries import STRATEGIES, Pool
from benchmarks.common import measured, race, table


def pool_of(rows):
    features, model = torch.randn(rows, 64), DeepEnsemble()
    model.begin(Rows(features[:10], torch.arange(10)))
    return Pool(rows, features.__getitem__, model.predict_roughly, torch.randn(300, 64), torch.Generator())


def alone(rows):
    pool = pool_of(rows)
    print(
        *(
            f"{seconds:.1f}"
            for seconds in race(1, **{n: lambda s=s: s(pool, 1000) for n, s in STRATEGIES.items()}).values()
        )
    )


def beside_k_centre(rows=100_000):
    """It returns a number for every pool case and every pick, 0.8 GB here; a million cases would take 8 GB."""
    from skactiveml.pool import CoreSet

    pool, labels = pool_of(rows), np.where(np.arange(rows) < 100, 0, np.nan)
    features, start = pool.features(torch.arange(rows)).numpy(), time.perf_counter()
    CoreSet(random_state=0).query(features, labels, batch_size=1000)
    theirs, ours = time.perf_counter() - start, race(ours=lambda: STRATEGIES["diverse"](pool, 1000))["ours"]
    print(
        f"At {rows:,} rows: diverse {ours:.2f} s, "
        f"scikit-activeml's k-centre {theirs:.1f} s, {theirs / ours:.0f} times as long."
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        alone(int(sys.argv[1]))
    else:
        runs = {rows: measured("-m", "benchmarks.queries", rows) for rows in (100_000, 1_000_000)}
        table(
            "Seconds",
            ["pool", *STRATEGIES, "peak GiB"],
            [[f"{n:,}", *out.split(), f"{peak:.2f}"] for n, (_, peak, out) in runs.items()],
        )
        beside_k_centre()
