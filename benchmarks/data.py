"""The real data sets under ALMA_DATA, as data modules. The tests use these too."""

import os
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from PIL import Image
from sklearn.datasets import load_breast_cancer, load_digits

from alma_lightning import TableDataModule, WineDataModule

VIEWS = {"mor": 6, "zer": 47, "kar": 64, "fou": 76, "fac": 216, "pix": 240}
_scratch = TemporaryDirectory()
SCRATCH = Path(_scratch.name)


def folder() -> Path:
    if "ALMA_DATA" not in os.environ:
        raise SystemExit("Set ALMA_DATA to the folder of real data that docs/benchmarks.md describes.")
    return Path(os.environ["ALMA_DATA"])


@cache
def mfeat_table() -> Path:
    views = {name: pd.read_csv(folder() / "mfeat" / f"mfeat-{name}.csv.gz") for name in VIEWS}
    table = pd.concat([view.iloc[:, :-1].add_prefix(f"{name}_") for name, view in views.items()], axis=1).copy()
    table.assign(digit=views["mor"].iloc[:, -1]).to_parquet(SCRATCH / "mfeat.parquet")
    return SCRATCH / "mfeat.parquet"


def mfeat(**settings):
    modalities = [{"name": name, "cost": width, "columns": [f"{name}_*"]} for name, width in VIEWS.items()]
    return TableDataModule(mfeat_table(), "digit", modalities, **settings)


def mfeat_pictures(target: Path, rows: int = 2000) -> Path:
    """mfeat with its pixel view as picture files."""
    table = pd.read_parquet(mfeat_table()).sample(rows, random_state=0).copy()
    table["file"] = [f"{number}.png" for number in range(rows)]
    for file, pixels in zip(table.file, table.filter(like="pix_").to_numpy(), strict=True):
        Image.fromarray((pixels.reshape(16, 15) * 42).astype(np.uint8)).save(target / file)
    table.to_parquet(target / "digits.parquet")
    return target / "digits.parquet"


def thyroid(**settings):
    path = folder() / "thyroid" / "thyroid.csv"
    history = list(pd.read_csv(path, nrows=0).loc[:, "age":"psych"])
    tests = {"TSH": (22.78, ["TSH"]), "TT4": (14.51, ["TT4"]), "T4U": (11.41, ["T4U", "FTI"]), "T3": (11.41, ["T3"])}
    priced = {"history": (16, history)} | tests
    modalities = [{"name": name, "cost": cost, "columns": columns} for name, (cost, columns) in priced.items()]
    return TableDataModule(path, "class", modalities, id="id", **settings)


def thyroid_ill(**settings):
    """Either disease stands against neither."""
    cases = pd.read_csv((three := thyroid()).path)
    return TableDataModule(cases.assign(ill=(cases["class"] != 3).astype(int)), "ill", three.modalities, **settings)


def thyroid_orders(**settings):
    table = pd.read_csv(folder() / "thyroid-orders" / "records.csv.gz")
    chart = {"name": "chart", "cost": 0, "columns": list(table.loc[:, "age":"psych"]), "given": True}
    prices = {"TSH": 22.78, "TT4": 14.51, "T4U": 11.41, "T3": 11.41, "TBG": 15}
    modalities = [chart, *({"name": name, "cost": cost, "columns": [name]} for name, cost in prices.items())]
    table = table.assign(ill=(table.diagnosis != "neither").astype(int))
    return TableDataModule(table, "ill", modalities, id="record", **settings)


def fashion(**photo):
    """The photos of the 832 products of the 12 commonest types."""
    table = pd.read_csv(folder() / "fashion" / "products.csv")
    table = table[table.articleType.isin(table.articleType.value_counts().index[:12])]
    table = table.assign(file=[str(folder() / "fashion" / file) for file in table.file])
    photo |= {"name": "photo", "cost": 1, "kind": "image", "columns": ["file"], "size": 80}
    return TableDataModule(table, "articleType", [photo], id="id", cache=SCRATCH / "cache")


def cancer(**settings):
    """The tutorial's biopsies, with its made-up prices."""
    found = load_breast_cancer(as_frame=True)
    priced = {
        "size": (2, ["mean radius", "mean texture"]),
        "outline": (8, ["mean smoothness", "mean concavity"]),
        "extremes": (20, ["worst *"]),
    }
    return _priced(found.data.assign(diagnosis=found.target_names[found.target]), "diagnosis", priced, **settings)


@cache
def barcodes_table() -> Path:
    """The six commonest orders."""
    table = pd.read_csv(folder() / "barcodes" / "barcodes.csv.gz")
    table[table.order.isin(table.order.value_counts().index[:6])].to_parquet(SCRATCH / "barcodes.parquet")
    return SCRATCH / "barcodes.parquet"


def barcodes(place=False, k=3, **settings):
    modalities = [{"name": "latitude", "cost": 2, "kind": "geo", "columns": ["min_lat", "max_lat"]}] if place else []
    modalities.append({"name": "dna", "cost": 40, "kind": "dna", "columns": ["sequence"], "k": k})
    return TableDataModule(barcodes_table(), "order", modalities, id="bin", group="pair", **settings)


def families(**settings):
    """All the barcodes, of which few have a family: a long tail of classes."""
    modalities = barcodes(place=True, k=4).modalities
    path = folder() / "barcodes" / "barcodes.csv.gz"
    return TableDataModule(path, "family", modalities, id="bin", group="pair", **settings)


def wine(**settings):
    return WineDataModule(**settings)


