"""Which of a test's results counts. Generated."""

import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from alma_lightning import AlmaWarning, InputError, TableDataModule
from alma_lightning.files import results as results_module
from alma_lightning.files.exports import OfTheCases, Results
from alma_lightning.files.results import open_results
from alma_lightning.files.table import Table
from alma_lightning.files.units import unit_key
from tests.support import PLAIN, QUICK, refusal, succeeds

COLUMNS = {"id": "visit", "test": "test", "value": "value", "unit": "unit", "time": "time"}
HEADER = "visit,test,value,unit,time,status\n"
NEW = "visit,seen,age\nN1,2025-11-03 09:00,50\nN2,2025-11-03 10:00,61\nN3,2025-11-03 11:00,44\n"


def filled(export, cases=("a",), in_use=False, timezone=None, **settings):
    Path("lab.csv").write_text(export)
    table = Table(pd.DataFrame({"visit": cases, "seen": "2025-11-03 00:00"}))
    settings = Results("lab.csv", **COLUMNS | {"hours": [-12, 12]} | settings)
    with open_results(settings, ["*"], OfTheCases("visit", "y", "seen", timezone, {}), None, in_use) as results:
        return results.fill(table).cells.drop(columns=["visit", "seen"]), results.account()[0]


def history(words):
    """Such as "5 F 1; 7 C 2": each entry's value, status and hour, with _ for none."""
    entries = [entry.replace("_", "").split(" ") for entry in words.split("; ")]
    return HEADER + "".join(
        f"a,TSH,{value},,{hour and f'2025-11-03 {hour}:00'},{status}\n" for value, status, hour in entries
    )


@pytest.mark.parametrize(
    ("entries", "latest", "first", "in_use"),
    [
        ("5 F 1; 7 F 2", "7", "5", "7"),
        ("5 final 1; 7 corrected 2", "7", "7", "7"),
        ("7 C 1; 5 F 1", "7", "7", "7"),
        ("5 P 1; 7 F 2; 9 F 3", "9", "7", "9"),
        ("5 F 1; 7 entered-in-error 2", "5", "5", "5"),
        ("5 F 1; 7 F 2; 5.0 W 3", "7", "7", "7"),
        ("5 F 1; 7 F 2; _ D 3", "5", "5", "5"),
        ("5 F 1; _ amended 2", "", "", ""),
        ("5 F 1; _ X 2", "5", "5", "5"),
        ("5 F 1; 7 C 13", "5", "5", "7"),
        ("5 F 1; 5 W 13", "5", "5", ""),
        ("5 F 1; 6 F 13; 7 C 14", "5", "5", "5"),
        ("5 F 1; 5 W _", "", "", ""),
        ("Cancelled _ 1; 7 _ 2", "7", "7", "7"),
        ("_ registered 1", "pending", "pending", "pending"),
        ("pending _ _", "pending", "pending", "pending"),
        ("_ I 1; _ cancelled 2", "", "", ""),
        ("5 F 1; _ I 2", "5", "5", "5"),
        ("pending _ 1; failed _ 2", "failed", "failed", "failed"),
        ("5 F 1; 5.0 F 1", "5.0", "5", "5.0"),
    ],
)
def test_histories_worked_by_hand(entries, latest, first, in_use):
    ways = [{}, {"take": "first"}, {"in_use": True}]
    assert [filled(history(entries), **way)[0].TSH.item() for way in ways] == [latest, first, in_use]


def test_results_that_only_the_files_order_tells_apart_are_named_and_not_used():
    with pytest.warns(AlmaWarning, match="rows 3, 4: a case has different results of one test at one time"):
        cells, account = filled(history("3 F 1; 5 F 2; 7 F 2"))
    assert cells.TSH.item() == "" and account.endswith("1 repeat a test, 2 differ from another of the same time.")


