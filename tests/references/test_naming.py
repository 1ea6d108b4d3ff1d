"""From a FASTA reference to a lab's tables, and a reference that grows. Generated reads, unless a test says so."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from alma_lightning import Cascade, load
from alma_lightning.beliefs import Belief
from alma_lightning.cases import Split
from alma_lightning.errors import InputError
from alma_lightning.taxonomy import Taxonomy
from tests.references.test_reading import LEFT, RIGHT, V4
from tests.references.test_species import backwards, barcodes, insects
from tests.support import alma, config, program, refusal, succeeds

MODEL = "runs/refs/alma.ckpt"
NEW = insects(each=1, seed=1, letters=200)


def write(name, table, lineages=True, reads=None):
    tax = ";tax=f:" + table.family + ",g:" + table.genus + ",s:" + table.species if lineages else ""
    records = ">" + table.specimen + tax + "\n" + (table.read if reads is None else reads) + "\n"
    Path(name).write_text("".join(records))
    return name


def references():
    """The first two species share their reads, and one specimen has another family's name."""
    table = insects(letters=200)
    table.loc[10:19, "read"] = table.read[:10].to_numpy()
    table.loc[599, "read"] = table.read[300]
    return table


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, table = tmp_path_factory.mktemp("references"), references()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write("refs.fasta", table, reads="ACCTGA" * 30 + LEFT + table.read + RIGHT + "TTGACA" * 50)
        succeeds("init", "refs.fasta", "--primers", *V4)
        return folder, succeeds("fit", "--config", "refs.yaml")


@pytest.fixture(autouse=True)
def in_a_copy(apart, request):
    if "fitted" in request.fixturenames:
        shutil.copytree(request.getfixturevalue("fitted")[0], ".", dirs_exist_ok=True)


def predict(reads, *flags, model=MODEL, output="named.tsv"):
    return succeeds("predict", "--ckpt_path", model, "--input", reads, "--output", output, *flags)


def decided(reads, *flags, model=MODEL):
    predict(reads, *flags, model=model)
    return pd.read_csv("named.tsv", sep="\t", keep_default_na=False)


def test_every_reference_is_used_and_is_found_from_either_strand_with_its_primers_on(fitted):
    table = references().drop_duplicates("read", keep=False)
    for reads in (table.read, backwards(LEFT + table.read + RIGHT)):
        found = decided(write("reads.fa", table, False, reads))
        assert found.nearest.tolist() == table.specimen.tolist() and set(found.similarity) == {1}
        assert found.label.tolist() == table.species.tolist() and set(found.promised) == {"yes"}
    assert list(found)[-4:] == ["lineage", "nearest", "similarity", "priority"]
    assert re.fullmatch(r"F0 \(1.00\); G0 \(1.00\); G0 s2 \(1.00\)", found.lineage[0])


def test_a_tie_gets_the_genus_at_any_alpha_with_the_genus_probability():
    table = references()
    model = barcodes(table.drop(index=range(14, 20)))  # one of the two is the commoner
    for alpha in (0.02, 0.3, 0.9):
        found = model.recalibrate(alpha=alpha).decide(table.head(4))
        assert set(found.label) == {"G0"} and set(found["rank"]) == {"genus"}
    by_hand = model.beliefs(table.head(4))[["G0 s0", "G0 s1", "G0 s2"]].sum(axis=1)
    assert found.probability.tolist() == pytest.approx(by_hand.tolist(), abs=1e-6)


def test_a_taxons_probability_counts_the_classes_off_the_shortlist():
    taxonomy = Taxonomy(
        ["species", "genus"], [list("abcde"), list("AB")], torch.tensor([range(5), [0, 0, 0, 1, 1]]).T, []
    )
    belief = Belief(torch.tensor([[0.6, 0.25, 0.05]]).double(), 0, 0).over(torch.tensor([[1, 3, -1]]))
    assert taxonomy.support(belief, torch.tensor([[1, 0]])).tolist() == [pytest.approx([0.6, 0.7])]


def test_fit_lists_the_mislabelled_reference_first(fitted):
    listed = pd.read_csv("runs/refs/conflicts.csv")
    assert listed.loc[0, ["id", "its_label", "similarity"]].tolist() == ["s0-599", "G10 s30", 1]
    assert set(listed.label) == {"G19 s59", "G10 s30", "G0 s0", "G0 s1"} and '"s0-599"' in fitted[1].err


