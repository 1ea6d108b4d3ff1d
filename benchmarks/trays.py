"""Beetles of new traps and new species, and reads of new taxa. The beetles' barcodes are stand-ins.

It was tuned on seeds from 100. Its arguments are parts, and any other seeds.
"""

import sys
import tarfile
import time
from contextlib import chdir
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from alma_lightning import Modality, TableDataModule
from benchmarks import data, references
from benchmarks.common import fit_as_given, show, table, without_verdict

SPLITS = 10
BACKBONES = ["vit_small_patch14_dinov2.lvd142m", "resnet18.a1_in1k"]
MODALITIES = [
    {"name": "site", "cost": 0, "columns": ["site"]},
    {"name": "photo", "cost": 1, "columns": ["photo_*"], "encoding": "standard"},
    {"name": "barcode", "cost": 40, "columns": ["read"], "kind": "dna"},
]
DRAFTED = {"novelty": 0.02, "min_probability": 0.9}
PLATE, TRAY = 96, 500
CUT_OFFS, IDENTITIES = 1 - np.geomspace(1e-6, 0.9, 400), np.arange(90, 100.1, 0.5)
KEPT = Path("runs/trays").absolute()


@cache
def beetles(backbone=BACKBONES[0]):
    """With their photos' embeddings, which are made once."""
    home, kept = data.folder() / "beetles", KEPT / f"{Path(backbone).name}.npy"
    whole = pd.read_csv(home / "beetles.csv.gz").rename(columns={"stand_in_barcode": "read"})
    if not kept.exists():
        with tarfile.open(home / "photos.tar") as photos:
            photos.extractall(data.SCRATCH, filter="data")
        photo = Modality("photo", 1, ["photo"], kind="image", backbone=backbone)
        encoder, start = photo.encoder_class.fit(photo, whole), time.process_time()
        KEPT.mkdir(parents=True, exist_ok=True)
        np.save(kept, encoder(whole[["photo"]].map(data.SCRATCH.joinpath)).numpy())
        print(f"{backbone}: {(time.process_time() - start) / len(whole):.3f} s a photo")
    return whole.drop(columns="photo").join(pd.DataFrame(np.load(kept)).add_prefix("photo_"))


def fitted(known, seed, **terms):
    """With the settings that `init` drafts."""
    source = TableDataModule(
        known, "species", MODALITIES, id="id", group="trap", ranks=["genus", "tribe"], calibration="cross", test=0
    )
    with without_verdict():
        return fit_as_given(source, seed, **DRAFTED | terms)[0]


