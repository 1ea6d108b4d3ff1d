"""The faults that the defaults had, on the real data that showed them."""

import re
from pathlib import Path

import pandas as pd
import pytest

from alma_lightning import AlmaWarning, TableDataModule, load
from tests.defaults.clinic import missed
from tests.support import succeeds

pytestmark = pytest.mark.slow


def fit(data, **model):
    from benchmarks.common import fit_as_given, without_verdict

    with without_verdict():
        return fit_as_given(data, 0, **model)[0]


def test_a_drafted_config_finds_the_people_with_diabetes_in_the_next_survey(real):
    adults = pd.read_csv(real.folder() / "diabetes" / "adults.csv.gz")
    before, later = (adults[rows].drop(columns="cycle") for rows in (adults.cycle < 2011, adults.cycle == 2011))
    before.to_csv("adults.csv", index=False)
    succeeds("init", "adults.csv", "--label", "status", "--prices", real.folder() / "diabetes" / "prices.csv")
    said = succeeds("fit", "--config", "adults.yaml").out
    assert re.search(r'Where "RIDAGEYR" is below \d+, \d+ of \d+ held-out cases of "diabetes"', said)
    model = load("runs/adults/alma.ckpt")
    decided = model.decide(later, read_all=False)
    assert missed(decided, later, "diabetes") < 0.1 and (decided.promised == "yes").mean() > 0.98
    assert missed(model.decide(later), later, "diabetes") < 0.01
    other_unit = model.decide(later[:3].assign(LBXGLU=[17.6, 18.1, 18.6]))
    assert set(other_unit.decision) == {"abstain"} and other_unit.note.str.contains("LBXGLU").all()
    later.to_csv("later.csv", index=False)
    checkpoint = ["--ckpt_path", Path("runs/adults/alma.ckpt")]
    succeeds("test", "--config", "adults.yaml", *checkpoint, "--data.path", "later.csv", "--fail_on_alarm")


def test_sensors_that_have_aged_are_not_promised(real):
    model, later = fit(real.gas()), real.gas((3, 4, 5, 6, 8, 9)).read_cases().table
    with pytest.warns(AlmaWarning, match="have drifted"):
        assert set(model.decide(later).promised) == {"no"}


@pytest.mark.parametrize("guarantee", ["balanced", "classwise"])
def test_a_child_gets_a_crp_before_being_referred(real, guarantee):
    source = real.appendicitis()
    table = source.read_cases().table.query("CRP != '' and WBC_Count != ''")
    decided = fit(TableDataModule(table, "Diagnosis", source.modalities[:3]), guarantee=guarantee).decide(table)
    referred = decided.bought[decided.reason == "aleatoric"]
    assert len(referred) > 100 and referred.str.contains("crp").all()


def test_no_species_is_named_from_a_place_that_makes_it_unlikely(real):
    table = real.insects_table()[:3500]
    decided = fit(real.insects(table[:3000], place=True), estimator="NearestReference").decide(table[3000:])
    answers = decided[decided["rank"] == "species"]
    assert len(answers) > 300 and answers.probability.min() >= 0.8
    assert (answers.label != table.species[answers.index])[answers.bought == "place"].sum() <= 5
