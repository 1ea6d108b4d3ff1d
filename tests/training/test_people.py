import json
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from alma_lightning.checkpoint import storage
from tests.support import config, refusal, specimens, succeeds

TABLE = specimens().assign(specimen=lambda table: table.specimen.mask(table.index >= 390, "=1+" + table.specimen))
TRUTH = TABLE.set_index("specimen").kind


@pytest.fixture
def job():
    job = config(
        TABLE.assign(kind=TABLE.kind.where(TABLE.index < 200)), controller={"rounds": 2, "labels_per_round": 100}
    )
    assert "Waiting for labels" in succeeds("fit", "--config", job).out
    return job


def sheet(number):
    return pd.read_excel(f"out/labels/round-{number:03}.xlsx", dtype=str, keep_default_na=False)


def save(table, number=1):
    book = openpyxl.Workbook()
    for row in [table.columns, *table.to_numpy()]:
        book.active.append(list(row))
    for cell in book.active["A"]:
        cell.data_type = "s"
    book.save(f"out/labels/round-{number:03}.xlsx")


@pytest.mark.slow
def test_a_job_with_people_from_start_to_end(job):
    first = sheet(1)
    assert len(first) == 100 and not Path("out/alma.ckpt").exists()
    assert "round-001" in succeeds("fit", "--config", job).out and not Path("out/labels/round-002.xlsx").exists()
    split = storage.load(Path("out/last.ckpt"))["alma"]["record"]["split"]["split"]

    first.loc[:49, "label"] = TRUTH[first.id[:50]].str.swapcase().to_numpy()
    first.loc[50, "label"] = "Can\u2019t tell"
    save(first.sample(frac=1, random_state=0).assign(notes="mine"))
    typed = Path("out/labels/round-001.xlsx").read_bytes()
    pd.concat([pd.read_csv("specimens.csv", dtype=str, keep_default_na=False), specimens(30, 7)]).to_csv(
        "specimens.csv", index=False
    )
    assert "round-002" in succeeds("fit", "--config", job).out
    second = sheet(2)
    assert len(second) == 100 and not set(second.id) & set(first.id)
    assert Path("out/labels/round-001.xlsx").read_bytes() == typed
    assert not any(
        cell.data_type == "f"
        for n in (1, 2)
        for cell in openpyxl.load_workbook(f"out/labels/round-00{n}.xlsx").active["A"]
    )

    # Saved as CSV by a spreadsheet that drops leading zeros; and one late answer on the first sheet.
    second.assign(id=second.id.str.lstrip("0"), label=TRUTH[second.id].to_numpy()).to_csv(
        "out/labels/done.csv", sep=";", index=False
    )
    first.loc[60, "label"] = TRUTH[first.id[60]]
    save(first)
    assert "Guarantee" in succeeds("fit", "--config", job).out
    assert [each["labels"] for each in json.loads(Path("out/metrics.json").read_text())["rounds"]] == [100, 180, 281]
    assert storage.load(Path("out/alma.ckpt"))["alma"]["record"]["split"]["split"][:400].equal(split)

    succeeds("fit", "--config", job, "--controller.rounds", 0, "--model.alpha", 0.1)
    assert json.loads(Path("out/metrics.json").read_text())["rounds"][0]["labels"] >= 251


@pytest.mark.slow
def test_faults_in_a_sheet_are_named_and_cost_nothing(job):
    clean = sheet(1).assign(label=lambda table: TRUTH[table.id].to_numpy())
    faults = {
        'row 2: "bea" is not a class. Did you mean "bee"?': clean.assign(label=["bea", *clean.label[1:]]),
        'row 3: no case has the id "nobody"': clean.assign(id=clean.id.mask(clean.index == 1, "nobody")),
        "in another row of the sheets": pd.concat([clean, clean[clean.label == "1"].head(1).assign(label="bee")]),
        'no column "label"': clean.rename(columns={"label": "order"}),
    }
    for message, table in faults.items():
        save(table)
        assert message in refusal("fit", "--config", job)
    save(clean)
    assert "round-002" in succeeds("fit", "--config", job).out


def test_labels_typed_into_the_table_count_and_are_never_held_out(job):
    asked = TABLE.specimen.isin(sheet(1).id)
    TABLE.assign(kind=TABLE.kind.where((TABLE.index < 200) | asked)).to_csv("specimens.csv", index=False)
    assert "round-002" in succeeds("fit", "--config", job).out
    assert "Guarantee" in succeeds("fit", "--config", job, "--restart", "--controller.rounds", 1).out
    assert not storage.load(Path("out/alma.ckpt"))["alma"]["record"]["split"]["split"][asked.to_numpy().copy()].any()
