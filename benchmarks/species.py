"""Species by their barcodes, beside vsearch. Real data, but for the part on scale."""

import subprocess
import sys
import time

import numpy as np
import pandas as pd
import torch

from alma_lightning import LaplaceNetwork, Rows, TableDataModule, load
from alma_lightning.cases import Split
from alma_lightning.files.table import Table
from alma_lightning.planning.calibrating import recalibrate
from alma_lightning.training.together import fit_together
from benchmarks import data
from benchmarks.common import fit, measured, race, spread, table, without_verdict

SPLITS = 5
BACKWARDS = str.maketrans("ACGT", "TGCA")
ONE_READING = str.maketrans("WYRI", "ATGG")
FOLMER = ["GGTCAACAAATCATAAAGATATTGG", "TAAACTTCAGGGTGACCAAAAAATCA"]
LERAY = ["GGWACWGGWTGAACWGTWTAYCCYCC", "TAIACYTCIGGRTGICCRAARAAYCA"]
AFTER_THE_BARCODE = "TG.TT.TT.GG.CA.CC.GA.*"
SIZES = {"test": 2000, "calibration": 2000, "validation": 2000}


def split(seed):
    """A tenth of the species are held out whole."""
    insects = data.insects_table()
    species = insects.species.unique()
    new = insects.species.isin(np.random.default_rng(seed).choice(species, len(species) // 10, replace=False))
    return insects[~new], insects[new]


def vsearch(references, queries):
    """The best hit's species, on either strand."""
    for name, rows in (("references", references), ("queries", queries)):
        (data.SCRATCH / f"{name}.fa").write_text("".join(f">{place}\n{read}\n" for place, read in enumerate(rows.read)))
    options = (
        f"--usearch_global queries.fa --db references.fa --id 0.7 --strand both --threads {torch.get_num_threads()}"
    )
    subprocess.run(["vsearch", "--quiet", *options.split(), "--blast6out", "hits"], cwd=data.SCRATCH, check=True)
    hits = pd.read_csv(data.SCRATCH / "hits", sep="\t", header=None).sort_values(2, ascending=False).drop_duplicates(0)
    return pd.Series(references.species.to_numpy()[hits[1]], hits[0]).reindex(range(len(queries))).to_numpy()


def best_hit(model, cases):
    """The nearest reference's species, as vsearch gives one even where two fit alike."""
    decider = model.decider()
    decider.keep_going = True  # a read that is refused counts as wrong
    return data.insects_table().set_index("processid").species.reindex(decider.decide(Table(cases)).nearest).to_numpy()


def with_errors(reads, rate, seed):
    random = np.random.default_rng(seed)

    def misread(read):
        letters = np.array(list(read))
        for place in np.flatnonzero(random.random(len(letters)) < rate):
            letters[place] = random.choice([each for each in "ACGT" if each != letters[place]])
        return "".join(letters)

    return reads.map(misread)


def between(reads, primers):
    """With the primers on, as a sequencer gives them."""
    forward, reverse = (each.translate(ONE_READING) for each in primers)
    return forward + reads + reverse.translate(BACKWARDS)[::-1]


def leray_region(reads):
    """The barcode's last 313 letters. Some records go on to the end of the gene."""
    return reads.str.replace(AFTER_THE_BARCODE, "", regex=True).str[-313:]


def short_reads(seed):
    """313 letters between Leray's primers, against references that are cut at the forward one."""
    source = data.insects(split(seed)[0], **SIZES)
    source.modalities[0].options = {"primers": LERAY}
    model, store = fit(source, seed, estimator="NearestReference")
    test = store.cases.table[(store.cases.split == Split.TEST).numpy()]
    bare = leray_region(test.read)
    reads = {"": bare, ", and the primers on": between(bare, LERAY)}
    right = {
        name: (best_hit(model.fitted, test.assign(read=own)) == test.species).mean() for name, own in reads.items()
    }
    right |= {", by vsearch": (vsearch(references_of(store.cases), test.assign(read=bare)) == test.species).mean()}
    return {f"species right, Leray region, with `primers`{name}": share for name, share in right.items()}


def references_of(cases):
    return cases.table[(cases.split <= Split.VALIDATION).numpy()]


def barcodes_alone(seed):
    known, new = split(seed)
    model, store = fit(data.insects(known, **SIZES), seed, estimator="NearestReference", alpha=0.05)
    cases, model = store.cases, model.fitted
    test = cases.table[(cases.split == Split.TEST).numpy()]
    references, found = references_of(cases), {}

    def ours():
        """From the references' letters on, as vsearch starts from its files."""
        model.encoders[0](references[["read"]])
        model.predictor.estimators[0]._forget_index()
        found["ours"] = best_hit(model, test)

    times = race(1, ours=ours, peer=lambda: found.update(peer=vsearch(references, test)))
    found["reversed"] = best_hit(model, test.assign(read=test.read.str.translate(BACKWARDS).str[::-1]))
    found["short"] = best_hit(model, test.assign(read=test.read.str[-313:]))
    found["region"] = best_hit(model, test.assign(read=leray_region(test.read)))
    found["primed"] = best_hit(model, test.assign(read=between(test.read, FOLMER)))
    right = {name: (own == test.species.to_numpy()).mean() for name, own in found.items()}
    recalibrate(model, {}, {"novelty": 0.05})
    letters = ["".join(own) for own in np.random.default_rng(seed).choice(list("ACGT"), (400, 650))]
    strangers = model.decide(new)
    flagged = strangers.reason == "novel"
    named = flagged & (strangers.decision == "answer")
    wrong = [new.loc[row, rank] != label for row, rank, label in strangers[named][["rank", "label"]].itertuples()]
    return {
        "species right, ALMA": right["ours"],
        "species right, vsearch": right["peer"],
        "species right, reversed reads": right["reversed"],
        "species right, last 313 letters": right["short"],
        "species right, Leray region": right["region"],
        "species right, with the primers on": right["primed"],
        "seconds, ALMA": times["ours"],
        "seconds, vsearch": times["peer"],
        "flagged, known species": (model.decide(test).reason == "novel").mean(),
        "flagged, with 2% errors": (
            model.decide(test.assign(read=with_errors(test.read, 0.02, seed))).reason == "novel"
        ).mean(),
        "flagged, species held out": flagged.mean(),
        "flagged, random letters": (model.decide(pd.DataFrame({"read": letters})).reason == "novel").mean(),
        "flagged cases of new species that get a coarser taxon": named.sum() / flagged.sum(),
        "of those, at genus or family": strangers["rank"][named].isin(["genus", "family"]).mean(),
        "flagged cases of new species that get a wrong one": sum(wrong) / flagged.sum(),
    }


def place_first(seed):
    """Of the specimens that have a place."""
    source = data.insects(split(seed)[0].dropna(subset=["lat", "lon", "country"], how="all"), place=True, **SIZES)
    test = fit(source, seed, estimator="NearestReference", alpha=0.02, novelty=0.02)[0].metrics["test"]
    return {
        "place first: coverage": test["coverage"],
        "place first: answered at species rank": test["answered"],
        "place first: bill": test["mean_cost"] / test["full_cost"],
    }


def generated(classes):
    """Three reads of each species, 1% apart. Species lie 8% from their genus, and genera 15% from one root."""
    random = np.random.default_rng(0)

    def offspring(parents, each, rate):
        reads = parents.repeat(each, 0)
        return np.where(
            random.random(reads.shape, np.float32) < rate, random.integers(4, size=reads.shape, dtype=np.uint8), reads
        )

    genera = offspring(random.integers(4, size=(1, 400), dtype=np.uint8), classes // 10, 0.15)
    reads = np.frombuffer(b"ACGT", np.uint8)[offspring(offspring(genera, 10, 0.08), 3, 0.01)]
    species = np.arange(len(reads)) // 3
    names = {"species": [f"species {each}" for each in species], "genus": [f"genus {each // 10}" for each in species]}
    return pd.DataFrame(names | {"id": np.arange(len(reads)), "read": [read.tobytes().decode() for read in reads]})


def at_scale(classes, folder):
    """A job with its report and a label sheet, and then 2,000 decisions."""
    from lightning.pytorch import Trainer

    from alma_lightning import ALMAController, Cascade

    cases, dna = generated(classes), {"name": "barcode", "cost": 1, "kind": "dna", "columns": ["read"]}
    pooled = cases.assign(**{rank: cases[rank].mask(cases.id.isin(range(0, 3000, 3))) for rank in ("species", "genus")})
    start = time.perf_counter()
    for rounds in (1, 0):
        source = TableDataModule(pooled, "species", [dna], id="id", ranks=["genus"], **SIZES)
        settings = {"logger": False, "enable_progress_bar": False, "default_root_dir": folder}
        model = Cascade(estimator="NearestReference", novelty=0.02)
        Trainer(callbacks=ALMAController(rounds), **settings).fit(model, datamodule=source)
    middle = time.perf_counter()
    load(f"{folder}/alma.ckpt").decide(cases.head(2000))
    print(f"{middle - start:.0f} | {time.perf_counter() - middle:.1f} | {model.metrics['test']['answered']:.3f}")


def laplace():
    labels = torch.arange(10_000) % 1000
    estimator, features = LaplaceNetwork(epochs=20), torch.randn(1000, 64)[labels] + torch.randn(10_000, 64)
    estimator.begin(Rows(features, labels))
    fit_together([estimator])
    print(f"{(estimator.predict(features[:2000]).probabilities.argmax(1) == labels[:2000]).double().mean():.3f}")


def scale():
    rows = []
    for classes in (5000, 50_000):
        _, peak, output = measured("-m", "benchmarks.species", "at_scale", classes, data.SCRATCH / str(classes))
        rows.append([f"{classes:,}", f"{3 * classes:,}", output.splitlines()[-1], f"{peak:.2f}"])
    header = ["classes", "reads", "seconds for a sheet and a fit", "seconds to load and decide", "answered", "peak GiB"]
    table("Generated reads of 400 letters", header, rows)
    seconds, peak, accuracy = measured("-m", "benchmarks.species", "laplace")
    print(f"Laplace with 1,000 classes: {seconds:.0f} s, {peak:.2f} GiB, {accuracy} right on its training rows.")


def real():
    with without_verdict():
        runs = pd.DataFrame([barcodes_alone(seed) | short_reads(seed) | place_first(seed) for seed in range(SPLITS)])
    table(f"BOLD insects, {SPLITS} splits", ["figure", "mean"], [[name, spread(own, 4)] for name, own in runs.items()])


if __name__ == "__main__":
    if sys.argv[1:2] == ["at_scale"]:
        at_scale(int(sys.argv[2]), sys.argv[3])
    else:
        for part in sys.argv[1:] or ["real", "scale"]:
            globals()[part]()
