"""FASTA files, lineages and primers, as the databases and the sequencers give them."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from alma_lightning import AlmaWarning, InputError, TableDataModule
from alma_lightning.files.sequences import read_reads, read_references
from alma_lightning.files.table import Table
from alma_lightning.files.taxa import read_taxa
from alma_lightning.modalities.kinds.dna import letters_of
from alma_lightning.modalities.primers import Primers
from tests.references.test_species import DNA, RANKS, backwards

V4 = ["GTGYCAGCMGCCGCGGTAA", "GGACTACNVGGGTWTCTAAT"]
LEFT, RIGHT = "GTGCCAGCAGCCGCGGTAA", "ATTAGATACCCTGGTAGTCC"


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("a1;tax=d:Bacteria,p:Firm,g:Aus;", {"id": "a1", "domain": "Bacteria", "phylum": "Firm", "genus": "Aus"}),
        (
            'a1;size=3;tax=k:"Fungi",s:Aus_alba,_var',
            {"id": "a1;size=3", "kingdom": "Fungi", "species": "Aus_alba,_var"},
        ),
        ("Aus|KY1|SH1.08FU|reps|k__Fungi;g__Aus", {"id": "Aus|KY1|SH1.08FU|reps", "kingdom": "Fungi", "genus": "Aus"}),
        ("UDB1|k__Fungi;g__Aus|SH1.08FU", {"id": "UDB1", "kingdom": "Fungi", "genus": "Aus"}),
        ("RS_1 d__Bacteria; p__Firm; s__", {"id": "RS_1", "domain": "Bacteria", "phylum": "Firm", "species": ""}),
        ("Bacteria;Firm;", {"id": "refs:1", "kingdom": "Bacteria", "phylum": "Firm"}),
        ("k__Bacteria;p__Firm;", {"id": "refs:1", "kingdom": "Bacteria", "phylum": "Firm"}),
        ("AB1.1.900 Bacteria;Firm X", {"id": "AB1.1.900", "kingdom": "Bacteria", "species": "Firm X"}),
        ("AB1 Aus alba", {"id": "AB1", "genus": "Aus", "species": "alba"}),
    ],
)
def test_each_databases_header(header, expected):
    Path("refs.fa.gz").write_bytes(gzip.compress(f"\ufeff\r\n>{header}\r\nacgt\r\nAC GT\r\n".encode()))
    assert read_references(Path("refs.fa.gz")).cells.drop(columns="lineage").to_dict("index") == {
        2: expected | {"sequence": "ACGTACGT"}
    }


@pytest.mark.parametrize("top", ["", "Feature ID\tTaxon\tConfidence\n#q2:types\tcategorical\n\n"])
def test_a_taxonomy_file_with_or_without_its_header(top):
    Path("refs.fasta").write_text(">007 a note\nACGT\n>8\nACGT\n")
    Path("taxa.tsv").write_text(f"{top}8\tD_0__Archaea\t1\n007\tD_0__Bacteria;D_1__Firm\t1\n9\tD_0__Other\n")
    table = read_references(Path("refs.fasta"), Path("taxa.tsv")).cells.drop(columns=["sequence", "lineage"])
    assert table.to_numpy().tolist() == [["007", "Bacteria", "Firm"], ["8", "Archaea", ""]]


def test_a_taxonomy_file_may_name_a_genus_alone():
    Path("refs.fasta").write_text(">1\nACGT\n>2\nACGT\n")
    Path("taxa.tsv").write_text("1\tg__Aus; s__\n2\tg__Bus; s__alba\n")
    assert read_references(Path("refs.fasta"), Path("taxa.tsv")).cells.genus.tolist() == ["Aus", "Bus"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (">a;tax=g:A\nAC\n>\nAC\n", "The header has no id in row 3"),
        (">a;tax=g:A\nAC\n>;tax=g:A\nAC\n", "The header has no id in row 3"),
        (">a;tax=g:A\nAC\n>a;tax=g:B\nAC\n", 'The id "a" is repeated, in rows 1, 3'),
        (">a;tax=g:A\nAC\n>b\nAC\n>c some words\nAC\n", 'no lineage for "b", "c"'),
        ("id,read\n", "has no FASTA record"),
    ],
)
def test_bad_records_are_named(content, words):
    Path("refs.fa").write_text(content)
    with pytest.raises(InputError, match=words):
        read_references(Path("refs.fa"))


def test_a_read_keeps_the_id_that_other_tools_give_it():
    Path("reads.fa").write_text(">Otu1;size=9; x\nAC\n>M01:7:1 1:N:0\nAC\n>seq1;sample3\nAC\n")
    assert read_reads(Path("reads.fa"))["id"].tolist() == ["Otu1;size=9;", "M01:7:1", "seq1;sample3"]


def test_placeholders_are_empty_ranks_and_an_epithet_belongs_to_its_genus():
    rows = [
        ("s__alba", "g__Aus", "f__Alpha", "Aus alba"),
        ("alba", "Bus", "Alpha", "Bus alba"),
        ("Aus_nigra", "", "", "Aus_nigra"),
        ("Aus sp. 3", "Aus", "Alpha", "Aus sp. 3"),
        ("s__", "g__Aus", "Alpha", "Aus sp."),
        ("Aus_sp", "Aus", "Alpha", "Aus sp."),
        ("uncultured bacterium", "unidentified", "Alpha", "Alpha sp."),
        ("NA", "Alpha_gen_Incertae_sedis", "Alpha", "Alpha sp."),
        ("", "Alpha", "Alpha", "Alpha sp."),
    ]
    table = pd.DataFrame(rows, columns=["species", "genus", "family", "expected"])
    table.loc[6:7, "expected"] = "Alpha (family) sp."  # since a genus has that name too
    taxa = read_taxa(Table(table.drop(columns="expected")))
    assert taxa.classes().tolist() == table.expected.tolist()
    assert taxa.names.loc[2].tolist() == ["Aus_nigra", "Aus", "Alpha"] and taxa.spelled[0]["Aus alba"] == "s__alba"


def test_one_name_under_two_parents_is_two_taxa():
    table = pd.DataFrame({"species": ["Aus alba", "Aus alba", "Aus nigra"], "genus": "Aus", "family": list("FGG")})
    with pytest.warns(AlmaWarning, match='genus "Aus" has the family "F" in row 0 and "G" in row 1'):
        names = read_taxa(Table(table)).names
    assert names.species.tolist() == ["Aus alba (F)", "Aus alba (G)", "Aus nigra"]
    assert names.genus.tolist() == ["Aus (F)", "Aus (G)", "Aus (G)"]


def test_a_model_may_know_a_class_as_the_table_spells_it():
    table = pd.DataFrame({"species": ["alba", "nigra"], "genus": "Aus", "family": "F", "read": "ACGT" * 20})
    source = TableDataModule(table, "species", [DNA], ranks=RANKS)
    assert source.read_cases().classes == ["Aus alba", "Aus nigra"]
    assert source._renumbered(["nigra", "alba"], novel=False).labels.tolist() == [1, 0]


def test_primers_are_cut_off_on_either_strand_and_despite_mismatches():
    random = np.random.default_rng(0)
    before, region, after = ("".join(random.choice(list("ACGT"), size)) for size in (500, 250, 600))
    cuts = {
        before + LEFT + region + RIGHT + after: region,
        LEFT + region + RIGHT: region,
        V4[0] + region + RIGHT: region,
        LEFT[2:] + region + RIGHT[:-1]: region,
        before + LEFT.replace("CAGC", "CTGC", 1) + region + RIGHT + after: region,
        before + LEFT + region + after: region,
        before + region + RIGHT: region,
        region: region,
        before + LEFT + region[:20]: before + LEFT + region[:20],  # it ends where the region begins
        before + LEFT + "N" * 90: before + LEFT + "N" * 90,
        "N" * 90: "N" * 90,
        LEFT + RIGHT: "",
    }
    for turn in (lambda reads: reads, backwards):
        reads, expected = (letters_of(turn(pd.Series(list(own)))) for own in (cuts, cuts.values()))
        assert Primers(V4).cut(reads, amplicon=250).reads == expected


def test_primers_are_seldom_found_in_random_letters():
    reads = [own.tobytes() for own in np.random.default_rng(0).integers(4, size=(3000, 300), dtype=np.uint8)]
    assert Primers(V4).cut(reads).ends.sum() <= 4
