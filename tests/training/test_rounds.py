import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger

from alma_lightning import (
    ALMAController,
    Cascade,
    InputError,
    RandomForest,
    TableDataModule,
    WineDataModule,
    trace_case,
)
from alma_lightning.estimators import Belief
from alma_lightning.labelling.queries import STRATEGIES, Pool
from alma_lightning.labelling.routing import payoff
from alma_lightning.training.folder import Folder
from tests.support import CLASSES, MODALITIES, fit, source, specimens, trainer


def hidden(**settings):
    controller = ALMAController(**{"rounds": 9, "labels_per_round": 20, "label_cost": 0} | settings)
    return fit(source(specimens(), initial_labels=40), controller=controller).metrics


def test_one_plain_trainer_does_the_whole_job():
    model = Cascade(alpha=0.05)
    Trainer(callbacks=[ALMAController(rounds=5)]).fit(model, datamodule=WineDataModule())
    assert model.metrics["stopped"] == "the pool is empty" and model.metrics["stages"][-1]["accuracy"] > 0.85
    assert json.loads(Path("metrics.json").read_text())["test"] == model.metrics["test"]


def test_a_cascade_without_its_data_module_says_so():
    with pytest.raises(InputError, match="datamodule="):
        trainer().fit(Cascade())


@pytest.mark.parametrize(
    ("settings", "labels", "reason"),
    [
        ({"rounds": 2}, [40, 60, 80], "last round"),
        ({"labels_per_round": 150}, [40, 190, 200], "pool is empty"),
        ({"label_cost": 2, "budget": 21}, [40, 50], "budget is spent"),
        ({"label_cost": 1e6}, [40, 60, 80], "stopped paying"),
        ({"routing": "paper"}, [40], "EU >= AU"),
        ({"rounds": 1, "warm_start": True, "query": "neighbours"}, [40, 60], "last round"),
    ],
)
def test_rounds_end_and_say_why(settings, labels, reason):
    metrics = hidden(**settings)
    assert [each["labels"] for each in metrics["rounds"]] == labels and reason in metrics["stopped"]


def test_payoff_weighs_the_saving_against_the_labels():
    rounds = [
        {
            "bill": b,
            "spent": s,
            "waste": [4, 4],
            "accuracy": [0.7, a],
            "reached": [1, 1],
            "subsets": [["a"], ["a", "b"]],
        }
        for b, s, a in [(9, 0, 0.8), (8, 50, 0.85), (7, 100, 0.9)]
    ]
    stalled, learning = payoff(rounds, future_cases=51)
    assert learning > 10 * stalled > 0
    assert payoff(rounds, future_cases=49) == [0, 0]


def test_a_function_is_asked_once_per_pool_case_and_charged_for_what_they_lack():
    truth, asked = specimens().set_index("specimen"), []
    table = specimens().astype({"kind": object})
    table.loc[200:, ["kind", "weight", "gene_a", "gene_b"]] = np.nan

    def oracle(cases):
        asked.append(cases)
        measured = truth.loc[cases.specimen].rename(columns={"kind": "label"})
        return measured.assign(label=["can't tell", *measured.label.str.upper()[1:]])

    data = source(table)
    model = fit(data, controller=ALMAController(rounds=2, labels_per_round=20, label_cost=5, oracle=oracle))
    cases = pd.concat(asked)
    assert cases.specimen.is_unique and (cases.specimen >= "00200").all()
    assert (
        model.metrics["rounds"][-1]["spent"]
        == 40 * 5 + cases.measure.map({"": 0, "scale": 3, "scale, lab": 13}).sum()
        > 200
    )
    assert np.diff([each["labels"] for each in model.metrics["rounds"]]).tolist() == [19, 19]
    assert data.cases.present["lab"].sum() == 240


def test_each_stage_trains_on_all_rows_that_have_its_modalities():
    table = specimens(600)
    table.loc[table.length > 6, ["gene_a", "gene_b"]] = np.nan
    model = fit(source(table), estimator="EvidentialKNN", guarantee="stage")
    first, _, last = (len(estimator.points) for estimator in model.fitted.predictor.estimators)
    assert first - last == (table.length > 6).sum()
    assert "look unlike the rest" in model.metrics["notes"][0]


@pytest.mark.slow
def test_the_reports_numbers_reach_a_logger():
    model, logger = Cascade(estimator="EvidentialKNN"), CSVLogger("logs")
    trainer(callbacks=[ALMAController()], logger=logger).fit(model, source(specimens()))
    logged = pd.read_csv(Path(logger.log_dir) / "metrics.csv").ffill().iloc[-1]
    assert logged["test/coverage"] == model.metrics["test"]["coverage"]
    assert logged["round/bill"] == pytest.approx(model.metrics["rounds"][0]["bill"])
    assert trainer().test(model, source(specimens()), verbose=False)[0]["test/coverage"] == pytest.approx(
        logged["test/coverage"]
    )


