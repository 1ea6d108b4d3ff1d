"""The log of a model in use, in SQLite: every decision and outcome, and the latest state of each case."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from alma_lightning.errors import InputError, quote, require
from alma_lightning.files.numbers import unambiguous
from alma_lightning.files.opening import read_only_sqlite
from alma_lightning.files.table import Table

FORMAT = 1
_APPLICATION = 0x414C4D41  # "ALMA"
_CHUNK_ROWS = 5000
_TABLES = """
CREATE TABLE layout (json TEXT NOT NULL);
CREATE TABLE decisions (number INTEGER PRIMARY KEY, time TEXT, id TEXT, model TEXT, cells TEXT, decision TEXT);
CREATE TABLE outcomes (number INTEGER PRIMARY KEY, time TEXT, id TEXT, label TEXT);
CREATE TABLE cases (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, latest INTEGER, model TEXT, is_open INTEGER, cells TEXT,
    group_name TEXT, encoded BLOB, outcome TEXT NOT NULL DEFAULT ''
);
CREATE INDEX waiting ON cases (is_open, latest) WHERE is_open OR outcome = '';
CREATE TABLE monitor (model TEXT PRIMARY KEY, json TEXT)
"""
_KEEP_CASE = """
INSERT INTO cases (id, latest, model, is_open, cells, group_name, encoded) VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE SET latest = excluded.latest, model = excluded.model, is_open = excluded.is_open,
    cells = excluded.cells, group_name = excluded.group_name, encoded = excluded.encoded
