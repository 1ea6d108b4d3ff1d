"""From a spreadsheet to a protocol."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from playwright.sync_api import sync_playwright
from sklearn.tree import DecisionTreeClassifier

from alma_lightning.drafts.columns import _label_of_nearest
from alma_lightning.drafts.prices import read_prices
from alma_lightning.files.readers import read_table
from tests.report.test_pages import NASTY
from tests.support import refusal, specimens, succeeds


def sheet():
    table = specimens().rename(columns={"weight": "weight: net # g"})
    return table.assign(treated=table.kind.map({"1": "a", "NA": "b", "bee": "c"}), site="north", no=np.arange(400) % 4)


@pytest.mark.slow
def test_ids_leaks_and_prices_are_marked_and_one_edit_makes_a_protocol():
    table = sheet().replace({"kind": {"bee": NASTY}})
    Path("lab data.csv").write_text("Export;2026\n\n" + table.to_csv(index=False, sep=";", decimal=","))
    out = succeeds("init", "lab data.csv", "--label", "Kind").out
    assert '"treated": likely a leak' in out and '"specimen": likely an id' in out and "Each has enough" in out
    draft = Path("lab data.yaml").read_text()
    source = yaml.safe_load(draft)["data"]["init_args"]
    assert source["id"] == "specimen" and "numbers 0, 1, 2, 3; if they are codes" in draft
    assert [each["name"] for each in source["modalities"]] == [
        "length",
        "colour",
        "weight: net # g",
        "gene_a",
        "gene_b",
        "no",
    ]
    assert "still says PRICE on line" in refusal("fit", "--config", "lab data.yaml")
    assert "exists already" in refusal("init", "lab data.csv", "--label", "kind")
    Path("lab data.yaml").write_text(draft.replace("cost: PRICE", "cost: 2"))
    succeeds("fit", "--config", "lab data.yaml", "--controller.purpose", NASTY, "--trainer.max_epochs", 2)
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(viewport={"width": 360, "height": 700})
        page.goto(Path("runs/lab-data/protocol.html").absolute().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360 and page.evaluate("window.hit") is None
        assert page.inner_text("body").count(NASTY) >= 2 and "What is not covered" in page.inner_text("body")
        assert all(len(re.findall(rb"/Type /Page\b", page.pdf(format=paper))) <= 2 for paper in ("A4", "Letter"))


def test_a_price_list():
    sheet().to_excel("cases.xlsx", index=False)
    rows = [
        "Prices 2026",
        "Test;Columns;Price (EUR)",
        "look;Length, COLOUR;1,50 €",
        "genes;gene_a;10 €",
        "genes;gene_b;10 €",
    ]
    Path("prices.csv").write_text("\n".join(rows))
    succeeds("init", "cases.xlsx", "--label", "kind", "--prices", "prices.csv")
    look, genes, weight, _ = yaml.safe_load(Path("cases.yaml").read_text())["data"]["init_args"]["modalities"]
    assert look == {"name": "look", "cost": 1.5, "columns": ["length", "colour"]}
    assert genes == {"name": "genes", "cost": 10, "columns": ["gene_a", "gene_b"]} and weight["cost"] == "PRICE"
    Path("prices.csv").write_text("test,price\nlenght,3\n")
    error = refusal("init", "cases.xlsx", "--label", "kind", "--prices", "prices.csv", "--output", "b.yaml")
    assert 'Did you mean "length"' in error and "row 2" in error


def test_kinds_and_too_few_rows():
    random = np.random.default_rng(0)
    table = specimens(60)[["kind", "length"]].assign(
        read=["".join(random.choice(list("ACGT"), 90)) for _ in range(60)],
        note=[f"seen on day {day} in the shade" for day in range(60)],
        photo=[f"{number}.JPG" for number in range(60)],
        lat=random.normal(size=60),
        lon=random.normal(size=60),
    )
    table.to_csv("few.csv", index=False)
    assert "Up to 51 rows can calibrate" in succeeds("init", "few.csv", "--label", "kind").out
    table[:15].to_csv("fewer.csv", index=False)
    assert "TOO FEW: label 8 more" in succeeds("init", "fewer.csv", "--label", "kind").out
    modalities = yaml.safe_load(Path("few.yaml").read_text())["data"]["init_args"]["modalities"]
    assert [each.get("kind") for each in modalities] == [None, "dna", "text", "image", "geo"]
    assert 'Did you mean "kind"' in refusal("init", "few.csv", "--label", "kynd", "--output", "b.yaml")


def test_ordinary_names_are_ordinary_inputs():
    counts = np.random.default_rng(7).integers(100, size=400)
    specimens().assign(platelets=counts, patient_age=counts + 1, long_axis=counts / 7).to_csv("lab.csv", index=False)
    succeeds("init", "lab.csv", "--label", "kind")
    source = yaml.safe_load(Path("lab.yaml").read_text())["data"]["init_args"]
    assert "group" not in source and [each.get("kind") for each in source["modalities"]] == [None] * 8


def test_running_numbers_are_no_predictors_and_a_class_with_no_complete_row_is_named():
    table = (
        specimens().drop(columns="specimen").assign(record=84_000 + np.arange(400) * 7 // 3, pair=np.arange(400) // 2)
    )
    table = table.assign(age=np.sort(np.random.default_rng(0).integers(18, 95, 400)))
    table = table.assign(kind=table.kind.mask(table.index % 8 == 0, "wasp"))
    table.assign(weight=table.weight.mask(table.kind == "wasp")).to_csv("lab.csv", index=False)
    assert 'too few for "wasp"' in succeeds("init", "lab.csv", "--label", "kind").out
    source = yaml.safe_load(Path("lab.yaml").read_text())["data"]["init_args"]
    assert (source["id"], source["group"], source["modalities"][-1]["name"]) == ("record", "pair", "age")


@pytest.mark.parametrize("values", [1, 4, 50, 1000])
def test_the_check_for_leaks_guesses_as_a_full_grown_tree(values):
    random = np.random.default_rng(values)
    ranks, labels, asked = random.integers(values, size=300), random.integers(3, size=300), np.arange(-1, values + 1)
    tree = DecisionTreeClassifier().fit(ranks[:, None], labels)
    assert (_label_of_nearest(ranks, labels, asked) == tree.predict(asked[:, None])).all()


def test_a_price_without_columns_is_that_of_the_column_of_its_name():
    specimens().to_csv("t.csv", index=False)
    Path("p.csv").write_text("test,columns,price\nlab,gene_*,9\nWeight,,3\ncourier,,5\n")
    priced = read_prices(Path("p.csv"), read_table(Path("t.csv"), ["*"]), None)
    assert priced == [("lab", ["gene_a", "gene_b"], 9), ("Weight", ["weight"], 3)]
