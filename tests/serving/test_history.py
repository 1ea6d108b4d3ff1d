"""A case is its history of results: what a post, a form, a repeat and a refusal do to it. On generated cases."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from alma_lightning import load
from alma_lightning.files.coordinates import degrees_in, point_in
from alma_lightning.serving import monitoring
from tests.serving.bench import cells_of, logged, monitored, saved, saving, visits
from tests.serving.test_routes import as_sent, outcomes
from tests.support import MODALITIES, ROOT, config, specimens, succeeds, with_stored_classifier

CHART = {"specimen": "7", "length": 5.5, "colour": "blue"}
PATIENT = {"record": "P", "age": 60, "sex": "male", "ward": "north"}


def post(client, cells, query=""):
    return client.ask(f"/decide{query}", {"cases": [{"id": "7"} | cells]})


def test_a_post_adds_to_what_the_bench_typed(client):
    saved(client, "7", {"weight": "0.9", "gene_a": "0", "gene_b": "1"})
    client.decide(CHART)
    assert cells_of(client, "7") == {"length": "5.5", "colour": "blue", "weight": "0.9", "gene_a": "0", "gene_b": "1"}


def test_a_value_is_the_same_however_it_is_spelt(client):
    version = saved(client, "7", {"length": "6,0", "colour": " BLUE", "weight": "1"})["version"]
    client.decide(CHART | {"length": 6, "weight": 1.0})
    assert client.case("7")["version"] == version


def test_a_repeat_does_not_undo_a_correction_or_a_withdrawal(client):
    client.decide(CHART)
    for later, left in [({"weight": 1.53}, "1.53"), ({"weight": None}, None)]:
        post(client, {"weight": 153})
        corrected, repeated = post(client, later), post(client, {"weight": 153})
        assert cells_of(client, "7").get("weight") == left and repeated["decisions"] == corrected["decisions"]
        assert [cell["column"] for cell in repeated["ignored"]] == ["weight"]
    assert "ignored" not in post(client, {"weight": 153}, "?force=true") and cells_of(client, "7")["weight"] == "153"


def test_a_program_that_sends_all_it_has_leaves_the_benchs_correction(client):
    client.decide(CHART | {"weight": 153, "gene_a": None})
    saved(client, "7", {"weight": "1.53", "gene_a": "0.1"})
    client.decide(CHART | {"weight": 153, "gene_a": None, "gene_b": 1})
    assert cells_of(client, "7").items() >= {"weight": "1.53", "gene_a": "0.1", "gene_b": "1"}.items()
    client.decide(CHART | {"weight": 1.4})
    assert cells_of(client, "7")["weight"] == "1.4"


@pytest.mark.parametrize("nothing", [{}, {"weight": ""}, {"weight": "n/a"}, {"weight": "Pending"}, {"length": 5.5}])
def test_what_says_nothing_new_gets_the_case_as_it_stands(client, nothing):
    whole = client.decide(CHART | {"weight": 0.9, "gene_a": 0, "gene_b": 1})
    assert post(client, nothing) == {"decisions": whole} and whole[0]["decision"] != "acquire"


def test_null_withdraws_in_the_reply_and_in_the_log(client):
    client.decide(CHART | {"weight": 0.9, "gene_a": 0, "gene_b": 1})
    (reply,) = post(client, {"length": None, "colour": None})["decisions"]
    assert reply == client.case("7")["decision"] and reply["next_modality"] == "look"
    assert set(cells_of(client, "7")) == {"weight", "gene_a", "gene_b"}


@pytest.mark.parametrize("slip", ["35 y", "2o0", "inf", "1e999", [1]])
def test_a_refused_cell_changes_nothing(client, slip):
    client.decide(CHART | {"weight": 0.9, "gene_a": 0, "gene_b": 1})
    before = client.case("7")
    reply = post(client, {"gene_a": 0.5, "gene_b": slip})
    assert 'column "gene_b" was refused' in reply["decisions"][0]["note"] and reply["ignored"][0]["column"] == "gene_b"
    reply = saving(client, "7", {"weight": "0.1", "gene_b": slip})
    assert reply.status == 400 and list(reply.content["fields"]) == ["gene_b"]
    assert "column" not in reply.content["detail"] and client.case("7") == before


def test_a_stale_save_is_refused_by_either_service(serve, run):
    one, other = serve(run / "alma.ckpt"), serve(run / "alma.ckpt")
    version = saved(one, "7", {"length": "5", "colour": "red"})["version"]
    saved(other, "7", {"kind": "bee"})
    reply = saving(one, "7", {"kind": "", "length": "6"}, version=version)
    assert reply.status == 409 and reply.content["case"]["history"][-1]["value"] == "bee"
    assert cells_of(one, "7") == {"length": "5", "colour": "red", "kind": "bee"}
    assert saving(one, "7", {"kind": "bee"}, version=version).status == 200  # as when a reply was lost


def test_two_services_that_write_at_once_lose_nothing(serve, run):
    clients = [serve(run / "alma.ckpt") for _ in range(2)]

    def add(client, column):
        for case in range(40):
            client.decide({"id": case, column: 1})

    with ThreadPoolExecutor() as pool:
        list(pool.map(add, clients, ["weight", "gene_a"]))
    assert logged(clients[0])[["weight", "gene_a"]].to_numpy().tolist() == [["1", "1"]] * 40


def test_a_model_that_lacks_a_column_leaves_it_and_an_outcome_leaves_the_decision(serve, client):
    succeeds("fit", "--config", config(modalities=MODALITIES[:2]))
    smaller, (decided,) = serve("out/alma.ckpt"), client.decide(CHART | {"gene_a": 0, "gene_b": 1})
    assert saved(smaller, "7", {"kind": "bee"})["decision"] == decided
    smaller.decide({"id": "7", "weight": 1})
    assert set(cells_of(smaller, "7")) == {"length", "colour", "weight", "gene_a", "gene_b", "kind"}


def test_a_cancelled_case_leaves_the_monitor_and_gives_nothing_to_the_next_of_its_id(client):
    client.decide(CHART | {"weight": 0.9})
    before = cells_of(client, "7") | {"kind": "bee"}
    saved(client, "7", {"kind": "bee"})
    saved(client, "7", action="cancel")
    assert "cancelled" in client.decide(CHART | {"weight": 0.9})[0]["note"]
    assert client.ask("/monitor")["cases"] == 0 and logged(client).empty
    assert client.send("/outcomes", {"outcomes": [{"id": "7", "label": "bee"}]}).status == 400
    saved(client, "7", action="restore")
    assert cells_of(client, "7") == before
    saved(client, "7", action="cancel")
    client.decide(CHART)
    assert cells_of(client, "7") == {"length": "5.5", "colour": "blue"}


def test_a_repeated_outcome_does_not_undo_the_benchs(client):
    client.decide(CHART)
    for typed in ("bee", None):
        client.ask("/outcomes", {"outcomes": [{"id": "7", "label": "NA"}]})
        typed and saved(client, "7", {"kind": typed})
    assert cells_of(client, "7")["kind"] == "bee"


def test_the_log_and_its_table_read_each_number_as_it_was_meant(client, run):
    spelt = {"1.125": 1.125, "0,5": 0.5, ">1,25": ">1.25", "-1,500e0": -1.5, "1": 1}
    client.decide(*(CHART | {"specimen": cell, "weight": cell} for cell in spelt))
    inputs = logged(client, "?decisions=true").inputs.map(json.loads)
    assert [cells["weight"] for cells in inputs] == list(spelt.values())
    Path("log.csv").write_text(client.ask("/log"))
    for table in ("log.csv", "log.sqlite"):
        succeeds("predict", "--ckpt_path", run / "alma.ckpt", "--input", table, "--output", "out.csv")
        expected = [client.case(cell)["decision"]["probability"] for cell in spelt]
        assert pd.read_csv("out.csv").probability.tolist() == pytest.approx(expected, abs=1e-5)


def test_no_guarantee_covers_a_case_until_its_order_is_known(serve, orders):
    client = serve(orders)
    steps = [({}, "order is not known"), ({"glucose": 95}, "Tests were added"), ({"ordered": "Assay"}, "")]
    for cells, note in steps:
        (decision,) = client.decide(PATIENT | cells)
        assert note in decision["note"] and decision["promised"] == ("no" if note else "yes")
    client.decide({"record": "P", "ordered": ""})
    assert cells_of(client, "P")["ordered"] == "assay"


def test_no_decision_is_promised_while_an_alarm_stands(serve, run):
    client, other, later = serve(run / "alma.ckpt"), serve(run / "alma.ckpt"), specimens(300, 1)
    cases = as_sent(later, client)
    name = next(decision["id"] for decision in client.decide(*cases) if decision["promised"] == "yes")
    client.ask("/outcomes", outcomes(later.assign(kind=later.kind.to_numpy()[::-1])))
    for service in (client, other):
        assert service.case(name)["decision"]["promised"] == "no" and service.case(name)["alarm"]
        assert {decision["promised"] for decision in service.decide(*cases)} == {"no"}
    client.ask("/outcomes", outcomes(later))
    assert other.decide({"id": name})[0]["promised"] == "yes" and not other.ask("/bench/alarm")["alarm"]


def test_many_misses_among_few_cases_are_not_said_to_hold(client):
    later = specimens(36, 1)
    answers = pd.Series([decision["label"] for decision in client.decide(*as_sent(later, client))])
    found = {}
    for missed in range(12):
        labels = answers.mask(answers.index < missed, answers.map(lambda label: "NA" if label == "bee" else "bee"))
        client.ask("/outcomes", outcomes(later.assign(kind=labels.replace("", None))))
        found.setdefault((state := client.ask("/monitor"))["status"], state["summary"][-1])
    assert list(found) == ["holds", "unknown", "alarm"] and "not yet an alarm" in found["unknown"]


def test_the_monitor_never_holds_up_a_decision(client, monkeypatch):
    check, checks, go_on = monitoring._check, [], threading.Event()
    monkeypatch.setattr(monitoring, "_check", lambda *given: checks.append(go_on.wait(60)) or check(*given))
    with ThreadPoolExecutor(45) as pool:
        waiting = [pool.submit(type(client)(client.port).ask, "/monitor") for _ in range(45)]
        for case in range(20):
            client.decide(CHART | {"specimen": case})
        assert not any(call.done() for call in waiting)
        go_on.set()
    assert all(call.result()["current"] for call in waiting) and checks in ([True], [True, True])


@with_stored_classifier
@pytest.mark.slow
def test_a_large_log_is_checked_in_a_process_of_its_own(serve, monkeypatch):
    shutil.copytree(ROOT / "tests" / "format-2" / "every-kind", ".", dirs_exist_ok=True)
    client, cases = serve("alma.ckpt"), pd.read_parquet("cases.parquet")
    client.decide(*as_sent(cases, client))
    monkeypatch.setattr(monitoring, "MOST_CHECKED_QUICKLY", 5)
    monkeypatch.setattr(monitoring, "_check", None)
    client.ask("/outcomes", {"outcomes": [{"id": name, "label": "bee"} for name in logged(client).iloc[:, 0]]})
    assert not client.ask("/monitor?quick=true")["current"]
    assert client.ask("/monitor")["known"] == len(cases)


@pytest.mark.slow
def test_alma_test_agrees_with_the_monitor_on_orders_that_grew(serve, orders):
    client, later = serve(orders), visits(200, 1)
    for place, case in enumerate(later.drop(columns="status").to_dict("records")):
        client.decide(case | [{}, {"ordered": "none"}, {"ordered": "screen|+assay"}, {"ordered": "assay"}][place % 4])
    client.ask("/outcomes", {"outcomes": later[["record", "status"]].to_dict("records")})
    found = monitored(orders.parents[1] / "orders.yaml", orders, "log.sqlite")
    assert found.items() <= client.ask("/monitor").items() and found["known"] == 200


@pytest.mark.parametrize(
    ("cell", "axis", "degrees"),
    [
        ("48.0954 N", "latitude", 48.0954),
        ("48,5°s", "latitude", -48.5),
        ("48° 5' 24\" N", "latitude", 48.09),
        ("W 011 17.4", "longitude", -11.29),
        ("-0°30\u2032", "longitude", -0.5),
        ("11.3 E", "latitude", None),
        ("-48 S", "latitude", None),
        ("48 61", "latitude", None),
        ("48.5 30", "latitude", None),
        ("91 N", "latitude", None),
    ],
)
def test_degrees_with_a_hemisphere_and_minutes(cell, axis, degrees):
    assert degrees_in(cell, axis) == pytest.approx(degrees)


@pytest.mark.parametrize("cell", ["48.09, -11.29", "48°5'24\"N 11°17'24\"W", "N48 05.4, W011 17.4", "48.09 n; 11.29 w"])
def test_a_whole_place_in_one_cell(cell):
    assert point_in(cell) == pytest.approx((48.09, -11.29))


def test_a_latitude_alone_is_no_place_and_is_not_charged(serve):
    table = specimens().assign(lat=lambda table: 7 * table.length, lon=lambda table: 9 * table.weight)
    place = {"name": "place", "cost": 2, "kind": "geo", "columns": ["lat", "lon"]}
    succeeds("fit", "--config", config(table, modalities=[place]))
    client = serve("out/alma.ckpt")
    assert list(saving(client, "7", {"lat": "48.0954 N"}).content["fields"]) == ["lon"]
    (half,), (whole,) = (post(client, cells)["decisions"] for cells in ({"lat": "48 30 N"}, {"lon": "1° 15' W"}))
    assert (half["decision"], half["cost"], whole["cost"]) == ("acquire", 0, 2)
    assert cells_of(client, "7") == {"lat": "48.5", "lon": "-1.25"}
    decided = load("out/alma.ckpt").decide(pd.DataFrame({"lat": ["48 30 N", "48.5"], "lon": ["1° 15' W", ""]}))
    assert decided.probability[0] == pytest.approx(whole["probability"], abs=1e-5) and decided.cost[1] == 0


@with_stored_classifier
def test_a_read_may_be_pasted_with_its_record_and_a_bad_one_is_found_off_the_route(serve):
    stored = ROOT / "tests" / "format-2" / "every-kind"
    client, read = serve(stored / "alma.ckpt"), pd.read_parquet(stored / "cases.parquet").read[0]
    lines = "".join(
        f"{n + 1:9} {read[n : n + 10]} {read[n + 10 : n + 20]}\r\n" for n in range(0, len(read), 20)
    ).lower()
    record = f"LOCUS       MN1 658 bp\nDEFINITION  Aus alba\nORIGIN      \n{lines}//\n"
    for name, pasted in enumerate([f">MN1 Aus alba\n{read[:30]}\n{read[30:]}\n", lines, record]):
        saved(client, name, {"read": pasted})
    assert logged(client).read.tolist() == [read] * 3
    for column, cell in [("read", f">a\n{read}\n>b\n{read}"), ("read", "MKLV"), ("read", "ACG"), ("signal", [1, 2])]:
        assert list(saving(client, 0, {column: cell}).content["fields"]) == [column]
        assert post(client, {column: cell, "lat": 1})["ignored"][0]["column"] == column
    assert cells_of(client, "0") == {"read": read} and cells_of(client, "7") == {"lat": "1.0"}
