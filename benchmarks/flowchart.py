"""`order: flowchart` beside the adaptive order, on real data. Its defaults were tuned on seeds from 100."""

import sys
import time

import numpy as np
import pandas as pd

from alma_lightning import TableDataModule
from alma_lightning.inference.chart import charts_of, count_questions
from alma_lightning.report.verdict import headline
from benchmarks import data
from benchmarks.common import fit, on_test, spread, table, without_verdict
from benchmarks.terms import source

SPLITS = range(20)


def priced(false_alarm, miss):
    return {"guarantee": "none", "error_costs": {0: false_alarm, 1: miss}}


# The data, the terms, and the most questions.
JOBS = {
    "thyroid-priced": (lambda: source("thyroid"), priced(500, 5000), 12),
    "thyroid": (data.thyroid, {"alpha": 0.015}, 20),
    "orders": (
        lambda: data.thyroid_orders(True, calibration=0, test=0.25),
        priced(500, 5000) | {"within_orders": True},
        20,
    ),
    "heart": (lambda: source("heart"), priced(500, 5000), 15),
    "nhanes": (lambda: source("nhanes"), priced(200, 2000), 15),
    "liver": (data.liver, {"guarantee": "classwise", "alpha": {"sick": 0.05, "well": 0.1}}, 15),
    "wine": (data.wine, {}, 15),
}


def figures(model, store):
    """The cost is tests plus errors where those are priced, and else a share of everything, with open cases at two."""
    (end, labels), fitted = on_test(model, store), model.fitted
    bill = end.cost / fitted.prices.full + 2 * ~end.answered
    if fitted.terms.error_costs:
        bill = end.cost + fitted.terms.error_prices[labels] * (end.wrong | ~end.answered)
    questions = max(map(count_questions, charts_of(fitted)), default=0)
    return [bill.mean().item(), end.covered.double().mean().item(), end.answered.double().mean().item(), questions]


def charts(name, splits=SPLITS):
    cases, terms, questions = JOBS[name]
    found, better, start = [], 0, time.process_time()
    for seed in splits:
        model, store = fit(cases(), seed, order="flowchart", max_questions=questions, **terms)
        found.append(figures(model, store))
        better += bool(model.results.savings) and headline(model.results.savings).startswith("A fixed panel is better")
    *means, asked = np.transpose(found)
    row = [name, *map(spread, means), f"{asked.mean():.0f}, at most {asked.max():.0f}", better]
    header = ["data", "bill", "coverage", "answered", "questions", "a panel is called better", "seconds"]
    table("Flowcharts", header, [[*row, f"{(time.process_time() - start) / len(splits):.1f}"]])


def adaptive(name):
    cases, terms, _ = JOBS[name]
    with without_verdict():
        found = [figures(*fit(cases(), seed, order="adaptive", **terms))[:3] for seed in SPLITS]
    table("The adaptive order", ["data", "bill", "coverage", "answered"], [[name, *map(spread, np.transpose(found))]])


def size(rows=100_000):
    """Generated: ten modalities of five columns."""
    random = np.random.default_rng(0)
    cases = pd.DataFrame(random.normal(size=(rows, 50)).round(2), columns=[f"m{n // 5}_{n % 5}" for n in range(50)])
    cases["sick"] = cases.m0_0 + cases.m3_1 * (cases.m1_2 > 0) + cases.m6_0 / 2 + random.normal(size=rows) / 4 > 1
    modalities = [{"name": f"m{n}", "cost": 1 + n, "columns": [f"m{n}_*"]} for n in range(10)]
    found = []
    for order in ("flowchart", "adaptive"):
        start = time.process_time()
        model, store = fit(TableDataModule(cases, "sick", modalities), 0, order=order, alpha=0.1)
        found.append([order, f"{time.process_time() - start:.0f}", f"{figures(model, store)[0]:.3f}"])
    table("Generated, 100,000 rows by 50 columns", ["order", "seconds", "bill"], found)


if __name__ == "__main__":
    for part in sys.argv[1:] or [*JOBS, "size", "adaptive:liver", "adaptive:wine"]:
        size() if part == "size" else adaptive(part[9:]) if part.startswith("adaptive:") else charts(part)
