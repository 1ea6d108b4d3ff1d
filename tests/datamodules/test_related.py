"""Copies, and rows of one patient. Generated data, but where a test takes `real`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml

from alma_lightning import InputError, TableDataModule
from alma_lightning.files.related import NO_COPY, copies
from tests.support import fit, succeeds

MODALITIES = [{"name": "chart", "cost": 1, "columns": list("abc")}, {"name": "lab", "cost": 5, "columns": list("def")}]


def patients(count, visits=1, jitter=0, seed=0):
    random = np.random.default_rng(seed)
    sick = random.random(count) < 0.5
    values = (random.normal(50, 10, (count, 6)) + 4 * sick[:, None]).repeat(visits, 0)
    table = pd.DataFrame(random.normal(values, jitter).round(), columns=list("abcdef"))
    return table.assign(sick=sick.repeat(visits), patient_nbr=np.arange(81_000, 81_000 + count).repeat(visits))


def cases_of(table, **settings):
    data = TableDataModule(table, "sick", MODALITIES, **settings)
    data.setup("fit")
    return data.cases


def test_copies_stay_in_one_split_and_new_patients_get_the_promise():
    table, new = patients(400, visits=4).sample(frac=1, random_state=0), patients(2000, seed=1)
    cases = cases_of(table.drop(columns="patient_nbr"))
    assert (pd.Series(cases.split).groupby(table.patient_nbr.to_numpy()).nunique() == 1).all()
    assert ["1,200 rows are copies" in note for note in cases.notes] == [True]
    model = fit(TableDataModule(table.drop(columns="patient_nbr"), "sick", MODALITIES), estimator="RandomForest")
    assert np.mean([str(truth) in own for truth, own in zip(new.sick, model.decide(new)["set"], strict=True)]) > 0.9


def test_a_copy_under_another_group_joins_the_two():
    table = patients(100, visits=2, jitter=3)
    table.loc[2, [*"abcdef", "sick"]] = table.loc[0, [*"abcdef", "sick"]]
    groups = cases_of(table, group="patient_nbr").groups
    assert len(groups[:4].unique()) == 1 and len(groups.unique()) == 99


def test_copies_across_the_users_own_split_are_named():
    table = patients(100, visits=2).drop(columns="patient_nbr").assign(part=["train", "test"] * 100)
    assert "Some lie in different splits" in cases_of(table, split_column="part").notes[0]


@pytest.mark.parametrize("columns", [3, 12, 20])
def test_rows_that_are_equal_by_chance_are_left_alone(columns):
    random = np.random.default_rng(0)
    signs = pd.DataFrame(random.random((5000, columns)) < 0.15).assign(age=random.integers(20, 80, 5000))
    assert signs.duplicated().any() and (copies(signs, signs[0].to_numpy(int)) == NO_COPY).all()


def test_real_copies_and_real_coincidences(real):
    heart, thyroid = (pd.read_csv(real.folder() / name / f"{name}.csv") for name in ("heart", "thyroid"))
    drawn = heart.sample(1025, replace=True, random_state=0)
    found = copies(drawn.drop(columns="disease"), drawn.disease.to_numpy())
    assert ((found != NO_COPY) == drawn.index.duplicated(keep=False)).all()
    measured = thyroid.drop(columns=["id", "class"])
    assert measured.duplicated().sum() > 50 and (copies(measured, thyroid["class"].to_numpy()) == NO_COPY).all()


def test_a_group_that_is_not_named_or_mostly_empty_is_noticed():
    table = patients(100, visits=4, jitter=1)
    assert cases_of(table).likely_groups == ["patient_nbr"] and not cases_of(table, group=False).likely_groups
    assert not cases_of(table, group="patient_nbr").notes and not cases_of(patients(400)).likely_groups
    table["patient_nbr"] = table.patient_nbr.where(table.index % 4 == 0)
    assert "empty in 300 of 400 rows" in " ".join(cases_of(table, group="patient_nbr").notes)


def test_init_proposes_the_group_and_keeps_an_id_with_a_gap():
    table = patients(100, visits=4, jitter=1).assign(id=[f"V{n}" * (n != 7) for n in range(400)])
    table.to_csv("visits.csv", index=False)
    said = succeeds("init", "visits.csv", "--label", "sick").out
    settings = yaml.safe_load(Path("visits.yaml").read_text())["data"]["init_args"]
    assert (settings["id"], settings["group"]) == ("id", "patient_nbr") and "MEND row 9" in said


@pytest.mark.parametrize(("steered_by", "named"), [("b", 'column "b"'), ("sick", 'the label "sick"'), (None, "")])
def test_complete_rows_that_are_unlike_the_rest_in_any_way(steered_by, named):
    table = patients(1000).drop(columns="patient_nbr")
    tested = table[steered_by].rank(pct=True) > 0.5 if steered_by else table.index % 2 == 0
    table.loc[~tested & (table.index % 5 > 0), "f"] = np.nan
    modalities = [{"name": name, "cost": 1, "columns": [name]} for name in "abf"]
    if named:
        with pytest.raises(InputError, match=f"{named}.*`within_orders: true`.*`split_column`"):
            fit(TableDataModule(table, "sick", modalities))
    notes = fit(TableDataModule(table, "sick", modalities), guarantee="stage").metrics["notes"]
    assert [named in note for note in notes] == [True] * bool(named)


@pytest.mark.parametrize("mark", ["", "NA", "n/a", "?"])
def test_rows_whose_group_is_not_known_are_not_one_patient(mark):
    table = patients(100).astype({"patient_nbr": str})
    cases = cases_of(table.assign(patient_nbr=table.patient_nbr.mask(table.index >= 30, mark)), group="patient_nbr")
    assert len(cases.groups.unique()) == 100 and "is empty in 70 of 100 rows" in "".join(cases.notes)
