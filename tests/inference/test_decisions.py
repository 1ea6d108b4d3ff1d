import numpy as np
import pandas as pd
import pytest
import torch

from alma_lightning import AlmaWarning, Cascade, DeepEnsemble, EvidentialKNN, InputError
from tests.support import CLASSES, MODALITIES, QUICK, fit, source, specimens

NEW = specimens(300, 1)
COLUMNS = {modality["name"]: modality["columns"] for modality in MODALITIES}
PRICES = {modality["name"]: modality["cost"] for modality in MODALITIES}
CHEAP = NEW[["specimen", *COLUMNS["look"]]]


def test_the_output_keeps_the_contract(model):
    decided = model.decide(NEW)
    released = "id decision label set stage next_modality cost aleatoric epistemic reason"
    assert " ".join(decided) == f"{released} probability bought promised rank model note priority"
    assert set(decided.promised) == {"yes"} and decided.probability.between(1 / 3, 1).all()
    assert decided.bought.map(lambda names: sum(PRICES[name] for name in names.split("|"))).eq(decided.cost).all()
    assert decided.id.tolist() == NEW.specimen.tolist()
    answered = decided[decided.decision == "answer"]
    assert (
        set(answered.label) == set(CLASSES) and (answered.label == answered.set).all() and set(answered.reason) == {""}
    )
    assert (answered.label == NEW.kind[answered.index]).mean() > 0.85
    assert set(decided.cost) <= {1, 4, 11, 14} and decided.cost[decided.stage == "look"].eq(1).all()


def test_measuring_what_is_asked_ends_where_full_rows_end(model):
    cases, asked = CHEAP.copy(), 0
    while (decided := model.decide(cases)).decision.eq("acquire").any():
        waiting = decided[decided.decision == "acquire"]
        assert waiting.set.str.contains("|", regex=False).all() and set(waiting.label) == {""}
        for name, own in waiting.groupby("next_modality"):
            cases.loc[own.index, COLUMNS[name]] = NEW.loc[own.index, COLUMNS[name]]
        asked += 1
    assert asked and decided.equals(model.decide(NEW, read_all=False))


def test_acquire_functions_get_only_the_rows_that_need_them(model):
    seen = {}

    def measure(name):
        return lambda rows: seen.setdefault(name, NEW.loc[rows.index, COLUMNS[name]]).iloc[::-1]

    decided = model.decide(CHEAP, acquire={name: measure(name) for name in ("scale", "lab")})
    assert decided.equals(model.decide(NEW, read_all=False))
    assert sorted(seen["lab"].index) == list(decided.index[decided.stage == "lab"])
    with pytest.raises(InputError, match="must return a row for each"):
        model.decide(CHEAP, acquire={"scale": lambda rows: [1.0], "lab": lambda rows: [1.0]})


def test_a_stage_runs_only_on_the_rows_that_reach_it(model, monkeypatch):
    masks, believe = [], model.fitted.predictor.believe
    monkeypatch.setattr(model.fitted.predictor, "believe", lambda *own: masks.append(own[1]) or believe(*own))
    decided = model.decide(NEW, read_all=False)
    assert torch.cat(masks)[:, 2].sum() == (decided.stage == "lab").sum() < 200


def test_unread_cells_never_change_a_decision(model):
    decided, spoilt = model.decide(NEW, read_all=False), NEW.astype({"gene_a": object})
    spoilt.loc[decided.stage != "lab", "gene_a"] = "not even a number"
    assert model.decide(spoilt, read_all=False).equals(decided)


def test_row_order_and_batch_size_never_change_a_decision(model, monkeypatch):
    decided = model.decide(NEW)
    assert model.decide(NEW.iloc[[7]]).equals(decided.iloc[[7]])
    monkeypatch.setattr("alma_lightning.inference.deciding._CHUNK_NUMBERS", 1)
    assert model.decide(NEW.sample(frac=1, random_state=0)).sort_index().equals(decided)


def test_a_case_goes_on_without_a_failed_modality(model):
    model.recalibrate(economise=False)
    decided = model.decide(NEW.assign(weight="Failed"))
    assert set(zip(decided.cost, decided.promised, strict=True)) == {(1, "yes"), (14, "no")}
    assert (decided.label == NEW.kind)[(decided.stage == "lab") & (decided.decision == "answer")].mean() > 0.85
    nothing = lambda rows: pd.DataFrame(np.nan, rows.index, ["weight", "gene_a", "gene_b"])  # noqa: E731
    stuck = model.decide(CHEAP, acquire={"scale": nothing, "lab": nothing})
    assert set(zip(stuck.decision, stuck.reason, strict=True)) == {("answer", ""), ("abstain", "missing")}


def test_a_row_with_nothing_is_asked_for_its_first_modality(model):
    row = model.decide(pd.DataFrame({"length": [np.nan], "colour": [""]})).iloc[0]
    assert row[["id", "decision", "set", "stage", "next_modality", "cost", "reason"]].tolist() == [
        1,
        "acquire",
        "",
        "",
        "look",
        0,
        "missing",
    ]
    assert model.decide(NEW.iloc[:0]).empty


def test_an_unseen_category_and_an_empty_cell_do_not_stop_a_prediction(model):
    assert model.decide(NEW.head(9).assign(colour="mauve", gene_b=np.nan)).decision.isin(["answer", "abstain"]).all()


