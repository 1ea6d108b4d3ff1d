"""A request's JSON as cases or outcomes. What is wrong with it gets one sentence."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from alma_lightning.errors import InputError, quote, require, some, suggest
from alma_lightning.files.headers import wanted_as
from alma_lightning.files.log import Cells, Columns

MOST_BYTES, MOST_CASES = 32 * 2**20, 1000
_MOST_LETTERS_OF_AN_ID = 200
_EXACT_BELOW = 2**53  # a larger whole number would be rounded as a float


def parse(body: bytes) -> Any:
    try:
        parsed = json.loads(body)
        json.dumps(parsed, ensure_ascii=False).encode()  # half of a surrogate pair is no text
    except json.JSONDecodeError as error:
        raise InputError(f"The body is no JSON: line {error.lineno}, column {error.colno} cannot be read.") from error
    except (ValueError, RecursionError) as error:
        raise InputError("The body must be JSON in UTF-8, of a usual depth and with usual numbers.") from error
    return parsed


def cases_in(body: bytes, columns: Columns) -> list[tuple[str, Cells]]:
    """Each case's id and its filled cells. One without an id gets one from the request, which a repeat shares."""
    cases, stamp = [], hashlib.blake2b(body, digest_size=8).hexdigest()
    for number, given in enumerate(_listed(parse(body), "cases", '{"column": "cell"}'), 1):
        cells = cells_of(given, [columns.id, *columns.inputs], f"Case {number}")
        cases.append((checked_id(cells.pop(columns.id, None) or f"{stamp}-{number}"), filled(cells)))
    _require_distinct(name for name, _ in cases)
    return cases


def outcomes_in(body: bytes, columns: Columns) -> dict[str, str]:
    """The model's own names for the id and the label serve too."""
    outcomes = []
    for number, given in enumerate(_listed(parse(body), "outcomes", '{"id": "7", "label": "sick"}'), 1):
        named = {{columns.id: "id", columns.label: "label"}.get(key, key): own for key, own in given.items()}
        require(set(named) == {"id", "label"}, f'Outcome {number} needs an "id" and a "label", and nothing else.')
        outcomes.append((checked_id(named["id"]), as_text(named["label"])))
    _require_distinct(name for name, _ in outcomes)
    return dict(outcomes)


def cells_of(given: dict[str, Any], known: list[str], owner: str) -> Cells:
    """Under the names that the model knows, with None for an empty cell. The first of those is the id's."""
    cells: Cells = {}
    for key, cell in given.items():
        name = key if key in known else wanted_as(key, known) or (known[0] if key == "id" else None)
        if name is None:
            hint = suggest(key[:200], known) or " GET /model lists its columns."
            raise InputError(f"{owner} has the column {quote(key)}, which the model lacks.{hint}")
        require(name not in cells, f"{owner} has two columns named {quote(name)}. Remove one.")
        require(not isinstance(cell, dict), f"{owner} has an object in {quote(name)}. Send a number, text or a list.")
        stays_a_number = name != known[0] and _is_plain_number(cell)
        cells[name] = cell if stays_a_number else (as_text(cell) or None)
    return cells


def filled(cells: Cells) -> Cells:
    return {name: cell for name, cell in cells.items() if cell is not None}


def checked_id(given: Any) -> str:
    name = as_text(given)
    sound = 0 < len(name) <= _MOST_LETTERS_OF_AN_ID and not isinstance(given, list | dict)
    require(sound, f"An id must be text of 1 to {_MOST_LETTERS_OF_AN_ID} letters, or a number.")
    return name


def as_text(cell: Any) -> str:
    """As a table would show it."""
    if cell is None or cell != cell:
        return ""
    if isinstance(cell, list):
        return json.dumps(cell)
    return f"{cell:.0f}" if isinstance(cell, float) and cell.is_integer() else str(cell).strip()


def _is_plain_number(cell: Any) -> bool:
    return type(cell) in (int, float) and abs(cell) < _EXACT_BELOW and math.isfinite(cell)


def _listed(parsed: Any, key: str, example: str) -> list[dict[str, Any]]:
    listed = parsed.get(key) if isinstance(parsed, dict) and len(parsed) == 1 else None
    if not (isinstance(listed, list) and all(isinstance(each, dict) for each in listed)):
        raise InputError(f'The body must look like {{"{key}": [{example}]}}.')
    require(len(listed) <= MOST_CASES, f"A request takes up to {MOST_CASES:,} {key}, not {len(listed):,}.")
    return listed


def _require_distinct(ids: Iterable[str]) -> None:
    repeated = [name for name, count in Counter(ids).items() if count > 1]
    require(not repeated, f"The request has the id {some(repeated)} more than once. Send each once.")
