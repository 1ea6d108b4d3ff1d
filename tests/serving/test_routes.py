"""The service over HTTP, on generated cases."""

import base64
import json
import shutil
import sqlite3
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from alma_lightning import load
from alma_lightning.files.readers import read_table
from alma_lightning.serving.requests import MOST_BYTES
from tests import own_parts  # noqa: F401  a checkpoint names its classes
from tests.serving.bench import logged
from tests.support import (
    EVERY_KIND,
    MODALITIES,
    ROOT,
    config,
    numbers,
    refusal,
    specimens,
    succeeds,
    with_stored_classifier,
)

CASE = {"specimen": "7", "length": 6.0, "colour": "green"}
STORED = [
    EVERY_KIND,
    "own-parts",
    "species",
    "adaptive-strata",
    "adaptive-answers",
    "listed-none",
    "panel",
    "exported",
]


def as_sent(table, client):
    """A laboratory's system sends numbers as numbers, arrays as lists and photos in base64."""
    modalities = client.ask("/model")["modalities"]
    photos = [name for each in modalities if each["kind"] == "image" for name in each["columns"]]
    table = table.assign(**{name: [photo(file) for file in table[name]] for name in photos})
    known = [name for name in table if name in (client.service.columns.id, *client.service.columns.inputs)]
    return json.loads(table[known].to_json(orient="records", double_precision=15))


def photo(file):
    return base64.b64encode(Path(file).read_bytes()).decode()


def decides_as_predict(client, checkpoint, cases):
    cases.to_parquet("asked.parquet")
    succeeds("predict", "--ckpt_path", checkpoint, "--input", "asked.parquet", "--output", "decided.parquet")
    expected, sent = pd.read_parquet("decided.parquet").drop(columns="id"), as_sent(cases, client)
    together, alone = client.decide(*sent), [client.decide(case)[0] for case in sent[-8:]]
    assert list(together[0]) == ["id", *expected]
    for found, wanted in [(together, expected), (alone, expected.tail(8).reset_index(drop=True))]:
        found = pd.DataFrame(found).drop(columns="id").astype(wanted.dtypes)
        pd.testing.assert_frame_equal(found, wanted, atol=1e-4)


def outcomes(table):
    return {"outcomes": table[["specimen", "kind"]].to_dict("records")}


@pytest.mark.parametrize("name", STORED)
def test_every_kind_decides_as_predict_does(serve, name):
    shutil.copytree(ROOT / "tests" / "format-2" / name, ".", dirs_exist_ok=True)
    client = serve("alma.ckpt")
    decides_as_predict(client, "alma.ckpt", pd.read_parquet("cases.parquet"))
    assert client.ask("/monitor")["status"] == "unknown"
    for case in logged(client).iloc[:4, 0]:
        view = client.case(case)
        assert (
            "|".join(step["modality"] for step in view["steps"] if step["status"] == "bought")
            == view["decision"]["bought"]
        )


@pytest.mark.parametrize(
    "model",
    [{"order": "flowchart"}, {"order": "adaptive", "max_requests": 2}, {"order": "adaptive", "within_orders": True}],
    ids=["flowchart", "few requests", "within orders"],
)
@pytest.mark.slow
def test_every_order_decides_as_predict_does(serve, model):
    succeeds("fit", "--config", config(model=model))
    cases = specimens(40, 1).assign(ordered=["look|scale|lab", "look|scale"] * 20).astype("str")
    cases.loc[1::2, ["gene_a", "gene_b"]] = ""
    cases.loc[::5, "weight"] = "failed"
    decides_as_predict(serve("out/alma.ckpt"), "out/alma.ckpt", cases)


def test_the_model_is_described(client, model):
    described = client.ask("/model")
    assert [{key: each[key] for key in MODALITIES[0]} for each in described["modalities"]] == MODALITIES
    assert described["model"] == client.decide(CASE)[0]["model"] == model.fitted.fingerprint
    assert "at least 95% of cases" in described["promise"]
    assert client.ask("/health") == {"status": "ok"}
    routes = {"/decide", "/outcomes", "/model", "/monitor", "/log", "/health"}
    assert set(client.ask("/openapi.json")["paths"]) == routes
    assert all(route in client.ask("/docs") for route in routes) and "//" not in client.ask("/docs")


