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


VITALS = {"weight": ("Weight", 40, 1000), "height": ("Height", 36, 96), "bmi": ("BMI", 8, 120)}
VITALS["systolic"] = ("Blood Pressure", 40, 300)
# The demo's names that do not start with the variable's.
ALSO = {
    "streptococcus": [f"BETA STREPTOCOCCUS GROUP {group}" for group in "ABG"],
    "staph aureus": ["POSITIVE FOR METHICILLIN RESISTANT STAPH AUREUS"],
    "yeast": ["CANDIDA ALBICANS"],
}


def finding(event):
    """What one row says, and the organism. The phrases are those of the demo's comments."""
    said = event.comments if isinstance(event.comments, str) else ""
    if event.org_name == "CANCELLED" or (pd.isna(event.org_name) and said.startswith(("TEST CANC", "TEST NOT"))):
        return "cancelled", ""
    if isinstance(event.org_name, str):
        return "positive", event.org_name
    if "mixed bacterial" in said.lower():
        return "positive", "MIXED BACTERIAL FLORA"
    if "GRAM POSITIVE" in said or "GRAM NEGATIVE ROD(S)" in said:
        return "positive", ""
    unclear = said.strip() in ("", "___") or "results are invalid" in said or said.startswith("UNABLE")
    return "unclear" if unclear else "negative", ""


def microbiology(cultures, decision, recipe):
    states, results = {}, []
    for test, own in cultures.groupby(cultures.test_name.str.lower().str.strip()):
        stored = own.storetime.fillna(own.storedate + pd.Timedelta(days=1)) <= decision
        cancelled = np.array([finding(event)[0] == "cancelled" for event in own.itertuples()])
        known = own[stored & ~cancelled].sort_values(["charttime", "micro_specimen_id", "microevent_id"])
        first = list(known[known.micro_specimen_id == known.micro_specimen_id.head(1).max()].itertuples())
        found = {finding(event)[0] for event in first} | ({"pending"} if not stored.all() else set())
        states[test] = next((word for word in ("positive", "negative", "unclear", "pending") if word in found), None)
        results += [event for event in first if finding(event)[0] != "unclear"]
    expected = {f"micro test {name}": states.get(name) or "not ordered" for name in map(str.lower, recipe.tests)}
    for name in map(str.lower, recipe.organisms):
        grown = any(finding(event)[1].startswith((name.upper(), *ALSO.get(name, []))) for event in results)
        expected[f"micro organism {name}"] = "found" if grown else "not found" if results else "no result"
    for name in map(str.lower, recipe.antibiotics):
        tested = [event for event in results if event.ab_name == name.upper() and isinstance(event.interpretation, str)]
        letter = min(tested, key=lambda event: (event.charttime, event.microevent_id)).interpretation if tested else ""
        words = {"S": "susceptible", "I": "intermediate", "R": "resistant", "": "not tested"}
        expected[f"micro antibiotic {name}"] = words[letter]
    return expected


def test_results_that_stand_only_in_comments_are_counted(hosp):
    events = pd.DataFrame(
        map(finding, raw(hosp, "microbiologyevents").query("test_name == 'URINE CULTURE'").itertuples())
    )
    assert (events[1] == "MIXED BACTERIAL FLORA").sum() >= 45
    table = stays(hosp, hours=None)
    assert {"positive", "negative", "unclear"} <= set(table["micro test gram stain"])
    assert (table["micro organism mixed bacterial flora"] == "found").sum() > 10


@pytest.mark.parametrize("hours", [6, 72, None])
@pytest.mark.slow
def test_every_stay_against_the_raw_rows(hosp, hours):
    table, recipe = stays(hosp, hours=hours), MimicDataModule(hosp).recipe
    names = ("admissions", "patients", "diagnoses_icd", "labevents", "omr", "microbiologyevents")
    admissions, patients, codes, labs, omr, micro = (raw(hosp, name) for name in names)
    labs, from_emergency = labs.dropna(subset="valuenum"), 0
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

        first = during(labs).query("storetime <= @decision").sort_values(["charttime", "labevent_id"])
        first = first.drop_duplicates("itemid").set_index("itemid")
        expected = first.valuenum.reindex(recipe.laboratory.values())
        np.testing.assert_array_equal(row[[f"lab {name}" for name in recipe.laboratory]].astype(float), expected)
        assert row["lab results known"] == expected.notna().sum()
        from_emergency += first.hadm_id.isna().sum()
        pressure = omr[(omr.subject_id == stay.subject_id) & omr.result_name.str.startswith("Blood Pressure")]
        pressure = pressure[pressure.chartdate < decision.normalize()].sort_values(["chartdate", "seq_num"]).tail(1)
        np.testing.assert_equal(
            row.diastolic, float(pressure.result_value.iloc[0].split("/")[1]) if len(pressure) else np.nan
        )
        undated = micro.chartdate.mask(micro.chartdate == arrival.normalize(), arrival)  # some have a day and no time
        cultures = during(micro.assign(charttime=micro.charttime.fillna(undated))).query("charttime <= @decision")
        for name, state in microbiology(cultures, decision, recipe).items():
            assert row[name] == state, (stay.hadm_id, name)
        earlier = omr[(omr.subject_id == stay.subject_id) & (omr.chartdate < decision.normalize())]
        for name, (start, low, high) in VITALS.items():
            own = earlier[earlier.result_name.str.startswith(start)].sort_values(["chartdate", "seq_num"])
            values = own.result_value.str.split("/").str[0].astype(float)
            np.testing.assert_equal(row[name], values[values.between(low, high)].tail(1).max())
    assert from_emergency and table.bmi.max() < 120 and table.height.min() > 36


@pytest.mark.slow
def test_the_demo_from_raw_tables_to_decisions(hosp):
    options = ["--config", "mimic-demo", "--data.path", ".", "--data.cache", "cache"]
    prepared = succeeds("prepare", *options).out.splitlines()[1].split("from ")[1]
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


@pytest.mark.slow
def test_the_recommended_config_runs_on_the_demo(hosp):
    out = succeeds("fit", "--config", "mimic", "--data.path", ".", "--data.cache", "cache").out
    assert "at least 80% of " in out and "pool" in out
