"""`promised` is earned by each case, and `note` says why it was not. All cases are generated."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from alma_lightning import AlmaWarning, Cascade, InputError, Modality, load
from tests.support import MODALITIES, config, fit, refusal, source, specimens, succeeds

LOOK, SCALE, LAB = MODALITIES
NEW = specimens(300, 1)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    lab = LAB | {"empty": [-9], "plausible": {"GENE_B": [-1.5, 2.5]}, "fees": {"draw": 2}}
    modalities = [LOOK, SCALE | {"name": "T3, T4", "fees": {"draw": 2}}, lab]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("promised"))
        succeeds("fit", "--config", config(specimens(1500), {"economise": False, "alpha": 0.02}, modalities=modalities))
    return folder / "out"


@pytest.fixture(scope="module")
def model(job):
    return load(job / "alma.ckpt")


def decide(model, cases):
    with warnings.catch_warnings(action="ignore"):
        return model.decide(cases)


def predict(job, cases, *more, run=succeeds):
    cases.to_csv("new.csv", index=False)
    return run("predict", "--ckpt_path", job / "alma.ckpt", "--input", "new.csv", "--output", "out.csv", *more)


def test_ordinary_cases_are_promised(model):
    decided = model.decide(specimens(3000, 2), read_all=False)
    assert (decided.promised == "yes").mean() > 0.995 and (decided.note == "").equals(decided.promised == "yes")


@pytest.mark.parametrize(
    ("cells", "modality", "note"),
    [
        ({"gene_a": -999}, "lab", 'Column "gene_a" lies far outside all that training saw.'),
        ({"length": 0.33}, "look", 'Column "length" lies far outside all that training saw.'),
        ({"gene_b": 2.6}, "lab", 'Column "gene_b" is outside `plausible`.'),
        ({"gene_b": np.nan}, "lab", 'Column "gene_b" is empty, and never was in training.'),
        ({"gene_b": -9}, "lab", 'Column "gene_b" is empty, and never was in training.'),
        ({"colour": None}, "look", 'Column "colour" is empty, and never was in training.'),
        ({"colour": "pink"}, "look", 'Column "colour" has a value that training never saw.'),
    ],
)
@pytest.mark.parametrize("read_all", [True, False])
def test_a_doubtful_cell_takes_the_answer_from_the_cases_that_read_it(model, cells, modality, note, read_all):
    cases = NEW.astype(dict.fromkeys(cells, object))
    cases.loc[:19, list(cells)] = list(cells.values())
    decided = model.decide(cases, read_all=read_all)
    read = (cases.index < 20) & ((read_all and "empty" not in note) | decided.bought.str.contains(modality))
    assert read.any() and decided.note[read].str.startswith(note).all() and decided.probability[read].isna().all()
    found = decided[read][["decision", "label", "reason", "promised", "next_modality"]].drop_duplicates()
    assert found.to_numpy().tolist() == [["abstain", "", "implausible", "no", ""]]
    assert set(decided["set"][read].str.count(r"\|")) == {2} and set(decided.promised[~read]) == {"yes"}


def test_a_gap_that_training_had_is_no_doubt():
    gappy = specimens(600).assign(gene_b=lambda table: table.gene_b.mask(table.index % 5 == 0))
    assert set(decide(fit(source(gappy)), NEW.assign(gene_b=NEW.gene_b.mask(NEW.index % 5 == 0))).promised) == {"yes"}


def test_a_modalitys_own_empty_is_a_value_elsewhere(model):
    assert "far outside" in decide(model, NEW.assign(length=-9)).note[0]
    assert set(decide(model, NEW.assign(gene_a=-9, gene_b=-9)).next_modality) == {"", "lab"}


def test_an_array_in_another_unit():
    def signal(table, unit):
        return table.assign(wave=list(map(str, (unit * table[["gene_a", "gene_b"]]).to_numpy().tolist())))

    wave = {"name": "wave", "cost": 1, "kind": "array", "columns": ["wave"]}
    succeeds("fit", "--config", config(signal(specimens(), 1), modalities=[wave]))
    model = load("out/alma.ckpt")
    assert set(decide(model, signal(NEW, 1)).promised) == {"yes"}
    assert (decide(model, signal(NEW, 1000)).promised == "no").mean() > 0.99


def test_a_shifted_column_is_named_whichever_modality_it_is_in(model):
    with pytest.warns(AlmaWarning, match=r'in "lab" \(column "gene_a"\)'):
        model.decide(NEW.assign(gene_a=NEW.gene_a + 1.2))
    with warnings.catch_warnings(action="error"):
        model.decide(NEW)


def test_an_unfinished_case_has_no_promise_yet(model):
    decided = model.decide(NEW[["specimen", "length", "colour"]])
    waiting = decided.decision == "acquire"
    assert waiting.any() and (decided.note == "It is unfinished.").equals(waiting)
    assert (decided.promised == "no").equals(waiting)


def test_a_pending_result_is_awaited_and_not_ordered_again(job):
    out = predict(job, NEW.assign(gene_a="Pending")).out
    waiting = pd.read_csv("out.csv").query("decision == 'acquire'")
    assert set(waiting.note) == {'The result of "lab" is pending. It is unfinished.'}
    assert f'{len(waiting)}  The result of "lab" is pending.' in out and "Measure lab" not in out


def test_pending_is_a_value_where_training_had_it_as_a_category():
    table = specimens().replace({"colour": {"red": "pending"}})
    decided = fit(source(table)).decide(NEW.assign(colour="pending").head(5))
    assert "acquire" not in set(decided.decision) and set(decided.promised) == {"yes"}


def test_a_pending_number_in_training_is_a_row_without_that_modality():
    data = source(specimens().astype({"gene_a": str}).assign(gene_a=lambda t: t.gene_a.mask(t.index < 7, "pending")))
    assert data.read_cases().present["lab"].tolist() == [row >= 7 for row in range(400)]


def test_keep_going_notes_an_unreadable_cell_and_decides_the_others(job):
    predict(job, NEW)
    clean, broken = pd.read_csv("out.csv"), NEW.astype({"length": str})
    broken.loc[[3, 8], "length"] = ["haemolysed", "inf"]
    assert "row 5" in predict(job, broken, run=refusal)
    predict(job, broken, "--keep_going")
    decided = pd.read_csv("out.csv")
    pd.testing.assert_frame_equal(decided.drop([3, 8]).dropna(axis=1), clean.drop([3, 8]).dropna(axis=1))
    assert (
        decided.note[3].startswith('The cell in column "length" is not a number.') and "not finite" in decided.note[8]
    )
    assert (
        decided.loc[[3, 8], ["decision", "next_modality", "promised"]].values.tolist()
        == [["acquire", "look", "no"]] * 2
    )


def test_a_fee_is_charged_once_whatever_a_modality_is_called(job):
    out = predict(job, NEW.drop(columns=["gene_a", "gene_b"])).out
    waiting = (pd.read_csv("out.csv").next_modality == "lab").sum()
    assert f"Measure lab for {waiting} of them, at a cost of {10 * waiting:,.2f}." in out


def test_the_fingerprint_follows_the_weights_and_the_terms(job, model):
    (name,) = set(model.decide(NEW).model)
    assert all(name in (job / page).read_text() for page in ("report.html", "protocol.html"))
    succeeds("export", "--ckpt_path", job / "alma.ckpt", "--output", "shared.ckpt")
    cascade = Cascade.load_from_checkpoint(job / "alma.ckpt")
    assert set(load("shared.ckpt").decide(NEW).model) == set(cascade.decide(NEW).model) == {name}
    assert name not in set(cascade.recalibrate(alpha=0.1).decide(NEW).model)
    assert len({fit(source(specimens()), seed=seed).decide(NEW).model[0] for seed in (0, 1)}) == 2


def test_plausible_is_checked_when_it_is_given():
    with pytest.raises(InputError, match="the least and the greatest"):
        Modality(**LAB | {"plausible": {"gene_a": [5, 1]}})
    with pytest.raises(InputError, match="for the kind table"):
        Modality("note", 1, ["note"], "text", plausible={"note": [0, 1]})
    job = lambda limits: ["fit", "--config", config(modalities=[LOOK | {"plausible": limits}])]  # noqa: E731
    assert 'Did you mean "length"' in refusal(*job({"lenth": [0, 9]}))
    assert "has values outside `plausible` in rows" in succeeds(*job({"length": [5, 9]})).err
    assert Path("out/alma.ckpt").exists()
