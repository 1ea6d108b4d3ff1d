"""The log of a model in use, in SQLite: each case's history, every decision, and each case as it now stands."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd

from alma_lightning.errors import InputError, quote, require
from alma_lightning.files import log_format1
from alma_lightning.files.atomic import OWNER_ONLY
from alma_lightning.files.numbers import unambiguous
from alma_lightning.files.opening import read_only_sqlite
from alma_lightning.files.table import Table

FORMAT = 2
CASE = ""  # the name under which a history tells of the case itself: that it was STARTED or CANCELLED
STARTED, CANCELLED = "started", "cancelled"
_APPLICATION = 0x414C4D41  # "ALMA"
_CHUNK_ROWS = 5000
# A decision's `cells` are all that the case had, and its `post` is what came, unless that was a repeat or a form.
# A case's `is_open` is null while it is cancelled.
_TABLES = """
CREATE TABLE layout (json TEXT NOT NULL);
CREATE TABLE history (number INTEGER PRIMARY KEY, time TEXT, id TEXT, name TEXT, value TEXT, source TEXT);
CREATE TABLE decisions (
    number INTEGER PRIMARY KEY, time TEXT, id TEXT, model TEXT, cells TEXT, decision TEXT, post TEXT
);
CREATE TABLE cases (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, latest INTEGER, model TEXT, is_open INTEGER, cells TEXT,
    group_name TEXT, encoded BLOB, outcome TEXT NOT NULL DEFAULT ''
);
CREATE TABLE monitor (model TEXT PRIMARY KEY, json TEXT);
CREATE INDEX histories ON history (id);
CREATE INDEX posts ON decisions (id) WHERE post IS NOT NULL;
CREATE INDEX listed ON cases (is_open, latest);
CREATE INDEX lacking_outcome ON cases (latest) WHERE is_open = 0 AND outcome = ''
"""
_KEEP_CASE = """
INSERT INTO cases (id, latest, model, is_open, cells, group_name, encoded, outcome) VALUES (?, ?, ?, ?, ?, ?, ?, ?)
ON CONFLICT (id) DO UPDATE SET latest = excluded.latest, model = excluded.model, is_open = excluded.is_open,
    cells = excluded.cells, group_name = excluded.group_name, encoded = excluded.encoded, outcome = excluded.outcome
"""
# JSON escapes the quotes in a user's text, so that cannot match.
_IS_DUE = """(instr(decision, '"audit": "yes"') OR instr(decision, '"decision": "abstain"'))"""
_LISTS = {
    "due": f"""(SELECT id AS due, number AS latest FROM decisions INDEXED BY due WHERE {_IS_DUE})
        CROSS JOIN (SELECT id, latest AS last, is_open, outcome FROM cases)
        WHERE id = due AND last = latest AND is_open IS NOT NULL AND outcome = '' """,
    "open": "cases WHERE is_open = 1",
    "lacking": "cases INDEXED BY lacking_outcome WHERE is_open = 0 AND outcome = ''",
    "closed": "cases WHERE is_open = 0",
    "cancelled": "cases WHERE is_open IS NULL",
    "found": "cases WHERE number IN (SELECT number FROM cases WHERE instr(lower(id), lower(:search)))",
}
Cells = dict[str, Any]
ListName = Literal["open", "due", "lacking", "closed", "cancelled", "found"]


class Columns(NamedTuple):
    """Of the log as a table."""

    id: str
    label: str
    inputs: list[str]
    files: list[str]  # those inputs that name a file beside the log


class Entry(NamedTuple):
    """One change in a case's history."""

    number: int
    time: str
    name: str  # of an input, of the label, or CASE
    value: Any  # None if it was withdrawn
    source: str


