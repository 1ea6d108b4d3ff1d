"""Which estimator to choose. Real data."""

import time

import torch
from lightning.pytorch import seed_everything
from sklearn.metrics import roc_auc_score

from alma_lightning import (
    DUQ,
    Cascade,
    DeepEnsemble,
    EvidentialKNN,
    LaplaceNetwork,
    RandomForest,
    Rows,
)
from alma_lightning.cases import Split
from alma_lightning.training.together import fit_together
from benchmarks import data
from benchmarks.common import by_run

KINDS = (DeepEnsemble, LaplaceNetwork, DUQ, RandomForest, EvidentialKNN)


def trained(kind, train, validation):
    estimator = kind().shape(train.features.shape[1], 10)
    estimator.begin(train, validation)
    fit_together([estimator])
    return estimator


def estimators(seeds):
    """mfeat with all six views. Split s leaves out the digit 2s."""
    source, found = data.mfeat(calibration=0.2), []
    for seed in seeds:
        seed_everything(seed, verbose=False)
        source.setup("fit")
        _, store = Cascade().plan.build(source.cases, "cpu")
        everything = Rows(torch.cat(store.features, 1), store.labels)
        splits_rows = store.labelled, store.held_out(Split.VALIDATION), store.held_out(Split.TEST)
        *training, (features, labels) = (Rows(*(part[rows] for part in everything)) for rows in splits_rows)
        found.append({})
        for kind in KINDS:
            start = time.process_time()
            estimator = trained(kind, *training)
            seconds = time.process_time() - start
            blind = trained(kind, *(Rows(*(part[rows.labels != 2 * seed] for part in rows)) for rows in training))
            found[-1][kind.__name__] = {
                "% right": 100 * (estimator.predict(features).probabilities.argmax(1) == labels).double().mean(),
                "seconds to fit": seconds,
                "AUROC for a new class": roc_auc_score(labels == 2 * seed, blind.predict(features).epistemic),
            }
    return by_run("estimator", found, 2)
