"""A case buys only among what was ordered for it. Generated records."""

import json
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import yaml

from alma_lightning import Cascade, DeepEnsemble, load
from alma_lightning.files.orders import read_orders
from tests.policy.patients import MODALITIES, ORDERS, as_recorded, coverage_of_new_patients, patients
from tests.support import QUICK, config, refusal, succeeds

PRICES = {each["name"]: each["cost"] for each in MODALITIES}


def job_on(table, model=ORDERS, **data):
    return config(table, model, modalities=MODALITIES, label="status", id="id", **data)


def records(count=1500):
    table = as_recorded(patients(count, 0)).drop(columns="ordered")
    return table.assign(site=np.where(np.arange(count) % 3, "north", "south"), ward=np.arange(count) // 2)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("orders"))
        succeeds("fit", "--config", job_on(records(), strata="site", group="ward"))
    return folder / "out"


def new(count=1000):
    return patients(count, 1).assign(site="north", ward=[f"w{n}" for n in range(count)])


def test_every_record_counts_and_the_verdict_opens_with_what_was_spent(job):
    metrics = json.loads((job / "metrics.json").read_text())
    assert metrics["data"]["splits"]["unused"] == 0 and metrics["test"]["rows"] >= 225
    spent = records()[["screen", "assay", "scan"]].notna() @ [5, 20, 50]
    assert metrics["test"]["full_cost"] == pytest.approx(spent.mean(), rel=0.1)
    protocol = (job / "protocol.html").read_text()
    assert (
        f"The lab spent {metrics['test']['full_cost']:.2f} a case" in protocol
        and "before any result is seen" in protocol
    )


def test_the_advice_on_a_test_rests_on_the_cases_that_it_was_ordered_for(job):
    """Against a mix with rows that lack it, the training rows' lead would pass for a want of labels."""
    last = json.loads((job / "metrics.json").read_text())["rounds"][-1]
    assert last["accuracy"] == pytest.approx(last["training_accuracy"], abs=0.03)


@pytest.mark.parametrize(
    "terms",
    [
        {},
        {"guarantee": "classwise", "alpha": 0.1},
        {"guarantee": "answers", "alpha": 0.1, "strata": None},
        {"guarantee": "none", "error_costs": {"sick": 900, "well": 300}, "strata": None},
        {"mean_cost": 15},
    ],
    ids=str,
)
@pytest.mark.slow
def test_under_any_terms_a_case_buys_only_its_order(job, terms):
    model, cases = Cascade.load_from_checkpoint(job / "alma.ckpt").recalibrate(**terms), new()
    decided = model.decide(cases, read_all=False)
    for bought, ordered, cost in zip(decided.bought.str.split("|"), cases.ordered, decided.cost, strict=True):
        assert set(bought) <= {"chart", *ordered.split("|")} and cost == sum(map(PRICES.get, bought))
    assert decided.equals(model.decide(as_recorded(cases), read_all=False))
    assert (decided.decision == "answer").mean() > 0.6
    assert np.mean([own in each for own, each in zip(cases.status, decided["set"], strict=True)]) > 0.85


@pytest.mark.parametrize("order", ["adaptive", "flowchart"])
def test_an_order_that_lacks_what_every_record_had_gets_no_promise(order):
    table = records(800).assign(screen=patients(800, 0).screen)
    succeeds("fit", "--config", job_on(table, ORDERS | {"order": order}))
    model, cases = load("out/alma.ckpt"), new(40).assign(ordered=["screen|assay", "assay"] * 20)
    decided = model.decide(cases, read_all=False)
    assert decided.promised.tolist() == ["yes", "no"] * 20
    assert decided.note[1::2].str.contains('Its order lacks "screen"').all()
    if order == "flowchart":
        succeeds("export", "--ckpt_path", "out/alma.ckpt", "--format", "sql", "--output", "chart.sql")
        cases = cases.assign(**{name: cases[name].where(decided.bought.str.contains(name)) for name in PRICES})
        assert duckdb.sql(Path("chart.sql").read_text()).df().promised.tolist() == ["yes", "no"] * 20


def test_an_open_case_names_a_further_test_which_no_promise_covers(job):
    model, cases = load(job / "alma.ckpt"), new(200).assign(ordered="Screen ")
    decided = model.decide(cases, read_all=False)
    still_open = decided.decision == "abstain"
    assert still_open.any() and decided.next_modality[still_open].isin(["assay", "scan"]).all()
    assert (
        decided.note[still_open].str.contains("no guarantee covers").all()
        and (decided.next_modality[~still_open] == "").all()
    )
    added = model.decide(cases[still_open].assign(ordered="screen|+" + decided.next_modality))
    assert (added.promised == "no").all() and (added.decision == "answer").mean() > 0.5


def test_the_order_must_be_given_and_known(job):
    predict = ["predict", "--ckpt_path", job / "alma.ckpt", "--input", "new.csv", "--output", "out.csv"]
    new(20).drop(columns="ordered").to_csv("new.csv", index=False)
    assert 'no column "ordered"' in refusal(*predict)
    test = ["test", "--config", job / "config.yaml", "--ckpt_path", job / "alma.ckpt", "--data.path", "new.csv"]
    assert 'needs the column "ordered"' in refusal(*test, "--trainer.default_root_dir", "later")
    for cell, words in {"screen|asay": 'Did you mean "assay"', "": "though the case has results"}.items():
        new(20).assign(ordered=[cell] + ["assay"] * 19).to_csv("new.csv", index=False)
        assert words in (error := refusal(*predict)) and "row 2" in error
        succeeds(*predict, "--keep_going")
        assert pd.read_csv("out.csv").promised.tolist() == ["no"] + ["yes"] * 19


def test_names_as_people_write_them():
    orders = read_orders(pd.Series(["tsh; T3|T4", "T3, +TSH", "none", None]), ["TSH", "T3|T4", "T3"])
    assert orders.named.astype(int).tolist() == [[1, 1, 0], [1, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert orders.added.any(1).tolist() == [False, True, False, False]


def test_the_monitor_takes_later_cases_that_have_only_what_was_asked_for(job):
    cases = new().assign(site=["north", "south"] * 500)
    decided = load(job / "alma.ckpt").decide(cases)
    for name in ("screen", "assay", "scan"):
        cases[name] = cases[name].where(decided.bought.str.contains(name) & (cases.index >= 5))
    cases.to_csv("later.csv", index=False)
    options = ["--ckpt_path", job / "alma.ckpt", "--data.path", "later.csv", "--trainer.default_root_dir", "out"]
    succeeds("test", "--config", job / "config.yaml", *options)
    metrics, done = json.loads(Path("out/metrics.json").read_text()), (cases.index >= 5) | (decided.bought == "chart")
    assert metrics["monitor"]["unfinished"] == (~done).sum() > 0 and metrics["monitor"]["status"] == "holds"
    assert metrics["test"]["mean_cost"] == pytest.approx(decided.cost[done].mean())


def test_settings_that_cannot_go_with_it_and_the_refusal_without_it():
    assert "Add `order: adaptive`" in refusal("fit", "--config", job_on(records(400), {"within_orders": True}))
    assert "cannot go with `within_orders`" in refusal(
        "fit", "--config", job_on(records(400), ORDERS | {"novelty": 0.1})
    )
    assert "Set `within_orders: true`" in refusal("fit", "--config", job_on(records(), {}))


@pytest.mark.parametrize("estimator", ["NearestReference", "RandomForest"])
@pytest.mark.slow
def test_other_estimators_with_no_given_modality_out_of_fold_and_in_rounds(estimator):
    table = as_recorded(patients(300, 0))
    table.loc[0, ["screen", "assay", "scan", "ordered"]] = None
    table.loc[1, "ordered"], table.loc[1, ["assay", "scan"]] = "assay|scan", [1, None]
    settings = {
        "modalities": MODALITIES[1:],
        "label": "status",
        "id": "id",
        "calibration": "cross",
        "initial_labels": 150,
    }
    out = succeeds("fit", "--config", config(table, ORDERS | {"estimator": estimator}, {"rounds": 1}, **settings)).out
    assert "1 rows lack a result that was ordered" in out
    decided = load("out/alma.ckpt").decide(table)
    assert (decided.decision[0], decided.reason[0]) == ("abstain", "missing") and (decided.bought[2:] != "").all()


def test_init_proposes_it():
    records().drop(columns=["site", "ward"]).to_csv("records.csv", index=False)
    Path("prices.csv").write_text("test,price\n" + "".join(f"{name},{price}\n" for name, price in PRICES.items()))
    said = succeeds("init", "records.csv", "--label", "status", "--prices", "prices.csv").out
    assert "all 1,500 with a label and any modality count" in said
    draft = yaml.safe_load(Path("records.yaml").read_text())
    assert draft["model"]["within_orders"] and draft["data"]["init_args"]["modalities"] == MODALITIES


@pytest.mark.slow
def test_the_promise_holds_where_calibrating_on_complete_rows_breaks_it():
    def coverage(**model):
        return np.mean([coverage_of_new_patients(seed, estimator=DeepEnsemble(**QUICK), **model) for seed in range(8)])

    assert coverage(**ORDERS) > 0.937 and coverage(order="adaptive") < 0.92
