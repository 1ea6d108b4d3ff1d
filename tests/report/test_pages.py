import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml
from playwright.sync_api import sync_playwright

from alma_lightning.study import cell
from tests.support import QUICK, alma, config, refusal, specimens, succeeds

NASTY = "<script>window.hit=1</script> $x^{ 蜂"
METHODS = [
    {"name": "=Ensemble", "estimator": "DeepEnsemble", "settings": QUICK},
    {"name": "Variance", "estimator": "DeepEnsemble", "settings": QUICK, "measure": "variance"},
    {"name": "K-NN", "estimator": "EvidentialKNN"},
]


def in_browser(file, images=3):
    """The page's text, once it has shown that it fits a phone, needs no network and runs nothing."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        page, asked = (
            playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 700}),
            [],
        )
        page.on("request", lambda request: asked.append(request.url))
        page.goto(Path(file).absolute().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert page.evaluate("document.images.length") >= images
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        assert page.evaluate("window.hit") is None and len([url for url in asked if not url.startswith("data:")]) == 1
        return page.inner_text("body")


def test_the_report_answers_its_questions_in_order():
    table = specimens().replace({"kind": {"bee": NASTY}}).assign(specimen=lambda table: "<b>" + table.specimen)
    succeeds("fit", "--config", config(table, controller={"rounds": 2}, initial_labels=40))
    text, test = in_browser("out/report.html"), json.loads(Path("out/metrics.json").read_text())["test"]
    places = [
        text.index(words)
        for words in (
            "1. What is promised",
            "2. What does it cost",
            "3. More labels",
            "4. What would",
        )
    ]
    assert places == sorted(places) and NASTY in text and "<b>0" not in text
    assert f"It held for {test['coverage']:.1%} of 60 test cases" in text


def test_a_job_without_validation_or_test_rows_still_reports():
    assert "Promise" in succeeds("fit", "--config", config(validation=0, test=0)).out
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
    assert "Rejections for EU" in in_browser("out/study.html")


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
