"""Audits in the service, and an update while it runs."""

import shutil
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from alma_lightning import Cascade, load
from alma_lightning.files.log import Log
from tests.serving.bench import saved
from tests.serving.conftest import serve  # noqa: F401
from tests.serving.test_page import opened, press, shows
from tests.support import refusal, succeeds
from tests.updating.use import copied, drifted, track_of, update


@pytest.fixture
def client(serve, audited):  # noqa: F811
    return serve(Path(copied(audited)))


def posted(client, cases):
    """As a lab does: each case gets what it asks for."""
    modalities = {each["name"]: each["columns"] for each in client.ask("/model")["modalities"]}
    cells, last = cases.set_index("record").to_dict("index"), {}
    asked = [{"record": name} for name in cells]
    while asked:
        last |= {each["id"]: each for each in client.ask("/decide", {"cases": asked})["decisions"]}
        waiting = [each for each in last.values() if each["decision"] == "acquire"]
        asked = [
            {"record": each["id"]} | {name: cells[each["id"]][name] for name in modalities[each["next_modality"]]}
            for each in waiting
        ]
    return last


def due(client):
    found, page = [], {"has_more": True, "cases": [{"number": 2**62}]}
    while page["has_more"]:
        page = client.ask(f"/bench/cases?which=due&before={page['cases'][-1]['number']}")
        found += [each["id"] for each in page["cases"]]
    return found


def test_an_update_from_the_log_is_taken_up_and_open_cases_go_on(client, audited):
    cases = drifted(200)
    decided, truth = posted(client, cases), dict(zip(cases.record, cases.status, strict=True))
    audits = {name for name, own in decided.items() if own["audit"] == "yes"}
    assert set(due(client)) == audits | {name for name, own in decided.items() if own["decision"] == "abstain"}
    assert all(decided[name]["promised"] == "yes" for name in audits)
    wrong = [name for name in audits if decided[name]["label"] != truth[name]]
    for name in wrong:  # the assay shows the error, and the case is now referred
        (again,) = client.decide({"record": name, "glucose": cases.set_index("record").glucose[name]})
        assert again["audit"] == "yes"
    for action in ("cancel", "restore"):
        saved(client, wrong[-1], action=action)
    first = saved(client, "open", {"age": "60", "sex": "male"})["decision"]
    client.ask("/outcomes", {"outcomes": [{"id": name, "label": truth[name]} for name in due(client)]})
    assert due(client) == []

    said = succeeds(*update("alma.ckpt", "alma.ckpt", cases="log.sqlite")).out
    assert f"{len(audits)} are back, {len(wrong)} of them wrong" in said and wrong
    assert client.ask("/model")["model"] == load("alma.ckpt").fingerprint != first["model"]
    view = client.ask("/bench/case?id=open")
    assert view["is_current"] and view["prices"]
    assert saved(client, "open", {"marker": "9", "pulse": "70", "glucose": "90"})["decision"]["label"] == "well"
    chance = decided[wrong[0]]["audit_chance"]
    assert client.decide({"record": wrong[0]})[0]["audit_chance"] == chance
    assert "Labels learnt from: 0." in succeeds(*update("alma.ckpt", "alma.ckpt", cases="log.sqlite")).out
    assert track_of("alma.ckpt").audits.sum() - len(audits) in (0, 1)

    client.ask("/outcomes", {"outcomes": [{"id": wrong[0], "label": None}]})
    before = Cascade.load_from_checkpoint("alma.ckpt").fitted.held_out.learnt.labels
    assert f"{len(wrong) - 1} of them wrong" in succeeds(*update("alma.ckpt", "alma.ckpt", cases="log.sqlite")).out
    assert (Cascade.load_from_checkpoint("alma.ckpt").fitted.held_out.learnt.labels >= 0).sum() == (
        before >= 0
    ).sum() - 1


def test_a_damaged_file_or_another_model_is_not_taken_up(client, run, capfd):
    before = client.ask("/model")["model"]
    Path("alma.ckpt").write_bytes(b"half")
    assert client.ask("/model")["model"] == before
    shutil.copy(run / "alma.ckpt", "alma.ckpt")
    assert client.ask("/model")["model"] == before and "no update of this one" in capfd.readouterr().err


@pytest.mark.slow
def test_a_log_of_another_models_audits_is_refused_until_it_has_some_of_its_own(client, audited, serve):  # noqa: F811
    posted(client, drifted(60))
    succeeds("fit", "--config", audited.parent.with_name("job.yaml"), "--seed_everything", 1, "--model.order", "listed")
    assert "were not drawn for this checkpoint" in refusal(*update("out/alma.ckpt", "new.ckpt", cases="log.sqlite"))
    serve.stop()
    posted(serve("out/alma.ckpt"), pd.concat([drifted(60), drifted(30, 2)]))
    assert "only train" in succeeds(*update("out/alma.ckpt", "new.ckpt", cases="log.sqlite")).err


def test_the_page_lists_the_outcomes_to_find(client):
    name = next(name for name, own in posted(client, drifted(40)).items() if own["audit"] == "yes")
    with opened(client) as page:
        shows(page, "Outcomes to find", "audits")
        page.get_by_role("link", name=name).click()
        shows(page, "This case was drawn for an audit", "audit")
        page.get_by_label("status, once it is known").fill("well")
        press(page, "Save the outcome")
        shows(page, "The outcome is saved.", "audit-done")
    assert name not in due(client)


def test_the_answer_of_a_cancelled_case_is_not_held_against_the_next_of_its_id(client):
    for name, then in (("reused", {"cells": {"age": "31"}}), ("restored", {"action": "restore"})):
        saved(client, name, {"age": "60"})
        saved(client, name, {"sex": "male"})
        saved(client, name, action="cancel")
        saved(client, name, **then)
    with closing(Log(next(Path().glob("*.sqlite")))) as log:
        counts = log.decisions_of_cases(["id"]).id.value_counts()
    assert counts["reused"] == 1 and counts["restored"] > 2


def test_an_outcome_adds_a_class_only_on_purpose(client):
    saved(client, "a", {"age": "60"})
    refused = client.send("/outcomes", {"outcomes": [{"id": "a", "label": "sik"}]})
    assert refused.status == 400 and 'Did you mean "sick"' in refused.content["detail"]
    assert client.ask("/outcomes", {"outcomes": [{"id": "a", "label": "gout", "is_new_class": True}]}) == {"added": 1}
