"""New cases in another unit, and inputs that have drifted. All patients are generated."""

import numpy as np
import pandas as pd
import pytest
import torch

from alma_lightning import AlmaWarning, drift, load
from alma_lightning.modalities.doubts import far_outside
from alma_lightning.serving.service import Service
from tests.defaults.clinic import TESTS, default_job, patients
from tests.support import succeeds

NEW = patients(3000, 1)


@pytest.fixture(scope="module")
def model(clinic):
    return load(clinic / "out/alma.ckpt")


def predicted(clinic, table):
    table.to_csv("new.csv", index=False)
    said = succeeds("predict", "--ckpt_path", clinic / "out/alma.ckpt", "--input", "new.csv", "--output", "out.csv")
    return said, pd.read_csv("out.csv", keep_default_na=False)


@pytest.mark.parametrize(
    ("seen", "ordinary", "failing"),
    [
        ([38, 422], [30, 700], [18.6, 5.5, -999, 9999]),  # glucose, and the same in mmol/L
        ([0.01, 480], [0.005, 530], [0, -1]),  # TSH
        ([130, 150], [115, 165], [13.5]),  # sodium
        ([0, 365], [0, 600], [-1, -9]),  # CRP
        ([-3, 3], [-8, 8], [-10, 10]),
    ],
)
def test_the_range_checks_pass_the_sickest_and_fail_another_unit(seen, ordinary, failing):
    marked = far_outside(np.array([ordinary + failing], float), np.array([seen], float))[0]
    assert marked.tolist() == [False] * len(ordinary) + [True] * len(failing)


def test_a_result_on_hand_is_read_by_decide_predict_and_serve(clinic, model):
    cleared = NEW[~model.decide(NEW, read_all=False).bought.str.contains("assay") & (NEW.status == "well")][:2]
    cases = cleared.assign(glucose=[220, 18.6])
    assert model.decide(cases, read_all=False).label.tolist() == ["well", "well"]
    service = Service(model, clinic / "log.sqlite")
    served = service.post(cases.drop(columns="status").set_index("record").to_dict("index")).decisions
    for decided in (model.decide(cases), predicted(clinic, cases)[1], pd.DataFrame(served)):
        high, other_unit = decided.note
        assert decided.decision.tolist() == ["abstain", "abstain"]
        assert 'speak for "sick"' in high and 'Column "glucose" lies far outside' in other_unit


def test_no_function_is_called_for_a_case_that_will_get_no_answer(model):
    asked = []
    measure = dict.fromkeys(["screen", "assay"], lambda rows: asked.extend(rows.index) or NEW.loc[rows.index])
    model.decide(NEW[["record", "age", "sex"]][:5].assign(age=[-999, 60, 60, 60, 60]), measure)
    assert set(asked) == {1, 2, 3, 4}


def test_an_input_that_has_drifted_is_not_promised_in_any_chunk(clinic, model, monkeypatch):
    monkeypatch.setattr("alma_lightning.inference.deciding._CHUNK_NUMBERS", 1)
    partly = NEW.assign(pulse=NEW.pulse + 15 * (NEW.index >= 300))  # its first chunks are ordinary
    said, decided = predicted(clinic, partly)
    assert set(decided.promised) == {"no"} and decided.note.str.contains('"screen" (column "pulse")', regex=False).all()
    assert said.err.count("have drifted") == 1 and "does not cover 3,000" in said.out
    with pytest.warns(AlmaWarning, match="have drifted"):
        assert model.decide(partly).promised.equals(decided.promised)
    request = partly[-200:].drop(columns="status").set_index("record").to_dict("index")
    assert {each["promised"] for each in Service(model, clinic / "drift.sqlite").post(request).decisions} == {"no"}


def test_a_shift_towards_easy_values_is_drift(model):
    with pytest.warns(AlmaWarning, match='column "marker"'):
        assert set(model.decide(NEW.assign(marker=NEW.marker - 0.7)).promised) == {"no"}


@pytest.mark.filterwarnings("error")
def test_another_mix_of_classes_or_the_open_cases_alone_are_no_drift(model):
    decided, sicker = model.decide(NEW, read_all=False), patients(3000, 2, prevalence=0.9)
    still_open = NEW[decided.bought.str.contains("assay")]
    for cases in (NEW, sicker, sicker[sicker.status == "sick"], still_open, still_open.drop(columns="glucose")):
        assert not model.decide(cases).note.str.contains("drifted").any()
    screen = model.encoders[1]
    usual, other = (drift.histogram(screen(table[["marker", "pulse"]])) for table in (NEW, sicker))
    assert drift.unlike_features(other, 3000, usual[None], torch.tensor([3000])), "one histogram would call it drift"


@pytest.mark.filterwarnings("error::alma_lightning.AlmaWarning")
@pytest.mark.slow
def test_a_new_place_a_later_date_and_one_patients_visits_are_no_drift():
    def located(table, latitude, year):
        days = pd.Timestamp(year, 1, 1) + pd.to_timedelta(table.index % 700, "D")
        return table.assign(lat=latitude + table.index % 50 / 10, lon=10, day=days, patient=table.index // 2)

    chart = {"name": "chart", "cost": 0, "columns": ["age", "day"], "given": True}
    place = {"name": "place", "cost": 0, "kind": "geo", "columns": ["lat", "lon"], "given": True}
    job = default_job(
        located(patients(900, prevalence=0.4), 45, 2020), modalities=[chart, place, TESTS[2]], group="patient"
    )
    succeeds("fit", "--config", job)
    model, later = load("out/alma.ckpt"), located(NEW[:300], -30, 2022)
    assert (model.decide(later).promised == "yes").mean() > 0.95
    assert set(model.decide(later.loc[[0] * 40]).promised) == {"yes"}


def test_the_nearest_mixture_is_the_one_that_made_the_counts():
    cells = torch.stack([drift.histogram(torch.randn(4000, 3) + shift) for shift in (-1, 0, 2)])
    observed, usual = drift._distributions(3 * cells[0] + cells[2]), drift._distributions(cells)
    assert drift._nearest_mixture(observed.flatten(), usual.flatten(1)).tolist() == pytest.approx(
        [0.75, 0, 0.25], abs=1e-6
    )