"""
Cells = dict[str, Any]


class Columns(NamedTuple):
    """Of the log as a table."""

    id: str
    label: str
    inputs: list[str]
    files: list[str]  # those inputs that name a file beside the log


class Entry(NamedTuple):
    id: str
    cells: Cells  # as they came
    readable: Cells
    decision: dict[str, Any]
    group: str
    encoded: bytes  # what the monitor needs of it


class Case(NamedTuple):
    cells: Cells
    decision: dict[str, Any]
    time: str
    outcome: str


def is_log(path: Path) -> bool:
    with suppress(sqlite3.Error), closing(read_only_sqlite(path)) as database:
        return database.execute("PRAGMA application_id").fetchone() == (_APPLICATION,)
    return False


class Log:
    """One connection, for one thread at a time."""

    def __init__(self, path: Path, columns: Columns | None = None) -> None:
        """With a model's `columns`, it is made if it does not exist."""
        self.path = path
        try:
            if columns and not path.exists():
                path.touch(0o600)
            self._db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            if columns and not self._one("SELECT count(*) FROM sqlite_master"):
                self._create(columns)
            require(
                self._one("PRAGMA application_id") == _APPLICATION, f"{path} is no log of ALMA's. Name another file."
            )
            require(self._one("PRAGMA user_version") <= FORMAT, f"{path} is of a newer release. Upgrade ALMA.")
            self._db.execute("PRAGMA synchronous = FULL")
            self.columns = Columns(**json.loads(self._one("SELECT json FROM layout")))
            if columns:
                self._adopt(columns)
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot open the log {path}: {error}. Check the file, its folder and free space."
            ) from error

    def close(self) -> None:
        self._db.close()

    def add_decisions(self, entries: Sequence[Entry], may_forget: bool = False) -> None:
        """Unless it `may_forget` cells, a late repeat of an earlier request does not set its case back."""
        with self._transaction() as time:
            for entry in entries:
                model, is_open = entry.decision["model"], entry.decision["decision"] == "acquire"
                row = time, entry.id, model, json.dumps(entry.cells), json.dumps(entry.decision)
                number = self._db.execute("INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
                known = json.loads(self._one("SELECT cells FROM cases WHERE id = ?", entry.id) or "{}")
                if may_forget or not entry.readable.items() < known.items():
                    state = model, is_open, json.dumps(entry.readable), entry.group, entry.encoded
                    self._db.execute(_KEEP_CASE, (entry.id, number, *state))

    def add_outcomes(self, outcomes: dict[str, str]) -> None:
        with self._transaction() as time:
            for name, label in outcomes.items():
                self._db.execute("INSERT INTO outcomes VALUES (NULL, ?, ?, ?)", (time, name, label))
                self._db.execute("UPDATE cases SET outcome = ? WHERE id = ?", (label, name))

    def case(self, name: str) -> Case | None:
        query = (
            "SELECT c.cells, decision, time, outcome FROM cases c JOIN decisions d ON d.number = latest WHERE c.id = ?"
        )
        row = self._db.execute(query, (name,)).fetchone()
        return row and Case(json.loads(row[0]), json.loads(row[1]), *row[2:])

    def waiting(self, is_open: bool, most: int) -> list[dict[str, Any]]:
        """The latest decisions of the open cases, or of the finished ones that lack an outcome; the newest first."""
        query = """SELECT decision, time FROM cases INDEXED BY waiting JOIN decisions d ON d.number = latest
                   WHERE is_open = ? AND (is_open OR outcome = '') ORDER BY latest DESC LIMIT ?"""
        return [json.loads(decision) | {"time": time} for decision, time in self._db.execute(query, (is_open, most))]

    @property
    def size(self) -> int:
        """Its cases. None is ever removed, so they need not be counted."""
        return self._one("SELECT max(number) FROM cases") or 0

    @property
    def changes(self) -> int:
        return sum(self._one(f"SELECT max(number) FROM {table}") or 0 for table in ("decisions", "outcomes"))

    def encoded_cases(self, model: str) -> Iterator[list[tuple[str, str, bytes]]]:
        """The group, the outcome and the encoding of each case that this model decided last, in chunks."""
        return self._chunks("SELECT group_name, outcome, encoded FROM cases WHERE model = ? ORDER BY number", model)

    def last_check(self, model: str) -> dict[str, Any] | None:
        return json.loads(self._one("SELECT json FROM monitor WHERE model = ?", model) or "null")

    def keep_check(self, model: str, check: dict[str, Any]) -> None:
        self._db.execute("REPLACE INTO monitor VALUES (?, ?)", (model, json.dumps(check)))

    def cases(self) -> Iterator[pd.DataFrame]:
        """A row for each case, with its latest cells and its outcome as the label. There is at least one chunk."""
        for chunk in self._chunks("SELECT number, id, outcome, cells FROM cases ORDER BY number"):
            table = self._inputs([row[3] for row in chunk], [row[0] for row in chunk])
            table.insert(0, self.columns.id, pd.array([row[1] for row in chunk], "str"))
            yield table.assign(**{self.columns.label: pd.array([row[2] for row in chunk], "str")})

    def decisions(self) -> Iterator[pd.DataFrame]:
        """Every decision, with its inputs as JSON."""
        names = [
            "time",
            "id",
            "model",
            "decision",
            "label",
            "set",
            "next_modality",
            "cost",
            "promised",
            "note",
            "inputs",
        ]
        for chunk in self._chunks("SELECT time, cells, decision FROM decisions ORDER BY number"):
            rows = [json.loads(decision) | {"time": time, "inputs": cells} for time, cells, decision in chunk]
            yield pd.DataFrame(rows, columns=names)

    def _inputs(self, cells: list[str], numbers: list[int]) -> pd.DataFrame:
        rows = map(json.JSONDecoder(parse_float=unambiguous).decode, cells)
        table = pd.DataFrame(rows, numbers, self.columns.inputs, object).fillna("").astype("str")
        for name in self.columns.files:
            table[name] = table[name].mask(
                table[name].str.contains("/"), f"{self.path.parent.absolute()}/" + table[name]
            )
        return table

    def _chunks(self, query: str, *parameters: str) -> Iterator[list[Any]]:
        with closing(self._db.execute(query, parameters)) as cursor:
            yield cursor.fetchmany(_CHUNK_ROWS)
            while chunk := cursor.fetchmany(_CHUNK_ROWS):
                yield chunk

    def _create(self, columns: Columns) -> None:
        self._db.execute("PRAGMA journal_mode = WAL")  # so that reading it all never holds up a decision
        with self._transaction():
            for statement in _TABLES.split(";"):
                self._db.execute(statement)
            self._db.execute("INSERT INTO layout VALUES (?)", (json.dumps(columns._asdict()),))
            self._db.execute(f"PRAGMA application_id = {_APPLICATION}")
            self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def _adopt(self, columns: Columns) -> None:
        """A later model may have more inputs, but must be about the same label."""
        found = f"{self.path} holds outcomes of {quote(self.columns.label)}, and this model is about another label."
        require(columns.label == self.columns.label, f"{found} Name another --log.")
        inputs, files = (list(dict.fromkeys(old + new)) for old, new in zip(self.columns[2:], columns[2:], strict=True))
        self.columns = columns._replace(inputs=[name for name in inputs if name != columns.id], files=files)
        self._db.execute("UPDATE layout SET json = ?", (json.dumps(self.columns._asdict()),))

    @contextmanager
    def _transaction(self) -> Iterator[str]:
        """Yields the time."""
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield datetime.now(UTC).isoformat(timespec="milliseconds")

    def _one(self, query: str, *parameters: str) -> Any:
        return next(iter(self._db.execute(query, parameters).fetchone() or [None]))


def read_log(path: Path, also: Sequence[str]) -> Table:
    """Its cases. Those of the columns `also` that it lacks are empty."""
    with closing(Log(path)) as log:
        cells = pd.concat(log.cases())
    return Table.in_file(path, cells.assign(**{name: "" for name in also if name not in cells}), independent=True)
