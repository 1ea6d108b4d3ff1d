"""How often an ordinary case loses its guarantee to the checks of its cells, had it bought everything. Real data."""

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import seed_everything

from alma_lightning import TableDataModule
from alma_lightning.cases import Split
from alma_lightning.modalities.own import fit_encoder
from benchmarks import data
from benchmarks.common import table

SPLITS = 10


def one_table(path, label, columns):
    return TableDataModule(data.folder() / path, label, [{"name": "all", "cost": 1, "columns": columns}])


def thyroid_orders():
    path = "thyroid-orders/records.csv.gz"
    chart = pd.read_csv(data.folder() / path, nrows=0).loc[:, "age":"psych"]
    return one_table(path, "diagnosis", [*chart, "TSH", "TT4", "T4U", "T3", "TBG"])


SETS = {
    "Wine": data.wine,
    "heart": data.heart,
    "liver": data.liver,
    "thyroid": data.thyroid,
    "thyroid orders": thyroid_orders,
    "NHANES": data.nhanes,
    "spam": data.spam,
    "mfeat": data.mfeat,
    "watch": data.watch,
    "reviews' shoppers": lambda: one_table("reviews/reviews.csv.gz", "Recommended IND", ["Age", "Department Name"]),
    "fashion's attributes": lambda: one_table(
        "fashion/products.csv", "articleType", ["gender", "baseColour", "season"]
    ),
}


def share_doubted(source, seed):
    seed_everything(seed, verbose=False)
    source.setup("fit")
    cases, training = source.cases, source.cases.rows(Split.TRAIN)
    held_out = torch.cat([cases.rows(part) for part in (Split.VALIDATION, Split.CALIBRATION, Split.TEST)])
    doubted = np.zeros(len(held_out), bool)
    for modality in cases.modalities:
        encoder = fit_encoder(modality, cases, training[cases.present[modality.name][training]])
        for marked in encoder.doubts(cases.cells(modality, held_out)).values():
            doubted |= marked
    return doubted.mean()


if __name__ == "__main__":
    rows = []
    for name, make in SETS.items():
        source = make()
        shares = [share_doubted(source, seed) for seed in range(100, 100 + SPLITS)]
        rows.append([name, f"{np.mean(shares):.2%}", f"{max(shares):.2%}"])
    table("Held-out rows that fail the range checks", ["data", "mean", "worst split"], rows)