@pytest.mark.filterwarnings("ignore::alma_lightning.AlmaWarning")
@pytest.mark.parametrize("seed", range(4))
def test_shuffling_an_export_changes_no_cell_and_every_row_is_counted(seed, monkeypatch):
    draw, cases = random.Random(seed), [f"v{number}" for number in range(40)]
    rows = [
        f"{draw.choice(cases)},{draw.choice('AB')},{draw.choice(['1', '2', '3', '', 'pending', 'failed'])},,"
        f"{draw.choice(['', *(f'2025-11-03 {hour}:00' for hour in (1, 2, 3, 13))])},{draw.choice('FFFFPCCWXI')}\n"
        for _ in range(400)
    ]
    cells, account = filled(HEADER + "".join(rows), cases, in_use=seed % 2)
    assert sum(int(word) for word in account.split() if word.isdigit()) == 2 * 400
    assert 0.3 < cells.isin(["1", "2", "3"]).mean(axis=None) < 0.9
    monkeypatch.setattr(results_module, "_BATCH_ROWS", 7)
    again, said = filled(HEADER + "".join(draw.sample(rows, len(rows))), cases, in_use=seed % 2)
    pd.testing.assert_frame_equal(again, cells, check_like=True)
    assert said == account


@pytest.mark.parametrize("name", ["Result Status", "OBX-11", "LBSTAT", "Befundstatus"])
def test_the_status_is_found_under_its_usual_names(name):
    assert filled(history("5 final 1; 5 entered-in-error 2").replace("status", name))[0].TSH.item() == ""


def test_a_column_that_holds_no_status_is_not_taken_for_one():
    assert filled(history("5 High 1"))[0].TSH.item() == "5"
    assert filled(history("5 D 1").replace("status", "marital status"))[0].TSH.item() == "5"
    assert filled(history("5 W 1"), status=False)[0].TSH.item() == "5"
    with pytest.raises(InputError, match=r'lab.csv, row 3 \(case "a"\), column "status": "N" is no status'):
        filled(history("5 A 1; 6 N 2"))


@pytest.mark.parametrize(
    "units",
    [
        ["uIU/mL", "mIU/L", "mU/l", "µIU/mL", "m[IU]/L"],
        ["ng/mL", "ug/L", "mcg/L"],
        ["K/uL", "10^9/L", "10*3/uL", "x10E9/L", "/nL", "10^3/mm3"],
    ],
)
def test_equal_units(units):
    assert len(set(map(unit_key, units))) == 1
    assert unit_key(units[0]) not in map(unit_key, ["mg/dL", "mg/L", "U/L", "10^12/L", "mmol/L", "%"])


def past(rows=300):
    """A TSH near 10 is well, and near 14 sick."""
    draw, sick = np.random.default_rng(0), np.arange(rows) % 2
    visits = pd.DataFrame({"visit": [f"V{n}" for n in range(rows)], "seen": "2025-01-03 12:00"})
    visits = visits.assign(age=draw.integers(20, 80, rows), diagnosis=np.array(["well", "sick"])[sick])
    values = draw.normal(10 + 4 * sick, 0.8).round(2)
    return visits, visits[["visit"]].assign(test="TSH", value=values, unit="mIU/L", time="2025-01-03 15:00")


def fitted(folder, visits, lab, **results):
    visits.to_csv(folder / "visits.csv", index=False)
    lab.to_csv(folder / "lab.csv", index=False)
    data = {"path": str(folder / "visits.csv"), "label": "diagnosis", "id": "visit", "date": "seen", "calibration": 0.3}
    data["results"] = COLUMNS | {"path": str(folder / "lab.csv"), "hours": [-24, 24]} | results
    data["modalities"] = [{"name": name, "cost": cost, "columns": [name]} for name, cost in (("age", 0), ("TSH", 12))]
    model = PLAIN | {"estimator": {"class_path": "DeepEnsemble", "init_args": QUICK}}
    job = {"trainer": {"default_root_dir": str(folder), "accelerator": "cpu"}, "data": data, "model": model}
    (folder / "job.yaml").write_text(yaml.safe_dump(job))
    succeeds("fit", "--config", folder / "job.yaml")
    return folder / "alma.ckpt"


