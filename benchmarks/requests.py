"""What `max_requests` costs, on real data. Each split is fitted once, and calibrated again for each limit."""

import sys
from collections import defaultdict

import numpy as np

from benchmarks.adaptive import accuracy_at, adaptive
from benchmarks.common import fit, on_test, spread, table, without_verdict
from benchmarks.flowchart import figures, priced
from benchmarks.terms import source

SPLITS = range(20)


def thyroid():
    totals = defaultdict(list)
    for seed in SPLITS:
        with without_verdict():
            model, store = fit(source("thyroid"), seed, order="adaptive", **priced(500, 5000))
        totals["none"].append(figures(model, store)[0])
        for limit in (2, 1):
            totals[limit].append(figures(model.recalibrate(max_requests=limit), store)[0])
    rows = [
        [limit, spread(own, 1), f"{np.mean(own) / np.mean(totals['none']) - 1:+.1%}"] for limit, own in totals.items()
    ]
    table("Thyroid, with errors at 5,000 and 500", ["`max_requests`", "tests plus errors", ""], rows)


def spam(features=10):
    """With one request, the plan is the best panel that so many features allow."""
    found = defaultdict(list)
    for seed in SPLITS:
        model, store = adaptive("spam", seed, alpha=0.06, max_requests=3)
        found[3].append(accuracy_at(model, store, [features])[0])
        found[2].append(accuracy_at(model.recalibrate(max_requests=2), store, [features])[0])
        end, _ = on_test(
            model, store, max_requests=1, max_cost=features, guarantee="none", error_costs={0: 1e4, 1: 1e4}
        )
        found[1].append(100 * end.covered.double().mean().item())
    table(
        "spam", ["`max_requests`", f"% right at {features} features"], [[n, spread(own, 1)] for n, own in found.items()]
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["thyroid", "spam"]:
        globals()[part]()