@dataclass
class Case:
    id: str
    history: list[Entry] = field(default_factory=list)
    decision: dict[str, Any] = field(default_factory=dict)
    time: str = ""  # of that

    @property
    def latest(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in self.history}

    @property
    def values(self) -> Cells:
        """All that stands, by its name in the history."""
        return {name: entry.value for name, entry in self.latest.items() if entry.value is not None}

    @property
    def version(self) -> int:
        return self.history[-1].number if self.history else 0

    @property
    def began(self) -> str:
        """When it last started afresh. One that is restored to what it was has not."""
        began, standing, so_far = "", None, Case(self.id)
        for time, entries in groupby(self.history, lambda entry: entry.time):
            was_cancelled = so_far.values.get(CASE) == CANCELLED
            so_far.history.extend(entries)
            if so_far.values.get(CASE) != CANCELLED:
                began, standing = time if was_cancelled and so_far.values != standing else began, so_far.values
        return began


def is_log(path: Path) -> bool:
    with suppress(sqlite3.Error), closing(read_only_sqlite(path)) as database:
        return database.execute("PRAGMA application_id").fetchone() == (_APPLICATION,)
    return False


def files_of(log: Path) -> Path:
    """The folder of its photos. A photo is written before the log names it, and never changes."""
    return log.with_name(f"{log.name}.files")


