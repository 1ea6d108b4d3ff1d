import json
import re
import shlex
import shutil
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from playwright.sync_api import sync_playwright

from alma_lightning.report.templates import prose
from alma_lightning.study import cell
from tests.support import MODALITIES, QUICK, alma, config, refusal, specimens, succeeds

NASTY = "<script>window.hit=1</script> $x^{ 蜂"
WIDE = [f"reading_of_channel_{number}" for number in range(12)]
TABLES_FIT = "[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)"
METHODS = [
    {"name": "=Ensemble", "estimator": "DeepEnsemble", "settings": QUICK},
    {"name": "Variance", "estimator": "DeepEnsemble", "settings": QUICK, "measure": "variance"},
    {"name": "K-NN", "estimator": "EvidentialKNN"},
]


@contextmanager
def opened(file, width, height):
    """A page that needs no network and runs nothing."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser, asked = playwright.chromium.launch(executable_path=chromium), []
        page = browser.new_page(viewport={"width": width, "height": height})
        page.on("request", lambda request: asked.append(request.url))
        page.goto(Path(file).absolute().as_uri())
        assert page.evaluate("window.hit") is None and len([url for url in asked if not url.startswith("data:")]) == 1
        yield page


def in_browser(file, images=3, scrolling_tables=False):
    """The page's text, once it has shown that it fits a phone and has no raw markup."""
    with opened(file, 360, 700) as page:
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert scrolling_tables or page.evaluate(TABLES_FIT)
        assert page.evaluate("document.images.length") >= images
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        assert "`" not in page.inner_text("body")
        return page.inner_text("body")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Visits of patients, with a wide modality and a dear one that tells nothing."""
    table = specimens(600).replace({"kind": {"bee": NASTY}}).assign(specimen=lambda table: "<b>" + table.specimen)
    noise = np.random.default_rng(0).normal(size=(len(table), 13))
    table = table.assign(
        patient=np.minimum(table.index, table.index // 3 + 200),
        scan=noise[:, 12],
        **dict(zip(WIDE, noise.T, strict=False)),
    )
    modalities = [MODALITIES[0] | {"columns": [*MODALITIES[0]["columns"], *WIDE]}, *MODALITIES[1:]]
    modalities.append({"name": "useless", "cost": 500, "columns": ["scan"]})
    model = {"order": "adaptive", "guarantee": "balanced", "alpha": 0.1, "abstention_cost": 30}
    with chdir(folder := tmp_path_factory.mktemp("pages")):
        succeeds("fit", "--config", config(table, model=model, modalities=modalities, group="patient"))
    return folder / "out"


def rows_of(page, title):
    """The cells of the table that has a column of this title."""
    rows = page.locator(f"table:has(th:text-is('{title}')) tr:not(.titles)").all()
    return [row.locator("td").all_inner_texts() for row in rows]


def test_the_first_screen_answers_three_questions_with_the_figures_of_the_metrics(job):
    metrics = json.loads((job / "metrics.json").read_text())
    test, savings = metrics["test"], metrics["savings"]
    with opened(job / "report.html", 1100, 720) as page:
        box, answers = page.locator(".answers").bounding_box(), page.inner_text(".answers")
        assert box["y"] + box["height"] <= 720 and page.locator(".answers img").count() == 1
        assert page.locator("h2").all_inner_texts()[:4] == [
            "Should you adopt this plan?",
            "What does it save?",
            "Whom does it miss?",
            "Which routes do cases take?",
        ]
        assert f"{1 - test['mean_cost'] / test['full_cost']:.1%} of the cost of buying everything" in answers
        assert f"{test['mean_cost']:.2f} a case, against {test['full_cost']:.2f}" in answers
        fates = {cells[0]: cells[1:] for cells in rows_of(page, "Right answer")}
        for totals in metrics["classes"]:
            rows, missed, right = totals["rows"], totals["missed"], round(totals["found"] * totals["rows"])
            shown = [str(right), str(rows - right - missed), f"{missed} of {rows} ({missed / rows:.1%})"]
            assert fates[totals["name"]] == shown
        plans = [savings["cascade"], *savings["baselines"].values(), *savings["stepwise"].values()]
        figures = {
            (plan["has_own_model"], f"{plan['mean_cost']:.2f}", f"{1 - plan['answered']:.1%}", f"{plan['wrong']:.1%}")
            for plan in plans
        }
        compared = rows_of(page, "Wrong, of all cases")
        assert len(compared) >= 4 and all(("its own" in cells[0], *cells[3:]) in figures for cells in compared)
        assert compared[0][-1] == f"{test['wrong'] / test['rows']:.1%}"
        assert test["groups"] < test["rows"] and "counts each group once" in page.inner_text("body")
        assert f"{metrics['validation_rows']} tuning rows" in page.inner_text("body")
        stages = [stage for stage in metrics["stages"] if stage["reached"] or stage["name"] in metrics["planned"]]
        bought = {stage["name"]: f"{stage['reached']:.1%}" for stage in stages}
        assert {cells[0]: cells[2] for cells in rows_of(page, "Bought for")} == bought and "useless" not in bought


def test_on_a_phone_the_answers_come_first_and_nothing_scrolls_sideways(job):
    with opened(job / "report.html", 390, 800) as page:
        box = page.locator(".answers table").bounding_box()
        assert box["y"] + box["height"] <= 800
        assert page.evaluate(TABLES_FIT)
    text = in_browser(job / "report.html")
    assert NASTY in text and "<b>0" not in text and re.search("No held-out case bought .*useless", text)


def test_the_protocol_names_what_to_measure_and_its_command_works(job):
    text = in_browser(job / "protocol.html", images=0)
    assert all(column in text for column in WIDE) and "useless" not in text
    with opened(job / "protocol.html", 360, 700) as page:  # so that no column's name is broken
        assert page.locator("td.words", has_text=WIDE[0]).bounding_box()["width"] > 300
    with opened(job / "protocol.html", 800, 1100) as page:
        first, command = page.inner_text("ol b"), page.inner_text("pre")
        page.emulate_media(media="print")
        sizes = page.evaluate("[...document.querySelectorAll('body *')].map(part => getComputedStyle(part).fontSize)")
        assert min(float(size.removesuffix("px")) for size in sizes) * 0.75 >= 9.99
    with chdir(job):
        Path("cases.csv").write_text("specimen\nnew\n")
        succeeds(*shlex.split(command)[1:])
        assert pd.read_csv("decisions.csv").next_modality.tolist() == first.split(", ")[:1]


def test_code_is_marked_up_and_a_users_text_is_not():
    assert prose('Set `a<b` for "<i>`x`".') == "Set <code>a&lt;b</code> for &#34;&lt;i&gt;`x`&#34;."


def test_a_pools_classes_are_listed_once():
    table = specimens()
    table.loc[:95, "kind"] = [f"rare {number % 8}" for number in range(96)]
    succeeds("fit", "--config", config(table, model={"guarantee": "balanced", "alpha": 0.1}))
    (listed,) = re.findall("classes of pool 1</summary><p>(.*?)</p>", Path("out/report.html").read_text())
    assert {f"rare {number}" for number in range(8)} <= set(listed.split(", "))


@pytest.mark.slow
def test_rounds_of_labels_draw_their_learning_curves():
    succeeds("fit", "--config", config(controller={"rounds": 2}, initial_labels=40))
    assert Path("out/report.html").read_text().count("A learning curve") == 2 and in_browser("out/report.html")


def test_a_job_without_validation_or_test_rows_still_reports():
    assert "Guarantee" in succeeds("fit", "--config", config(validation=0, test=0)).out
    assert "no test rows" in Path("out/report.html").read_text()


def study(**changes):
    job = yaml.safe_load(Path(config()).read_text())
    grid = {"methods": METHODS, "sizes": [20, 100], "repeats": 3} | changes
    Path("study.yaml").write_text(yaml.safe_dump({"trainer": job["trainer"], "data": job["data"], "study": grid}))
    return "study", "--config", "study.yaml"


@pytest.mark.slow
def test_a_study_splits_across_an_array_resumes_and_draws(monkeypatch):
    command = study()
    succeeds(*command, "--trainer.default_root_dir", "whole")
    monkeypatch.setenv("SLURM_ARRAY_TASK_COUNT", "2")
    for task, done in enumerate((2, 4)):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(task))
        assert f"{done} of 4 cells" in succeeds(*command).out
    monkeypatch.setattr(cell, "fit_together", None)
    succeeds(*command)
    stages = pd.read_csv("out/stages.csv")
    assert stages.equals(pd.read_csv("whole/stages.csv")) and len(stages) == 3 * 2 * 3 * 3
    assert (stages.reliable + stages.rejected_eu + stages.rejected_au == stages.rows).all() and "'=Ensemble" in set(
        stages.method
    )
    assert stages.groupby("stage").right.mean().idxmax() == "lab" and len(list(Path("out/figures").iterdir())) == 9
    assert "Rejections for EU" in in_browser("out/study.html", scrolling_tables=True)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("exceeds the 200 training labels", {"sizes": [20, 500]}),
        ("needs sizes of 10 or more", {"sizes": [5]}),
        ("bad setting", {"methods": [*METHODS, {"name": "x", "estimator": "DUQ", "settings": {"tres": 1}}]}),
        ("no estimator", {"methods": [*METHODS, {"name": "x", "estimator": "Oracle"}]}),
    ],
)
def test_a_bad_cell_fails_before_any_training(message, changes):
    assert message in refusal(*study(**changes)) and not Path("out").exists()


def test_a_cell_that_crashes_is_reported_and_the_rest_go_on():
    wild = {"name": "Wild", "estimator": "DeepEnsemble", "settings": {"learning_rate": 1e30}}
    result = alma(*study(methods=[wild, METHODS[2]], sizes=[20]))
    assert result.error == "1" and "(Wild, 20 labels, repeats 0 to 2) crashed" in result.err
    assert (
        set(pd.read_csv("out/stages.csv").method) == {"K-NN"} and "not done: Wild" in Path("out/study.html").read_text()
    )
