"""Monitoring, on generated cases that have only what the cascade asked for."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from alma_lightning import load
from alma_lightning.conformal.monitoring import alarm, tolerated_rate
from tests.support import CLASSES, MODALITIES, config, refusal, specimens, succeeds


def test_monthly_looks_raise_few_false_alarms_and_catch_a_doubled_error():
    random, rate = np.random.default_rng(0), tolerated_rate(0.05, 1000)
    seen = np.linspace(0, 2000, 13).astype(int)

    def share_of_years(factor, test, years=400):
        misses = [random.binomial(np.diff(seen), factor * own).cumsum() for own in random.beta(50, 951, years)]
        return np.mean([any(test(int(k), int(n)) for k, n in zip(own, seen[1:], strict=True)) for own in misses])

    assert share_of_years(1, lambda k, n: alarm(k, n, rate)) <= 0.05
    assert share_of_years(2, lambda k, n: alarm(k, n, rate)) >= 0.8
    assert share_of_years(1, lambda k, n: binomtest(k, n, 0.05, "greater").pvalue < 0.05, 100) > 0.15


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("live"))
        succeeds("fit", "--config", config(specimens(3000)))
    return folder / "out"


def monitored(job, table, *options):
    decided = load(job / "alma.ckpt").decide(table, read_all=False)
    for modality in MODALITIES:
        table.loc[~decided.bought.str.contains(modality["name"]), modality["columns"]] = np.nan
    table.to_csv("later.csv", index=False)
    command = ["--config", job / "config.yaml", "--ckpt_path", job / "alma.ckpt", "--data.path", "later.csv", *options]
    out = succeeds("test", *command, "--trainer.default_root_dir", "out").out
    return out, json.loads(Path("out/metrics.json").read_text()), decided


def test_every_later_case_counts(job):
    table = specimens(2000, 1)
    table.loc[:999, ["gene_a", "gene_b"]] = np.nan
    _, metrics, decided = monitored(job, table)
    done = decided.decision != "acquire"
    missed = sum(kind not in own.split("|") for kind, own in zip(table.kind[done], decided["set"][done], strict=True))
    assert metrics["test"]["rows"] == done.sum() == 2000 - metrics["monitor"]["unfinished"] < 2000
    assert metrics["test"]["mean_cost"] == pytest.approx(decided.cost[done].mean())
    assert metrics["monitor"]["tests"][0]["missed"] == missed and metrics["monitor"]["status"] == "unknown"
    assert ["lack a measurement" in warning for warning in metrics["monitor"]["warnings"]] == [True]


def test_the_fits_own_test_rows_are_judged_with_later_cases_and_not_monitored(job):
    later = specimens(600, 1)
    later.loc[:299, ["gene_a", "gene_b"]] = np.nan
    figures = []
    for table in (specimens(3000), later, pd.concat([later[:200], specimens(3000), later[200:]])):
        succeeds(*command_for(job, table))
        figures.append(json.loads(Path("tested/metrics.json").read_text()))
    own, alone, together = (each["test"] for each in figures)
    assert figures[2]["monitor"] == figures[1]["monitor"] and 300 < alone["rows"] < 600
    assert (together["rows"], together["wrong"]) == (own["rows"] + alone["rows"], own["wrong"] + alone["wrong"])
    for name in ("coverage", "answered", "mean_cost"):
        assert together[name] * together["rows"] == pytest.approx(own[name] * own["rows"] + alone[name] * alone["rows"])


def test_a_column_in_other_units_is_named_and_raises_the_alarm(job):
    out, metrics, _ = monitored(job, specimens(2000, 1).assign(length=lambda table: (table.length * 1.2).round(2)))
    assert (
        "ALARM" in out
        and 'drifted from the calibration rows in "look" (column "length"' in out
        and "ALARM" in Path("out/report.html").read_text()
    )
    assert metrics["monitor"]["alarm"] and metrics["monitor"]["status"] == "alarm"
    protocol = Path("out/protocol.html").read_text()
    assert protocol.index("ALARM") < protocol.index("<h2>Purpose") and "<span>Signature" not in protocol


def test_harder_cases_show_in_the_cost(job):
    assert "cost has drifted" in monitored(job, specimens(3000, 1).query("5.5 < length < 6.5").copy())[0]


def test_outcomes_that_are_no_random_sample(job):
    table = specimens(2000, 1)
    assert "no random sample" not in monitored(job, table.assign(kind=table.kind.where(table.index % 2 == 0)))[0]
    assert "no random sample" in monitored(job, table.assign(kind=table.kind.where(table.length > 6)))[0]


def test_without_outcomes_or_dear_measurements_it_still_reports(job):
    out = monitored(job, specimens(200, 1).assign(kind=None, gene_a=np.nan, gene_b=np.nan))[0]
    assert "0 with a known outcome" in out and "cannot be checked" in out


def command_for(job, table, name="later.csv"):
    table.to_csv(name, index=False)
    checkpoint = ["--config", job / "config.yaml", "--ckpt_path", job / "alma.ckpt"]
    return ["test", *checkpoint, "--data.path", name, "--trainer.default_root_dir", "tested"]


def test_a_sound_year_holds_with_a_few_cases_unfinished(job):
    table = specimens(2000, 1)
    table.loc[:19, ["length", "colour"]] = np.nan
    out, metrics, _ = monitored(job, table, "--fail_on_alarm")
    assert metrics["monitor"]["status"] == "holds" and "no sign" in out
    assert "<span>Signature" in Path("out/protocol.html").read_text()


@pytest.mark.parametrize("with_outcomes", [True, False])
def test_unfinished_cases_cannot_hide_a_failure(job, with_outcomes):
    table = specimens(1000, 1)
    table.loc[:299, ["length", "colour"] if with_outcomes else ["length", "colour", "kind"]] = np.nan
    said = refusal(*command_for(job, table), "--fail_on_alarm")
    assert "status is unknown" in said and "could hide more" in said


def test_too_few_cases_to_raise_an_alarm_say_nothing(job):
    assert "too few cases to detect a failure" in refusal(*command_for(job, specimens(2, 1)), "--fail_on_alarm")


def test_a_class_without_outcomes_keeps_a_promise_for_each_class_unknown():
    succeeds("fit", "--config", config(specimens(1500), {"guarantee": "classwise"}))
    shutil.move("out", "job")
    later = specimens(600, 1)
    assert monitored(Path("job"), later.copy())[1]["monitor"]["status"] == "holds"
    out, metrics, _ = monitored(Path("job"), later[later.kind != CLASSES[2]].copy())
    assert metrics["monitor"]["status"] == "unknown" and f'0 of 0 cases of "{CLASSES[2]}"' in " ".join(out.split())


def test_known_ids_with_other_values(job):
    first = specimens(3000)
    assert "ids of their own" in refusal(*command_for(job, specimens(200, 1).assign(specimen=first.specimen[:200])))
    first.loc[5, "weight"] += 1
    assert 'other values in "weight": row 7.' in succeeds(*command_for(job, first)).out


def test_the_cost_of_errors_is_watched_and_the_fits_caveats_are_kept():
    terms = {"guarantee": "none", "error_costs": {"1": 300, "NA": 100, "bee": 100}}
    succeeds(
        "fit",
        "--config",
        config(specimens(3000).assign(tray=lambda own: own.specimen.where(own.index < 9)), terms, group="tray"),
    )
    job, later = Path("out").absolute(), specimens(2000, 1).assign(tray="")
    assert "no sign that errors cost more" in succeeds(*command_for(job, later), "--fail_on_alarm").out
    assert "is empty in 2,991 of 3,000 rows" in Path("tested/protocol.html").read_text()
    later.loc[:399, "kind"] = "1"
    out = succeeds(*command_for(job, later)).out
    decided = load(job / "alma.ckpt").decide(later, read_all=False)
    lost = (later.kind.map(terms["error_costs"]) * (decided.label != later.kind)).mean()
    assert "ALARM: errors cost more" in out and f"lost {lost:.2f} each" in out
