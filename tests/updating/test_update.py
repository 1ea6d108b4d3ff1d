"""`alma update`, for every kind of model, and with the mistakes that a lab makes."""

import json
from pathlib import Path

import pandas as pd
import pytest
import torch
from filelock import FileLock

from alma_lightning import AlmaWarning, Cascade, InputError, load
from alma_lightning.checkpoint import storage
from tests.defaults.clinic import default_job
from tests.support import ROOT, fit, refusal, source, specimens, succeeds
from tests.updating.use import copied, drifted, followed_up, predicted, track_of, update, visits

pytestmark = pytest.mark.filterwarnings("ignore::alma_lightning.AlmaWarning")
DECISIONS = "--decisions", "decisions.csv"


@pytest.fixture
def decisions(audited):
    """And later.csv, with the outcomes that they ask for."""
    decided = predicted(audited, cases := drifted(300))
    followed_up(cases, decided).to_csv("later.csv", index=False)
    return decided


def test_the_same_cases_count_once_however_they_are_saved(audited, decisions):
    said = succeeds(*update(audited, "once.ckpt", *DECISIONS)).out
    assert "New cases: 300." in said and f"{(decisions.audit == 'yes').sum()} are back" in said and "stricter" in said
    pd.read_csv("later.csv")[::-1].rename(columns=str.upper).to_excel("later.xlsx", index=False)
    decisions[::-1].to_csv("again.csv", sep=";", decimal=",", index=False)
    again = succeeds(*update("once.ckpt", "twice.ckpt", "--decisions", "again.csv", cases="later.xlsx")).out
    assert "New cases: 0. Labels learnt from: 0." in again
    assert load("twice.ckpt").fingerprint == load("once.ckpt").fingerprint != load(audited).fingerprint


def test_it_misses_fewer_afterwards_and_a_corrected_outcome_replaces_the_first(audited, decisions):
    succeeds(*update(audited, "new.ckpt", *DECISIONS))
    cases = drifted(1000, 9)
    decided = (load(own).decide(cases, read_all=False) for own in (audited, "new.ckpt"))
    before, after = (((own.decision == "answer") & (own.label != cases.status)).mean() for own in decided)
    assert after < 0.05 and before > 0.1
    audits = decisions.query("audit == 'yes'")
    audits[["id", "label"]].set_axis(["record", "status"], axis=1).to_csv("corrected.csv", index=False)
    succeeds(*update("new.ckpt", "newer.ckpt", cases="corrected.csv"))
    assert track_of("new.ckpt").wrong.any() and not track_of("newer.ckpt").wrong.any()
    sizes = {len(Cascade.load_from_checkpoint(own).fitted.held_out.learnt.keys) for own in ("new.ckpt", "newer.ckpt")}
    assert len(sizes) == 1


def test_mistakes_get_one_line_and_change_nothing(audited, decisions):
    checkpoint, later = copied(audited), pd.read_csv("later.csv")
    before = Path(checkpoint).read_bytes()

    def refused(table, *more):
        table.to_csv("bad.csv", index=False)
        return refusal(*update(checkpoint, checkpoint, *more, cases="bad.csv"))

    assert 'outcomes of "X' in refused(later.assign(record="X" + later.record), *DECISIONS)
    assert "no measurement or decision" in refused(later[["record", "status"]].dropna())
    assert "has no label" in refused(later.assign(status=""))
    assert 'no column "status"' in refused(later.drop(columns="status"), *DECISIONS)
    assert "decisions that `predict` writes" in refused(later, "--decisions", "later.csv")
    assert "row" in refused(later.assign(pulse="fast"), *DECISIONS)
    assert "deadline" in refused(later, *DECISIONS, "--deadline", -1)
    assert "already" in refused(
        visits(900).iloc[Cascade.load_from_checkpoint(audited).record.split["split"].numpy() == 0]
    )
    decisions.assign(audit="no").to_csv("edited.csv", index=False)
    assert "were not drawn for this checkpoint" in refused(later, "--decisions", "edited.csv")
    assert "exists already" in refusal(*update(checkpoint, "later.csv", *DECISIONS))
    with FileLock(".alma.ckpt.lock"):
        assert "Another update" in refused(later, *DECISIONS)
    assert Path(checkpoint).read_bytes() == before
    succeeds(*update(checkpoint, checkpoint, *DECISIONS))
    assert "id of its own" in refused(visits(300, 5).assign(record=later.record))
    assert "id of its own" in refused(visits(30, 5).assign(record=later.record[:30]))


