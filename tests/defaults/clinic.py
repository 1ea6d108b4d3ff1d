"""Generated patients with a rare disease. The chart says little, the screen more, and the assay nearly all."""

import numpy as np
import pandas as pd

from tests.support import DEFAULTS, config

TESTS = [
    {"name": "chart", "cost": 0, "columns": ["age", "sex"]},
    {"name": "screen", "cost": 3, "columns": ["marker", "pulse"]},
    {"name": "assay", "cost": 25, "columns": ["glucose"]},
]


def patients(rows, seed=0, prevalence=0.05):
    """The young who are sick look well until the assay."""
    random = np.random.default_rng(seed)
    sick = random.random(rows) < prevalence
    age = random.normal(50 + 8 * sick, 15).clip(18, 95).round(1)
    return pd.DataFrame(
        {
            "record": [f"MRN{seed}{number:05}" for number in range(rows)],
            "status": np.where(sick, "sick", "well"),
            "age": age,
            "sex": random.choice(["female", "male"], rows),
            "marker": random.normal(10 + 3 * sick * (age > 35)).round(3),
            "pulse": random.normal(70, 9, rows).round(3),
            "glucose": random.lognormal(np.log(95) + 0.6 * sick, 0.12).round(3),
        }
    )


def default_job(table, model=None, **data):
    """A config with the product's defaults, but for a small network."""
    named = {"label": "status", "id": "record", "modalities": TESTS, "calibration": "auto"}
    return config(table, DEFAULTS | (model or {}), **named | data)


def missed(decided, table, name):
    own = (table.status == name).to_numpy()
    return np.mean([name not in found.split("|") for found in decided["set"][own]])
