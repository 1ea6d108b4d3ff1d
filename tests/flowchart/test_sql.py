"""The exported SELECT and `decide` agree on every row, in three databases."""

import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import psycopg
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from alma_lightning import TableDataModule, load
from alma_lightning.files.table import Table
from tests.support import fit, refusal, succeeds

SCREEN, SECOND, DIP, CODE, ASSAY, SCAN, ID = 'T"SH %s', "select", "it's\n; --", "way_out", "größe ?", "$1 \\", "case id"
SICK, WELL = "'); DROP TABLE cases; --", "we\\ll /* 蜂"
DIPS = ["neg", "a'b", "AA", "Aa"]
NUMBERS, WORDS = [SCREEN, SECOND, CODE, ASSAY, SCAN], [DIP, "site", "ordered", ID]
MODALITIES = [
    {"name": "chart", "cost": 0, "columns": [CODE], "categorical": [CODE], "given": True},
    {"name": "o'screen", "cost": 2, "columns": [SCREEN, SECOND], "plausible": {SECOND: [-4, 5.5]}},
    {"name": "Dip stick", "cost": 1, "columns": [DIP]},
    {"name": "assay", "cost": 8, "columns": [ASSAY], "empty": [-999], "after": ["Dip stick"]},
    {"name": "scan", "cost": 9, "columns": [SCAN]},
]
JOBS = {
    "cascade": ({}, {"alpha": 0.04}),
    "strata": ({"strata": "site"}, {"guarantee": "classwise", "alpha": 0.08}),
    "orders": ({}, {"within_orders": True, "alpha": 0.04, "max_questions": 25}),
    "none": ({}, {"guarantee": "none", "error_costs": {SICK: 900, WELL: 300}}),
}
COLUMNS = ["id", "decision", "label", "next_modality", "promised"]


def patients(count, random):
    sick = random.random(count) < 0.4
    table = pd.DataFrame(
        {
            name: random.normal(signal * sick).round(1)
            for name, signal in {SCREEN: 1.2, SECOND: 1, ASSAY: 2.5, SCAN: 2}.items()
        }
    )
    table[SECOND] = table[SECOND].mask(random.random(count) < 0.05 + 0.3 * sick)
    table[DIP] = np.where(random.random(count) < 0.5, np.where(sick, "Aa", "AA"), random.choice(DIPS, count))
    table[CODE] = np.where(random.random(count) < 0.4, 1 + sick, random.integers(1, 4, count))
    tests = [[each["name"] for each in MODALITIES[1:] if random.random() < 0.7] for _ in range(count)]
    table = table.assign(site=random.choice(["North", "o'ther"], count), ordered=list(map("|".join, tests)))
    return table.assign(**{ID: list(map(str, range(count)))}, status=np.where(sick, SICK, WELL))


def awkward_patients(seed, model, count=300):
    """Values on a cut-off or just above it, empty cells, strange values and other spellings."""
    random = np.random.default_rng(seed)
    table = patients(count, random).drop(columns="status").astype({CODE: float})
    odd = {
        CODE: [9, np.nan],
        DIP: ["", " NEG ", "aa", "zz", "failed", "Pending", "n/a", None],
        "site": ["NORTH", "x", None],
    }
    odd["ordered"] = ["SCAN, dip stick", "o'screen;assay", "o'screen|+scan", "assay | scan|scan"]
    for name in (SCREEN, SECOND, ASSAY, SCAN):
        cuts = [
            own.value
            for each in model.predictor.questions()
            for own in each
            if own.column == name and own.relation == "above"
        ]
        odd[name] = [*cuts, *np.add(cuts, 1e-9), *[np.nan, -999, 5.5, 6, 40] * 8]
    for name, values in odd.items():
        drawn = pd.Series([values[place] for place in random.integers(len(values), size=count)])
        table[name] = table[name].mask(
            random.random(count) < (0.5 if name in (SCREEN, SECOND, ASSAY, SCAN) else 0.15), drawn
        )
    return table.assign(ordered=table.ordered.replace("", "scan"))


def unread(model, cases):
    return replace(model.decider(), read_all=False).decide(Table(cases))  # a query judges no drift


def mostly_as_asked(model, cases):
    """Two cases in three lose the results that they did not ask for."""
    bought = unread(model, cases).bought
    for each in MODALITIES[1:]:
        unasked = ~bought.str.contains(each["name"], regex=False) & (cases.index % 3 > 0)
        cases[each["columns"]] = cases[each["columns"]].mask(unasked, axis=0)
    return cases


def connection(database):
    if database == "postgresql":
        if "ALMA_POSTGRES" not in os.environ:
            pytest.skip("ALMA_POSTGRES does not hold the connection string of a PostgreSQL server")
        return psycopg.connect(os.environ["ALMA_POSTGRES"], cursor_factory=psycopg.RawCursor)
    return sqlite3.connect(":memory:") if database == "sqlite" else duckdb.connect()