@pytest.mark.parametrize("name", [EVERY_KIND, "adaptive-strata"])
def test_the_examples_in_the_docs_are_this_models(serve, name):
    client = serve(ROOT / "tests" / "format-2" / name / "alma.ckpt")
    schemas = client.ask("/openapi.json")["components"]["schemas"]
    for route, key in {"/decide": "cases", "/outcomes": "outcomes"}.items():
        (example,) = schemas[key.title()]["properties"][key]["examples"]
        assert "ignored" not in client.ask(route, {key: example})
    column = client.ask("/model")["modalities"][0]["columns"][0]
    assert logged(client)[column][0] and column in client.ask("/docs")


def test_a_case_that_cannot_be_read_gets_a_note_and_spares_the_others(client):
    bad, good = client.decide(CASE | {"specimen": "8", "length": "six"}, CASE)
    assert (bad["decision"], bad["promised"]) == ("acquire", "no") and 'column "length"' in bad["note"]
    assert good == client.decide(CASE)[0]
    assert logged(client).length.tolist() == ["", "6"] and "six" in bad["note"]


def test_a_number_is_not_read_by_another_cases_spelling(client):
    number, text = CASE | {"length": 6.125}, CASE | {"specimen": "8", "length": "5,5"}
    alone, together = client.decide(number)[0], client.decide(number, text)[0]
    assert together == pytest.approx(alone, abs=1e-5)
    assert numbers(logged(client).length).tolist() == [6.125, 5.5]


@with_stored_classifier
def test_a_cell_names_no_file_and_no_address(serve):
    shutil.copytree(ROOT / "tests" / "format-2" / "every-kind", ".", dirs_exist_ok=True)
    client = serve("alma.ckpt")
    case = as_sent(pd.read_parquet("cases.parquet").head(1), client)[0]
    np.save("signal.npy", case["signal"])
    places = ["photos/0.png", str(Path("photos/0.png").absolute()), f"{client.address}health", "file:photos/0.png"]
    for column, cell in [*(("file", place) for place in places), ("signal", "signal.npy"), ("signal", " SIGNAL.NPY")]:
        decision = client.decide(case | {column: cell, "id": cell})[0]
        assert f'column "{column}"' in decision["note"] and logged(client)[column].iloc[-1] == ""


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("/decide", b'{"cases": [', 400, "letter 12"),
        ("/decide", b"\xff\xfe\xfd", 400, "JSON"),
        ("/decide", b"[" * 100_000, 400, "depth"),
        ("/decide", b'{"cases": [{"colour": "\\ud800"}]}', 400, "UTF-8"),
        ("/decide", [CASE], 400, "the body"),
        ("/decide", {"cases": [{"lenght": 5}]}, 400, '"length"'),
        ("/decide", {"cases": [{"length": {"mm": 5}}]}, 400, "object"),
        ("/decide", {"cases": [CASE, CASE]}, 400, '"7" more than once'),
        ("/decide", {"cases": [{}] * 1001}, 400, "1,000"),
        ("/outcomes", {"outcomes": [{"id": "nobody", "label": "bee"}]}, 400, 'no case "nobody"'),
        ("/outcomes", {"outcomes": [{"id": "7", "label": "be"}]}, 400, '"bee"'),
        ("/outcomes", {"outcomes": [{"id": "7"}]}, 400, '"label"'),
        ("/decide", {"cases": [{"id": "x" * 201}]}, 400, "200 letters"),
        ("/decide", {"cases": [], "case": []}, 400, '"case"'),
        ("/outcomes", {"outcomes": [{"id": [], "label": "bee"}]}, 400, '"id"'),
        ("/bench/case", {"id": "7", "version": 0}, 404, 'no case "7"'),
        ("/bench/cases?which=open&before=99999999999999999999", None, 400, '"before"'),
        ("/bench/photo?cell=../log.sqlite", None, 404, "no such photo"),
        ("/monitor?quick=perhaps", None, 400, "boolean"),
        ("/nothing", None, 404, "/docs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_gets_one_sentence(client, route, body, status, words):
    reply = client.send(route, body)
    assert reply.status == status and words in reply.content["detail"] and "\n" not in reply.content["detail"]
    assert logged(client).empty


def test_a_body_past_the_limit_is_refused_before_it_is_read(client):
    reply = client.send("/decide", b"", Content_Length=str(MOST_BYTES + 1))
    assert reply.status == 413 and "32 MiB" in reply.content["detail"]


def test_a_body_that_names_no_length_has_the_same_limit(client):
    with closing(HTTPConnection("127.0.0.1", client.port)) as connection:
        connection.request("POST", "/decide", iter([b" " * MOST_BYTES, b"{}"]), {"Content-Type": "application/json"})
        assert connection.getresponse().status == 413


CELLS = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3)
WORDS = st.sampled_from(["failed", "pending", "", " ", "NA", "<5", "1e999", "5,5", "2024-01-01", "\0", "green", 6.1])


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=80)
@given(st.lists(st.dictionaries(st.sampled_from(list(specimens(1).drop(columns="kind"))), CELLS | WORDS), max_size=3))
@pytest.mark.slow
def test_no_cell_gets_a_500(client, cases):
    reply = client.send("/decide", {"cases": cases})
    assert reply.status in (200, 400)
    for decision in reply.content.get("decisions", []):
        client.case(decision["id"])
    client.ask("/log")


