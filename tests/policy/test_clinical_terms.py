"""An alpha for one class, a least probability for each, and confirming tests. The cases are generated."""

from pathlib import Path

import pytest

from alma_lightning import Cascade, load
from tests.support import CLASSES, config, fit, refusal, source, specimens, succeeds

NEW, FIRST = specimens(600, 1), CLASSES[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adaptive")
    fit(source(specimens(900), folder), folder, order="adaptive", guarantee="balanced", alpha=0.15)
    return folder


@pytest.fixture
def cascade(folder):
    return Cascade.load_from_checkpoint(folder / "alma.ckpt")


def answers(model, table=NEW):
    return model.decide(table, read_all=False).query("decision == 'answer'")


def test_a_class_that_is_not_listed_gets_the_usual_alpha(cascade):
    for alpha in (0.02, 0.2):
        parts = cascade.recalibrate(alpha={FIRST: alpha}).fitted.calibrated.guarantee.stated_parts()
        assert sorted(part.alpha for part in parts if part.alpha != 0.05) in ([alpha], [pytest.approx(alpha, abs=0.01)])
        assert len(parts) == 3 and cascade.fitted.terms.alpha == min(alpha, 0.05)


def test_a_least_probability_binds_its_class_alone(cascade):
    assert answers(cascade).groupby("label").probability.min().max() < 0.9
    least = answers(cascade.recalibrate(min_probability={FIRST: 0.97})).groupby("label").probability.min()
    assert least[FIRST] >= 0.97 and least.drop(FIRST).max() < 0.9


def test_no_case_gets_a_class_without_its_confirming_test(folder, cascade):
    before = answers(cascade).query("label == @FIRST")
    assert not before.bought.str.contains("lab").all()
    succeeds(
        "calibrate", "--ckpt_path", folder / "alma.ckpt", "--confirm", f"{{'{FIRST}': [lab]}}", "--output", "a.ckpt"
    )
    after = answers(model := load("a.ckpt"))
    has_lab = after.bought.str.contains("lab").groupby(after.label).mean()
    assert has_lab[FIRST] == 1 and has_lab.drop(FIRST).max() < 0.9 and len(after) > 0.9 * len(NEW)
    assert FIRST not in set(answers(model, NEW.assign(gene_a="failed", gene_b="failed")).label)


def test_the_pages_tell_not_missed_from_cleared():
    model = {"order": "listed", "confirm": {FIRST: "scale"}, "min_probability": 0.99}
    out = succeeds("fit", "--config", config(model=model)).out
    pages = [Path("out", name).read_text() for name in ("report.html", "protocol.html")]
    assert all("Not missed does not mean cleared" in text for text in (out, pages[1]))
    assert "<th>Right answer<th>Referred<th>Missed" in pages[0]
    assert f"No case is answered {FIRST} without scale." in pages[1]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"confirm": {FIRST: []}}, "names no modality"),
        ({"confirm": {FIRST: ["labs"]}}, 'no such modality. Did you mean "lab"'),
        ({"confirm": {"unicorn": ["lab"]}}, "no such class"),
        ({"confirm": {FIRST: ["lab"]}, "order": "flowchart"}, "cannot `confirm`"),
        ({"min_probability": {FIRST: 99}}, "between 0 and 1"),
    ],
)
def test_bad_terms_get_one_line(model, words):
    assert words in refusal("fit", "--config", config(model=model))
