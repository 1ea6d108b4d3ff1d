"""The page, posts, repeats, corrections and withdrawals through two services, against a plain model of a case."""

import random
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pytest

from alma_lightning import load
from tests.serving.bench import logged, monitored
from tests.support import MODALITIES, config

VALUES = {"length": [5.125, 5.5, 7], "colour": ["red", "blue"]} | dict.fromkeys(
    ["weight", "gene_a", "gene_b"], (0, 0.5, 1.125, "failed")
)
PANEL_OF = {column: modality["columns"] for modality in MODALITIES for column in modality["columns"]}
SLIP = "2o0"


@dataclass
class PlainCase:
    cells: dict = field(default_factory=dict)
    posts: list = field(default_factory=list)
    typed: set = field(default_factory=set)  # the columns that the bench changed last
    accepted: set = field(default_factory=set)
    edits: int = 0
    cancelled: bool = False

    def take(self, cells, at_the_bench):
        for name, value in cells.items():
            if self.cells.get(name) != value:
                self.cells[name], self.edits, self.cancelled = value, self.edits + 1, False
                self.typed = self.typed | {name} if at_the_bench else self.typed - {name}
                self.accepted.add((name, value))

    def post(self, cells):
        spoilt = [name for bad in cells if cells[bad] == SLIP for name in PANEL_OF[bad]]
        if (cells := {name: value for name, value in cells.items() if name not in spoilt}) not in self.posts:
            said = {item[0]: item for post in self.posts for item in post.items()}
            self.take({n: v for n, v in cells.items() if not (n in self.typed and said.get(n) == (n, v))}, False)
            self.posts.append(cells)

    def cancel(self):
        self.typed -= {name for name, value in self.cells.items() if value is not None}
        self.cells, self.edits, self.cancelled = {}, self.edits + (not self.cancelled), True


def value_of(cell):
    return cell and (float(cell) if cell[0].isdigit() else cell)


class Bench:
    def __init__(self, clients, seed):
        self.clients, self.random = clients, random.Random(seed)
        self.cases, self.sent, self.tabs = {}, [], {}

    def cells(self):
        names = self.random.sample(list(VALUES), self.random.randint(1, 5))
        slips = {name: [SLIP] * (name != "colour" and self.random.random() < 0.3) for name in names}
        return {name: self.random.choice([*VALUES[name], *VALUES[name], None, *slips[name]]) for name in names}

    def spelt(self, cells):
        """As a person or another program might."""
        ways = [lambda cell: cell, str, lambda cell: str(cell).replace(".", ",").upper().replace(",125", ",1250")]
        return {name: None if cell is None else self.random.choice(ways)(cell) for name, cell in cells.items()}

    def post(self, client, name):
        self.sent.append((name, self.cells()))
        self.repeat(client, name, self.sent[-1])

    def repeat(self, client, _, post=None):
        name, cells = post or self.random.choice(self.sent)
        self.cases.setdefault(name, PlainCase()).post(cells)
        (reply,), stored = client.decide({"id": name} | self.spelt(cells)), client.case(name)["decision"]
        assert (reply["decision"], reply["set"], reply["cost"]) == (stored["decision"], stored["set"], stored["cost"])

    def open_a_tab(self, client, name):
        self.tabs[name] = client.case(name)["version"], self.cases[name].edits

    def save(self, client, name, cells=None):
        if name not in self.tabs or self.random.random() < 0.6:
            self.open_a_tab(client, name)
        case, cells, (version, edits) = self.cases[name], cells or self.cells(), self.tabs[name]
        is_stale = edits != case.edits and any(case.cells.get(column) != cell for column, cell in cells.items())
        spelt = cells if "kind" in cells else self.spelt(cells)
        status = client.send("/bench/case", {"id": name, "version": version, "cells": spelt}).status
        assert status == (400 if SLIP in cells.values() else 409 if is_stale else 200)
        if status == 200:
            case.take(cells, True)

    def give_an_outcome(self, client, name):
        self.save(client, name, {"kind": self.random.choice(["bee", "NA", None])})

    def cancel(self, client, name):
        client.ask("/bench/case", {"id": name, "version": client.case(name)["version"], "action": "cancel"})
        self.cases[name].cancel()

    def step(self):
        client, name = self.random.choice(self.clients), f"case{self.random.randrange(12)}"
        moves = [self.post, self.repeat, self.save, self.give_an_outcome, self.open_a_tab, self.cancel]
        (move,) = self.random.choices(moves, [8, 5, 8, 4, 2, 1]) if name in self.cases else [self.post]
        move(client, name)
        table = logged(self.random.choice(self.clients)).set_index("specimen").map(value_of)
        found = {name: {column: cell for column, cell in row.items() if cell != ""} for name, row in table.iterrows()}
        assert found == {
            name: {column: cell for column, cell in case.cells.items() if cell is not None}
            for name, case in self.cases.items()
            if not case.cancelled
        }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_no_order_of_events_loses_a_result(serve, run, seed):
    bench = Bench([serve(run / "alma.ckpt") for _ in range(2)], seed)
    for _ in range(300):
        bench.step()
    client, model = bench.clients[0], load(run / "alma.ckpt")
    for name, case in bench.cases.items():
        view = client.case(name)
        assert case.accepted <= {(entry["name"], value_of(entry["value"])) for entry in view["history"]}
        expected = model.decide(pd.DataFrame([case.cells], columns=list(VALUES), dtype=object)).iloc[0]
        assert all(view["decision"][key] == expected[key] for key in ("decision", "set", "next_modality", "cost"))
    Path("log.csv").write_text(client.ask("/log"))
    for path in ("log.sqlite", "log.csv"):
        assert monitored(config(), run / "alma.ckpt", path).items() <= client.ask("/monitor").items()