def test_another_site_can_neither_call_it_nor_read_it(client):
    body = {"cases": [CASE]}
    assert client.send("/decide", body, Origin="http://elsewhere.example").status == 403
    assert client.send("/decide", body, Content_Type="text/plain").status == 415  # as a form would send it
    assert client.send("/log", Host="elsewhere.example").status == 403  # a name that was made to point here
    assert client.send("/log", Sec_Fetch_Site="cross-site").status == 403
    assert "Access-Control-Allow-Origin" not in client.send("/log").headers and logged(client).empty
    assert client.send("/decide", body, Origin=client.address.rstrip("/")).status == 200


def test_a_token_guards_every_route_that_tells_of_a_case(serve, run):
    client = serve(run / "alma.ckpt", token="secret")
    for route in ("/model", "/log", "/monitor", "/bench/cases", "/decide", "/outcomes", "/bench/case", "/bench/photo"):
        for headers in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer sécret"}):
            assert client.send(route, **headers).status == 401
    assert client.send("/model", Authorization="Bearer secret", Host="lab.example").status == 200
    assert client.send("/health").status == client.send("/").status == 200


def test_the_command_refuses_in_one_line(client, run, monkeypatch):
    command = ["serve", "--ckpt_path", run / "alma.ckpt"]
    monkeypatch.delenv("ALMA_TOKEN", raising=False)
    assert "Leave out --no_token" in refusal(*command, "--host", "0.0.0.0", "--no_token")
    assert "another --port" in refusal(*command, "--port", client.port)
    Path("notes.txt").write_text("These are notes that nothing may overwrite.")
    assert "Cannot open the log" in refusal(*command, "--port", 0, "--log", "notes.txt")
    with closing(sqlite3.connect("newer.sqlite")) as newer:
        client.service.log._db.backup(newer)
        newer.execute("PRAGMA user_version = 99")
    assert "newer release" in refusal(*command, "--port", 0, "--log", "newer.sqlite")
    assert Path("notes.txt").read_text().startswith("These are notes")


def test_a_full_disk_gets_a_503_and_no_unlogged_answer(client):
    client.service.log._db.execute(
        "PRAGMA max_page_count = 1"
    )  # it may not grow, and SQLite says that the disk is full
    replies = [client.send("/decide", {"cases": [CASE | {"specimen": number}]}) for number in range(40)]
    answered = [reply.content["decisions"][0]["id"] for reply in replies if reply.status == 200]
    assert replies[-1].status == 503 and list(replies[-1].content) == ["detail"]
    assert logged(client).specimen.tolist() == logged(client, "?decisions=true").id.tolist() == answered
    client.service.log._db.execute("PRAGMA max_page_count = 10000")
    assert client.decide(CASE)


def test_a_request_that_is_sent_twice_counts_once(client):
    cases = as_sent(specimens(20, 1), client)
    nameless = [{name: cell for name, cell in case.items() if name != "specimen"} for case in cases[:5]]
    for _ in range(2):
        client.decide(*cases)
        client.decide(*nameless)
    assert client.ask("/monitor")["cases"] == len(logged(client)) == 25
    assert len(logged(client, "?decisions=true")) == 50
    client.decide({name: cases[0][name] for name in ("specimen", "length", "colour")})  # an early one that comes late
    assert logged(client).gene_a[0] == str(cases[0]["gene_a"])


@pytest.mark.parametrize(("shuffled", "status"), [(False, "holds"), (True, "alarm")])
def test_the_monitor_finds_the_same_through_the_route_and_the_command(client, run, shuffled, status):
    later = specimens(400, 1)
    later["kind"] = later.kind.to_numpy()[::-1] if shuffled else later.kind
    client.decide(*as_sent(later, client))
    assert client.ask("/monitor")["known"] == 0
    assert client.ask("/outcomes", outcomes(later)) == {"added": 400}
    later.to_csv("later.csv", index=False)
    found = [client.ask("/monitor")]
    for path in ("log.sqlite", "later.csv"):
        succeeds("test", "--config", config(), "--ckpt_path", run / "alma.ckpt", "--data.path", path)
        found.append(json.loads(Path("out/metrics.json").read_text())["monitor"])
    route, command, table = ({key: each[key] for key in found[1]} for each in found)
    assert route == command == table and (route["status"], route["known"]) == (status, 400)


