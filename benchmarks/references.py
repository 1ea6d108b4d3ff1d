"""From FASTA to a lab's tables: 16S beside SINTAX, and growing the references. Real data, but for the part on scale."""

import gzip
import re
import subprocess
import sys
import time
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from alma_lightning import TableDataModule
from benchmarks import data
from benchmarks.common import fit, race, spread, table
from benchmarks.jobs import alma

SPLITS = range(5)
V4 = ["GTGYCAGCMGCCGCGGTAA", "GGACTACNVGGGTWTCTAAT"]
BETWEEN_THEM = re.compile("GTG[CT]CAGC[AC]GCCGCGGTAA(.{200,300})ATTAGA[AT]ACCC[CGT].GTAGTCC")
RANKS = ["family", "order", "class", "phylum", "domain"]
ALPHAS = np.geomspace(0.005, 0.3, 24).round(4)


def isolates():
    """With each one's V4 read, where both primers match exactly."""
    with gzip.open(data.folder() / "16s" / "ten_16s.fa.gz", "rt") as file:
        records = [each.split("\n", 1) for each in file.read().split(">")[1:]]
    found = pd.DataFrame(records, columns=["header", "gene"])
    found["gene"] = found.gene.str.replace("\n", "").str.upper()
    return found.assign(genus=found.header.str.extract("g:([^,;]+)"), sequence=found.gene.str.extract(BETWEEN_THEM))


def write_fasta(name, headers, reads):
    Path(name).write_text("".join(f">{header}\n{read}\n" for header, read in zip(headers, reads, strict=True)))


def vsearch(options):
    subprocess.run(["vsearch", "--quiet", "--threads", str(torch.get_num_threads()), *options.split()], check=True)


def sintax(reads, database):
    write_fasta("reads.fa", reads.index, reads.sequence)
    vsearch(f"--sintax reads.fa --db {database} --sintax_cutoff 0.8 --randseed 1 --tabbedout hits")
    hits = pd.read_csv("hits", sep="\t", header=None, index_col=0)
    return hits[3].str.extract("g:([^,]+)")[0].reindex(reads.index)


def genera(model, reads):
    decided = model.decide(reads)
    return decided.label.where(decided["rank"] == "genus")


def right_and_wrong(answers, reads):
    return (answers == reads.genus).sum(), (answers.notna() & (answers != reads.genus)).sum()


def sixteen_s_split(seed):
    shuffled = isolates().sample(frac=1, random_state=seed)
    size = len(shuffled) // 8
    test, validation = (shuffled[part * size : (part + 1) * size].dropna() for part in (0, 1))
    references = shuffled[2 * size :]
    write_fasta("references.fa", references.header, references.gene)
    write_fasta("cut.fa", references.header, references.sequence.fillna(references.gene))
    known, found = test[test.genus.isin(references.genus)], {"test reads": len(test)}
    for name, options in {"without `primers`": {}, "with `primers`": {"primers": V4}}.items():
        dna = {"name": "read", "cost": 1, "kind": "dna", "columns": ["sequence"], "options": options}
        source = TableDataModule("references.fa", "genus", [dna], ranks=RANKS, calibration="cross", test=0)
        start = time.perf_counter()
        model, _ = fit(source, seed, estimator="NearestReference", order="adaptive", novelty=0.02)
        found["seconds to fit"], decided = time.perf_counter() - start, model.decide(known)
        covered = [
            genus in own.split("|") or "more" in own for genus, own in zip(known.genus, decided["set"], strict=True)
        ]
        found[f"known genera covered, {name}"] = np.mean(covered)
        found[f"promised, {name}"] = (decided.promised == "yes").mean()
    for name, database in {"SINTAX": "references.fa", "SINTAX on cut references": "cut.fa"}.items():
        _, allowed = right_and_wrong(sintax(validation, database), validation)
        for alpha in ALPHAS[::-1]:
            if right_and_wrong(genera(model.recalibrate(alpha=float(alpha)), validation), validation)[1] <= allowed:
                break
        ours, theirs = right_and_wrong(genera(model, test), test), right_and_wrong(sintax(test, database), test)
        found |= {f"{name}: right": theirs[0], f"{name}: wrong": theirs[1], f"{name}: matching alpha": alpha}
        found |= {
            f"{name}: right, ALMA less it": ours[0] - theirs[0],
            f"{name}: wrong, ALMA less it": ours[1] - theirs[1],
        }

    def from_the_references_letters():
        model.fitted.predictor.estimators[0]._forget_index()
        genera(model, test)

    times = race(1, ALMA=from_the_references_letters, SINTAX=lambda: sintax(test, "references.fa"))
    return found | {f"seconds, {name}": seconds for name, seconds in times.items()}


def sixteen_s(splits=SPLITS):
    runs = pd.DataFrame(map(sixteen_s_split, splits))
    table(f"16S, {len(runs)} splits", ["figure", "mean"], [[name, spread(own)] for name, own in runs.items()])


def fit_reference(name):
    """Seconds and peak GiB of the fit that `init` proposes."""
    alma("init", f"{name}.fa", "--label", "species")
    return alma("fit", "--config", f"{name}.yaml")[:2]


def growing():
    insects, times = data.insects_table(), []
    headers = insects.processid + ";tax=o:" + insects.order + ",f:" + insects.family + ",g:" + insects.genus
    insects = insects.assign(header=headers + ",s:" + insects.species)
    for seed in SPLITS:
        shuffled = insects.sample(frac=1, random_state=seed)
        for name, own in {f"insects{seed}": shuffled[:20_000], "new": shuffled[20_000:20_100]}.items():
            write_fasta(f"{name}.fa", own.header, own.read)
        fitting, _ = fit_reference(f"insects{seed}")
        files = "--ckpt_path", f"runs/insects{seed}/alma.ckpt", "--input", "new.fa", "--output", f"grown{seed}.ckpt"
        times.append([fitting, updating := alma("update", *files)[0], updating / fitting])
    row = [spread(own, 2) for own in np.transpose(times)]
    table("100 specimens more than 20,000", ["`fit`, s", "`update`, s", "share"], [row])


def scale():
    """Ten reads of each species, 1% apart. Species lie 8% from their genus, and genera 15% from one root."""
    random, rows = np.random.default_rng(0), []

    def offspring(parents, each, rate):
        reads = parents.repeat(each, 0)
        changed = random.random(reads.shape, np.float32) < rate
        return np.where(changed, random.integers(4, size=reads.shape, dtype=np.uint8), reads)

    for count in (50_000, 500_000):
        ancestors = offspring(random.integers(4, size=(1, 400), dtype=np.uint8), count // 100, 0.15)
        reads = np.frombuffer(b"ACGT", np.uint8)[offspring(offspring(ancestors, 10, 0.08), 10, 0.01)]
        headers = (f"r{row};tax=g:G{row // 100},s:S{row // 10}" for row in range(count))
        write_fasta(f"generated{count}.fa", headers, (read.tobytes().decode() for read in reads))
        rows.append([f"{count:,}", "{:.0f} | {:.2f}".format(*fit_reference(f"generated{count}"))])
    table("`fit` on generated reads of 400 letters", ["references", "seconds", "peak GiB"], rows)


if __name__ == "__main__":
    with chdir(data.SCRATCH):
        for part in sys.argv[1:] or ["sixteen_s", "growing", "scale"]:
            globals()[part]()