def split(seed, backbone=BACKBONES[0]):
    """A quarter of the traps and a fifth of the species are left out. The later cases are those of either."""
    whole, random = beetles(backbone), np.random.default_rng(seed)
    strangers, traps = (
        random.choice(own, len(own) // part, replace=False)
        for own, part in ((whole.species.unique(), 5), (whole.trap.unique(), 4))
    )
    is_later = whole.species.isin(strangers) | whole.trap.isin(traps)
    known, later = whole[~is_later], whole[is_later]
    return known, later.assign(is_new=~later.species.isin(known.species))


def names(model, cases, rank="species"):
    """The name at that rank, if any, and whether the case was sequenced."""
    decided = model.decide(cases, read_all=False)
    return decided.label.where(decided["rank"] == rank), decided.bought.str.contains("barcode")


def with_and_without(model):
    yield "default", model
    yield "`alpha_new: null`", model.recalibrate(alpha_new=None)


def figures(later, named, sequenced):
    new, old = later[later.is_new], ~later.is_new
    return {
        "new taxa named": named[new.index].notna().groupby(new.species).mean().mean(),
        "known sequenced": sequenced[old].mean(),
        "known right": (named == later.species)[old].mean(),
        "known wrong": (named.notna() & (named != later.species))[old].mean(),
        "wrong names": (named.notna() & (named != later.species)).sum(),
        "sequenced": sequenced.sum(),
    }


def by_the_script(known, later):
    """For each of its settings, logistic regression with a cut-off and then vsearch: (wrong, sequenced, right)."""

    def inputs(rows):
        sites = pd.get_dummies(rows.site).reindex(columns=known.site.unique(), fill_value=False)
        return np.hstack([rows.filter(like="photo_"), sites])

    scaler = StandardScaler().fit(inputs(known))
    model = LogisticRegression(max_iter=500).fit(scaler.transform(inputs(known)), known.species)
    probabilities = model.predict_proba(scaler.transform(inputs(later)))
    is_right = model.classes_[probabilities.argmax(1)] == later.species.to_numpy()
    hits = vsearch(known.drop_duplicates(["read", "species"]), later.read.drop_duplicates()).reindex(later.read)
    hit_is_right, found = hits.species.to_numpy() == later.species.to_numpy(), []
    for cut_off in CUT_OFFS:
        is_sure = probabilities.max(1) >= cut_off
        for identity in IDENTITIES:
            matched = ~is_sure & (hits.identity.to_numpy() >= identity)
            right = (is_sure & is_right).sum() + (matched & hit_is_right).sum()
            found.append([is_sure.sum() + matched.sum() - right, (~is_sure).sum(), right])
    return pd.DataFrame(found, columns=["wrong", "sequenced", "right"])


def vsearch(known, reads):
    """Each read's best hit."""
    for name, own in (("references.fa", known.read), ("reads.fa", reads)):
        references.write_fasta(name, range(len(own)), own)
    references.vsearch("--usearch_global reads.fa --db references.fa --id 0.8 --strand both --blast6out hits")
    hits = pd.read_csv("hits", sep="\t", header=None).sort_values(2, ascending=False).drop_duplicates(0)
    return pd.DataFrame(
        {"species": known.species.to_numpy()[hits[1]], "identity": hits[2].to_numpy()}, reads.iloc[hits[0]]
    )


def beside_the_script(ours, script):
    """It is tuned on the very cases, to sequence fewest with no more wrong names, and with nearly as many right."""
    fitting = script[(script.wrong <= ours["wrong names"]) & (script.right >= 0.98 * ours["right names"])]
    fitting = fitting if len(fitting) else script[script.wrong == script.wrong.min()]
    return {"by the script": fitting.sequenced.min(), "ALMA less it": ours["sequenced"] - fitting.sequenced.min()}


def plate(model, later, seed):
    """How many of a tray are named rightly by one plate of barcodes."""
    tray = later.sample(TRAY, random_state=seed)
    photographed, is_settled = tray.drop(columns="read"), names(model, tray)[0] == tray.species
    asking = model.decide(photographed).query("decision == 'acquire'")
    chosen = {
        "priority": model.decide(photographed, budget=40 * PLATE).query("decision == 'acquire'").index,
        "least confident first": asking.probability.nsmallest(PLATE).index,
        "at random": asking.sample(min(PLATE, len(asking)), random_state=seed).index,
    }
    return {name: is_settled[rows].sum() for name, rows in chosen.items()} | {"asking": len(asking)}


def species(seeds, backbone=BACKBONES[0]):
    found, plates = [], []
    for seed in seeds:
        known, later = split(seed, backbone)
        model, script, runs = fitted(known, seed), by_the_script(known, later), {}
        plates.append({"a plate": plate(model, later, seed)})
        for run, under in with_and_without(model):
            named, sequenced = names(under, later)
            own = figures(later, named, sequenced) | {"right names": (named == later.species).sum()}
            runs[run] = own | beside_the_script(own, script)
        found.append(runs)
    show(f"Real beetles with stand-in barcodes, by {backbone}", found)
    show(f"Named rightly by {PLATE} barcodes among {TRAY}", plates)


def resnet(seeds):
    species(seeds, BACKBONES[1])


def genus(seeds):
    found = []
    for seed in seeds:
        known, later = split(seed)
        model, runs = fitted(known, seed), {}
        at_genus = later.assign(species=later.genus, is_new=~later.genus.isin(known.genus))
        for rank, alpha_new in product((None, "genus"), ("auto", None)):
            decided = model.recalibrate(rank=rank, alpha_new=alpha_new).decide(later, read_all=False)
            named = decided.label.str.partition(" ")[0].where(decided["rank"].isin(["species", "genus"]))
            runs[f"rank {rank}, alpha_new {alpha_new}"] = figures(
                at_genus, named, decided.bought.str.contains("barcode")
            )
        found.append(runs)
    show("Real beetles with stand-in barcodes, judged by their genus", found)


def sites(_):
    """A known species has a matching barcode if a reference of its own is 97% identical to it."""
    whole, found = beetles(), {}
    for seed, (site, later) in enumerate(whole.groupby("site")):
        known = whole[whole.site != site]
        hits = vsearch(known.drop_duplicates(["read", "species"]), later.read.drop_duplicates()).reindex(later.read)
        later = later[(hits.species.to_numpy() == later.species.to_numpy()) & (hits.identity.to_numpy() >= 97)]
        if len(later):
            named, sequenced = names(fitted(known, seed), later)
            found[site] = [len(later), named.notna().sum(), (named == later.species).sum(), sequenced.sum()]
    counts = pd.DataFrame(found, ["specimens", "named", "rightly", "sequenced"]).T
    counts.loc["all"] = counts.sum()
    table(
        "Real beetles with stand-in barcodes, at a site that was left out",
        ["site", *counts],
        counts.reset_index().to_numpy(),
    )


def sintax(known, later, ranks):
    """The best guess at the first of these ranks, and its confidence."""
    letters = {rank: "k" if rank == "domain" else rank[0] for rank in reversed(ranks)}
    lineages = [",".join(f"{letter}:{row[rank]}" for rank, letter in letters.items()) for _, row in known.iterrows()]
    references.write_fasta("references.fa", (f"{n};tax={own};" for n, own in enumerate(lineages)), known.read)
    references.write_fasta("reads.fa", later.index, later.read)
    references.vsearch("--sintax reads.fa --db references.fa --strand both --randseed 1 --tabbedout hits")
    hits = pd.read_csv("hits", sep="\t", header=None, index_col=0)[1].reindex(later.index)
    guesses = hits.str.extract(rf"\b{letters[ranks[0]]}:([^,]+)\(([\d.]+)\)$")
    return guesses[0], guesses[1].astype(float).fillna(0)


def reads_of(marker):
    if marker == "COI":
        return data.insects_table().drop_duplicates(["read", "species"]), ["species", "genus", "family", "order"]
    whole, ranks = references.isolates().dropna(subset=["sequence", "genus"]), ["genus", "family", "order", "class"]
    coarser = {rank: whole.header.str.extract(rf"\b{rank[0]}:([^,;]+)")[0].fillna("other") for rank in ranks[1:]}
    return whole.assign(read=whole.sequence, **coarser), ranks


def reads(seeds, marker, depth=0):
    """A fifth of the taxa are left out, and up to 500 reads of the others. Of a new taxon, five reads are tried."""
    (whole, ranks), found = reads_of(marker), []
    ranks = ranks[depth:]
    for seed in seeds:
        shuffled, rank = whole.sample(frac=1, random_state=seed).reset_index(drop=True), ranks[0]
        taxa = shuffled[rank].unique()
        is_new = shuffled[rank].isin(np.random.default_rng(seed).choice(taxa, len(taxa) // 5, replace=False))
        tested, known = shuffled[~is_new][:500], shuffled[~is_new][500:]
        tested, new = tested[tested[rank].isin(known[rank])], shuffled[is_new].groupby(rank).head(5)
        later, dna = pd.concat([tested, new]), {"name": "barcode", "cost": 1, "kind": "dna", "columns": ["read"]}
        source = TableDataModule(known, rank, [dna], ranks=ranks[1:], calibration="cross", test=0)
        with without_verdict():
            model = fit_as_given(source, seed, **DRAFTED)[0]

        def scored(named, new=new, tested=tested, rank=rank):
            return {
                "new taxa named": named[new.index].notna().groupby(new[rank]).mean().mean(),
                "known right": (named[tested.index] == tested[rank]).mean(),
                "known wrong": (named[tested.index].notna() & (named[tested.index] != tested[rank])).mean(),
            }

        runs = {"default": scored(names(model, later[["read"]], rank)[0])}
        guesses, confidence = sintax(known, later, ranks)
        curve = pd.DataFrame([scored(guesses.where(confidence >= cut / 100)) for cut in range(102)])[::-1]
        # Its confidence comes in hundredths and piles up at 1, so the same share lies between two cut-offs.
        share = runs["default"]["new taxa named"]
        runs["SINTAX at the same share"] = {name: np.interp(share, curve.iloc[:, 0], curve[name]) for name in curve}
        runs["SINTAX at 0.8"] = curve.loc[80].to_dict()
        runs["`alpha_new: null`"] = scored(names(model.recalibrate(alpha_new=None), later[["read"]], rank)[0])
        found.append(runs)
    show(f"Real {marker} reads, at {ranks[0]}", found)


def sixteen_s(seeds):
    reads(seeds, "16S")


def coi(seeds):
    reads(seeds, "COI")


def coi_genera(seeds):
    reads(seeds, "COI", depth=1)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {part.__name__: part for part in (species, resnet, genus, sites, sixteen_s, coi, coi_genera)}
    seeds = [int(each) for each in sys.argv[1:] if each.isdigit()] or range(SPLITS)
    with chdir(data.SCRATCH):
        for part in [each for each in sys.argv[1:] if not each.isdigit()] or parts:
            parts[part](seeds)