def test_the_tables_of_qiime_2_and_sintax(fitted):
    noise = "".join(np.random.default_rng(0).choice(list("ACGT"), 200))
    reads = pd.Series([NEW.read[5], backwards(NEW.read)[0], noise])
    write("reads.fa", NEW.head(3), False, reads)
    predict("reads.fa", "--format", "qiime2")
    table = pd.read_csv("named.tsv", sep="\t")
    assert list(table) == ["Feature ID", "Taxon", "Confidence"] and table.Confidence[:2].between(0.9, 1).all()
    assert table.Taxon.tolist() == ["f__F0; g__G1; s__G1 s5", "f__F0; g__G0", "Unassigned"]
    predict("reads.fa", "--format", "sintax", output="named.sintax")
    assert Path("named.sintax").read_text().splitlines()[:2] == [
        "s1-0\tf:F0(1.00),g:G1(1.00),s:G1 s5(1.00)\t+\tf:F0,g:G1,s:G1 s5",
        "s1-1\tf:F0(1.00),g:G0(1.00),s:G0 s0(0.50)\t-\tf:F0,g:G0",
    ]


def test_one_bad_read_never_costs_a_batch_its_results(fitted):
    batch = NEW[2:9].reset_index(drop=True)
    batch.loc[:2, "read"] = ["", "MKVLEPQ" * 30, LEFT + RIGHT]
    batch.loc[3:4, "specimen"] = ["", "s1-8"]
    write("reads.fa", batch, False)
    assert "has no id in row 7" in refusal("predict", "--ckpt_path", MODEL, "--input", "reads.fa", "--output", "x.csv")
    found = decided("reads.fa", "--keep_going")
    assert found.label.tolist() == ["", "", "", *batch.species[3:]] and found.note[:3].str.contains("letters").all()


def test_short_reads_are_not_promised_and_many_flags_point_to_the_reads(fitted):
    short = decided(write("reads.fa", NEW, False, NEW.read.str[:90]))
    assert set(short.promised) == {"no"} and short.note.str.contains("far shorter").all()
    assert "quality" not in predict(write("reads.fa", NEW, False)).out
    misread = NEW.read.str.replace(r"(.{24}).", r"\1A", regex=True)
    assert "point to the reads' quality" in predict(write("reads.fa", NEW, False, misread)).out


def test_primers_that_match_nothing_are_refused(fitted):
    Path("refs.yaml").write_text(Path("refs.yaml").read_text().replace(V4[0], "GATC" * 5).replace(V4[1], "CCGG" * 5))
    assert 'match none of the references, "s0-0"' in refusal("fit", "--config", "refs.yaml", "--restart")


def test_a_primer_dimer_is_named_as_too_short_between_the_primers(fitted):
    with pytest.raises(InputError, match="has under 30 clear letters between the primers"):
        load(MODEL).decide(pd.DataFrame({"sequence": [LEFT + "ACGT" + RIGHT]}))


def test_update_adds_species_that_come_back_and_never_calibrate(fitted):
    added = insects(72, 1, seed=2, letters=200).iloc[[3, 30, 66, 70]].reset_index(drop=True)
    added.loc[2:, "read"] = ["".join(own) for own in np.random.default_rng(0).choice(list("ACGT"), (2, 200))]
    added.loc[:1, "read"] = NEW.read[3], references().read[400]
    update = ["update", "--ckpt_path", MODEL, "--input", write("added.fa", added), "--output", "grown.ckpt"]
    said = succeeds(*update)
    assert '"G22 s66", "G23 s70"' in said.out
    assert re.search(r'"s2-30" is "G10 s30", but .* "G13 s40" \(s0-40\d\), at a similarity of 1\.', said.err)
    found = decided("added.fa", model="grown.ckpt").drop(index=1)
    assert found.label.tolist() == added.species.drop(1).tolist() and found.nearest.equals(found.id)
    assert found.lineage[2] == "F5 (1.00); G22 (1.00); G22 s66 (1.00)"
    before, after = (Cascade.load_from_checkpoint(own).fitted for own in (MODEL, "grown.ckpt"))
    assert after.held_out.calibration.labels.equal(before.held_out.calibration.labels)
    assert after.classes[:60] == before.classes and after.fingerprint != before.fingerprint
    again = ["update", "--ckpt_path", "grown.ckpt", "--output", "again.ckpt", "--input"]
    assert "FASTA itself" in refusal(*again, "added.fa", "--fasta", "added.fa")
    assert "already" in refusal(*again, "added.fa")
    assert '"s2-3" another name' in refusal(*again, write("other.fa", added.head(1).assign(species="G1 s4")))
    assert "no lineage" in refusal(*again, write("other.fa", NEW, False))
    write("refs.fasta", pd.concat([added, NEW]))
    assert (
        "60 later cases"
        in succeeds("test", "--config", "refs.yaml", "--ckpt_path", "grown.ckpt", "--data.path", "refs.fasta").out
    )


