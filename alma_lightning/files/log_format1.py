"""Log format 1, which release 1.2.0 wrote, brought to format 2. It kept each request, and no history."""

import json
import re
import sqlite3
from collections.abc import Iterator
from itertools import groupby
from typing import Any

FOLDER = r'[^"/]*\.files/([0-9a-f]{2}/[0-9a-f]{32}\.)'  # it named a photo's folder too, and so the log's name
_CHANGES = """
CREATE TABLE history (number INTEGER PRIMARY KEY, time TEXT, id TEXT, name TEXT, value TEXT, source TEXT);
ALTER TABLE decisions ADD COLUMN post TEXT;
UPDATE decisions SET post = as_parsed(cells);
DROP INDEX waiting;
CREATE INDEX histories ON history (id);
CREATE INDEX posts ON decisions (id) WHERE post IS NOT NULL;
CREATE INDEX listed ON cases (is_open, latest);
CREATE INDEX lacking_outcome ON cases (latest) WHERE is_open = 0 AND outcome = '';
PRAGMA user_version = 2
"""
_REQUESTS = """
SELECT d.id, time, d.number = latest, CASE WHEN d.number = latest THEN c.cells ELSE d.cells END
FROM decisions d JOIN cases c ON c.id = d.id WHERE d.number <= latest ORDER BY d.id, d.number
"""
_ADD = "INSERT INTO history VALUES (NULL, ?, ?, ?, ?, '')"


def upgrade(database: sqlite3.Connection, label: str) -> None:
    """Within a transaction. Whether a post or the page made a change is not known."""
    database.create_function("as_parsed", 1, _as_parsed)
    for statement in _CHANGES.split(";"):
        database.execute(statement)
    database.executemany(_ADD, _results(database))
    outcomes = database.execute("SELECT time, id, label FROM outcomes ORDER BY number").fetchall()
    database.executemany(_ADD, [(time, case, label, json.dumps(value or None)) for time, case, value in outcomes])
    database.execute("DROP TABLE outcomes")


def _as_parsed(cells: str) -> str:
    """So that a repeat of the post is known as one. Format 1 kept a number as text if it came so."""
    return re.sub(r'(?<=": )"(-?(0|[1-9]\d*)\.\d+)"', r"\1", _without_folders(cells))


def _without_folders(cells: str) -> str:
    return re.sub(FOLDER, r"\1", cells) if ".files/" in cells else cells


def _results(database: sqlite3.Connection) -> Iterator[tuple[str, str, str, str]]:
    """What each request changed, up to the one for which its case stands."""
    for case, requests in groupby(database.execute(_REQUESTS), lambda row: row[0]):
        before: dict[str, Any] = {}
        for _, time, is_latest, cells in requests:
            after = {"": "started"} | json.loads(_without_folders(cells))
            if is_latest or not after.items() < before.items():  # a late repeat did not set its case back
                changed = [name for name in before | after if before.get(name) != after.get(name)]
                yield from ((time, case, name, json.dumps(after.get(name))) for name in changed)
                before = after
