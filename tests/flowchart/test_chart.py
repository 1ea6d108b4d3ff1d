"""What is drawn is what runs, and it keeps the terms."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from alma_lightning import Cascade, TableDataModule, load
from alma_lightning.modalities.questions import roundest
from tests.policy.patients import MODALITIES as ORDERED_MODALITIES
from tests.policy.patients import as_recorded, patients
from tests.report.test_pages import NASTY, in_browser
from tests.support import MODALITIES, config, fit, refusal, source, specimens, succeeds

PRICED = {"guarantee": "none", "error_costs": {"sick": 5000, "well": 500}}


class Drawing(HTMLParser):
    """The protocol's first chart, as a person reads it: each box is its words and its branches."""

    def __init__(self, page):
        super().__init__()
        self.open = [["", []]]
        self.feed(re.sub(r"<small>.*?</small>", "", page.partition('<div class="boxes">')[2].partition("</div>")[0]))

    def handle_starttag(self, tag, _):
        if tag == "li":
            self.open[-1][1].append(box := ["", []])
            self.open.append(box)

    def handle_endtag(self, tag):
        if tag == "li":
            self.open.pop()

    def handle_data(self, words):
        self.open[-1][0] += words

    def follow(self, case, given=()):
        """The label, and what was measured on the way."""
        (words, branches), measured, ordered = self.open[0], list(given), case.get("ordered")
        while branches:
            asked = re.search(r"(?:If|Was) (\w+) (?:was )?ordered", words)
            if asked and asked[1] not in ordered.split("|"):
                answer = "no" if "Was" in asked[0] else "not ordered"
            elif found := re.search(r'Is (\w+) (?:above (\S+)|"(.*)")\?', words):
                wanted = re.search(r"easure (.*?)\. ", words)
                measured += [n for n in wanted[1].split(", then ") if ordered is None or n in ordered] if wanted else []
                answer = (
                    "yes" if (case[found[1]] > float(found[2]) if found[2] else case[found[1]] == found[3]) else "no"
                )
            else:
                answer = "yes"
            words, branches = next(own for own in branches if re.match(f"{answer}[ ,]", own[0]))
        return words.partition("Answer ")[2].strip(), "|".join(measured)


def runs_as_drawn(model, cases, given=()):
    drawing, decided = Drawing(Path("out/protocol.html").read_text()), model.decide(cases, read_all=False)
    by_hand = [drawing.follow(case, given) for case in cases.to_dict("records")]
    assert by_hand == list(zip(decided.label, decided.bought, strict=True))
    return decided


