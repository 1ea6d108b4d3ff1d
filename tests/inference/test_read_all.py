"""Results on hand that a case did not ask for. Generated data."""

import pandas as pd

from alma_lightning import load
from tests.support import specimens, succeeds


def predict(checkpoint, *options):
    out = succeeds("predict", "--ckpt_path", checkpoint, "--input", "new.csv", "--output", "out.csv", *options).out
    return out, pd.read_csv("out.csv", keep_default_na=False, dtype=str)


def test_a_result_that_speaks_against_the_answer_widens_the_set_and_nothing_else(run):
    cases = specimens(1500, 1)
    cases.loc[:99, ["weight", "gene_a", "gene_b"]] = None
    cases.to_csv("new.csv", index=False)
    (said, plain), (told, wide) = predict(run / "alma.ckpt", "--read_all", "false"), predict(run / "alma.ckpt")
    assert predict(run / "alma.ckpt", "--read_all")[1].equals(wide)
    unread = (plain.bought != "look|scale|lab") & (cases.index >= 100)
    assert f"{unread.sum():,} cases have results" in told and "--read_all false" in told and "have results" not in said
    changed = plain["set"] != wide["set"]
    assert changed.any() and not (changed & ~unread).any() and f"in {changed.sum()} these speak" in told
    assert all(
        set(own.split("|")) <= set(wider.split("|")) for own, wider in zip(plain["set"], wide["set"], strict=True)
    )
    assert (wide.decision[changed] == "abstain").all() and wide.note[changed].str.contains("speak for").all()
    assert plain[["cost", "bought"]].equals(wide[["cost", "bought"]])
    wrong_before, wrong_now = (
        ((each.decision == "answer") & (each.label != cases.kind)).sum() for each in (plain, wide)
    )
    assert wrong_now < 0.7 * wrong_before


def test_part_of_a_panel_takes_the_answer_only_from_a_case_that_asked_for_it(run):
    model, cases = load(run / "alma.ckpt"), specimens(300, 1)
    asked = model.decide(cases, read_all=False).bought.str.contains("lab")
    partly = model.decide(cases.assign(gene_b=None))
    assert asked.any() and (partly.reason == "implausible").equals(asked) and set(partly.promised[~asked]) == {"yes"}
    assert model.decide(cases[~asked].drop(columns="gene_b")).label.equals(partly.label[~asked])


def test_a_certified_answer_that_they_speak_against_stands_without_a_promise(run):
    specimens(1500, 1).to_csv("new.csv", index=False)
    terms = ["--guarantee", "answers", "--alpha", 0.2]
    succeeds("calibrate", "--ckpt_path", run / "alma.ckpt", *terms, "--output", "a.ckpt")
    (_, plain), (_, read) = predict("a.ckpt", "--read_all", "false"), predict("a.ckpt")
    against = read.note.str.contains("speak for")
    assert against.any() and read[["label", "set"]].equals(plain[["label", "set"]])
    assert set(plain.promised) == {"yes"} and (read.promised == "no").equals(against)
