"""On the real open demo. Expected values are worked out row by row in pandas, apart from the product's SQL."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from alma_lightning import InputError, MimicDataModule, TableDataModule
from tests.support import refusal, succeeds


@pytest.fixture
def hosp(real):
    return Path(shutil.copytree(real.folder() / "mimic-iv-demo" / "hosp", "hosp", copy_function=shutil.copyfile))


def stays(hosp, **settings):
    return MimicDataModule(hosp, cache="cache", **settings).read_cases().table.set_index("hadm_id")


def raw(hosp, name):
    table = pd.read_csv(hosp / f"{name}.csv.gz", dtype={"icd_code": str}, low_memory=False)
    return table.assign(**{c: pd.to_datetime(table[c]) for c in table if c.endswith(("time", "date"))})


@pytest.mark.parametrize("hours", [6, 72, None])
def test_every_stay_against_the_raw_rows(hosp, hours):
    table, recipe = stays(hosp, hours=hours), MimicDataModule(hosp).recipe
    names = ("admissions", "patients", "diagnoses_icd", "labevents", "omr", "microbiologyevents")
    admissions, patients, codes, labs, omr, micro = (raw(hosp, name) for name in names)
    labs, from_emergency = labs[labs.itemid == 50912].dropna(subset="valuenum"), 0
    for stay in admissions.itertuples():
        own = codes[codes.hadm_id == stay.hadm_id]
        starts = lambda d, v: tuple(code.replace(".", "") for code in (d.icd9 if v == 9 else d.icd10))  # noqa: E731
        found = [
            d.name
            for d in recipe.diagnoses
            if any(c.startswith(starts(d, v)) for c, v in zip(own.icd_code, own.icd_version, strict=True))
        ]
        if not found:
            assert stay.hadm_id not in table.index
            continue
        row, patient = table.loc[stay.hadm_id], patients.set_index("subject_id").loc[stay.subject_id]
        assert (row.diagnosis, row.gender) == (found[0], patient.gender)
        assert row.age == patient.anchor_age + stay.admittime.year - patient.anchor_year
        decision = stay.admittime + pd.Timedelta(hours=hours) if hours else stay.dischtime
        arrival = pd.Series([stay.edregtime, stay.admittime]).min()

        def during(events, stay=stay, arrival=arrival):
            near = (
                events.hadm_id.isna()
                & (events.subject_id == stay.subject_id)
                & events.charttime.between(arrival, stay.dischtime)
            )
            return events[(events.hadm_id == stay.hadm_id) | near]

        first = during(labs).query("storetime <= @decision").sort_values(["charttime", "labevent_id"]).head(1)
        np.testing.assert_equal(row["lab creatinine"], first.valuenum.max())
        from_emergency += first.hadm_id.isna().sum()
        pressure = omr[(omr.subject_id == stay.subject_id) & omr.result_name.str.startswith("Blood Pressure")]
        pressure = pressure[pressure.chartdate < decision.normalize()].sort_values(["chartdate", "seq_num"]).tail(1)
        np.testing.assert_equal(
            row.diastolic, float(pressure.result_value.iloc[0].split("/")[1]) if len(pressure) else np.nan
        )
        undated = micro.chartdate.mask(micro.chartdate == arrival.normalize(), arrival)  # some have a day and no time
        urine = during(micro.assign(charttime=micro.charttime.fillna(undated))).query(
            "test_name == 'URINE CULTURE' and charttime <= @decision"
        )
        urine = urine[~((urine.org_name == "CANCELLED") & (urine.storetime <= decision))]
        known = urine[urine.storetime <= decision].sort_values(["charttime", "micro_specimen_id"])
        grown = known.org_name[known.micro_specimen_id == known.micro_specimen_id.head(1).max()].notna().any()
        state = "positive" if grown else "negative" if len(known) else "pending" if len(urine) else "not ordered"
        assert row["micro test urine culture"] == state
    assert from_emergency and table.bmi.max() < 120 and table.height.min() > 36


def test_the_demo_from_raw_tables_to_decisions(hosp):
    options = ["--config", "mimic-demo", "--data.path", ".", "--data.cache", "cache"]
    prepared = succeeds("prepare", *options).out.splitlines()[0].split("from ")[1]
    fitted = succeeds("fit", *options)
    assert "too small to measure accuracy" in fitted.out and "never saw" not in fitted.err
    assert len(json.loads(Path("runs/mimic-demo/metrics.json").read_text())["stages"][2]["recall"]) == 8
    succeeds("predict", "--ckpt_path", "runs/mimic-demo/alma.ckpt", "--input", prepared, "--output", "d.csv")
    assert pd.read_csv("d.csv").id.tolist() == pd.read_parquet(prepared).hadm_id.tolist()
    data = TableDataModule(
        prepared, "diagnosis", [{"name": "lab", "cost": 1, "columns": ["lab *"]}], group="subject_id"
    )
    data.setup("fit")
    assert pd.Series(data.cases.split).groupby(data.cases.table.subject_id.to_numpy()).nunique().max() == 1


def test_the_cache_follows_sources_and_settings(hosp):
    first = stays(hosp)
    stays(hosp)
    assert len(list(Path("cache/mimic").iterdir())) == 1
    labs = pd.read_csv(hosp / "labevents.csv.gz", dtype=str).assign(comments='see "note", line\nbreak')
    labs.drop(columns="order_provider_id").to_csv(hosp / "labevents.csv", index=False)
    (hosp / "labevents.csv.gz").unlink()
    assert stays(hosp).equals(first) and not stays(hosp, hours=1).equals(first)
    assert len(list(Path("cache/mimic").iterdir())) == 3


def test_own_diagnoses_and_variables_whose_names_never_become_sql(hosp):
    nasty = "x'); DROP TABLE stays; --\""
    diagnoses = [{"name": nasty, "icd9": ["041.4"]}, {"name": "Sepsis", "icd9": ["038"], "icd10": ["a41"]}]
    table = stays(
        hosp, diagnoses=diagnoses, laboratory={nasty: 50912}, tests=[nasty], organisms=[nasty], antibiotics=[]
    )
    assert set(table.diagnosis) == {nasty, "Sepsis"} and table[f"lab {nasty}"].notna().any()
    with pytest.raises(InputError, match='no ICD-10 code "Q000000"'):
        stays(hosp, diagnoses=[{"name": "x", "icd10": ["Q000000"]}])
    assert "in quotes" in refusal("prepare", "--config", "mimic-demo", "--data.diagnoses", "[{name: x, icd9: [0417]}]")


@pytest.mark.parametrize(
    "message", ["no .csv or .csv.gz", 'no column "storetime"', "cut short", "broken row", "No stay"]
)
def test_a_bad_source_gets_one_line_without_patient_values_and_leaves_no_cache(hosp, message):
    file, options = hosp / "labevents.csv.gz", []
    if message.startswith("no .csv"):
        file.unlink()
    elif message == "cut short":
        file.write_bytes(file.read_bytes()[:500_000])
    elif message == "No stay":
        options = ["--data.diagnoses", "[{name: Cholera, icd10: [A00]}]"]
    else:
        labs = pd.read_csv(file, nrows=50)
        (labs.assign(itemid="secret") if "row" in message else labs.drop(columns="storetime")).to_csv(file, index=False)
    error = refusal("prepare", "--config", "mimic-demo", "--data.path", hosp, "--data.cache", "cache", *options)
    assert message in error and "secret" not in error and not list(Path("cache").rglob("*.*"))