def test_update_takes_a_table():
    barcodes(insects(12))
    insects(13, 1, seed=1).drop(columns="family").to_csv("added.csv", sep=";", index=False)
    update = ["update", "--input", "added.csv", "--output", "grown.ckpt", "--ckpt_path"]
    assert "References added: 13." in succeeds(*update, "out/alma.ckpt").out
    assert load("grown.ckpt").taxonomy.as_cells().iloc[-1].tolist() == ["G4 s12", "G4", ""]


def test_update_keeps_groups_in_one_split_and_prices_a_new_species():
    table = insects(6, 30).assign(tray=lambda own: own.index % 15)
    table["split"] = table.tray.map(dict(enumerate(["test", *["calibration"] * 4, "validation"]))).fillna("train")
    costs = dict.fromkeys(table.species, 10) | {table.species[0]: 70}
    dna = [{"name": "dna", "cost": 1, "kind": "dna", "columns": ["read"]}]
    model = {"estimator": {"class_path": "NearestReference"}, "error_costs": costs, "alpha": 0.2}
    job = config(table, model, label="species", modalities=dna, group="tray", split_column="split")
    succeeds("fit", "--config", job)
    insects(7, 1, seed=1).tail(3).assign(tray=[0, 1, 99]).to_csv("added.csv", index=False)
    said = succeeds("update", "--ckpt_path", "out/alma.ckpt", "--input", "added.csv", "--output", "grown.ckpt")
    assert "References added: 2." in said.out and 'The groups of "s1-5" calibrate' in said.err
    assert load("grown.ckpt").terms.error_costs == costs | {"G2 s6": 70}
    splits = [torch.load(own)["record"]["split"]["split"] for own in ("out/alma.rows", "grown.rows")]
    assert [int((own == Split.TEST).sum()) for own in splits] == [12, 0]


@pytest.mark.slow
def test_update_imports_no_lightning_and_validate_holds_references_out(fitted):
    Path("lightning.py").write_text("raise SystemExit('imported')")
    done = program("update", "--ckpt_path", MODEL, "--input", write("added.fa", NEW), "--output", "grown.ckpt")
    assert done.returncode == 0, done.stderr
    Path("lightning.py").unlink()
    assert "2 random splits" in succeeds("validate", "--config", "refs.yaml", "--splits", 2).out


def test_init_never_offers_a_rank_as_a_test():
    config(insects().rename(columns={"family": "Family"}))
    succeeds("init", "specimens.csv", "--label", "genus")
    written = Path("specimens.yaml").read_text()
    job = yaml.safe_load(written)
    assert job["data"]["init_args"]["ranks"] == ["Family"] and "species," not in written
    assert {"novelty", "min_probability"} < set(job["model"]) and "estimator" not in job["model"]
    assert "--label" in alma("init", "specimens.csv", "--output", "other.yaml").error


def test_the_real_greengenes_files_go_in_untouched(real):
    reads, lineages = (real.folder() / "16s" / name for name in ("greengenes.fasta", "greengenes-taxonomy.tsv"))
    assert "several taxa" in succeeds("init", reads, "--taxonomy", lineages).err
    succeeds("fit", "--config", "greengenes.yaml")
    predict(reads, "--format", "qiime2", model="runs/greengenes/alma.ckpt")
    named, truth = (pd.read_csv(own, sep="\t", index_col=0).Taxon for own in ("named.tsv", lineages))
    assert len(named) == 1104 and np.mean([truth[case].startswith(own) for case, own in named.items()]) > 0.95
