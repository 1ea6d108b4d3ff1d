"""`alma validate`, on generated data."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from alma_lightning.cases import Sizes, Split
from alma_lightning.datamodules.splitting import HeldBack
from alma_lightning.judging.validation import steady_interval
from tests.report.test_pages import NASTY, in_browser
from tests.support import MODALITIES, config, refusal, specimens, succeeds


def validated(*options, **job):
    out = succeeds("validate", "--config", config(**job), *options).out
    return out, json.loads(Path("out/validation.json").read_text())


def test_the_interval_is_nadeau_and_bengios():
    # The variance is 2.5, t is 2.776, and 2.5 * (1/5 + 1/4) is 1.0607 squared.
    assert steady_interval([1, 2, 3, 4, 5], 0.25) == pytest.approx([3 - 2.945, 3 + 2.945], abs=1e-3)


def test_the_interval_holds_the_truth_where_a_plain_one_does_not():
    random, held = np.random.default_rng(0), []
    for _ in range(300):
        rows = random.normal(size=200)
        means = [rows[random.permutation(200)[:40]].mean() for _ in range(20)]
        held.append([np.prod(steady_interval(means, ratio)) < 0 for ratio in (40 / 160, 0)])
    widened, plain = np.mean(held, 0)
    assert widened >= 0.92 and plain < 0.75


@pytest.mark.slow
def test_its_first_split_is_the_fits_and_the_protocol_of_that_job_quotes_it():
    succeeds("fit", "--config", config())
    own, model = json.loads(Path("out/metrics.json").read_text())["test"], Path("out/alma.ckpt").read_bytes()
    out, found = validated("--splits", 3)
    bills = [part["test"]["mean_cost"] for part in found["parts"]]
    assert bills[0] == own["mean_cost"] and len(set(bills)) == 3 and Path("out/alma.ckpt").read_bytes() == model
    assert (
        f"{np.mean(bills):.2f} a case" in out
        and f"{np.mean(bills):.2f} a case" in Path("out/protocol.html").read_text()
    )
    succeeds("fit", "--config", "job.yaml", "--seed_everything", 5)
    assert "3 random splits" in Path("out/protocol.html").read_text()
    succeeds("fit", "--config", "job.yaml", "--model.alpha", 0.1)
    assert "3 random splits" not in Path("out/protocol.html").read_text()


@pytest.mark.slow
def test_a_site_whose_instruments_differ_is_named():
    table = specimens(900).assign(site=["north", NASTY, "south"] * 300)
    table.loc[table.site == "south", ["length", "gene_a"]] += 1
    out, found = validated("--by", "Site", table=table)
    assert {part["name"]: part["test"]["rows"] for part in found["parts"]} == dict.fromkeys(table.site, 300)
    assert [part["name"] for part in found["parts"] if part["falls_short"]] == ["south"]
    assert 'fell short in "south"' in out and NASTY in in_browser("out/validation.html", images=0)


def test_each_later_third_is_tested_on_the_past_alone():
    table = specimens(600).assign(taken=pd.date_range("2020-01-01", periods=600).strftime("%d/%m/%Y"))
    table.loc[400:, "kind"] = table.kind[400:].map({"1": "bee", "bee": "NA", "NA": "1"})
    out, found = validated("--by", "taken", table=table.sample(frac=1, random_state=0))
    second, third = found["parts"]
    assert (second["name"], third["name"]) == ("2020-07-19 to 2021-02-03", "2021-02-04 to 2021-08-22")
    assert second["test"]["coverage"] > 0.85 and third["test"]["coverage"] < 0.4
    assert f'That is worse than guaranteed. Single fits fell short in "{third["name"]}".' in " ".join(out.split())


def test_a_group_that_was_fitted_is_never_tested():
    lots, tested = np.arange(100) // 2, np.arange(100) >= 71
    split = HeldBack(tested).split(lots, np.ones(100, bool), Sizes(0.15, 0.2, 0.15))
    assert split[71] == Split.UNUSED and (split[72:] == Split.TEST).all() and (split[:71] < Split.TEST).all()


def test_what_cannot_be_validated_gets_one_line():
    job = config(specimens(120).assign(site=["a"] * 110 + ["b"] * 10), modalities=MODALITIES[:1])
    for options, words in {
        ("--by", "sight"): 'no column "sight"',
        ("--by", "length"): "2 to 30 values",
        ("--by", "kind"): "names the label",
        ("--splits", 1): "from 2",
        ("--model.alpha", 0.001): "No fit could be tested",
    }.items():
        assert words in refusal("validate", "--config", job, *options)
    assert 'could not be tested: "a"' in succeeds("validate", "--config", job, "--by", "site").out
