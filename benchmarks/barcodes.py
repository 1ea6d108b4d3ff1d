"""Reads beside vsearch and its SINTAX. Real COI barcodes and 16S genes; the settings were tuned on seeds from 100."""

import gzip
import re
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd

from alma_lightning import TableDataModule
from alma_lightning.cases import Split
from benchmarks import data
from benchmarks.common import by_run, fit, fitted, without_verdict

DRAFTED = {"novelty": 0.02, "min_probability": 0.9}  # by `init`
V4 = re.compile("GTG[CT]CAGC[AC]GCCGCGGTAA(.{200,300})ATTAGA[AT]ACCC[CGT].GTAGTCC")
AFTER_THE_BARCODE = "TG.TT.TT.GG.CA.CC.GA.*"


def vsearch(command, names, references, reads):
    """Its table, indexed by each read's place."""
    for file, headers, letters in (("references.fa", names, references), ("reads.fa", range(len(reads)), reads)):
        Path(file).write_text("".join(f">{header}\n{read}\n" for header, read in zip(headers, letters, strict=True)))
    subprocess.run(f"vsearch --quiet --threads 1 --db references.fa --strand both {command} hits".split(), check=True)
    return pd.read_csv("hits", sep="\t", header=None, index_col=0)


def best_hits(known, reads, least_identity):
    command = f"--usearch_global reads.fa --id {least_identity} --blast6out"
    hits = vsearch(command, range(len(known)), known.read, reads).sort_values(2).groupby(level=0).tail(1)
    hits = pd.DataFrame({"species": known.species.to_numpy()[hits[1]], "identity": hits[2]})
    return hits.reindex(range(len(reads))).set_axis(reads.index)


def sintax(known, reads, ranks):
    """The best guess at the first of these ranks, and its confidence."""
    lineages = (",".join(f"{rank[0]}:{row[rank]}" for rank in reversed(ranks)) for _, row in known.iterrows())
    names = [f"{number};tax={lineage};" for number, lineage in enumerate(lineages)]
    hits = vsearch("--sintax reads.fa --randseed 1 --tabbedout", names, known.read, reads)[1]
    guesses = (
        hits.reindex(range(len(reads))).set_axis(reads.index).str.extract(rf"\b{ranks[0][0]}:([^,]+)\(([\d.]+)\)$")
    )
    return guesses[0], guesses[1].astype(float).fillna(0)


def beside_vsearch(seed):
    """A tenth of the species are held out. The times are from the references' letters on, as vsearch has them."""
    insects = data.insects_table()
    species = insects.species.unique()
    known = insects[
        ~insects.species.isin(np.random.default_rng(seed).choice(species, len(species) // 10, replace=False))
    ]
    with without_verdict():
        source = data.insects(known, test=2000, calibration=2000, validation=2000)
        cascade, store = fit(source, seed, estimator="NearestReference")
    model, table, split = cascade.fitted, store.cases.table, store.cases.split.numpy()
    references, test = table[split <= Split.VALIDATION], table[split == Split.TEST]
    (encoder,), (estimator,) = model.encoders, model.predictor.estimators

    def search(reads):
        encoder(references[["read"]])
        estimator._forget_index()
        return np.array(model.classes)[estimator.index.nearest(encoder(reads.to_frame())).classes[:, 0]]

    def decide(reads):
        encoder(references[["read"]])
        estimator._forget_index()
        return insects.set_index("processid").species.reindex(model.decide(reads.to_frame()).nearest)

    ways = {"vsearch": lambda reads: best_hits(references, reads, 0.7).species, "ALMA's search": search}
    runs, short = {}, test.read.str.replace(AFTER_THE_BARCODE, "", regex=True).str[-313:]
    for name, way in (ways | {"ALMA's whole `decide`": decide}).items():
        start, found = time.perf_counter(), way(test.read)
        runs[name] = {"seconds": time.perf_counter() - start}
        runs[name]["times as fast"] = runs["vsearch"]["seconds"] / runs[name]["seconds"]
        for title, named in (("% right", found), ("from the last 313 letters", way(short))):
            runs[name][title] = 100 * (np.asarray(named) == test.species.to_numpy()).mean()
    return runs


def best_hit(seeds):
    return by_run("search", [beside_vsearch(seed) for seed in seeds], 2)


def isolates():
    """The V4 reads of those in which both primers match exactly."""
    with gzip.open(data.folder() / "16s" / "ten_16s.fa.gz", "rt") as file:
        headers, genes = pd.DataFrame(record.split("\n", 1) for record in file.read().split(">")[1:]).T.to_numpy()
    taxa = {
        rank: pd.Series(headers).str.extract(rf"\b{rank[0]}:([^,;]+)")[0]
        for rank in ("genus", "family", "order", "class")
    }
    found = pd.DataFrame(taxa | {"read": pd.Series(genes).str.replace("\n", "").str.upper().str.extract(V4)[0]})
    return found.dropna(subset=["read", "genus"]).fillna("other"), list(taxa)


def with_taxa_left_out(whole, ranks, seed):
    """A fifth of the taxa are left out, and up to 500 reads of the others. Of a new taxon, five reads are tried."""
    shuffled, rank = whole.sample(frac=1, random_state=seed).reset_index(drop=True), ranks[0]
    taxa = shuffled[rank].unique()
    is_new = shuffled[rank].isin(np.random.default_rng(seed).choice(taxa, len(taxa) // 5, replace=False))
    tested, known = shuffled[~is_new][:500], shuffled[~is_new][500:]
    tested, new = tested[tested[rank].isin(known[rank])], shuffled[is_new].groupby(rank).head(5)
    later, dna = pd.concat([tested, new]), {"name": "barcode", "cost": 1, "kind": "dna", "columns": ["read"]}
    model = fitted(TableDataModule(known, rank, [dna], ranks=ranks[1:], calibration="cross", test=0), seed, **DRAFTED)[
        0
    ]

    def scored(named):
        return {
            "new taxa given a known name": named[new.index].notna().groupby(new[rank]).mean().mean(),
            "known ones right": (named[tested.index] == tested[rank]).mean(),
            "wrong": (named[tested.index].notna() & (named[tested.index] != tested[rank])).mean(),
        }

    def ours():
        decided = model.decide(later[["read"]])
        return scored(decided.label.where(decided["rank"] == rank))

    runs, (guesses, confidence) = {"ALMA": ours()}, sintax(known, later.read, ranks)
    curve = pd.DataFrame([scored(guesses.where(confidence >= cut / 100)) for cut in range(102)])[::-1]
    # Its confidence comes in hundredths and piles up at 1, so the same share lies between two cut-offs.
    share = runs["ALMA"]["new taxa given a known name"]
    runs["SINTAX at the same share"] = {name: np.interp(share, curve.iloc[:, 0], curve[name]) for name in curve}
    model.recalibrate(alpha_new=None)
    return runs | {"ALMA, `alpha_new: null`": ours(), "SINTAX at 0.8": curve.loc[80].to_dict()}


def new_taxa(seeds):
    markers = {"16S genera": isolates(), "COI species": (data.insects_table(), ["species", "genus", "family", "order"])}
    return [
        {"reads": marker} | row
        for marker, reads in markers.items()
        for row in by_run("classifier", [with_taxa_left_out(*reads, seed) for seed in seeds])
    ]
