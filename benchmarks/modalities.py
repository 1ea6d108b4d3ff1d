"""Text and signals. Real data; for scale, the reviews are listed ten times."""

import sys
import time

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from torch import nn

from alma_lightning import TableDataModule
from alma_lightning.cases import Split
from benchmarks import data
from benchmarks.common import fit, measured, spread, table

SPLITS = 5


class Convolution(nn.Module):
    """As in the tutorial on signals."""

    def __init__(self, axes=3, filters=32):
        super().__init__()
        self.axes = axes
        self.layers = nn.Sequential(
            nn.BatchNorm1d(axes),
            nn.Conv1d(axes, filters, 7, stride=2),
            nn.ReLU(),
            nn.Conv1d(filters, 2 * filters, 5, stride=2),
            nn.BatchNorm1d(2 * filters),
            nn.ReLU(),
        )

    def forward(self, signals):
        return self.layers(signals.view(len(signals), self.axes, -1)).mean(2)


def tf_idf(cases):
    """Words and pairs, with the penalty chosen on the validation rows."""
    texts, labels = cases.table["Review Text"], cases.labels.numpy()
    rows = {split: cases.rows(split).numpy() for split in Split}
    terms = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True).fit(texts.iloc[rows[Split.TRAIN]])
    parts = {
        split: (terms.transform(texts.iloc[own]), labels[own])
        for split, own in rows.items()
        if split != Split.UNUSED and len(own)
    }
    models = [LogisticRegression(C=strength, max_iter=500).fit(*parts[Split.TRAIN]) for strength in (1, 3, 10, 30, 100)]
    return max(models, key=lambda model: model.score(*parts[Split.VALIDATION])).score(*parts[Split.TEST])


def reviews():
    runs = []
    for seed in range(SPLITS):
        source = data.reviews(text_only=True)
        alone = fit(source, seed)[0].metrics["stages"][0]["accuracy"]
        known = source.cases.present["review"].numpy()
        source.cases.table["Review Text"] = source.cases.table["Review Text"].where(known, "")
        test = fit(data.reviews(), seed, order="adaptive", alpha=0.12)[0].metrics["test"]
        runs.append(
            [alone, tf_idf(source.cases), test["coverage"], test["answered"], test["mean_cost"] / test["full_cost"]]
        )
    names = [
        "review alone: ALMA",
        "review alone: TF-IDF with logistic regression",
        "coverage at alpha = 0.12",
        "answered",
        "bill",
    ]
    table(
        "reviews", ["figure", "mean"], [[name, spread(own)] for name, own in zip(names, np.array(runs).T, strict=True)]
    )


def watch():
    rows = []
    for name, encoder in {"flattened": None, "convolution": Convolution}.items():
        runs = [fit(data.watch(encoder), seed, alpha=0.1)[0].metrics for seed in range(SPLITS)]
        stages = np.array([[stage["accuracy"] for stage in run["stages"]] for run in runs]).T
        rows.append(
            [
                name,
                *map(spread, stages),
                *(spread([run["test"][key] for run in runs]) for key in ("coverage", "answered")),
            ]
        )
    table("watch", ["encoder", "accelerometer", "with gyroscope", "coverage at alpha = 0.1", "answered"], rows)


def repeated(times):
    cases, source = pd.read_csv(data.folder() / "reviews" / "reviews.csv.gz"), data.reviews()
    start = time.perf_counter()
    fit(
        TableDataModule(
            pd.concat([cases.assign(review=cases.index)] * times), source.label, source.modalities, group="review"
        ),
        0,
    )
    print(f"{time.perf_counter() - start:.0f}")


def scale():
    runs = {times: measured("-m", "benchmarks.modalities", times) for times in (1, 10)}
    table(
        "reviews, repeated",
        ["rows", "seconds", "peak GiB"],
        [[f"{10_000 * n:,}", run[2], f"{run[1]:.2f}"] for n, run in runs.items()],
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["reviews", "watch", "scale"]:
        repeated(int(part)) if part.isdigit() else globals()[part]()
