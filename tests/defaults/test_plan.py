"""What a fit with the default settings gives, and what it refuses. All patients are generated."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from alma_lightning import Cascade, TableDataModule, load
from tests.defaults.clinic import TESTS, default_job, missed, patients
from tests.support import PLAIN, refusal, succeeds

NEW = patients(6000, 1)


def fitted(table, model=None, **data):
    succeeds("fit", "--config", default_job(table, model, **data))
    return load("out/alma.ckpt")


def test_the_sick_are_found_where_the_old_defaults_miss_them(clinic):
    model = load(clinic / "out/alma.ckpt")
    assert (model.order, model.terms.guarantee, model.layout.cross) == ("adaptive", "balanced", True)
    decided = model.decide(NEW, read_all=False)
    assert missed(decided, NEW, "sick") < 0.09 and decided.cost.mean() < 0.75 * 28
    assert decided.probability[decided.decision == "answer"].min() >= 0.8
    assert missed(fitted(patients(4000), PLAIN, calibration=0.2).decide(NEW, read_all=False), NEW, "sick") > 0.3


@pytest.mark.parametrize(
    ("rows", "model", "data", "order", "cross"),
    [
        (1500, {}, {}, "adaptive", False),
        (500, {}, {}, "adaptive", True),
        (1500, {}, {"test": 0.7}, "adaptive", True),
        (700, {"guarantee": "cascade"}, {}, "adaptive", False),
        (500, {"guarantee": "answers"}, {}, "adaptive", False),
        (500, {"order": "flowchart"}, {}, "flowchart", False),
        (500, {}, {"initial_labels": 40}, "adaptive", False),
        (500, {"guarantee": "stage"}, {}, "listed", False),
        (500, {"economise": False}, {}, "listed", False),
        (500, {"reorder": True}, {}, "listed", False),
        (500, {}, {"modalities": [TESTS[0], TESTS[2] | {"alone": True}]}, "listed", False),
    ],
)
def test_the_order_and_the_calibration_follow_from_the_rows_and_the_settings(rows, model, data, order, cross):
    plan = Cascade(**model).plan
    source = TableDataModule(patients(rows, prevalence=0.5), "status", **{"modalities": TESTS} | data)
    plan.draw_split(source, torch.arange(0))
    built, _ = plan.build(source.cases, torch.device("cpu"))
    assert (built.order, built.layout.cross) == (order, cross)


def weak_signals(rows, seed):
    """Each test settles some cases, but `noise` none."""
    random = np.random.default_rng(seed)
    sick = random.random(rows) < 0.5
    shifts = {"exam": 0.8, "count": 0.5, "crp": 0.5, "noise": 0}
    table = pd.DataFrame({name: random.normal(shift * sick).round(3) for name, shift in shifts.items()})
    return table.assign(status=np.where(sick, "sick", "well"), record=range(rows))


@pytest.mark.parametrize("order", ["adaptive", "listed"])
@pytest.mark.slow
def test_no_case_is_referred_before_the_tests_that_could_settle_it(order):
    prices, new = {"exam": 0, "count": 8, "crp": 5, "noise": 40}, weak_signals(2000, 1)
    tests = [{"name": name, "cost": cost, "columns": [name]} for name, cost in prices.items()]

    def bought_by_the_referred(model):
        decided = model.decide(new, read_all=False)
        return decided.bought[decided.reason == "aleatoric"].str.get_dummies("|").reindex(columns=prices, fill_value=0)

    bought = bought_by_the_referred(fitted(weak_signals(3000, 0), {"order": order}, modalities=tests))
    assert len(bought) > 500 and bought[["exam", "count", "crp"]].all(axis=None)
    assert order == "listed" or not bought.noise.any()
    priced = Cascade.load_from_checkpoint("out/alma.ckpt").recalibrate(abstention_cost=10)
    assert not bought_by_the_referred(priced)[["count", "crp"]].all(axis=None)


@pytest.mark.slow
def test_a_test_is_not_bought_without_the_one_that_it_comes_after():
    table = patients(900, prevalence=0.4)
    table.loc[::3, ["marker", "pulse"]] = table.loc[::7, "glucose"] = np.nan
    tests = [TESTS[0] | {"given": True}, TESTS[1], TESTS[2] | {"after": ["screen"]}]
    model = fitted(table, {"within_orders": True}, modalities=tests)
    alone, both = (model.decide(NEW[:200].assign(ordered=order)) for order in ("assay", "screen|assay"))
    assert set(alone.bought) == {"chart"} and "chart|screen|assay" in set(both.bought)


def test_a_likely_patient_column_stops_the_fit_until_the_user_says():
    visits = patients(600, prevalence=0.4).assign(patient=lambda table: table.index // 3)
    said = refusal("fit", "--config", default_job(visits))
    assert "`group: patient`" in said and "`group: false`" in said and not Path("out/last.ckpt").exists()
    assert [fitted(visits, PLAIN, group=own).layout.group for own in ("patient", False)] == ["patient", None]


@pytest.mark.slow
def test_complete_rows_that_are_the_sickest_stop_the_fit_and_each_choice_works():
    table = patients(1500, prevalence=0.3)
    sampled = table.index % 4 == 0
    records = table.assign(glucose=table.glucose.where((table.marker > 10.5) | sampled))
    said = refusal("fit", "--config", default_job(records))
    assert '"marker"' in said and "`within_orders: true`" in said and "`split_column`" in said
    assert fitted(records, {"within_orders": True}).layout.within_orders
    parts = np.where(sampled, np.where(table.index % 8, "calibration", "test"), "train")
    assert not fitted(records.assign(part=parts), PLAIN, split_column="part").layout.cross


def test_a_few_odd_rows_that_lack_a_test_do_not_stop_it():
    table = patients(1500, prevalence=0.5)
    assert fitted(table.assign(glucose=table.glucose.mask(table.pulse.rank() <= 25)), PLAIN).calibration


@pytest.mark.slow
def test_the_table_of_alphas_is_what_calibrate_gives(clinic):
    frontier = json.loads((clinic / "out/metrics.json").read_text())["frontier"]
    assert [point["alpha"] for point in frontier] == [0.01, 0.02, 0.05, 0.1, 0.2]
    assert frontier[0]["mean_cost"] > frontier[-1]["mean_cost"]
    for point in frontier:
        output = f"{point['alpha']}.ckpt"
        said = succeeds(
            "calibrate", "--ckpt_path", clinic / "out/alma.ckpt", "--alpha", point["alpha"], "--output", output
        )
        assert f"{point['error']:.1%} of them are missed, and {point['worst_class']:.1%} of the worst" in said.out
        assert f"at {point['mean_cost']:.2f} a case" in said.out
        decided = load(output).decide(NEW, read_all=False)
        assert decided.cost.mean() == pytest.approx(point["mean_cost"], rel=0.2)


def test_the_report_names_a_subgroup_that_falls_short(clinic):
    first, *_ = json.loads((clinic / "out/metrics.json").read_text())["subgroups"]
    assert (first["part"], first["column"], first["where"][:8]) == ('"sick"', "age", "is below")
    assert f"{first['missed']} of {first['rows']} held-out cases of" in (clinic / "out/report.html").read_text()


@pytest.mark.slow
def test_no_subgroup_is_named_where_none_falls_short():
    table = patients(3000, prevalence=0.2)
    fitted(table.assign(age=table.age.to_numpy()[::-1]))
    assert json.loads(Path("out/metrics.json").read_text())["subgroups"] == []


def test_an_average_guarantee_shows_each_classs_misses_everywhere_and_a_missed_class_raises_the_alarm():
    job = default_job(patients(2000, prevalence=0.03), PLAIN | {"alpha": 0.1}, calibration=0.2)
    said, counts = succeeds("fit", "--config", job).out, r'missed (\d+) of \1 (?:"|&#34;)sick'
    assert re.search(counts, said) and re.search(counts, Path("out/protocol.html").read_text())
    assert re.search(counts, succeeds("validate", "--config", job, "--splits", 2).out)
    figures = json.loads(Path("out/validation.json").read_text())
    assert figures["sensitivity"]["sick"]["mean"] == 0 and figures["sensitivity"]["well"]["mean"] > 0.95
    assert "Sensitivity" in Path("out/validation.html").read_text()
    patients(1500, 2, prevalence=0.03).to_csv("later.csv", index=False)
    later = ["--config", job, "--ckpt_path", "out/alma.ckpt", "--data.path", "later.csv"]
    assert "a class is mostly missed" in refusal("test", *later, "--fail_on_alarm")
    sick, _ = json.loads(Path("out/metrics.json").read_text())["monitor"]["classes"]
    assert sick["missed"] == sick["rows"] > 30 and "Signature" not in Path("out/protocol.html").read_text()


def test_init_guesses_no_disease():
    patients(500).to_csv("clinic.csv", index=False)
    succeeds("init", "clinic.csv", "--label", "status")
    assert not re.search(r"sick\"?:|guarantee:|error_costs", Path("clinic.yaml").read_text())
