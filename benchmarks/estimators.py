"""Which estimator and measure to choose, and the image and DNA stages. Real data."""

import time
from collections import defaultdict

import numpy as np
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
    TableDataModule,
)
from alma_lightning.cases import Split
from alma_lightning.training.together import fit_together
from alma_lightning.uncertainty import MEASURES
from benchmarks import data
from benchmarks.common import fit, spread, table, without_verdict

KINDS = (DeepEnsemble, LaplaceNetwork, DUQ, RandomForest, EvidentialKNN)


def trained(kind, train, validation):
    estimator = kind().shape(train.features.shape[1], 10)
    estimator.begin(train, validation)
    fit_together([estimator])
    return estimator


def mfeat(splits=5):
    """All six views. Split s leaves out the digit 2s."""
    source, results = data.mfeat(), defaultdict(lambda: defaultdict(list))
    for seed in range(splits):
        seed_everything(seed, verbose=False)
        source.setup("fit")
        _, store = Cascade().plan.build(source.cases, "cpu")
        everything = Rows(torch.cat(store.features, 1), store.labels)
        splits_rows = store.labelled, store.held_out(Split.VALIDATION), store.held_out(Split.TEST)
        *training, (features, labels) = (Rows(*(part[rows] for part in everything)) for rows in splits_rows)
        for kind in KINDS:
            own, start = results[kind.__name__], time.perf_counter()
            estimator = trained(kind, *training)
            own["seconds"].append(time.perf_counter() - start)
            own["accuracy"].append((estimator.predict(features).probabilities.argmax(1) == labels).double().mean())
            blind = trained(kind, *(Rows(*(part[each.labels != 2 * seed] for part in each)) for each in training))
            for name in ["entropy"] if kind.own_measure else MEASURES:
                own[name].append(roc_auc_score(labels == 2 * seed, blind.predict(features, MEASURES[name]).epistemic))
    rows = [
        [
            name,
            spread(own["accuracy"]),
            f"{np.median(own['seconds']):.1f}",
            *(spread(own[m], 2) if own[m] else "" for m in MEASURES),
        ]
        for name, own in results.items()
    ]
    header = ["estimator", "accuracy", "seconds to fit", "AUROC: entropy, or its own", "variance", "credal"]
    table(f"mfeat's last stage, and how well EU finds a digit left out ({splits} splits, real data)", header, rows)


def barcodes(splits=5):
    rows = []
    for labels, k in ((1000, 3), (None, 3), (None, 5)):
        runs = [
            fit(data.barcodes(k=k, initial_labels=labels, validation=500, calibration=1000, test=4000), s)[0].metrics
            for s in range(splits)
        ]
        figures = [
            [m["stages"][0]["accuracy"], m["test"]["answered"] * 4000, 1 - m["test"]["error_among_answered"]]
            for m in runs
        ]
        rows.append(
            [
                k,
                runs[0]["rounds"][0]["labels"],
                *(spread(own, digits) for own, digits in zip(np.transpose(figures), (3, 0, 3), strict=True)),
            ]
        )
    table(
        f"DNA alone, six orders ({splits} splits, real data)",
        ["k", "labels", "accuracy", "reliable of 4,000", "right among them"],
        rows,
    )


def photos(splits=20):
    photo = {"name": "photo", "cost": 1, "kind": "image", "columns": ["file"], "backbone": "resnet18.a1_in1k"}
    source = TableDataModule(
        data.folder() / "bioscan-photos" / "photos.csv", "quality", [photo], id="id", cache=data.SCRATCH
    )
    accuracy = [fit(source, seed)[0].metrics["stages"][0]["accuracy"] for seed in range(splits)]
    print(f"\nPhoto quality on frozen ResNet-18 features, {splits} splits (real data): accuracy {spread(accuracy)}.")


if __name__ == "__main__":
    with without_verdict():
        photos()
        mfeat()
        barcodes()
