"""The adaptive order's predictor with everything bought, beside histogram boosting and TabM. Real data."""

import sys
import time

import numpy as np
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from tabm import TabM
from torch.nn.functional import cross_entropy

from alma_lightning.cases import Split
from benchmarks import data
from benchmarks.common import fit, spread, table
from benchmarks.panels import parts

SPLITS = {"wine": 10, "heart": 10, "thyroid": 1, "mfeat": 1, "spam": 1, "nhanes": 1}  # TabM takes minutes on these
PATIENCE = 16


def tabm(store):
    """With its package's defaults and its paper's training, on ALMA's features."""
    features = torch.cat(store.features, 1)
    train, validation, test = (
        (features[rows], store.labels[rows])
        for rows in map(store.cases.rows, (Split.TRAIN, Split.VALIDATION, Split.TEST))
    )
    model = TabM.make(n_num_features=features.shape[1], d_out=len(store.cases.classes))
    optimizer, best, stale = torch.optim.AdamW(model.parameters(), 0.002, weight_decay=3e-4), (-1, 0), 0

    @torch.no_grad()
    def accuracy(rows, labels):
        return (model.eval()(rows).softmax(2).mean(1).argmax(1) == labels).double().mean().item()

    while stale <= PATIENCE:
        for batch in torch.randperm(len(train[1])).split(256):
            logits = model.train()(train[0][batch])
            optimizer.zero_grad()
            cross_entropy(logits.flatten(0, 1), train[1][batch].repeat_interleave(logits.shape[1])).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        now = accuracy(*validation)
        best, stale = ((now, accuracy(*test)), 0) if now > best[0] else (best, stale + 1)
    return best[1]


def compare(name, seed):
    start = time.perf_counter()
    model, store = fit(getattr(data, name)(), seed, order="adaptive", alpha=0.1)
    middle, rows = time.perf_counter(), parts(store, [True] * len(store.encoders))
    theirs = tabm(store)
    seconds = [middle - start, time.perf_counter() - middle]
    boosting = HistGradientBoostingClassifier(random_state=seed).fit(*rows["learn"]).score(*rows["test"])
    return [100 * model.metrics["stages"][-1]["accuracy"], 100 * boosting, 100 * theirs, *seconds]


if __name__ == "__main__":
    gaps = []
    for name in sys.argv[1:] or SPLITS:
        runs = np.array([compare(name, seed) for seed in range(SPLITS[name])])
        gaps.append(runs[:, 0].mean() - runs[:, 1:3].mean(0).max())
        row = [name, len(runs), *(spread(own, 1) for own in runs.T[:3]), *(f"{own.mean():.0f}" for own in runs.T[3:])]
        table("Accuracy, %", ["data", "splits", "ALMA", "boosting", "TabM", "ALMA's whole job, s", "TabM, s"], [row])
    print(f"ALMA less the better peer, on average: {np.mean(gaps):+.2f} points.")
