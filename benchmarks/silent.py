"""Where a plan can go wrong in silence: a long tail of classes, a failed test, and a forecast. Real data."""

import numpy as np
import torch

from alma_lightning.cases import Split
from alma_lightning.conformal.scores import group_weights
from alma_lightning.judging.forecast import untested_metrics
from benchmarks import data
from benchmarks.common import fit, on_test, routes_of, spread, table, without_verdict

SPLITS = 3


def families(seed, draws=20):
    """Coverage, share answered and the open cases' set size, with calibration and test groups dealt anew."""
    model, store = fit(data.families(), seed)
    model, rows = model.fitted, torch.cat([store.held_out(Split.CALIBRATION), store.held_out(Split.TEST)])
    pool, guarantee, figures = routes_of(model, store.encoded(rows)), model.calibrated.guarantee, []
    groups, count = pool.groups.unique(), len(model.held_out.calibration.groups.unique())
    for _ in range(draws):
        drawn = torch.isin(pool.groups, groups[torch.randperm(len(groups))[:count]])
        end = guarantee.outcome(pool, guarantee.calibrate(pool.take(drawn), None)).take(~drawn)
        weights = group_weights(pool.groups[~drawn])
        size = end.sets.sum(1)[~end.answered].double().mean()
        figures.append(
            [weights[end.covered].sum() / weights.sum(), end.answered.double().mean(), size / len(model.classes)]
        )
    return figures


def thyroid(seed):
    model, store = fit(data.thyroid(test=0.3), seed)
    sick = store.cases.table.iloc[store.cases.rows(Split.TEST).numpy()].query("`class` != '3'")
    cleared = [(model.decide(cases, read_all=False).label == "3").mean() for cases in (sick, sick.assign(TSH="failed"))]
    end, _ = on_test(model, store, guarantee="answers", alpha=0.02)
    expected = untested_metrics(model.fitted).forecast.expected
    return [*cleared, expected["answered"], end.answered.double().mean(), expected["mean_cost"], end.cost.mean()]


if __name__ == "__main__":
    names = ["families: coverage", "families: answered", "families: open sets, as a share of the classes"]
    names += ["thyroid: sick answered normal", "the same with TSH failed", "`answers` at 0.02: answered, forecast"]
    names += ["answered, on test rows", "cost, forecast", "cost, on test rows"]
    with without_verdict():
        runs = np.array([[*np.mean(families(seed), 0), *thyroid(seed)] for seed in range(SPLITS)])
    table(
        f"{SPLITS} splits", ["figure", "mean"], [[name, spread(own)] for name, own in zip(names, runs.T, strict=True)]
    )
