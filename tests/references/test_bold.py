"""BOLD's downloads, and reads from outside a reference. Generated reads."""

from pathlib import Path

import pandas as pd
import pytest
import yaml

from alma_lightning import AlmaWarning, TableDataModule
from alma_lightning.files.sequences import read_references
from tests.references.test_species import DNA, RANKS, insects
from tests.support import fit, succeeds

AS_DRAFTED = {"estimator": None, "novelty": 0.02, "alpha_new": "auto", "order": None}


def reference(table):
    data = TableDataModule(table, "species", [DNA], id="specimen", ranks=RANKS, calibration="cross", test=0)
    return fit(data, **AS_DRAFTED)


def test_reads_of_a_family_that_the_reference_lacks_seldom_get_a_known_one():
    table, later = insects(96, 6), insects(96, 2, seed=1)
    is_known = lambda rows: (rows.family < "F4") & ~rows.species.str.endswith(("s2", "s14", "s26", "s38"))  # noqa: E731
    model, strangers, cousins = reference(table[is_known(table)]), later[later.family >= "F4"], later[~is_known(later)]
    cousins = cousins[cousins.family < "F4"]
    assert (model.decide(strangers).decision == "answer").mean() <= 0.15
    assert (model.decide(cousins).label == cousins.genus).mean() > 0.8


def test_a_reference_that_is_unlike_its_own_species_is_listed():
    table = insects(48, 6)
    table.loc[0, "read"] = insects(60, 1).read[59][::-1]
    with pytest.warns(AlmaWarning, match="closest to one with another name"):
        reference(table)
    assert pd.read_csv("out/conflicts.csv").id.tolist() == ["s0-0"]


def test_a_voucher_with_an_underscore_joins_its_species():
    model, voucher = reference(insects(24, 8)), insects(24, 1, seed=1)[:1]
    model.update(voucher.assign(species="G0_s0"))
    assert len(model.fitted.classes) == 24 and model.decide(voucher).label.item() == "G0 s0"


def test_a_download_may_have_coarser_names_and_other_markers():
    headers = ["A1-13|Aus alba|COI-5P", "A2-13|Aus|COI-5P", "A3-13|Auidae|COI-5P", "A4-13|Aus_bella|COI-5P"]
    Path("bold.fas").write_text("".join(f">{header}\nACGT\n" for header in [*headers, "A1-13|Aus alba|28S"]))
    with pytest.warns(AlmaWarning) as said:
        cells = read_references(Path("bold.fas")).cells
    assert cells[["id", "genus"]].to_numpy().tolist() == [
        ["A1-13", "Aus"],
        ["A2-13", "Aus"],
        ["A3-13", ""],
        ["A4-13", "Aus"],
    ]
    assert ['"28S" are left out' in str(said[0].message), '"Auidae"' in str(said[1].message)] == [True, True]


def test_a_table_with_bolds_columns_is_drafted_as_a_reference():
    table = insects(24, 8).drop(columns="lat")
    table = table.assign(species_taxID=1000 + table.index // 8, coord=[f"[48.{n}, 11.3]" for n in table.index])
    table.rename(columns={rank: f"{rank}_name" for rank in ("species", *RANKS)}).to_csv("b.tsv", sep="\t", index=False)
    succeeds("init", "b.tsv", "--label", "species_name")
    Path("b.yaml").write_text(Path("b.yaml").read_text().replace("cost: PRICE", "cost: 1"))
    data = yaml.safe_load(Path("b.yaml").read_text())["data"]["init_args"]
    assert data["ranks"] == ["genus_name", "family_name"] and "group" not in data
    assert [modality["kind"] for modality in data["modalities"]] == ["dna", "geo"]
    succeeds("fit", "--config", "b.yaml", "--model.order", "listed")
    succeeds(
        "predict", "--ckpt_path", "runs/b/alma.ckpt", "--input", "b.tsv", "--output", "s.tsv", "--format", "sintax"
    )
    assert Path("s.tsv").read_text().splitlines()[0].endswith("f:F0,g:G0,s:G0 s0")


def test_an_accession_is_no_marker():
    Path("bold.fas").write_text("".join(f">AB{n}-13|Aus alba|KJ00{n}\nACGT\n" for n in range(6)))
    assert len(read_references(Path("bold.fas"))) == 6
