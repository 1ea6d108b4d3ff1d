"""Beetles of new traps and new species, whose barcodes are stand-ins. It was tuned on seeds from 100."""

import tarfile
from functools import cache

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from alma_lightning import Modality, TableDataModule
from benchmarks import data
from benchmarks.barcodes import DRAFTED, best_hits
from benchmarks.common import by_run, fitted
from benchmarks.recording import ROOT

BACKBONES = {"DINOv2": "vit_small_patch14_dinov2.lvd142m", "ResNet-18": "resnet18.a1_in1k"}
MODALITIES = [
    {"name": "site", "cost": 0, "columns": ["site"]},
    {"name": "photo", "cost": 1, "columns": ["photo_*"], "encoding": "standard"},
    {"name": "barcode", "cost": 40, "columns": ["read"], "kind": "dna"},
]
PLATE, TRAY = 96, 500
CUT_OFFS, IDENTITIES = 1 - np.geomspace(1e-6, 0.9, 400), np.arange(90, 100.1, 0.5)
KEPT = ROOT / "runs" / "trays"


@cache
def beetles(backbone=BACKBONES["DINOv2"]):
    """With their photos' embeddings, which are made once."""
    home, kept = data.folder() / "beetles", KEPT / f"{backbone}.npy"
    whole = pd.read_csv(home / "beetles.csv.gz").rename(columns={"stand_in_barcode": "read"})
    if not kept.exists():
        with tarfile.open(home / "photos.tar") as photos:
            photos.extractall(data.SCRATCH, filter="data")
        photo = Modality("photo", 1, ["photo"], kind="image", backbone=backbone)
        encoder = photo.encoder_class.fit(photo, whole)
        KEPT.mkdir(parents=True, exist_ok=True)
        np.save(kept, encoder(whole[["photo"]].map(data.SCRATCH.joinpath)).numpy())
    return whole.drop(columns="photo").join(pd.DataFrame(np.load(kept)).add_prefix("photo_"))


def split(seed, backbone):
    """A quarter of the traps and a fifth of the species are left out. The later cases are those of either."""
    whole, random = beetles(backbone), np.random.default_rng(seed)
    strangers, traps = (
        random.choice(values, len(values) // part, replace=False)
        for values, part in ((whole.species.unique(), 5), (whole.trap.unique(), 4))
    )
    is_later = whole.species.isin(strangers) | whole.trap.isin(traps)
    known, later = whole[~is_later], whole[is_later]
    return known, later.assign(is_new=~later.species.isin(known.species))


def names(model, cases):
    """The species, if it is named, and whether the case was sequenced."""
    decided = model.decide(cases, read_all=False)
    return decided.label.where(decided["rank"] == "species"), decided.bought.str.contains("barcode")


def by_the_script(known, later):
    """For each of its settings, logistic regression with a cut-off and then vsearch: (wrong, sequenced, right)."""

    def inputs(rows):
        sites = pd.get_dummies(rows.site).reindex(columns=known.site.unique(), fill_value=False)
        return np.hstack([rows.filter(like="photo_"), sites])

    scaler = StandardScaler().fit(inputs(known))
    model = LogisticRegression(max_iter=500).fit(scaler.transform(inputs(known)), known.species)
    probabilities = model.predict_proba(scaler.transform(inputs(later)))
    reads = later.read.drop_duplicates()
    is_right = model.classes_[probabilities.argmax(1)] == later.species.to_numpy()
    hits = best_hits(known.drop_duplicates(["read", "species"]), reads, 0.8).set_axis(reads).reindex(later.read)
    hit_is_right, found = hits.species.to_numpy() == later.species.to_numpy(), []
    for cut_off in CUT_OFFS:
        is_sure = probabilities.max(1) >= cut_off
        for identity in IDENTITIES:
            matched = ~is_sure & (hits.identity.to_numpy() >= identity)
            right = (is_sure & is_right).sum() + (matched & hit_is_right).sum()
            found.append([is_sure.sum() + matched.sum() - right, (~is_sure).sum(), right])
    return pd.DataFrame(found, columns=["wrong", "sequenced", "right"])


def figures(model, later, script):
    """The script is tuned on the very cases, to sequence fewest with no more wrong names, and nearly as many right."""
    (named, sequenced), new = names(model, later), later[later.is_new]
    right = named == later.species
    fitting = script[(script.wrong <= (named.notna() & ~right).sum()) & (script.right >= 0.98 * right.sum())]
    fitting = fitting if len(fitting) else script[script.wrong == script.wrong.min()]
    return {
        "% of new species given a known name": 100 * named[new.index].notna().groupby(new.species).mean().mean(),
        "% of known ones sequenced": 100 * sequenced[~later.is_new].mean(),
        "% named rightly": 100 * right[~later.is_new].mean(),
        "all sequenced": sequenced.sum(),
        "that, less the script's": sequenced.sum() - fitting.sequenced.min(),
    }


def plate(model, later, seed):
    """How many of a tray are named rightly by one plate of barcodes."""
    tray = later.sample(TRAY, random_state=seed)
    photographed, is_settled = tray.drop(columns="read"), names(model, tray)[0] == tray.species
    by_priority = model.decide(photographed, budget=40 * PLATE).query("decision == 'acquire'").index
    least_sure = model.decide(photographed).query("decision == 'acquire'").probability.nsmallest(PLATE).index
    return {"named by a plate": is_settled[by_priority].sum(), "least confident first": is_settled[least_sure].sum()}


def trays(seeds):
    found = [{} for _ in seeds]
    for name, backbone in BACKBONES.items():
        for seed, runs in zip(seeds, found, strict=True):
            known, later = split(seed, backbone)
            roles = {"id": "id", "group": "trap", "ranks": ["genus", "tribe"]}
            source = TableDataModule(known, "species", MODALITIES, calibration="cross", test=0, **roles)
            model, script = fitted(source, seed, **DRAFTED)[0], by_the_script(known, later)
            runs[name] = figures(model, later, script) | plate(model, later, seed)
            runs[f"{name}, `alpha_new: null`"] = figures(model.recalibrate(alpha_new=None), later, script)
    return by_run("backbone", found, 1)