def _priced(path, label, priced, **settings):
    modalities = [{"name": name, "cost": cost, "columns": columns} for name, (cost, columns) in priced.items()]
    return TableDataModule(path, label, modalities, **settings)


def spam(**settings):
    path = folder() / "spam" / "spam.csv.gz"
    columns = pd.read_csv(path, nrows=0).columns.drop("Outcome")
    return _priced(path, "Outcome", {name: (1, [name]) for name in columns}, **settings)


def digits(**settings):
    found = load_digits(as_frame=True)
    return _priced(
        found.frame, "target", {name: (1, [name]) for name in found.data if found.data[name].std()}, **settings
    )


def heart(**settings):
    draw = {"fees": {"blood draw": 2.10}}
    modalities = [
        {"name": "history", "cost": 4, "columns": ["age", "sex", "cp", "trestbps"], "categorical": ["cp"]},
        {"name": "chol", "cost": 5.17, "columns": ["chol"]} | draw,
        {"name": "fbs", "cost": 3.10, "columns": ["fbs"]} | draw,
        {"name": "restecg", "cost": 15.5, "columns": ["restecg"], "categorical": ["restecg"]},
        {"name": "exercise", "cost": 89.3, "columns": ["exang", "oldpeak", "slope"], "categorical": ["slope"]},
        {"name": "fluoroscopy", "cost": 100.9, "columns": ["ca"]},
        {"name": "thallium", "cost": 103.9, "columns": ["thalach", "thal"], "categorical": ["thal"]},
    ]
    return TableDataModule(folder() / "heart" / "heart.csv", "disease", modalities, **settings)


def liver(**settings):
    """Donors against patients. The seven suspect donors are left out."""
    table = pd.read_csv(folder() / "liver" / "liver.csv").query("not Category.str.startswith('0s')")
    table = table.assign(status=table.Category.str.startswith("0").map({True: "well", False: "sick"}))
    modalities = [
        {"name": "chart", "cost": 0, "columns": ["Age", "Sex"], "given": True},
        {"name": "transaminases", "cost": 10.48, "columns": ["AST", "ALT"]},
        {"name": "cholestasis", "cost": 17.4, "columns": ["GGT", "BIL", "ALP"]},
        {"name": "synthesis", "cost": 16.5, "columns": ["CHE", "ALB", "PROT"]},
    ]
    return TableDataModule(table, "status", modalities, **{"calibration": 0.3} | settings)


def _from_price_list(name, table, label, **settings):
    prices = pd.read_csv(folder() / name / "prices.csv")
    priced = {row.test: (row.price, row.columns.split(" + ")) for row in prices.itertuples()}
    return _priced(table, label, priced, **settings)


def diabetes(cycles=(2005, 2007, 2009), **settings):
    table = pd.read_csv(folder() / "diabetes" / "adults.csv.gz")
    return _from_price_list("diabetes", table[table.cycle.isin(cycles)], "status", id="SEQN", **settings)


def appendicitis(label="Diagnosis", **settings):
    """Many children lack a test, so it needs `within_orders`."""
    source = _from_price_list("appendicitis", folder() / "appendicitis" / "children.csv", label, id="id", **settings)
    source.modalities[0].given = True
    return source


def imaged_children(**settings):
    """Those who had the exam, a blood count, CRP and ultrasound."""
    source = appendicitis()
    modalities = [modality for modality in source.modalities if modality.name != "urine"]
    table = pd.read_csv(folder() / "appendicitis" / "children.csv")
    complete = np.all([table[modality.columns].notna().any(axis=1) for modality in modalities], 0)
    return TableDataModule(table[complete], "Diagnosis", modalities, id="id", **settings)


def gas(batches=(1, 2), **settings):
    table = pd.read_csv(folder() / "gas" / "gas.csv.gz")
    fours = {f"from {first}": (1, [f"s{n:02}_*" for n in range(first, first + 4)]) for first in (1, 5, 9, 13)}
    return _priced(table[table.batch.isin(batches)], "gas", fours, id="id", **settings)


def nhanes(complete=False, **settings):
    tests = {
        "Sedimentation rate": 3.00,
        "Red blood cells": 3.35,
        "Serum Protein": 4.07,
        "Serum Albumin": 5.50,
        "White blood cells": 7.18,
        "Serum Cholesterol": 14.88,
    }
    priced = {"visit": (0, ["Age", "Sex", "Systolic BP", "Pulse pressure", "BMI"])}
    priced |= {name: (cost, [name]) for name, cost in tests.items()}
    path = folder() / "nhanes" / "nhanes.csv.gz"
    return _priced(
        pd.read_csv(path).dropna(subset=list(tests)) if complete else path, "died_in_10_years", priced, **settings
    )


def reviews():
    review = {"name": "review", "cost": 10, "kind": "text", "columns": ["Review Text"]}
    return TableDataModule(folder() / "reviews" / "reviews.csv.gz", "Recommended IND", [review])


@cache
def insects_table():
    """With each read once, so that no test read is a reference too."""
    table = pd.read_csv(folder() / "bold-insects" / "specimens.csv.gz").sample(frac=1, random_state=0)
    return table.assign(read=table.nucleotides.str.replace("-", "").str.strip("N")).drop_duplicates("read")


def insects(table, place=False, **settings):
    modalities = [{"name": "place", "cost": 2, "kind": "geo", "columns": ["lat", "lon", "country"]}] if place else []
    modalities.append({"name": "barcode", "cost": 40, "kind": "dna", "columns": ["read"]})
    return TableDataModule(table, "species", modalities, id="processid", ranks=["genus", "family", "order"], **settings)