def selected(database, query, table):
    types = dict.fromkeys(NUMBERS, "DOUBLE PRECISION") | dict.fromkeys(WORDS, "TEXT")
    columns = ", ".join('"{}" {}'.format(name.replace('"', '""'), kind) for name, kind in types.items())
    places = ", ".join(f"${n}" if database == "postgresql" else "?" for n in range(1, len(types) + 1))
    with closing(connection(database)) as own:
        cursor = own.cursor()
        cursor.execute(f"CREATE TEMPORARY TABLE cases ({columns})")
        if database == "duckdb":
            cursor.register("given", table[list(types)].set_axis(list("abcdefghi"), axis=1))
            cursor.execute("INSERT INTO cases SELECT * FROM given")
        else:
            rows = table[list(types)].astype(object).where(table.notna(), None).to_numpy().tolist()
            cursor.executemany(f"INSERT INTO cases VALUES ({places})", rows)
        cursor.execute(query)
        assert [each[0] for each in cursor.description] == COLUMNS
        return sorted(map(tuple, cursor.fetchall()))


@pytest.fixture(scope="module", params=JOBS)
def job(request, tmp_path_factory):
    (data, terms), folder = JOBS[request.param], tmp_path_factory.mktemp("chart")
    table = patients(4000, np.random.default_rng(0))
    fit(TableDataModule(table, "status", MODALITIES, id=ID, **data), folder, order="flowchart", **terms)
    succeeds("export", "--ckpt_path", folder / "alma.ckpt", "--format", "sql", "--output", folder / "chart.sql")
    return load(folder / "alma.ckpt"), (folder / "chart.sql").read_text("utf-8")


@pytest.mark.parametrize("database", ["sqlite", "duckdb", "postgresql"])
def test_the_select_decides_as_the_model_does(job, database):
    (model, query), seen = job, set()
    connection(database).close()

    @settings(max_examples=6)
    @given(st.integers(0, 2**32))
    def agrees(seed):
        cases = mostly_as_asked(model, awkward_patients(seed, model))
        decided = unread(model, cases)[COLUMNS].assign(promised=model.decider().decide(Table(cases)).promised)
        assert selected(database, query, cases) == sorted(decided.itertuples(index=False, name=None))
        seen.update(decided[COLUMNS[1:]].to_numpy().ravel())

    agrees()
    assert query.startswith("SELECT") and {"answer", "acquire", "abstain", SICK, WELL, "no"} <= seen
    assert ("yes" in seen) == (model.terms.guarantee != "none")


def test_every_training_row_takes_one_branch(job):
    """These records hold results beyond their orders."""
    tree = job[0].predictor.tree
    asks = tree.modality >= 0
    assert tree.rows[asks].tolist() == pytest.approx(tree.rows[tree.branches[asks]].sum(1).tolist())


def test_an_order_that_predict_would_refuse_gets_no_promise(job):
    model, query = job
    cases = mostly_as_asked(model, patients(50, np.random.default_rng(1)).assign(ordered="scan"))
    cases = cases.assign(ordered=np.where(cases[SCAN].isna() | (cases.index % 2 > 0), "scan|asay", ""))
    promised = {row[-1] for row in selected("sqlite", query, cases)}
    assert ("yes" in promised) == (model.terms.guarantee != "none" and not model.layout.within_orders)


def test_sql_asked_of_a_network_gets_one_line(run):
    assert "Only a flowchart" in refusal(
        "export", "--ckpt_path", run / "alma.ckpt", "--format", "sql", "--output", "a.sql"
    )
    assert "Add --format sql" in refusal("export", "--ckpt_path", run / "alma.ckpt", "--output", "a.sql")
    assert not Path("a.sql").exists()


def test_sqlite_takes_the_query_of_a_model_with_the_most_modalities():
    random, names = np.random.default_rng(0), [f"t{number}" for number in range(62)]
    sick = np.arange(600) % 2
    table = pd.DataFrame(random.normal(size=(600, 62)).round(1), columns=names).assign(t61=lambda t: t.t61 + 5 * sick)
    table = table.assign(id=list(map(str, range(600))), ordered="|".join(names))
    modalities = [{"name": name, "cost": 1, "columns": [name]} for name in names]
    source = TableDataModule(table.assign(y=sick), "y", modalities, id="id", calibration=0.3)
    fit(source, order="flowchart", within_orders=True, max_questions=2)
    succeeds("export", "--ckpt_path", "out/alma.ckpt", "--format", "sql", "--output", "chart.sql")
    table.loc[::3, "ordered"] += "|t99"
    table[names[:-1]] = np.nan
    with closing(sqlite3.connect(":memory:")) as database:
        table.to_sql("cases", database)
        found = pd.read_sql(Path("chart.sql").read_text(), database)
    assert (found.label == sick.astype(str)).mean() > 0.9
    assert set(found.promised[::3]) == {"no"} and (found.promised[1::3] == "yes").mean() > 0.9
