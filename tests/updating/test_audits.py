"""The draw, and what audits do to the thresholds."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score

from alma_lightning import AlmaWarning, Cascade, InputError, load
from alma_lightning.conformal import tracking
from alma_lightning.inference.audits import are_drawn
from alma_lightning.taxonomy import Taxonomy
from alma_lightning.updating.later import keys_of_names
from alma_lightning.updating.scoring import are_wrong
from tests.support import fit, refusal, source, specimens, succeeds
from tests.updating import streams
from tests.updating.use import drifted, followed_up, predicted, shifts_of, track_of, visits

pytestmark = pytest.mark.filterwarnings("ignore::alma_lightning.AlmaWarning")


def test_the_debt_by_hand():
    wrong, chances = torch.tensor([False, True, True, False]), torch.tensor([0.25, 0.25, 0, 1]).double()
    excesses = tracking.excess(wrong, chances, 0.1)
    assert excesses.tolist() == pytest.approx([-0.4, 3.6, 0, -0.1])
    assert tracking.shift(excesses, 0.25) == pytest.approx(0.2 * math.sqrt(0.25) * 3.1)
    assert [tracking.beyond_chance(shift) for shift in (-1, 0.85, 4)] == [-1, 0, 2.5]
    good_years = torch.cat([torch.full([1000], -0.4), excesses[1:2]])
    assert tracking.shift(good_years, 0.25) == pytest.approx(-1.5 + 0.36)


def test_the_draw_has_its_chance_and_follows_no_pattern_of_the_ids():
    ids, chance = pd.Series([f"case {number}" for number in range(40_000)]), torch.full([40_000], 0.05)
    one, other = (are_drawn(secret, ids, chance) for secret in (1, 2))
    for both, expected in ((one, 0.05), (one & other, 0.05**2), (one[1:] & one[:-1], 0.05**2)):
        assert binomtest(int(both.sum()), len(both), expected).pvalue > 0.001


def test_answers_are_drawn_alike_however_they_are_asked_for(audited):
    model, cases = load(audited), visits(600, 1)
    decided = model.decide(cases, read_all=False)
    is_answer = decided.decision == "answer"
    assert set(decided.audit_chance[is_answer]) <= {0.2, 0.8} and (decided.audit_chance[~is_answer] == 0).all()
    assert binomtest((decided.audit == "yes").sum(), 600, decided.audit_chance.mean()).pvalue > 0.001
    marks = ["audit", "audit_chance"]
    assert model.decide(cases[::-7], read_all=False)[marks].equals(decided[marks][::-7])
    succeeds("export", "--ckpt_path", audited, "--output", "shared.ckpt")
    assert predicted("shared.ckpt", cases)[marks].to_numpy().tolist() == decided[marks].to_numpy().tolist()
    assert (
        model.decide(cases.drop(columns=["marker", "pulse", "glucose"])).query("decision == 'acquire'").audit == "no"
    ).all()


def test_drift_keeps_the_promise_only_of_cases_that_can_be_audited(audited):
    model, cases = load(audited), drifted(400)
    with pytest.warns(AlmaWarning, match="rests on the audits"):
        decided = model.decide(cases).query("decision == 'answer'")
    assert (decided.promised == "yes").all() and decided.note.str.contains("drifted").all()
    with pytest.warns(AlmaWarning, match="cannot be audited"):
        nameless = model.decide(cases.drop(columns="record"))
    assert (nameless.promised == "no").all() and (nameless.audit == "").all()
    succeeds("calibrate", "--ckpt_path", audited, "--without", "audit", "--output", "plain.ckpt")
    plain = load("plain.ckpt").decide(cases)
    assert (plain.promised == "no").all() and "audit" not in plain


def test_unfamiliar_cases_lie_far_and_are_audited_more(audited):
    model, usual = load(audited), visits(300, 2)
    odd = usual.assign(pulse=usual.pulse + 25, marker=usual.marker - 2.5, age=usual.age.clip(upper=22))
    far = [model.beliefs(cases).unfamiliar for cases in (usual, odd)]
    assert roc_auc_score([0] * 300 + [1] * 300, pd.concat(far)) > 0.8 and pd.concat(far).between(0, 1).all()
    assert (model.beliefs(usual, "screen").unfamiliar > 0.95).mean() < 0.12
    chances = [model.decide(cases).query("decision == 'answer'").audit_chance.mean() for cases in (usual, odd)]
    assert chances[0] < 0.25 and chances[1] > 0.3


def test_no_centre_is_a_row(audited):
    model = Cascade.load_from_checkpoint(audited).fitted
    centres, rows = model.calibrated.surroundings[1].centres, model.labelled_rows(1)[0]
    assert len(centres) > 5 and torch.cdist(centres.double(), rows.double()).min() > 1e-4


def updated(checkpoint, cases, decisions, **settings):
    return Cascade.load_from_checkpoint(checkpoint).update(cases, decisions, **settings)


def test_only_drawn_answers_move_a_threshold(audited):
    cases = drifted(500)
    decisions = load(audited).decide(cases, read_all=False)
    is_wrong = (decisions.decision == "answer") & (decisions.label != cases.status)
    drawn = followed_up(cases, decisions)
    with_complaints = drawn.assign(status=drawn.status.mask(is_wrong, cases.status))
    first, second = (updated(audited, own, decisions) for own in (drawn, with_complaints))
    assert shifts_of(first).equal(shifts_of(second)) and shifts_of(first).max() > 1
    assert (track_of(first).wrong & track_of(first).audits).sum() == (is_wrong & (decisions.audit == "yes")).sum() > 5
    assert first.fitted.fingerprint != second.fitted.fingerprint  # they do train
    assert not shifts_of(updated(audited, cases, None)).any()
    sick, well = shifts_of(first)
    assert sick > well  # the sick are the ones who are missed


def test_audits_that_stay_out_make_it_more_careful_until_they_return(audited):
    cases = visits(700, 3)
    decisions, before = load(audited).decide(cases, read_all=False), load(audited).calibrated.thresholds
    silent = cases.assign(status="")
    assert not shifts_of(updated(audited, silent, decisions, deadline=700)).any()
    model = updated(audited, silent, decisions)
    assert (model.fitted.calibrated.thresholds > before + 5).all()
    assert (model.decide(cases).decision == "answer").mean() < (decisions.decision == "answer").mean() - 0.2
    model.update(followed_up(cases, decisions)[["record", "status"]])
    at_once = updated(audited, followed_up(cases, decisions), decisions)
    assert shifts_of(model).equal(shifts_of(at_once)) and model.fitted.fingerprint == at_once.fitted.fingerprint


def test_cases_with_no_audit_among_them_change_nothing(audited):
    cases = visits(30, 4)
    decisions = load(audited).decide(cases, read_all=False).query("decision == 'answer' and audit == 'no'")
    model = updated(audited, cases.loc[decisions.index].assign(status=""), decisions)
    assert model.fitted.fingerprint == load(audited).fingerprint and len(track_of(model).keys) == len(decisions)


def test_an_audit_is_held_against_the_first_answer(audited):
    cases = drifted(400)
    model = load(audited)
    first, with_all_results = (model.decide(cases, read_all=read_all) for read_all in (False, True))
    is_wrong = (first.audit == "yes") & (first.label != cases.status)
    assert (with_all_results.decision[is_wrong] == "abstain").any()
    unfinished = model.decide(cases.drop(columns=["marker", "pulse", "glucose"]))
    once = updated(audited, followed_up(cases, first), pd.concat([unfinished, first, with_all_results]))
    assert (track_of(once).wrong & track_of(once).audits).sum() == is_wrong.sum()
    assert track_of(once.update(followed_up(cases, first), with_all_results)).wrong.sum() == is_wrong.sum()


def test_calibrating_again_keeps_what_the_audits_found(audited):
    cases = visits(700, 3)
    model = updated(audited, cases.assign(status=""), load(audited).decide(cases, read_all=False))
    fresh = Cascade.load_from_checkpoint(audited).recalibrate(alpha=0.1).fitted.calibrated
    assert (model.recalibrate(alpha=0.1).fitted.calibrated.thresholds > fresh.thresholds + 5).all()
    assert model.fitted.calibrated.secret == fresh.secret == load(audited).calibrated.secret


@pytest.mark.slow
@pytest.mark.parametrize("world", streams.WORLDS)
def test_the_long_run_bound_holds_where_fixed_thresholds_fail(world):
    def wrong(seed, way):
        return streams.stream(streams.first_model(seed, audit=0.2), world, seed, 20, way=way)[0]

    assert np.mean([wrong(seed, "audits") for seed in range(3)]) < 0.06
    assert wrong(0, "left alone" if world == "a new class" else "retrained") > 0.07  # retraining learns a new class


def test_the_pages_state_the_long_run_bound(audited):
    protocol = audited.with_name("protocol.html").read_text()
    assert "at most 5% of all cases get a wrong answer over the long run" in protocol
    assert "4.3 points after 100" in protocol and "one in 250 cases" in protocol and "alma update" in protocol


def test_init_proposes_audits_with_their_price():
    visits(300).to_csv("visits.csv", index=False)
    Path("prices.csv").write_text("test,columns,price\nchart,age|sex,0\nscreen,marker|pulse,4\nassay,glucose,36\n")
    succeeds("init", "visits.csv", "--label", "status", "--prices", "prices.csv")
    written = Path("visits.yaml").read_text()
    assert yaml.safe_load(written)["model"]["audit"] == 0.05 and "up to 2 a case" in written


def test_a_bad_share_is_refused(audited):
    with pytest.raises(InputError, match="share of answers"):
        Cascade(audit=5)
    assert "cannot be 0" in refusal("calibrate", "--ckpt_path", audited, "--audit", 0, "--output", "new.ckpt")


def test_decisions_may_come_after_their_outcomes(audited):
    cases = drifted(300)
    decisions = load(audited).decide(cases, read_all=False)
    known = followed_up(cases, decisions)
    late = updated(audited, known, None).update(known[:5], decisions)
    assert shifts_of(late).equal(shifts_of(updated(audited, known, decisions))) and shifts_of(late).max() > 1


def test_a_certified_threshold_is_never_lowered():
    model, cases = fit(source(specimens(800)), guarantee="answers", alpha=0.2, audit=0.5), specimens(200, 1)
    decisions = model.decide(cases)
    model.update(cases.assign(kind=decisions.label), decisions)
    assert not shifts_of(model).any() and shifts_of(model.recalibrate(guarantee="cascade")).max() < -1


def test_an_outcome_known_only_to_its_genus_agrees_with_its_species():
    classes, names = ["Aus a", "Aus b", "Bus c", "Aus sp."], ["Aus", "Bus"]
    lineage = torch.tensor([[0, 0], [1, 0], [2, 1], [-1, 0]])
    taxonomy = Taxonomy(["species", "genus"], [classes, names], lineage, [classes, names])
    answers, outcomes = ["Aus a", "Aus a", "Aus", "Bus", "Aus b", "Bus c", "Aus"], torch.tensor([0, 1, 1, 1, 3, 3, 3])
    wrong = are_wrong(keys_of_names(answers), outcomes, classes, taxonomy)
    assert wrong.tolist() == [False, True, False, True, False, True, False]