class Log:
    """One connection, for one thread at a time."""

    def __init__(self, path: Path, columns: Columns | None = None) -> None:
        """With a model's `columns`, it is made or brought to this format. `cases` reads any format as it is."""
        self.path, self._time = path, ""
        try:
            if columns and not path.exists():
                path.touch(OWNER_ONLY)
            self._db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
            if columns and not self._one("SELECT count(*) FROM sqlite_master"):
                self._create(columns)
            require(
                self._one("PRAGMA application_id") == _APPLICATION, f"{path} is no log of ALMA's. Name another file."
            )
            require(self._one("PRAGMA user_version") <= FORMAT, f"{path} is of a newer release. Upgrade ALMA.")
            self._db.execute("PRAGMA synchronous = FULL")
            self.columns = self._stored_columns()
            if columns:
                self._adopt(columns)
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot open the log {path}: {error}. Check the file, its folder and free space."
            ) from error

    def close(self) -> None:
        self._db.close()

    def flush(self) -> None:
        """Move all into the log's own file, so that a plain copy of it is whole."""
        with suppress(sqlite3.Error):
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def copy_to(self, file: Path) -> None:
        """In one step, since a copy in several starts again at each write."""
        with closing(sqlite3.connect(file)) as copy:
            self._db.backup(copy)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Within it, no other service writes. What is read there still stands when it is written to."""
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            self._time = datetime.now(UTC).isoformat(timespec="milliseconds")
            yield

    def case(self, name: str) -> Case:
        """One that the log lacks has no history."""
        query = "SELECT number, time, name, value, source FROM history WHERE id = ? ORDER BY number"
        history = [Entry._make([*row[:3], json.loads(row[3]), row[4]]) for row in self._db.execute(query, (name,))]
        query = "SELECT decision, time FROM decisions WHERE number = (SELECT latest FROM cases WHERE id = ?)"
        decision, time = self._db.execute(query, (name,)).fetchone() or ("{}", "")
        return Case(name, history, json.loads(decision), time)

    def posts(self, name: str) -> list[Cells]:
        query = "SELECT post FROM decisions WHERE id = ? AND post IS NOT NULL ORDER BY number"
        return [json.loads(post) for (post,) in self._db.execute(query, (name,))]

    def add_history(self, name: str, changes: Cells, source: str) -> None:
        rows = [(self._time, name, column, json.dumps(value), source) for column, value in changes.items()]
        self._db.executemany("INSERT INTO history VALUES (NULL, ?, ?, ?, ?, ?)", rows)

    def add_decision(self, decision: dict[str, Any], values: Cells, post: Cells | None) -> int:
        """Returns its number."""
        row = decision["id"], decision["model"], self._inputs_as_json(values), json.dumps(decision)
        query = "INSERT INTO decisions VALUES (NULL, ?, ?, ?, ?, ?, ?)"
        return self._db.execute(query, (self._time, *row, None if post is None else json.dumps(post))).lastrowid or 0

    def keep_case(self, number: int, decision: dict[str, Any], values: Cells, group: str, encoded: bytes) -> None:
        """As it stands after the decision of this `number`. `encoded` is what the monitor needs of it."""
        is_open = None if values[CASE] == CANCELLED else decision["decision"] == "acquire"
        state = is_open, self._inputs_as_json(values), group, encoded, values.get(self.columns.label, "")
        self._db.execute(_KEEP_CASE, (decision["id"], number, decision["model"], *state))

    def keep_outcome(self, name: str, label: str | None, source: str) -> None:
        self.add_history(name, {self.columns.label: label}, source)
        self._db.execute("UPDATE cases SET outcome = ? WHERE id = ?", (label or "", name))

    def listed(self, which: ListName, search: str, before: int, most: int) -> list[dict[str, Any]]:
        """The last decisions of some cases, the newest first. `before` is the `number` of one that was listed."""
        query = f"""SELECT number, decision, time, outcome, is_open IS NULL FROM (SELECT latest, outcome, is_open
            FROM {_LISTS[which]} AND latest < :before ORDER BY latest DESC LIMIT :most)
            JOIN decisions ON number = latest ORDER BY number DESC"""
        rows = self._db.execute(query, {"search": search, "before": before, "most": most})
        return [
            json.loads(decision) | {"number": number, "time": time, "outcome": outcome, "is_cancelled": bool(cancelled)}
            for number, decision, time, outcome, cancelled in rows
        ]

    @property
    def size(self) -> int:
        """Its cases. None is ever removed, so they need not be counted."""
        return self._one("SELECT max(number) FROM cases") or 0

    @property
    def changes(self) -> int:
        return sum(self._one(f"SELECT max(number) FROM {table}") or 0 for table in ("decisions", "history"))

    def encoded_cases(self, model: str) -> Iterator[list[tuple[str, str, bytes]]]:
        """The group, the outcome and the encoding of each case that this model decided last, in chunks."""
        query = "SELECT group_name, outcome, encoded FROM cases NOT INDEXED WHERE model = ? AND is_open IS NOT NULL"
        return self._chunks(f"{query} ORDER BY number", model)

    def last_check(self, model: str) -> dict[str, Any] | None:
        return json.loads(self._one("SELECT json FROM monitor WHERE model = ?", model) or "null")

    def keep_check(self, model: str, check: dict[str, Any]) -> None:
        """Unless another service has kept a later one."""
        with self.transaction():
            if (self.last_check(model) or check)["changes"] <= check["changes"]:
                self._db.execute("REPLACE INTO monitor VALUES (?, ?)", (model, json.dumps(check)))

    def cases(self) -> Iterator[pd.DataFrame]:
        """A row for each case, with its cells and its outcome as the label. There is at least one chunk."""
        query = "SELECT number, id, outcome, cells FROM cases NOT INDEXED WHERE is_open IS NOT NULL ORDER BY number"
        for chunk in self._chunks(query):
            table = self._inputs([row[3] for row in chunk], [row[0] for row in chunk])
            table.insert(0, self.columns.id, pd.array([row[1] for row in chunk], "str"))
            yield table.assign(**{self.columns.label: pd.array([row[2] for row in chunk], "str")})

    def decisions(self) -> Iterator[pd.DataFrame]:
        """Every decision, with its inputs as JSON."""
        names = ["time", "id", "model", "decision", "label", "set", "next_modality", "cost", "promised", "note"]
        for chunk in self._chunks("SELECT time, cells, decision FROM decisions ORDER BY number"):
            rows = [json.loads(decision) | {"time": time, "inputs": cells} for time, cells, decision in chunk]
            yield pd.DataFrame(rows, columns=[*names, "inputs"])

    def decisions_of_cases(self, names: list[str]) -> pd.DataFrame:
        """These columns of every decision on a case that is not cancelled, and none on an earlier case of its id."""
        query = "SELECT id FROM history WHERE name = ? AND value = ?"
        cancelled = self._db.execute(query, (CASE, json.dumps(CANCELLED))).fetchall() if self._has_histories else []
        began = {name: self.case(name).began for (name,) in cancelled}
        query = "SELECT id, time, decision FROM decisions WHERE id IN (SELECT id FROM cases WHERE is_open IS NOT NULL)"
        parts = []
        for chunk in self._chunks(f"{query} ORDER BY number"):
            standing = [json.loads(decision) for name, time, decision in chunk if time >= began.get(name, "")]
            parts.append(pd.DataFrame(standing, columns=names))
        return pd.concat(parts, ignore_index=True)

    def withdrawn_outcomes(self) -> list[str]:
        """The cases that once had an outcome, and have none now."""
        query = "SELECT id FROM cases WHERE outcome = '' AND id IN (SELECT id FROM history WHERE name = ?)"
        return [name for (name,) in self._db.execute(query, (self.columns.label,))] if self._has_histories else []

    @property
    def _has_histories(self) -> bool:
        return self._one("PRAGMA user_version") > 1

    def _inputs_as_json(self, values: Cells) -> str:
        return json.dumps({name: cell for name, cell in values.items() if name not in (CASE, self.columns.label)})

    def _inputs(self, cells: list[str], numbers: list[int]) -> pd.DataFrame:
        rows = map(json.JSONDecoder(parse_float=unambiguous).decode, cells)
        table = pd.DataFrame(rows, numbers, self.columns.inputs, object).fillna("").astype("str")
        for name in self.columns.files:
            stored = table[name].str.replace(log_format1.FOLDER, r"\1", regex=True)
            table[name] = stored.mask(stored.str.contains("/"), f"{files_of(self.path).absolute()}/" + stored)
        return table

    def _chunks(self, query: str, *parameters: str) -> Iterator[list[Any]]:
        with closing(self._db.execute(query, parameters)) as cursor:
            yield cursor.fetchmany(_CHUNK_ROWS)
            while chunk := cursor.fetchmany(_CHUNK_ROWS):
                yield chunk

    def _create(self, columns: Columns) -> None:
        self._db.execute("PRAGMA journal_mode = WAL")  # so that reading it all never holds up a decision
        with self.transaction():
            if not self._one("SELECT count(*) FROM sqlite_master"):  # another service may have been quicker
                for statement in _TABLES.split(";"):
                    self._db.execute(statement)
                self._db.execute("INSERT INTO layout VALUES (?)", (json.dumps(columns._asdict()),))
                self._db.execute(f"PRAGMA application_id = {_APPLICATION}")
                self._db.execute(f"PRAGMA user_version = {FORMAT}")

    def _adopt(self, columns: Columns) -> None:
        """A later model may have more inputs, but must be about the same label."""
        found = f"{self.path} holds outcomes of {quote(self.columns.label)}, and this model is about another label."
        require(columns.label == self.columns.label, f"{found} Name another --log.")
        with self.transaction():
            if self._one("PRAGMA user_version") == 1:
                log_format1.upgrade(self._db, columns.label)
            self._db.execute(f"CREATE INDEX IF NOT EXISTS due ON decisions (number) WHERE {_IS_DUE}")
            stored = self._stored_columns()
            inputs, files = (list(dict.fromkeys(old + new)) for old, new in zip(stored[2:], columns[2:], strict=True))
            self.columns = columns._replace(inputs=[name for name in inputs if name != columns.id], files=files)
            self._db.execute("UPDATE layout SET json = ?", (json.dumps(self.columns._asdict()),))

    def _stored_columns(self) -> Columns:
        return Columns(**json.loads(self._one("SELECT json FROM layout")))

    def _one(self, query: str, *parameters: str) -> Any:
        return next(iter(self._db.execute(query, parameters).fetchone() or [None]))


def read_log(path: Path, also: Sequence[str]) -> Table:
    """Its cases. Those of the columns `also` that it lacks are empty."""
    with closing(Log(path)) as log:
        cells = pd.concat(log.cases())
    return Table.in_file(path, cells.assign(**{name: "" for name in also if name not in cells}), independent=True)