def test_unlike_cases_bring_a_warning(model, recwarn):
    model.decide(NEW)
    assert not recwarn.list
    with pytest.warns(AlmaWarning, match="drifted from the calibration rows"):
        model.decide(NEW.assign(length=NEW.length + 2))


def test_recalibrating_equals_fitting_under_the_new_terms():
    """With an estimator for each stage. One for all stages trains more on the subsets that are cheap."""
    dearer = [modality | {"cost": 30} if modality["name"] == "scale" else modality for modality in MODALITIES]
    stages, terms = [DeepEnsemble(**QUICK)] * 3, {"alpha": 0.1, "guarantee": "classwise"}
    fresh = fit(source(specimens(), modalities=dearer), "fresh", estimator=stages, **terms)
    model = fit(source(specimens()), estimator=stages)
    before = model.decide(NEW)
    assert model.recalibrate(costs={"scale": 30}, **terms).decide(NEW).equals(fresh.decide(NEW))
    assert not model.decide(NEW).equals(before)


def test_a_refused_recalibration_changes_nothing(model):
    before = model.decide(NEW)
    with pytest.raises(InputError, match="at least 999 calibration rows"):
        model.recalibrate(alpha=0.001, costs={"lab": 1})
    assert model.decide(NEW).equals(before)


def test_a_cap_and_a_cheap_abstention_keep_the_bill_down(model):
    usual = model.decide(NEW).cost.mean()
    assert model.recalibrate(max_cost=4).decide(NEW).cost.max() == 4
    early = model.recalibrate(max_cost=None, abstention_cost=0.5).decide(NEW)
    assert (early.decision[early.stage == "look"] == "abstain").any() and early.cost.mean() < 0.7 * usual


def test_reorder_puts_a_dear_and_useless_modality_last():
    table = specimens().assign(noise=np.random.default_rng(0).random(400))
    useless = {"name": "noise", "cost": 50, "columns": ["noise"]}
    fit(source(table, modalities=[useless, *MODALITIES]), reorder=True)
    assert Cascade.load_from_checkpoint("out/alma.ckpt").fitted.names[-1] == "noise"


def test_marks_that_are_results_are_not_gaps():
    table = specimens().assign(test=lambda t: np.where(t.kind == "bee", "+", "-"), check=["passed", "failed"] * 200)
    data = source(table, modalities=[{"name": name, "cost": 1, "columns": [name]} for name in ("check", "test")])
    decided = fit(data).decide(table)
    assert all(present.all() for present in data.cases.present.values())
    assert not (decided.decision == "acquire").any() and not (decided.reason == "missing").any()


def test_dates_keep_the_order_that_training_proved():
    table = specimens().assign(seen=pd.date_range("2024-01-01", periods=400).strftime("%d/%m/%Y"))
    model = fit(source(table, modalities=[{"name": "when", "cost": 1, "columns": ["seen"]}]))
    assert model.decide(pd.DataFrame({"seen": ["12/09/2024"]})).equals(
        model.decide(pd.DataFrame({"seen": ["2024-09-12"]}))
    )


def test_numpy_settings_leave_a_checkpoint_that_loads():
    model = fit(source(specimens()), alpha=np.float64(0.1), max_cost=np.int64(11), estimator=EvidentialKNN(np.int64(5)))
    assert Cascade.load_from_checkpoint("out/alma.ckpt").decide(NEW).equals(model.decide(NEW))


def test_stage_promises_nothing_and_says_so(model):
    assert set(model.recalibrate(guarantee="stage").decide(NEW).promised) == {"no"}


RETURNS = {
    'returned "10299", which it was not asked for, and left out': lambda rows: rows.assign(
        specimen=["10299", *rows.specimen[1:]]
    ),
    "which it was not asked for": lambda rows: rows.set_index(rows.specimen + "x").drop(columns="specimen"),
    "twice": lambda rows: rows.iloc[[0, *range(len(rows) - 1)]],
    "left out": lambda rows: rows.weight.iloc[1:],
}


@pytest.mark.parametrize("message", RETURNS)
def test_a_function_that_returns_other_cases_is_refused(model, message):
    model.recalibrate(economise=False)
    with pytest.raises(InputError, match=f'function for "scale" .*{message}'):
        model.decide(CHEAP[:200], acquire={"scale": lambda rows: RETURNS[message](NEW.loc[rows.index])})


@pytest.mark.parametrize("by", ["id column", "id as index", "index", "position"])
def test_a_functions_rows_find_their_cases(model, by):
    def measure(rows):
        backwards = NEW.loc[rows.index[::-1]]
        return {
            "id column": backwards.reset_index(drop=True).rename(columns={"specimen": "Specimen"}),
            "id as index": backwards.set_index("specimen"),
            "index": backwards.drop(columns="specimen"),
            "position": backwards[::-1].drop(columns="specimen").reset_index(drop=True),
        }[by]

    assert model.decide(CHEAP, acquire={"scale": measure, "lab": measure}).equals(model.decide(NEW, read_all=False))


def test_all_bad_cells_are_named_at_once_and_nothing_more_is_bought(model):
    model.recalibrate(economise=False)
    spoilt = NEW.astype(object)
    spoilt.loc[model.decide(NEW).stage == "lab", ["gene_a", "gene_b"]] = "high", "low"
    with pytest.raises(InputError, match=r'"gene_a": "high" is not a number.* Also: .*"gene_b": "low"'):
        model.decide(spoilt)