@pytest.fixture(scope="module")
def thyroid(tmp_path_factory):
    return fitted(tmp_path_factory.mktemp("thyroid"), *past())


def command(model, export):
    Path("new.csv").write_text(NEW)
    Path("new-lab.csv").write_text(export.replace("@", "2025-11-03 "))
    return "predict", "--ckpt_path", model, "--input", "new.csv", "--results", "new-lab.csv", "--output", "o.csv"


def decided(*arguments):
    succeeds(*arguments)
    table = pd.read_csv("o.csv").fillna("")
    return table.label.mask(table.note.str.contains("pending"), "waits").replace("", "measure").tolist()


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            "N1,TSH,8.9,,@11:00,final\nN1,TSH,14.9,,@12:30,corrected\nN2,TSH,15.1,,@12:00,entered-in-error\n",
            ["sick", "measure"],
        ),
        ("N1,TSH,9.1,,2025-11-02 10:00,\nN1,TSH,15.2,,@09:00,\nN2,TSH,9,,@11:00,\n", ["sick", "well"]),
        ("N1,TSH,Cancelled,,@10:00,\nN1,TSH,14.9,mIU/L,@12:00,\nN2,TSH,pending,mIU/L,,\n", ["sick", "waits"]),
        ("N1,TSH,14.9,uIU/mL,202511031200,\nN2,TSH,9,mU/L,20251103120000,\n", ["sick", "well"]),
    ],
)
def test_new_cases_are_decided_on_the_result_that_counts(thyroid, rows, expected):
    assert decided(*command(thyroid, HEADER + rows))[:2] == expected


def test_times_with_and_without_a_zone_need_a_timezone(thyroid):
    rows = "N1,TSH,14.9,,2025-11-04T04:00:00-08:00,\nN2,TSH,15.1,,2025-11-02T05:00:00-08:00,\n"
    predict = command(thyroid, HEADER + rows + "N3,TSH,9,,202511031300-0800,\n")
    assert "new-lab.csv, row 2 has a time with a zone, and new.csv, row 2 has one without" in refusal(*predict)
    assert 'Did you mean "America/Los_Angeles"' in refusal(*predict, "--timezone", "America/Los Angeles")
    assert decided(*predict, "--timezone", "america/los_angeles") == ["sick", "measure", "well"]


def test_a_bad_result_is_named_where_it_stands(thyroid):
    said = refusal(*command(thyroid, HEADER + "N2,TSH,9,,@12:00,\nN3,TSH,9,,@12:00,\nN1,TSH,see note,,@12:00,\n"))
    assert 'new-lab.csv, row 4 (case "N1"), test "TSH": "see note" is not a number' in said


def test_a_model_keeps_the_rule_of_its_fit():
    visits, lab = past()
    later = lab.assign(time="2025-01-03 18:00", value=12)
    model = fitted(Path.cwd(), visits, pd.concat([lab, later]), take="first")
    rows = "N1,TSH,9.1,,@10:00,\nN1,TSH,15.2,,@11:00,\n"
    assert decided(*command(model, HEADER + rows))[0] == "well"
    before = Path("metrics.json").read_text()
    Path("job.yaml").write_text(Path("job.yaml").read_text().replace("take: first", "take: latest"))
    succeeds("test", "--config", "job.yaml", "--ckpt_path", model)
    assert yaml.safe_load(Path("metrics.json").read_text())["test"] == yaml.safe_load(before)["test"]


def drafted(visits, lab, *options):
    visits.to_csv("visits.csv", index=False)
    lab.to_csv("lab.csv", index=False)
    said = succeeds("init", "visits.csv", "--label", "diagnosis", "--results", "lab.csv", *options).out
    source = yaml.safe_load(Path("visits.yaml").read_text().replace("PRICE", "1"))["data"]["init_args"]
    return source, TableDataModule(**source).read_cases().table, said


