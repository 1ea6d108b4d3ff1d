"""A laboratory's export with one row for each result. Generated, but for the MIMIC-IV demo."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from alma_lightning import AlmaWarning, InputError, TableDataModule, load
from alma_lightning.files import delimited
from tests.support import config, refusal, specimens, succeeds

SETTINGS = {"path": "lab.csv", "id": "case", "test": "test", "value": "value", "unit": "unit", "time": "time"}
EXPORT = """case,test,value,unit,time
a,TSH,9,mU/L,2024-03-20 20:00
a,tsh,1,mu/l,2024-03-20 09:00
a,T3,2,nmol/L,2024-03-21 08:00
b,TSH,3,pmol/L,2024-03-22 08:01
b,T3,pending,,2024-03-21 09:00
b,T3,<0.5,nmol/L,2024-03-21 10:00
b,TSH,,,2024-03-21 10:00
c,TSH,5,mU/L,2024-03-21 10:00
a,iron,7,,2024-03-20 09:00
"""


def read(export=EXPORT, date="taken", **changes):
    Path("cases.csv").write_text("id,taken,y\na,2024-03-20 08:00,0\nb,2024-03-21 08:00,1\n")
    Path("lab.csv").write_text(export)
    modalities = [{"name": name, "cost": 1, "columns": [name]} for name in ("TSH", "T3")]
    results = SETTINGS | {"hours": [-24, 24], "take": "first"} | changes
    return TableDataModule("cases.csv", "y", modalities, id="id", date=date, results=results).read_cases()


def test_the_first_result_within_the_hours_counts_and_every_other_is_counted():
    with pytest.warns(AlmaWarning, match='1 results of no known case, such as those of "c"'):
        cases = read()
    assert cases.table[["TSH", "T3"]].to_numpy().tolist() == [["1", "2"], ["", "<0.5"]]
    assert cases.account == [
        "3 of the 9 results in lab.csv are used. Of the others, 1 are of other tests, 1 have no value, "
        "1 are of no known case, 1 lie outside the hours, 1 repeat a test, 1 were replaced."
    ]


def test_an_export_as_people_save_it():
    table = pd.read_csv(io.StringIO(EXPORT), parse_dates=["time"])
    table = table.assign(value=table.value.str.replace(".", ",")).rename(columns=str.upper)
    saved = "Laboratory export\n\n" + table.to_csv(index=False, sep=";", date_format="%d.%m.%Y %H:%M:%S")
    assert read(saved).table[["TSH", "T3"]].to_numpy().tolist() == [["1", "2"], ["", "<0,5"]]


@pytest.mark.parametrize(
    "changes, words",
    [
        ({"hours": [-24, 48]}, '"TSH" have the units "mU/L", "pmol/L"'),
        ({"export": EXPORT.replace("2024-03-20 20:00", "noon")}, 'row 2 .* "noon" is not a date'),
        ({"export": EXPORT.replace("\na,", "\nx,").replace("\nb,", "\ny,")}, "holds the ids"),
        ({"date": None}, "Name its column under `date`"),
        ({"time": None}, "`hours` needs `time`"),
        ({"hours": [24, 0]}, "earliest and the latest"),
        ({"value": "valu"}, 'Did you mean "value"'),
    ],
)
def test_what_cannot_be_read_is_named(changes, words):
    with pytest.raises(InputError, match=words):
        read(**changes)


def test_mimics_raw_labevents_give_the_pivot_made_by_hand(real, monkeypatch):
    monkeypatch.setattr(delimited, "CHUNK_CELLS", 300_000)
    hosp = real.folder() / "mimic-iv-demo" / "hosp"
    events = pd.read_csv(hosp / "labevents.csv.gz", parse_dates=["storetime"], low_memory=False)
    stays = pd.read_csv(hosp / "admissions.csv.gz", parse_dates=["admittime"])
    numeric = events.dropna(subset="valuenum").query("itemid != 51249")  # that test has two units, and is refused
    items = numeric.itemid.value_counts().index[:25].tolist()
    events = events[events.itemid.isin(items)].dropna(subset="valuenum").merge(stays, on="hadm_id")
    timely = events[((events.storetime - events.admittime) / pd.Timedelta(hours=1)).between(-24, 24)]
    firsts = timely.sort_values("storetime", kind="stable").drop_duplicates(["hadm_id", "itemid"])
    expected = firsts.pivot(index="hadm_id", columns="itemid", values="valuenum").reindex(stays.hadm_id)[items]
    results = {"id": "hadm_id", "test": "itemid", "value": "valuenum", "unit": "valueuom", "time": "storetime"}
    results |= {"path": hosp / "labevents.csv.gz", "hours": [-24, 24], "take": "first"}
    lab, roles = [{"name": "lab", "cost": 1, "columns": items}], {"id": "hadm_id", "date": "admittime"}
    data = TableDataModule(hosp / "admissions.csv.gz", "hospital_expire_flag", lab, results=results, **roles)
    found = data.read_cases().table[list(map(str, items))].replace("", None).astype(float)
    np.testing.assert_array_equal(found, expected)
    assert expected.notna().sum().sum() > 4000


def exported(table, cases, lab):
    """Write the table as cases and results. Each result has a later one beside it, which must not leak in."""
    tests = ["weight", "gene_a", "gene_b"]
    table.drop(columns=tests).assign(taken="2024-03-20").to_csv(cases, index=False)
    long = table.melt("specimen", tests, "test").rename(columns={"specimen": "case"}).assign(unit="g")
    pd.concat([long.assign(time="2024-03-29", value=0), long.assign(time="2024-03-20 11:00")]).to_csv(lab, index=False)


def test_fit_predict_and_test_take_results_as_they_take_columns():
    succeeds("fit", "--config", config(), "--trainer.default_root_dir", "wide")
    job = config(date="taken", results=SETTINGS | {"hours": [0, 24]})
    exported(specimens(), "specimens.csv", "lab.csv")
    assert "1,200 of the 2,400 results" in succeeds("fit", "--config", job).out
    exported(new := specimens(150, 1), "new.csv", "new-lab.csv")
    predict = ["predict", "--input", "new.csv", "--results", "new-lab.csv", "--output", "out.csv", "--ckpt_path"]
    assert "450 lie outside the hours" in succeeds(*predict, "out/alma.ckpt").out
    assert pd.read_csv("out.csv").probability.tolist() == load("wide/alma.ckpt").decide(new).probability.tolist()
    assert "not fitted with `results`" in refusal(*predict, "wide/alma.ckpt")
    test = ["test", "--config", "out/config.yaml", "--ckpt_path", "out/alma.ckpt", "--data.path", "new.csv"]
    succeeds(*test, "--data.results.path", "new-lab.csv")
    assert json.loads(Path("out/metrics.json").read_text())["monitor"]["known"] == 150
    pd.read_csv("new-lab.csv").assign(unit="kg").to_csv("new-lab.csv", index=False)
    for command in ([*predict, "out/alma.ckpt"], [*test, "--data.results.path", "new-lab.csv"]):
        assert 'are in "kg", and were in "g"' in refusal(*command)
    pd.read_csv("new-lab.csv").query("test == 'none'").to_csv("new-lab.csv", index=False)
    succeeds(*predict, "out/alma.ckpt")
    assert set(pd.read_csv("out.csv").decision) == {"answer", "acquire"}


@pytest.mark.parametrize("one_file", [False, True])
@pytest.mark.slow
def test_init_finds_the_columns_of_an_export(one_file):
    exported(specimens(), "cases.csv", "lab.csv")
    if one_file:
        both = pd.read_csv("lab.csv").merge(
            pd.read_csv("cases.csv", keep_default_na=False), left_on="case", right_on="specimen"
        )
        both.drop(columns="specimen").to_csv("cases.csv", index=False)
    succeeds("init", "cases.csv", "--label", "kind", *([] if one_file else ["--results", "lab.csv"]))
    draft = Path("cases.yaml").read_text()
    source = yaml.safe_load(draft)["data"]["init_args"]
    assert source["results"] == SETTINGS | {
        "path": "cases.csv" if one_file else "lab.csv",
        "hours": [-24, 24],
        "take": "latest",
    }
    assert source["date"] == "taken"
    assert [each["name"] for each in source["modalities"]] == ["length", "colour", "weight", "gene_a", "gene_b"]
    Path("cases.yaml").write_text(draft.replace("cost: PRICE", "cost: 2"))
    assert "1,200 of the 2,400 results" in succeeds("fit", "--config", "cases.yaml", "--trainer.max_epochs", 2).out
    options = ["--input", "cases.csv", "--results", source["results"]["path"], "--output", "out.csv"]
    assert "400 cases" in succeeds("predict", "--ckpt_path", "runs/cases/alma.ckpt", *options).out


def test_tests_that_are_spelt_nearly_alike_stay_apart():
    Path("cases.csv").write_text("id,y\na,0\nb,1\n")
    Path("lab.csv").write_text("case,test,value\na,Ca,2.4\na,CA,35\nb,CA,12\nb,Ca,2.2\n")
    modalities = [{"name": "blood", "cost": 1, "columns": ["Ca", "CA"]}]
    results = {"path": "lab.csv", "id": "case", "test": "test", "value": "value"}
    cases = TableDataModule("cases.csv", "y", modalities, id="id", results=results).read_cases()
    assert cases.table[["Ca", "CA"]].to_numpy().tolist() == [["2.4", "35"], ["2.2", "12"]]
