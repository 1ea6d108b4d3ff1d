"""References in the forms that their makers publish. The records are generated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from alma_lightning import AlmaWarning, TableDataModule, load
from alma_lightning.files.sequences import read_references
from alma_lightning.files.taxa import read_taxa
from tests.support import refusal, succeeds

pytestmark = pytest.mark.filterwarnings("error::alma_lightning.AlmaWarning")
ANIMAL = "Eukaryota;Amorphea;Obazoa;Opisthokonta;Holozoa;Metazoa;Arthropoda"
# A header; the start of its lineage in QIIME 2's table; and in SINTAX's.
MAKERS = {
    "pr2-dada2": (
        "Eukaryota:plas;TSAR;Alveolata;Ciliophora;Ca;Oa;{f};{g};{g}_{s};",
        "Eukaryota:plas;TSAR;Alveolata;Ciliophora;Ca;Oa;{f};{g};{g}_{s}",
        "d:Eukaryota:plas,k:TSAR,p:Alveolata-Ciliophora,c:Ca,o:Oa,f:{f},g:{g},s:{g}_{s}",
    ),
    "pr2-utax": (
        "X{n}.1.99_U;tax=k:Eukaryota,d:TSAR{f},p:P{f},f:{f},g:{g},s:{g}_{s}",
        "k__Eukaryota; d__TSAR{f}; p__P{f}; f__{f}; g__{g}; s__{g}_{s}",
        "k:Eukaryota,d:TSAR{f},p:P{f},f:{f},g:{g},s:{g}_{s}",
    ),
    "root-first": (
        "S{n}\tRoot;Bacteria;Pa;Ca;Oa;{f};{g}{s}",
        "Root;Bacteria;Pa;Ca;Oa;{f};{g}{s}",
        "k:Bacteria,p:Pa,c:Ca,o:Oa,f:{f},g:{g}{s}",
    ),
    "silva": (
        f"X{{n}}.1.99 {ANIMAL};{{f}};{{g}};{{g}} {{s}} (=old\tname)",
        f"{ANIMAL};{{f}};{{g}};{{g}} {{s}} (=old name)",
        "k:Eukaryota,p:Amorphea,c:Obazoa,o:Opisthokonta,f:Holozoa-Metazoa-Arthropoda-{f},g:{g},s:{g} {s} (=old name)",
    ),
}


def names(number):
    species = number % 12
    return {
        "n": number,
        "f": f"Fam{species // 4}",
        "g": "ABCDEF"[species // 2] + "us",
        "s": ["alba", "nigra"][species % 2],
    }


def write(file, header, count=72):
    reads = ["".join(own) for own in np.random.default_rng(0).choice(list("ACGT"), (12, 90))]
    varied = [reads[n % 12][: 10 * (n // 12)] + "A" + reads[n % 12][10 * (n // 12) + 1 :] for n in range(count)]
    records = [f">{header.format(**names(n))}\n{read}\n" for n, read in enumerate(varied)]
    Path(file).write_text("".join(records))
    return reads


def predict(*options, model="runs/refs/alma.ckpt", reads="reads.fasta"):
    return "predict", "--ckpt_path", model, "--input", reads, *options


@pytest.mark.parametrize("maker", MAKERS)
def test_what_goes_out_is_spelt_as_it_came_in(maker):
    header, *expected = MAKERS[maker]
    read = write("refs.fasta", header)[5]
    Path("reads.fasta").write_text(f">-a/1\n{read}\n")
    assert "several taxa" not in succeeds("init", "refs.fasta").err
    succeeds("fit", "--config", "refs.yaml")
    for form, place, lineage in zip(("qiime2", "sintax"), (1, 3), expected, strict=True):
        succeeds(*predict("--format", form, "--output", "taxa.tsv"))
        row = Path("taxa.tsv").read_text().splitlines()[-1].split("\t")
        assert (row[0], row[place]) == ("-a/1", lineage.format(**names(5)))


@pytest.fixture
def fitted():
    reads = write("refs.fasta", "UDB{n}|k__Fungi;f__{f};sf__Sub{f};g__{g};s__{g}_{s};sh__SH{n}")
    Path("reads.fasta").write_text(f">asv\n{reads[0]}\n")
    succeeds("init", "refs.fasta")
    succeeds("fit", "--config", "refs.yaml")
    return reads


def test_reads_as_fastq_an_update_and_files_that_must_not_be_replaced(fitted):
    assert load("runs/refs/alma.ckpt").taxonomy.ranks == ["species", "genus", "sf", "family", "kingdom"]
    new, lineage = "".join(np.random.default_rng(1).choice(list("ACGT"), 90)), "k__Fungi;f__F;g__Zus;s__Zus_x"
    Path("new.fasta").write_text(f">V1|{lineage}\n{new}\n")
    succeeds("update", "--ckpt_path", "runs/refs/alma.ckpt", "--input", "new.fasta", "--output", "grown.ckpt")
    Path("reads.fastq").write_text(
        "".join(f"@r{n} 1:N\n{read}\n+\n{'@' * 90}\n" for n, read in enumerate([fitted[0], new]))
    )
    succeeds(*predict("--format", "qiime2", "--output", "taxa.tsv", model="grown.ckpt", reads="reads.fastq"))
    table = pd.read_csv("taxa.tsv", sep="\t", index_col=0)
    assert table.Taxon.to_dict() == {"r0": "k__Fungi;f__Fam0;sf__SubFam0;g__Aus;s__Aus_alba", "r1": lineage}
    Path("cut.fastq").write_text(Path("reads.fastq").read_text()[:-20])
    assert "cut.fastq, row 8" in refusal(*predict("--output", "o.csv", reads="cut.fastq"))

    Path("cases.csv").write_text("id,label\n1,x\n")
    for other in ("refs.fasta", "grown.ckpt", "refs.yaml", "cases.csv"):
        before, form = Path(other).read_bytes(), "table" if other == "cases.csv" else "sintax"
        assert "holds no decisions" in refusal(*predict("--format", form, "--output", other))
        assert Path(other).read_bytes() == before


@pytest.mark.parametrize(
    "header",
    [
        "RS_GCF_{n}.1~NZ_C.1 d__Bacteria;p__Pa;f__{f};g__{g};s__{g} {s} [location={n}..113] [ssu_len=110]",
        "DEMO{n}-24|COI-5P|Korea, South|Animalia,Arthropoda,Insecta,Diptera,{f},None,{g},{g} {s},None",
        "DEMO{n}-24|COI-5P|Peru|Animalia,Arthropoda,Insecta,Diptera,{f},None,None,{g},{g} {s},None",
        "DEMO{n}-24|{g} {s}|COI-5P|KY{n}",
        "XY{n}.1.<1.>658\troot_1;Eukaryota_2759;Arthropoda_6656;Insecta_5;Diptera_7;{f}_9;{g}_8;{g} {s}_7",
        "XY{n}.1.1.658###root_1;superkingdom_Eukaryota_2759;clade_Opisthokonta_3;genus_{g}_8;species_{g} {s}_7",
        "Eukaryota_2759;Arthropoda_6656;Insecta_50557;Diptera_7147;{f}_900;{g}_800;{g} {s}_700;",
        "AB{n}.1.1740_U|18S_rRNA|nucleus||Eukaryota|TSAR|Alveolata|Ciliophora|Ca|Oa|{f}|{g}|{g}_{s}",
        "X{n} domain__Bacteria;clade__Terra;genus__{g};species__{g} {s}",
    ],
)
def test_each_makers_species_are_counted(header):
    write("refs.fasta", header)
    said = succeeds("init", "refs.fasta", "--label", "species")
    assert 'name their "species", of which there are 12. Where that is unsure, the answer is at "genus"' in said.out
    assert not said.err and read_references(Path("refs.fasta"))["genus"].nunique() == 6


def taxa_of(headers, ranks):
    Path("refs.fasta").write_text("".join(f">{header}\nACGT\n" for header in headers))
    return read_taxa(read_references(Path("refs.fasta")).only(ranks)).names.fillna("").to_numpy().tolist()


def test_midoris_placeholders_are_no_taxa():
    headers = ["a;tax=f:Alphidae_9,g:genus_Aus sp._189,s:Aus sp._189", "b;tax=f:family_Bus_12,g:Bus_12,s:Bus alba_13"]
    assert taxa_of(headers, ["species", "genus", "family"]) == [["", "", "Alphidae_9"], ["Bus alba_13", "Bus_12", ""]]


def test_silvas_organism_is_never_a_genus_and_an_insect_gets_no_bacterial_phylum():
    headers = [
        "A1.1.9 Bacteria;Firmicutes;Ca;Oa;Fa;Escherichia coli",
        "A2.1.9 Bacteria;Firmicutes;Ca;Oa;Fa;Bacillus;Bacillus subtilis",
        f"A3.1.9 {ANIMAL};Bacillus;Bacillus rossius",
    ]
    with pytest.warns(AlmaWarning, match='genus "Bacillus" has the kingdom'):
        taxa = taxa_of(headers, ["species", "genus", "phylum", "kingdom"])
    assert taxa == [
        ["Escherichia coli", "", "Firmicutes", "Bacteria"],
        ["Bacillus subtilis", "Bacillus (Bacteria)", "Firmicutes", "Bacteria"],
        ["Bacillus rossius", "Bacillus (Eukaryota)", "", "Eukaryota"],
    ]


def test_a_config_that_numbers_the_levels_keeps_its_meaning():
    write("refs.fasta", MAKERS["pr2-dada2"][0])
    reads = [{"name": "dna", "cost": 1, "kind": "dna", "columns": ["sequence"]}]
    data = TableDataModule("refs.fasta", "level_8", reads, ranks=[f"level_{n}" for n in range(7, 0, -1)])
    assert data.read_cases().classes == ["Aus", "Bus", "Cus", "Dus", "Eus", "Fus"]


def test_darwin_core():
    reads = write("refs.fasta", "{n}")
    table = pd.DataFrame(map(names, range(72)))
    columns = {"occurrenceID": "occ" + table.n.astype(str), "scientificName": table.g + " " + table.s, "genus": table.g}
    columns |= {"family": table.f, "specificEpithet": table.s, "taxonRank": "species", "taxonID": table.n % 12 + 500}
    columns |= {"decimalLatitude": np.sin(table.n) * 50, "decimalLongitude": np.cos(table.n), "DNA_sequence": reads * 6}
    table = pd.DataFrame(columns)
    table.loc[0, ["scientificName", "taxonRank"]] = "Aus Linnaeus, 1758", "genus"
    table.to_csv("occurrence.txt", sep="\t", index=False)
    assert "71 of 72 specimens" in succeeds("init", "occurrence.txt", "--label", "scientificName").out
    lines = Path("occurrence.yaml").read_text().splitlines()
    assert "    ranks: [genus, family]" in lines
    assert [line.split("kind: ")[1][:3] for line in lines if "cost: PRICE" in line] == ["geo", "dna"]