def test_one_name_in_two_fluids_is_two_tests():
    visits, lab = past(60)
    lab = pd.concat([lab.assign(specimen="Serum"), lab.assign(specimen="Urine", value=np.arange(60) % 7 + 0.5)])
    source, table, _ = drafted(visits, lab.assign(test="Glucose"))
    assert source["results"]["test"] == ["test", "specimen"]
    assert table["Glucose (Urine)"].astype(float).tolist() == lab.value[60:].tolist()
    source |= {"modalities": [{"name": "sugar", "cost": 1, "columns": ["Glucose"]}]}
    with pytest.raises(InputError, match='"Glucose" come from blood and from urine'):
        TableDataModule(**source | {"results": source["results"] | {"test": "test"}}).read_cases()


def test_init_loses_no_result_to_a_column_of_numbers_nor_to_a_birthday():
    visits, lab = past(60)
    words = lab.assign(test="Nitrite", value=np.resize(["POS", "NEG", "NEG"], 60))
    lab = pd.concat([lab.assign(valuenum=lab.value), words]).rename(columns={"time": "Collected"})
    lab.insert(1, "DOB", "1970-03-14")
    source, table, said = drafted(visits, lab.assign(status="F"))
    assert "120 of the 120 results" in said and set(table.Nitrite) == {"POS", "NEG"}
    assert (source["results"]["time"], source["results"]["status"]) == ("Collected", "status")


def test_init_says_so_if_no_result_is_near_its_case():
    visits, lab = past(60)
    source, _, said = drafted(visits, lab.assign(time="2025-03-01"))
    assert 'no result lies within a day of "seen"' in said and "hours" not in source["results"]


def test_omops_measurement():
    visits, lab = past(60)
    visits = visits.drop(columns="visit").assign(person_id=range(1, 61))
    export = pd.DataFrame({"measurement_id": range(1, 121), "person_id": [*range(1, 61)] * 2})
    export = export.assign(measurement_concept_id=np.repeat([3009201, 3021601], 60), measurement_date="2025-01-03")
    export = export.assign(measurement_datetime="2025-01-03 15:00:00", measurement_type_concept_id=32856)
    export = export.assign(value_as_number=[*lab.value, *[None] * 60], value_as_concept_id=0, unit_concept_id=0)
    export = export.assign(unit_source_value="U", value_source_value=[*lab.value, *["POS", "NEG", "NEG"] * 20])
    source, table, said = drafted(visits, export)
    assert "120 of the 120" in said and source["results"]["time"] == "measurement_datetime"
    assert source["results"]["id"] == "person_id" and set(table["3021601"]) == {"POS", "NEG"}


def test_sdtms_lb():
    visits, lab = past(60)
    visits = visits.rename(columns={"visit": "USUBJID", "seen": "RFSTDTC"})
    visits.insert(1, "BRTHDTC", "1970-03-14")
    export = pd.DataFrame({"STUDYID": "S", "DOMAIN": "LB", "USUBJID": lab.visit, "LBSEQ": 1, "LBTESTCD": "TSH"})
    export = export.assign(LBTEST="Thyrotropin", LBORRES=lab.value * 1000, LBORRESU="uIU/L", LBSTRESC=lab.value)
    export = export.assign(LBSTRESN=lab.value, LBSTRESU="mIU/L", LBSTAT="", LBSPEC="SERUM", LBDTC="2025-01-03T15:00")
    export.loc[0, ["LBSTAT", "LBORRES", "LBSTRESC", "LBSTRESN"]] = "NOT DONE", None, None, None
    source, _, said = drafted(visits, export)
    names = {"id": "USUBJID", "test": "LBTESTCD", "value": "LBSTRESC", "unit": "LBSTRESU", "status": "LBSTAT"}
    assert names.items() < source["results"].items() and source["date"] == "RFSTDTC"
    assert "59 of the 60 results in lab.csv are used. Of the others, 1 were withdrawn or cancelled" in said