def reflex(rows, seed):
    """Sick where TSH is above 6 and TT4 at most 65. T3 tells nothing."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"TSH": random.lognormal(1, 1, rows).round(1), "TT4": random.normal(75, 25, rows).round()})
    table = table.assign(T3=random.normal(2, 0.5, rows).round(2), id=[f"{seed}-{n}" for n in range(rows)])
    return table.assign(status=np.where((table.TSH > 6) & (table.TT4 <= 65), "sick", "well"))


def reflex_job(table=None, **model):
    modalities = [
        {"name": name, "cost": cost, "columns": [name]} for name, cost in {"T3": 1, "TSH": 5, "TT4": 20}.items()
    ]
    cases = TableDataModule(reflex(4000, 0) if table is None else table, "status", modalities, id="id")
    return fit(cases, order="flowchart", **model)


def test_it_finds_a_reflex_rule_with_its_round_cut_offs():
    model = reflex_job(**PRICED)
    (chart,) = model.metrics["charts"]
    high = dict(chart["box"]["branches"])["yes"]
    assert (chart["questions"], chart["box"]["question"], high["question"]) == (
        2,
        "Is TSH above 6?",
        "Is TT4 above 65?",
    )
    on_the_cut = pd.DataFrame({"TSH": [6, 6 + 1e-12, 6.1, 6.1], "TT4": [20, 20, 65, 65 + 1e-12]})
    assert list(runs_as_drawn(model, on_the_cut).label) == ["well", "sick", "sick", "well"]
    test = reflex(4000, 0).iloc[model.trainer.datamodule.cases.rows(3).numpy()]
    sick = dict(high["branches"])["no"]
    assert (sick["cases"], sick["of"], sick["wrong"]) == ((test.status == "sick").sum(), len(test), 0)
    asked = model.decide(pd.DataFrame({"TSH": [None, "9", "failed", "9"], "TT4": [50, None, 50, "failed"]}))
    assert list(asked.decision) == ["acquire", "acquire", "abstain", "abstain"]
    assert list(asked.next_modality) == ["TSH", "TT4", "", ""]


@pytest.mark.parametrize(
    "terms",
    [
        {"max_questions": 1, "alpha": 0.2},
        {"max_questions": 4, "guarantee": "classwise", "alpha": 0.1},
        {"guarantee": "answers", "alpha": 0.1, "min_probability": 0.8},
        {"mean_cost": 6},
        {"max_cost": 4, "alpha": 0.2},
    ],
    ids=str,
)
def test_the_drawing_decides_as_the_model_does(terms):
    modalities = [MODALITIES[0] | {"given": True}, MODALITIES[1], MODALITIES[2] | {"after": ["scale"]}]
    model = fit(source(specimens(1500), modalities=modalities), order="flowchart", **terms)
    decided = runs_as_drawn(load("out/alma.ckpt"), specimens(400, 1), ["look"])
    assert 1 <= Path("out/protocol.html").read_text().count('class="ask"') <= terms.get("max_questions", 15)
    assert set(decided.bought) <= {"look", "look|scale", "look|scale|lab"} and (decided.decision == "answer").any()
    assert decided.cost.max() <= terms.get("max_cost", 14) and decided.cost.mean() <= 1.15 * terms.get("mean_cost", 14)
    assert (decided.probability[decided.label != ""] >= terms.get("min_probability", 0)).all()
    assert model.decide(specimens(400, 1), read_all=False).equals(decided)


@pytest.mark.slow
def test_other_terms_cut_the_same_tree():
    succeeds("fit", "--config", job := config(specimens(1500), {"order": "flowchart", "alpha": 0.08}))
    before = load("out/alma.ckpt").decide(specimens(400, 1))
    for name, change in {"loose": ["--alpha", 0.3], "capped": ["--alpha", 0.2, "--max_cost", 4]}.items():
        succeeds("calibrate", "--ckpt_path", "out/alma.ckpt", "--output", f"{name}.ckpt", *change)
        succeeds("export", "--ckpt_path", f"{name}.ckpt", "--output", f"{name}-shared.ckpt")
        succeeds("test", "--config", job, "--ckpt_path", f"{name}-shared.ckpt")
        after = runs_as_drawn(load(f"{name}.ckpt"), specimens(400, 1))
        assert after.cost.mean() < before.cost.mean() and after.model[0] != before.model[0]
    assert after.cost.max() <= 4
    again = Cascade.load_from_checkpoint("out/alma.ckpt").plan
    assert (again.order, again.max_questions) == ("flowchart", 15)


def test_a_test_that_was_not_ordered_has_its_own_branch():
    records = TableDataModule(as_recorded(patients(4000, 0)), "status", ORDERED_MODALITIES, id="id")
    model, new = fit(records, order="flowchart", within_orders=True), patients(3000, 1)
    decided = runs_as_drawn(model, new, ["chart"])
    assert "not ordered" in Path("out/protocol.html").read_text()
    assert all(
        set(own.split("|")) <= {"chart", *order.split("|")}
        for own, order in zip(decided.bought, new.ordered, strict=True)
    )
    assert np.mean([status in own for status, own in zip(new.status, decided["set"], strict=True)]) > 0.925


@pytest.mark.slow
def test_validate_the_monitor_and_rounds_serve_it():
    job = config(specimens(900), {"order": "flowchart", "alpha": 0.1}, {"rounds": 1}, initial_labels=200)
    assert "A flowchart of" in succeeds("fit", "--config", job).out
    assert "2 random splits" in succeeds("validate", "--config", job, "--splits", 2).out
    later = specimens(600, 1)
    later.assign(kind=later.kind.sample(frac=1, random_state=0).to_numpy()).to_csv("later.csv", index=False)
    succeeds("test", "--config", job, "--ckpt_path", "out/alma.ckpt", "--data.path", "later.csv")
    assert json.loads(Path("out/metrics.json").read_text())["monitor"]["status"] == "alarm"


def test_names_stay_text_in_the_drawing():
    table = specimens(600).replace({"kind": {"bee": NASTY}}).rename(columns={"gene_b": "<b>gene"})
    modalities = [{"name": "<i>lab", "cost": 1, "columns": ["gene_a", "<b>gene"]}]
    fit(source(table, modalities=modalities), order="flowchart", alpha=0.2)
    text = in_browser("out/protocol.html", images=0)
    assert f"Answer {NASTY}" in text and "Measure <i>lab." in text and "Is <b>gene above" in text


@pytest.mark.parametrize(
    ("message", "model", "data"),
    [
        (
            'modality "note" is no table',
            {},
            {"modalities": [{"name": "note", "cost": 1, "kind": "text", "columns": ["colour"]}]},
        ),
        ('dates in "seen"', {}, {"modalities": [{"name": "day", "cost": 1, "columns": ["seen"]}]}),
        ("cannot go with a flowchart", {}, {"calibration": "cross"}),
        ("`novelty` cannot be written", {"novelty": 0.05}, {}),
        ("`max_requests` needs", {"max_requests": 2}, {}),
        ("from 1 to 100", {"max_questions": 0}, {}),
        ("Add `order: flowchart`", {"max_questions": 5, "order": "adaptive"}, {}),
    ],
)
def test_what_a_flowchart_cannot_do_gets_one_line(message, model, data):
    job = config(specimens().assign(seen="2024-03-20"), {"order": "flowchart"} | model, **data)
    assert message in refusal("fit", "--config", job) and not Path("out/last.ckpt").exists()


@given(st.floats(-1e12, 1e12), st.floats(-1e12, 1e12))
def test_a_cut_off_parts_its_two_values(one, other):
    low, high = sorted([one, other])
    assert low == high or low <= roundest(low, high) < high


def test_cut_offs_are_round():
    pairs = [(5.8, 6.1), (64.2, 66), (0.00591, 0.0061), (-2.3, -1.7), (7.34, 7.36), (0, 1), (1, 2), (870, 1300)]
    assert [roundest(*pair) for pair in pairs] == [6, 65, 0.006, -2, 7.35, 0, 1, 1000]


@pytest.mark.slow
def test_the_promise_holds_over_many_splits_and_fails_without_calibration():
    """The control is the same tree with every case answered at its first stop."""
    kept, control = [], []
    for seed in range(20):
        model, new = (
            fit(source(specimens(500, seed)), seed=seed, order="flowchart", alpha=0.1),
            specimens(2000, 100 + seed),
        )
        for coverages in (kept, control):
            sets = model.decide(new, read_all=False)["set"]
            coverages.append(np.mean([kind in own.split("|") for kind, own in zip(new.kind, sets, strict=True)]))
            model.fitted.calibrated.thresholds.fill_(-1e9)
    assert np.mean(kept) > 0.9 - 3 * np.std(kept) / len(kept) ** 0.5 > np.mean(control)


def test_results_on_hand_that_a_chart_cannot_weigh_take_the_promise_away():
    decided = fit(source(specimens()), order="flowchart", alpha=0.2).decide(specimens(200, 1))
    has_more = decided.bought.str.count(r"\|") < 2
    assert has_more.any() and decided.note.str.contains("cannot weigh").equals(has_more)
    assert (decided.promised == "no").equals(has_more)
