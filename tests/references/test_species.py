"""Species by their nearest reference, ranks and novelty. Generated reads."""

import json
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import timm
import torch
import yaml

from alma_lightning import ALMAController, BioscanDataModule, DeepEnsemble, InputError, Modality, TableDataModule, load
from alma_lightning.beliefs import MOST_CLASSES_IN_FULL
from alma_lightning.datamodules.bioscan import METADATA
from alma_lightning.inference.novelty import Novelty
from alma_lightning.policy import Terms
from alma_lightning.policy.cohort import Cohort
from alma_lightning.references.reads import ReadIndex
from tests.datamodules.test_images import PHOTO, paint
from tests.support import MODALITIES, ROOT, config, encoded, fit, refusal, source, specimens, succeeds

DNA = {"name": "barcode", "cost": 40, "kind": "dna", "columns": ["read"]}
PLACE = {"name": "place", "cost": 2, "kind": "geo", "columns": ["lat"]}
RANKS = ["genus", "family"]


def insects(species=60, each=10, seed=0, letters=400):
    """Three species to a genus, and four genera to a family. The tree is the same for every seed."""
    tree, random = np.random.default_rng(0), np.random.default_rng([seed, 1])

    def offspring(parents, count, rate, random):
        reads = parents.repeat(count, 0)
        return np.where(random.random(reads.shape) < rate, random.integers(4, size=reads.shape), reads)

    families = offspring(tree.integers(4, size=(1, letters)), -(-species // 12), 0.15, tree)
    reads = offspring(offspring(offspring(families, 4, 0.08, tree), 3, 0.04, tree)[:species], each, 0.004, random)
    number = np.arange(len(reads)) // each
    return pd.DataFrame(
        {
            "specimen": [f"s{seed}-{row}" for row in range(len(reads))],
            "species": [f"G{k // 3} s{k}" for k in number],
            "genus": [f"G{k // 3}" for k in number],
            "family": [f"F{k // 12}" for k in number],
            "lat": number % 7 * 10 + random.normal(size=len(reads)),
            "read": ["".join(own) for own in np.array(list("ACGT"))[reads]],
        }
    )


def backwards(reads):
    return reads.str.translate(str.maketrans("ACGT", "TGCA")).str[::-1]


def barcodes(table, modalities=(DNA,), folder="out", **model):
    data = TableDataModule(table, "species", modalities, id="specimen", ranks=RANKS, calibration=0.2)
    return fit(data, folder, **{"estimator": "NearestReference"} | model)


def test_the_search_gives_the_distance_that_sets_of_8_mers_give():
    table, queries = insects(24, 3), insects(24, 1, seed=1).read.str[37:290]
    modality = Modality(**DNA)
    encoder = modality.encoder_class.fit(modality, table[["read"]])
    encoder.fitted["results"] = {}
    encoder.serve_search(table[["read"]])
    index = ReadIndex(encoder(table[["read"]]), torch.arange(72) // 3, torch.arange(72))
    nearest = index.nearest(encoder(queries.to_frame()))

    def kmers(read):
        words = pd.Series([read[start : start + 8] for start in range(len(read) - 7)])
        return set(map(min, words, backwards(words)))

    references = list(map(kmers, table.read))
    by_hand = [min(1 - len(own & other) / len(own) for other in references) for own in map(kmers, queries)]
    assert nearest.distances[:, 0].tolist() == pytest.approx(by_hand, abs=1e-4) and nearest.classes[
        :, 0
    ].tolist() == list(range(24))


def test_reads_as_sequencers_give_them_and_a_species_of_one_specimen():
    table = insects()
    table = table[(table.index % 10 == 0) | (table.index >= 200)]  # twenty species have one specimen
    model, new = barcodes(table), insects(each=1, seed=1)
    spelled = [
        new.read,
        backwards(new.read),
        new.read.str[-300:],
        "NN--" + new.read.str.lower().str.slice_replace(50, 54, "-RY-"),
    ]
    for reads in spelled:
        decided = model.decide(new.assign(read=reads))
        assert decided.label.tolist() == new.species.tolist() and set(decided["rank"]) == {"species"}
    short = model.decide(new.assign(read=new.read.str[-200:]))
    assert set(zip(short.label, short.lineage, short.reason, strict=True)) == {("", "", "implausible")}


def test_other_estimators_read_either_strand_alike():
    table = insects(6, 40)
    table.loc[::2, "read"] = backwards(table.read)
    model, new = barcodes(table, estimator=DeepEnsemble(2, hidden=[32], epochs=30)), insects(6, 5, seed=1)
    decided = model.decide(new)
    assert (
        decided.equals(model.decide(new.assign(read=backwards(new.read))))
        and (decided.label == new.species).mean() > 0.9
    )


def test_twins_get_their_genus_and_rows_named_only_to_genus_train():
    table = insects()
    table.loc[table.species == "G0 s1", "read"] = table.read[table.species == "G0 s0"].to_numpy()
    table.loc[table.genus == "G5", "species"] = ["", "G5 sp."] * 15
    table.loc[table.index[table.species == "G7 s21"][2:], ["species", "family"]] = None
    model, new = barcodes(table, alpha=0.01), insects(each=1, seed=1)
    decided = model.decide(new).set_index(new.species)
    assert decided.loc[["G0 s0", "G5 s16", "G7 s21"], ["label", "rank"]].to_numpy().tolist() == [
        ["G0", "genus"],
        ["G5", "genus"],
        ["G7 s21", "species"],
    ]
    assert set(decided.loc["G0 s0", "set"].split("|")) == {"G0 s0", "G0 s1"}
    assert [each["name"] for each in model.metrics["ranks"]] == ["species", *RANKS] and "By rank" in Path(
        "out/report.html"
    ).read_text()


@pytest.mark.parametrize("order", ["listed", "adaptive"])
def test_new_species_are_flagged_and_get_a_coarser_taxon(order):
    table, new = insects(120), insects(120, 5, seed=1)
    held_out = new.species.isin(table.species.unique()[::7])
    model = barcodes(table[~table.species.isin(new.species[held_out])], [PLACE, DNA], novelty=0.05, order=order)
    decided = load("out/alma.ckpt").decide(new)
    assert decided.equals(model.decide(new))
    strangers = decided[held_out & decided.bought.str.contains("barcode")]
    assert (strangers.reason == "novel").mean() > 0.97 and (decided.reason[~held_out] == "novel").mean() < 0.1
    assert "species" not in set(decided["rank"][decided.reason == "novel"])
    named = strangers[strangers.decision == "answer"]
    assert (
        len(named) > len(strangers) / 2
        and np.mean([new.loc[row, own["rank"]] != own.label for row, own in named.iterrows()]) < 0.1
    )
    noise = new.head(20).assign(read=["".join(own) for own in np.random.default_rng(0).choice(list("ACGT"), (20, 400))])
    assert set(model.decide(noise).query("stage == 'barcode'").reason) == {"novel"}


def test_novelty_on_tables_bounds_its_false_alarms_and_keeps_the_sets():
    model, new = fit(source(specimens(1500)), novelty=0.05), specimens(4000, 1)
    flagged, shares = model.decide(new), []
    tuning = Cohort.of(model.fitted.predictor, model.fitted.held_out.tuning)
    for seed in range(2, 22):
        table = specimens(99, seed)
        features = [encoded(encoder, table) for encoder in model.fitted.encoders]
        rows = Cohort(None, torch.zeros(99).long(), torch.arange(99), 3, features)
        novelty = Novelty.fit(model.fitted.indexes(), torch.ones(3).bool(), tuning, rows, Terms(novelty=0.05), None)
        whole = [encoded(encoder, new) for encoder in model.fitted.encoders]
        shares.append(novelty.judge(model.fitted.indexes(), whole, torch.ones(4000, 3).bool(), None)[0].double().mean())
    assert 0.035 < np.mean(shares) < 0.065
    far = model.decide(new.head(50).assign(length=6, gene_a=9, gene_b=9)).query("stage == 'lab'")
    assert len(far) and set(far.reason) == {"novel"} and set(far.label) == {""}
    assert model.recalibrate(novelty=None).decide(new)["set"].equals(flagged["set"])
    assert "holds their features" in succeeds("export", "--ckpt_path", "out/alma.ckpt", "--output", "shared.ckpt").err


@pytest.mark.parametrize(
    "estimator", ["NearestReference", DeepEnsemble(2, hidden=[16], epochs=2)], ids=["reference", "ensemble"]
)
@pytest.mark.slow
def test_beyond_a_thousand_classes_sets_stay_short_and_still_cover(estimator):
    table, new = insects(1200, 3, letters=120), insects(1200, 1, seed=1, letters=120)
    model = barcodes(table, [PLACE | {"columns": ["lat"]}, DNA | {"k": 2}], estimator=estimator, alpha=0.1)
    decided = model.decide(new)
    assert model.metrics["class_count"] == 1200 > MOST_CLASSES_IN_FULL and len(model.metrics["classes"]) == 200
    assert decided["set"].str.count(r"\|").max() <= 20 and model.metrics["test"]["coverage_interval"][1] > 0.9
    if estimator == "NearestReference":
        assert (decided.label == new.species).mean() > 0.85
    else:
        assert decided["set"].str.contains(r"\+\d+ more$").any()


def test_several_markers_from_fasta():
    table = insects(12).assign(its=lambda table: table.read.str[200:], coi=lambda table: table.read.str[:200])
    records = {
        marker: "".join(f">{own.specimen}|x|{marker.upper()}-5P\n{own[marker]}\n" for _, own in table.iterrows())
        for marker in ("coi", "its")
    }
    for marker, own in records.items():
        Path(f"{marker}.fa").write_text(own)
    Path("both.fa").write_text("".join(records.values()))
    modalities = [DNA | {"name": marker, "columns": [f"{marker} read"]} for marker in records]
    settings = {"label": "species", "modalities": modalities, "fasta": {"coi": "coi.fa", "its": "its.fa"}}
    succeeds("fit", "--config", config(table[["specimen", "species"]], {"estimator": "NearestReference"}, **settings))
    command = ["predict", "--ckpt_path", "out/alma.ckpt", "--input", "specimens.csv", "--output", "decided.csv"]
    for flags in (["--fasta", "both.fa"], ["--fasta.coi", "coi.fa", "--fasta.its", "its.fa"]):
        succeeds(*command, *flags)
        assert pd.read_csv("decided.csv").label.tolist() == table.species.tolist()
    Path("both.fa").write_text(">s0-1\nACGT\n")
    assert "which marker" in refusal(*command, "--fasta", "both.fa")


@pytest.mark.parametrize(
    ("column", "cell", "words"),
    [
        ("read", "MKVLAEPQ" * 20, 'row 6 (case "s0-5"), column "read"'),
        ("read", "ACGTTGA", 'row 6 (case "s0-5"), column "read": "ACGTTGA" has under 30'),
    ],
)
def test_bad_rows_are_named(column, cell, words):
    table = insects()
    table.loc[5, column] = cell
    with pytest.raises(InputError) as refused:
        barcodes(table)
    assert words in str(refused.value)
    with pytest.raises(InputError, match='no column "family"'):
        barcodes(table.drop(columns="family"))


def fill(file, labels):
    book = openpyxl.load_workbook(file)
    for case, label, *_ in book.active.iter_rows(min_row=2):
        label.value = labels[case.value]
    book.save(file)


@pytest.mark.slow
def test_a_job_from_no_labels_to_a_new_class():
    table = insects(12, 40).assign(file=lambda table: table.specimen + " #1.png")
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")
    for file in table.file:
        paint(file, 0, np.random.default_rng(0))
    settings = {"label": "species", "modalities": [PHOTO | {"weights": "weights.pth"}, DNA], "ranks": RANKS}
    model, rounds = {"estimator": "NearestReference", "novelty": 0.05}, {"rounds": 1, "labels_per_round": 10}
    job, truth = (
        config(table.assign(species=None, genus=None, family=None), model, rounds, **settings),
        table.set_index("specimen").species,
    )
    assert (
        "start-001.xlsx" in succeeds("fit", "--config", job).out
        and "start-001.xlsx" in succeeds("fit", "--config", job).out
    )
    fill("out/labels/start-001.xlsx", truth)
    rare = insects(24, 4, seed=1).tail(8).assign(file=table.file[0])  # two new species turn up
    rare["read"] += ["A", "C", "G", "T"] * 2  # or equal barcodes would count once
    truth = pd.concat([truth, "New: " + rare.set_index("specimen").species])
    pd.concat([table, rare]).assign(species=None, genus=None, family=None).to_csv("specimens.csv", index=False)
    assert "round-001.xlsx" in succeeds("fit", "--config", job).out
    sheet = pd.read_excel("out/labels/round-001.xlsx")
    assert (
        sorted(truth[sheet.id[:2]]) == ["New: G7 s22", "New: G7 s23"]
        and sheet.why[0] == "Unlike any labelled case, and like 3 more"
    )
    assert sheet.likeliest.iloc[-1].startswith(truth[sheet.id.iloc[-1]])
    link = (
        openpyxl.load_workbook("out/labels/round-001.xlsx")
        .active.cell(2, list(sheet).index("open photo") + 1)
        .hyperlink
    )
    assert link.target == "./../../s0-0%20%231.png"
    fill("out/labels/round-001.xlsx", truth)
    succeeds("fit", "--config", job)
    metrics = json.loads(Path("out/metrics.json").read_text())
    assert sum(metrics["calibration_rows"].values()) >= 19 and metrics["rounds"][-1]["spent"] == 41 * (100 + 10)
    assert load("out/alma.ckpt").decide(rare)["set"].tolist() == rare.species.tolist()
    assert "Guarantee" in succeeds("test", "--config", job, "--ckpt_path", "out/alma.ckpt").out


def test_a_function_labels_the_first_random_cases_once():
    table, asked = specimens(), []
    truth = table.set_index("specimen").kind

    def oracle(rows):
        asked.extend(rows.specimen)
        return truth[rows.specimen].tolist()

    for _ in range(2):
        data = TableDataModule(table.assign(kind=None), "kind", MODALITIES, id="specimen")
        model = fit(data, controller=ALMAController(1, 10, oracle=oracle))
    assert len(asked) == len(set(asked)) == 100 + 10 and model.metrics["test"]["rows"] == 15


@pytest.mark.slow
def test_bioscan_species_on_a_folder_in_its_layout():
    table = insects(30, 20).rename(columns={"specimen": "processid", "read": "dna_barcode", "lat": "coord-lat"})
    table["split"] = np.where(
        table.index >= 560, "test_unseen", np.resize(["train", "val", "train", "val", "test"], 600)
    )
    table.loc[table.index[560::4], "split"] = np.resize(["key_unseen", "val_unseen"], 10)
    table.loc[table.split == "val", "dna_barcode"] = (
        table[table.split == "val"]
        .groupby("species")
        .dna_barcode.transform(lambda own: own.iloc[[0, 0, 2, 2, 4, 4, 6, 6]].to_numpy())
    )
    table = table.assign(
        chunk=np.where(table.split == "train", "0", ""), order="Diptera", country="Peru", province_state=""
    )
    for own in table.itertuples():
        paint(
            Path("bioscan5m/images/cropped_256", own.split, own.chunk, f"{own.processid}.jpg"),
            0,
            np.random.default_rng(0),
        )
    Path("bioscan5m", METADATA).parent.mkdir(parents=True)
    table.assign(**{"class": "Insecta", "coord-lon": 1}).to_csv(Path("bioscan5m", METADATA), index=False)
    job = yaml.safe_load((ROOT / "configs" / "bioscan-species.yaml").read_text())
    job["data"]["init_args"]["modalities"][0]["size"] = 32
    Path("job.yaml").write_text(yaml.safe_dump(job))
    out = succeeds("fit", "--config", "job.yaml", "--data.workers", 0, "--data.cache", "cache").out
    metrics = json.loads(Path("runs/bioscan-species/metrics.json").read_text())
    assert (
        metrics["class_count"] == 28
        and metrics["test"]["answered"] > 0.9
        and "Of 30 cases of classes that it never saw" in out
    )
    assert metrics["unseen"]["novel"] == 30 and not metrics["unseen"]["misnamed"]
    for split in ("official", "barcode"):
        source = BioscanDataModule("bioscan5m", [DNA | {"columns": ["dna_barcode"]}], split=split, label="species")
        source.setup("fit")
        parts = pd.Series(source.cases.split).groupby(source.cases.table.dna_barcode.to_numpy()).unique()
        assert len(source.cases.classes) == 28 and not any({1, 2} <= set(own) for own in parts)


def test_a_row_named_only_to_genus_blocks_no_answer_under_classwise_and_an_export_has_no_ids():
    table = insects(6, 80)
    table.loc[0, "species"] = None
    model = barcodes(table, guarantee="classwise", alpha=0.2, novelty=0.05)
    assert model.metrics["test"]["answered"] > 0.9
    succeeds("export", "--ckpt_path", "out/alma.ckpt", "--output", "shared.ckpt")
    assert model.fitted.indexes()[0].groups.any() and not load("shared.ckpt").indexes()[0].groups.any()
    shared, own = load("shared.ckpt").decide(table), model.decide(table)
    assert set(shared.pop("nearest")) == {""} and shared.equals(own.drop(columns="nearest"))
    assert b"s0-17" not in Path("shared.ckpt").read_bytes()


def test_random_labels_go_on_until_each_class_can_be_calibrated():
    table = specimens(1000)
    data = TableDataModule(table.assign(kind=None), "kind", MODALITIES, id="specimen")
    controller = ALMAController(1, 10, oracle=lambda rows: table.set_index("specimen").kind[rows.specimen].tolist())
    model = fit(data, controller=controller, guarantee="classwise", alpha=0.1, estimator="EvidentialKNN")
    assert min(model.metrics["calibration_rows"].values()) >= 9 and model.metrics["test"]["answered"] > 0.5


def test_a_fragment_finds_either_end_of_an_unusually_long_reference():
    table, genes = (
        insects(letters=200),
        insects(3, 1, seed=5, letters=1500).assign(species=lambda own: own.species + " long"),
    )
    model = barcodes(pd.concat([table, genes]), alpha=0.2)
    for part in (genes.read.str[:150], genes.read.str[-150:]):
        assert model.decide(genes.assign(read=part)).label.tolist() == genes.species.tolist()
