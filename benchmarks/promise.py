"""The guarantees on real data, over many splits, through whole jobs with rounds of active learning."""

from collections import defaultdict

import numpy as np

from alma_lightning import ALMAController, DeepEnsemble
from benchmarks import data
from benchmarks.common import fit, on_test, spread, table, without_verdict


def wine(splits=200):
    results = defaultdict(list)
    for seed in range(splits):
        fitted = fit(data.wine(), seed, estimator=DeepEnsemble(hidden=[100, 20]))
        for guarantee in ("cascade", "stage"):
            end, _ = on_test(*fitted, guarantee=guarantee)
            results[guarantee].append([part.double().mean() for part in (end.covered, end.answered, end.cost)])
    rows = [[f"`{name}`", *map(spread, np.transpose(own))] for name, own in results.items()]
    table(f"Wine, {splits} splits (real data)", ["guarantee", "coverage", "answered", "variables bought, of 13"], rows)


def after_rounds(name, splits=20, **sizes):
    """The test split is large, so that a split's test error is close to its true error."""
    source, results = getattr(data, name)(initial_labels=100, **sizes), defaultdict(list)
    source.modalities = source.modalities[:4]
    for seed in range(splits):
        model, store = fit(source, seed, ALMAController(rounds=2, label_cost=0))
        for guarantee in ("cascade", "classwise", "answers"):
            end, labels = on_test(model, store, guarantee=guarantee)
            skips = (model.fitted.calibrated.policy.following.numpy() > 1 + np.arange(4)[:, None]).any()
            wrong = (end.answered & ~end.covered).sum() / end.answered.sum().clamp_min(1)
            classes = labels.bincount(end.covered.double()) / labels.bincount()
            results[guarantee].append(
                [end.covered.double().mean(), end.answered.double().mean(), wrong, skips, *classes]
            )
    rows = []
    for guarantee, own in results.items():
        covered, answered, wrong, skips, *classes = np.array(own, float).T
        worst = spread(min(classes, key=np.mean))
        rows.append(
            [
                f"`{guarantee}`",
                spread(covered),
                worst,
                spread(answered),
                spread(wrong),
                int((wrong > 0.05).sum()),
                int(skips.sum()),
            ]
        )
    header = [
        "guarantee",
        "coverage",
        "worst class",
        "answered",
        "wrong among answers",
        "splits over 0.05",
        "splits that skip",
    ]
    table(f"{name}, first four modalities, after two rounds from 100 labels, {splits} splits (real data)", header, rows)


if __name__ == "__main__":
    with without_verdict():
        wine()
        after_rounds("mfeat", validation=300, calibration=400, test=900)
        after_rounds("thyroid", validation=1000, calibration=1800, test=3600)