def test_another_models_audits_are_refused(audited, decisions):
    succeeds("fit", "--config", default_job(visits(400, 7), {"audit": 0.2, "order": "listed"}))
    assert "were not drawn for this checkpoint" in refusal(*update("out/alma.ckpt", "new.ckpt", *DECISIONS))


@pytest.mark.parametrize("step", range(1, 7))
def test_a_kill_at_any_write_leaves_a_whole_model(audited, decisions, monkeypatch, step):
    checkpoint, replace, calls = copied(audited), Path.replace, []

    def dying(path, target):
        if len(calls) + 1 == step:
            raise KeyboardInterrupt
        calls.append(target)
        return replace(path, target)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", dying)
        assert refusal(*update(checkpoint, checkpoint, *DECISIONS)) == "130"
    assert (load(checkpoint).fingerprint == load(audited).fingerprint) == (step < 6)
    assert storage.load(Path(checkpoint))["alma"]["model"]["learnt"]
    if step > 4:
        succeeds(*update(checkpoint, checkpoint, *DECISIONS))
        assert (
            load("alma.previous.ckpt").fingerprint == load(audited).fingerprint
            and len(track_of(checkpoint).keys) == 300
        )


MODELS = {
    "stages": {"estimator": "RandomForest"},
    "folds": {"estimator": "EvidentialKNN", "order": "adaptive", "novelty": 0.05},
    "laplace": {"estimator": "LaplaceNetwork", "guarantee": "stage"},
    "flowchart": {"order": "flowchart"},
    "answers": {"guarantee": "answers", "alpha": 0.1},
    "priced": {"guarantee": "none", "error_costs": {"1": 50, "NA": 50, "bee": 90}},
    "references": {"estimator": "NearestReference"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_every_model_learns_a_new_class(name):
    model = fit(source(specimens()), audit=0.1, **MODELS[name])
    later = specimens(300, 1)
    later.loc[::3, ["kind", "length", "weight", "gene_a", "gene_b"]] = ["wasp", 7.5, 2, 1.5, 1.5]
    later.loc[::3, "length"] += torch.randn(100).numpy() / 10
    model.update(later[:50].query("kind != 'wasp'"))
    model.update(later[50:200], model.decide(later[50:200]))
    beliefs = model.beliefs(later[200:])[model.fitted.classes]
    assert (beliefs.idxmax(axis=1) == later.kind[200:]).groupby(later.kind[200:]).mean().min() > 0.7
    model.trainer.save_checkpoint("new.ckpt")
    assert load("new.ckpt").decide(later).equals(model.decide(later))


def test_cases_without_ids_are_known_by_their_cells():
    model, later = fit(source(specimens(), id=None)), specimens(60, 1).drop(columns="specimen")
    once = model.update(later).fitted.fingerprint
    assert model.update(later[::-1]).fitted.fingerprint == once and len(track_of(model).keys) == 60
    rows = len(model.fitted.held_out.learnt.keys)
    assert len(model.update(later.assign(kind=later.kind.shift().fillna("bee"))).fitted.held_out.learnt.keys) == rows
    with pytest.warns(AlmaWarning, match="340 rows .* equal rows of the fit"):
        model.update(specimens().drop(columns="specimen"))
    assert len(model.fitted.held_out.learnt.keys) == rows + 60  # the test rows


def test_a_class_that_would_block_every_answer_is_refused_and_a_lacking_group_named():
    table = specimens().assign(tray=lambda own: own.index // 2)
    model, later = fit(source(table, group="tray"), guarantee="classwise"), specimens(30, 1)
    with pytest.raises(InputError, match='"wasp" would block'):
        model.update(later.assign(kind=["wasp", *later.kind[1:]]))
    with pytest.warns(AlmaWarning, match='no column "tray"'):
        assert len(model.update(later).fitted.classes) == 3


def test_an_audit_that_is_measured_in_full_keeps_its_order():
    table = specimens()
    table.loc[::3, "weight"] = table.loc[::4, ["gene_a", "gene_b"]] = float("nan")
    model = fit(source(table), order="adaptive", within_orders=True)
    later = specimens(40, 1).assign(ordered=["look", "look|lab"] * 20)
    learnt = model.update(later).update(later[["specimen", "kind"]]).fitted.held_out.learnt
    assert learnt.ordered[learnt.is_later].sum(0).tolist() == [40, 0, 20] and learnt.present[learnt.is_later].all()


@pytest.mark.parametrize("name", ["flowchart", "requests"])
def test_a_released_checkpoint_takes_the_table_of_its_fit(name):
    checkpoint = ROOT / "tests" / "format-3" / name / "alma.ckpt"
    specimens(50, 1).to_csv("later.csv", index=False)
    specimens().to_csv("fit.csv", index=False)
    specimens(200).to_csv("half.csv", index=False)
    assert "--table" in refusal(*update(checkpoint, "new.ckpt"))
    assert "the table of its fit" in refusal(*update(checkpoint, "new.ckpt", "--table", "half.csv"))
    succeeds(*update(checkpoint, "new.ckpt", "--table", "fit.csv"))
    old, new = (Cascade.load_from_checkpoint(own) for own in (checkpoint, "new.ckpt"))
    assert len(new.fitted.held_out.learnt.keys) == (old.record.split["split"] <= 1).sum() + 50
    decided = new.decide(cases := specimens(500, 2), read_all=False)
    is_right = (decided.label == cases.kind)[decided.decision == "answer"]
    assert len(is_right) > 150 and (~is_right).sum() < 50
    assert "Labels learnt from: 0" in succeeds(*update("new.ckpt", "newer.ckpt")).out


def test_test_leaves_out_what_an_update_has_learnt_from(audited, decisions):
    succeeds(*update(audited, "new.ckpt", *DECISIONS))
    job = default_job(drifted(300))
    succeeds("test", "--config", job, "--ckpt_path", "new.ckpt")
    learnt = pd.read_csv("later.csv").status.notna().sum()
    assert json.loads(Path("out/metrics.json").read_text())["monitor"]["cases"] == 300 - learnt


@pytest.mark.slow
def test_validate_replays_a_history():
    table = pd.concat(
        [visits(500).assign(day="3/1/2025"), drifted(900).assign(day=[f"{13 + n // 100}/2/2025" for n in range(900)])]
    )
    job = default_job(table.sample(frac=1, random_state=0), {"audit": 0.2, "order": "listed"})
    replay = "validate", "--config", job, "--in_use", "--every", 150
    assert "--by" in refusal(*replay) and "neither dates nor numbers" in refusal(*replay, "--by", "sex")
    assert "first 500 cases" in succeeds(*replay, "--by", "day", "--controller.label_cost", 7).out
    found = json.loads(Path("out/in_use.json").read_text())
    alone, loop = found["left_alone"], found["in_use"]
    assert found["cases"] == 900 and found["periods"][0]["first"] == "13/2/2025" and alone["audited"] == 0
    assert max(loop["periods"]["wrong"][2:]) < 0.07 < alone["wrong"] and loop["wrong"] < alone["wrong"] / 2
    assert loop["labelled"] == pytest.approx(loop["audited"] + 1 - loop["answered"])
    assert loop["tests"] + 7 * loop["labelled"] <= loop["cost"] <= loop["tests"] + 35 * loop["labelled"]
    assert Path("out/in_use.html").read_text().count("<img") == 3


def test_an_update_is_as_private_as_its_decisions_and_spares_the_rows_of_its_input(audited, decisions):
    checkpoint = copied(audited)
    assert "would replace those of alma.ckpt" in refusal(*update(checkpoint, "alma"))
    Path("decisions.csv").chmod(0o600)
    succeeds(*update(checkpoint, "new.ckpt", *DECISIONS))
    assert Path("new.rows").stat().st_mode & 0o077 == 0 != Path("alma.rows").stat().st_mode & 0o077


def test_decisions_with_audits_are_not_lost_to_the_next_days(audited, decisions):
    monday = Path("decisions.csv").read_bytes()
    predicted(audited, drifted(300))
    assert not Path("decisions-1.csv").exists()
    predicted(audited, drifted(50, 2))
    assert Path("decisions-1.csv").read_bytes() == monday != Path("decisions.csv").read_bytes()