def pool_of(features, doubt):
    def believe(rows):
        own = doubt(rows).double()
        return Belief(torch.stack([1 - own / 2, own / 2], 1), own, own)

    return Pool(len(features), features.__getitem__, believe, features[:1] + 0.01, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_strategy_never_takes_a_case_twice_even_among_duplicates(name):
    assert sorted(STRATEGIES[name](pool_of(torch.zeros(30, 2), lambda rows: rows[:, 0]), 30).tolist()) == list(
        range(30)
    )


def test_each_strategy_takes_what_its_name_says():
    pool = pool_of(torch.linspace(0, 1, 20_000)[:, None], lambda rows: rows[:, 0])
    assert sorted(STRATEGIES["epistemic"](pool, 3).tolist()) == [19_997, 19_998, 19_999]
    assert (STRATEGIES["neighbours"](pool, 3) - 200).abs().max() <= 2
    clusters = torch.arange(4).repeat_interleave(5)[:, None] * 10.0 + torch.rand(20, 1) / 100
    assert sorted((STRATEGIES["diverse"](pool_of(clusters, lambda rows: 1 - rows[:, 0] / 100), 4) // 5).tolist()) == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.slow
def test_algorithm_1_follows_the_rule_and_leaves_the_model_alone():
    data, new = source(specimens(), initial_labels=30), specimens(40, 1)
    fit(data, estimator=RandomForest(trees=20, min_leaf=1))
    model, saved = Cascade.load_from_checkpoint("out/alma.ckpt"), Path("out/alma.ckpt").read_bytes()
    before = model.decide(new)
    traces = [trace_case(model, data, new.iloc[[row]], max_labels=2) for row in range(25)]
    traces.append(trace_case(model, data, new.iloc[[0]].assign(length=99, colour=""), max_labels=2))
    steps = pd.concat(trace.iloc[:-1] for trace in traces)
    assert (steps.action == "label").equals((steps.epistemic >= steps.aleatoric) & (steps.labels < 2))
    assert set(steps.action) == {"label", "acquire"} and steps.set.str.contains("|", regex=False).all()
    assert all(trace.action.iloc[-1] == ("abstain" if "|" in trace.set.iloc[-1] else "answer") for trace in traces)
    assert model.decide(new).equals(before) and Path("out/alma.ckpt").read_bytes() == saved


def test_an_oracles_answer_may_come_in_any_order_and_one_slip_costs_one_label():
    def oracle(cases):
        return cases.kind.mask(cases.index == cases.index[0], "bea").sort_values()

    with pytest.warns(UserWarning, match='label "bea" for case'):
        model = fit(source(specimens(), initial_labels=40), controller=ALMAController(rounds=1, oracle=oracle))
    truth = specimens().set_index("specimen").kind
    assert (
        sum(entry["label"] == ["1", "NA", "bee"].index(truth[case]) for case, entry in model.record.ledger.items())
        == 49
    )


def test_nothing_is_measured_for_a_stage_beyond_the_cap():
    table, asked = specimens().astype({"kind": object}), []
    table.loc[200:, ["kind", "weight", "gene_a", "gene_b"]] = np.nan
    controller = ALMAController(rounds=1, oracle=lambda cases: asked.extend(cases.measure) or ["bee"] * len(cases))
    fit(source(table), controller=controller, max_cost=1)
    assert asked == [""] * 50


def test_an_oracle_that_returns_other_cases_is_refused():
    def oracle(cases):
        return specimens().set_index("specimen").kind.rename("label")[: len(cases)].reset_index()

    with pytest.raises(
        InputError, match=r'The oracle returned "0000\d", .* which it was not asked for, and left out "0'
    ):
        fit(source(specimens(), initial_labels=40), controller=ALMAController(rounds=1, oracle=oracle))


def test_what_is_measured_for_the_first_labels_is_kept_and_charged():
    truth = specimens().set_index("specimen").rename(columns={"kind": "label"})
    table = specimens().assign(kind="", gene_a="NA", gene_b="pending")
    settings = {"rounds": 1, "labels_per_round": 60, "label_cost": 1, "oracle": lambda cases: truth.loc[cases.specimen]}
    with pytest.raises(InputError, match="The budget does not cover the 60"):
        fit(source(table), controller=ALMAController(**settings, budget=600), alpha=0.2)
    data = source(table)
    first, *_ = fit(data, controller=ALMAController(**settings, budget=660), alpha=0.2).metrics["rounds"]
    assert first["spent"] == 60 * (1 + 10) and data.cases.present["lab"].sum() == 60


@pytest.mark.parametrize("word, classes", [("unknown", ["1", "bee"]), ("new: unknown", ["1", "bee", "unknown"])])
def test_a_first_sheet_takes_the_word_unknown_as_a_class_only_if_told(word, classes, recwarn):
    data = source(specimens().assign(kind=""))
    sheet = specimens(90).rename(columns={"specimen": "id"}).assign(label=["1", "bee", "unknown"] * 30)
    sheet.loc[2, "label"] = word
    Path("labels").mkdir()
    sheet[["id", "label"]].to_csv("labels/start-001.csv", index=False)
    ALMAController().read_sheets(data, Path())
    cases = data.read_cases()
    assert cases.classes == classes and (cases.labels >= 0).sum() == 30 * len(classes)
    assert any('30 rows say "unknown"' in str(found.message) for found in recwarn) == (word == "unknown")


def test_a_job_leaves_a_users_own_drafts_alone():
    for name in (".paper.draft.md.swp", ".0123abcd.draft.alma.ckpt"):
        Path(name).touch()
    (folder := Folder(Path())).claim()
    folder.release()
    assert [file.name for file in Path().glob(".*draft*")] == [".paper.draft.md.swp"]


def test_an_oracle_gets_the_index_of_the_users_own_frame():
    truth = specimens().set_axis(range(900, 500, -1))
    table = truth.assign(kind=truth.kind.where(truth.index > 700, ""))
    controller = ALMAController(rounds=1, labels_per_round=20, label_cost=0, oracle=lambda rows: truth.kind[rows.index])
    fit(TableDataModule(table, "kind", MODALITIES, calibration=0.2), controller=controller)
    labels = controller.job.store.labels[200:].numpy()
    assert np.array(CLASSES)[labels[labels >= 0]].tolist() == truth.kind[200:][labels >= 0].tolist() != []