@pytest.mark.slow
def test_the_log_can_be_fitted_on(client):
    later = specimens(300, 1)
    client.decide(*as_sent(later, client))
    client.ask("/outcomes", outcomes(later))
    Path("log.csv").write_text(client.ask("/log"))
    for path in ("specimens.csv", "log.csv", "log.sqlite"):
        succeeds("fit", "--config", config(later), "--data.path", path, "--trainer.default_root_dir", f"on-{path}")
    assert len({load(file).fingerprint for file in Path().glob("on-*/alma.ckpt")}) == 1


def test_a_model_that_was_fitted_on_the_log_takes_results(client):
    later = specimens(300, 1)
    client.decide(*as_sent(later, client))
    client.ask("/outcomes", outcomes(later))
    results = {"path": "lab.csv", "id": "specimen", "test": "test", "value": "value"}
    later.melt("specimen", ["weight", "gene_a", "gene_b"], "test").to_csv("lab.csv", index=False)
    later[["specimen", "length", "colour"]].to_csv("new.csv", index=False)
    succeeds("fit", "--config", config(path="log.sqlite", results=results))
    files = ["--input", "new.csv", "--results", "lab.csv", "--output", "out.csv"]
    assert "900 of the 900 results" in succeeds("predict", "--ckpt_path", "out/alma.ckpt", *files).out


def test_users_text_stays_text_in_the_log_and_its_export(client):
    names = ["=1+1", "'); DROP TABLE cases; --", 'two\nlines, "quoted"', "007", "蜂"]
    assert [each["id"] for each in client.decide(*(CASE | {"specimen": name} for name in names))] == names
    assert logged(client).specimen.tolist() == ["'=1+1", *names[1:]]
    assert [case["id"] for case in client.ask("/bench/cases?which=closed")["cases"]] == names[::-1]


def test_a_log_of_the_first_format_opens_whole(serve, run):
    stored = ROOT / "tests" / "log-format-1"
    shutil.copy(stored / "log.sqlite", ".")
    expected = pd.read_csv(stored / "cases.csv", dtype="str", keep_default_na=False)
    assert read_table(Path("log.sqlite"), ["*"]).cells.to_dict("list") == expected.to_dict("list")
    assert Path("log.sqlite").read_bytes() == (stored / "log.sqlite").read_bytes()  # reading changes nothing
    client = serve(ROOT / "tests" / "format-2" / "adaptive-cascade" / "alma.ckpt")
    assert client.ask("/log").splitlines() == (stored / "cases.csv").read_text("utf-8").splitlines()
    assert client.ask("/monitor")["known"] == 20 and len(logged(client, "?decisions=true")) == 60
    for case in expected.to_dict("records"):
        history = {entry["name"]: entry["value"] for entry in client.case(case["id"])["history"]}
        assert history == {"": "started"} | {name: cell for name, cell in case.items() if cell and name != "id"}
    first = expected.iloc[0].drop("kind").to_dict()
    client.decide({"id": first["id"], "weight": 0.5})
    client.decide(first)  # the post that format 1 kept
    assert logged(client).weight[0] == "0.5"
    fresh = serve(run / "alma.ckpt", log="fresh.sqlite").service.log._db
    for query in ("SELECT name FROM sqlite_master ORDER BY 1", "PRAGMA table_info(decisions)", "PRAGMA user_version"):
        assert client.service.log._db.execute(query).fetchall() == fresh.execute(query).fetchall()


def test_a_log_of_the_second_format_opens_whole(serve):
    shutil.copy((stored := ROOT / "tests" / "log-format-2") / "log.sqlite", ".")
    client = serve(ROOT / "tests" / "format-2" / "adaptive-cascade" / "alma.ckpt")
    assert client.ask("/log").splitlines() == (stored / "cases.csv").read_text("utf-8").splitlines()
    weights = [entry["value"] for entry in client.case("10030")["history"] if entry["name"] == "weight"]
    assert weights == ["0.93", "0.5"] and client.case("10031")["is_cancelled"] and client.ask("/monitor")["known"] == 19
