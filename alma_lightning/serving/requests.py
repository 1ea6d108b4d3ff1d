"""The bodies that the service takes and gives. pydantic checks them, and they make the OpenAPI page."""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    create_model,
    model_validator,
)
from pydantic_core import ErrorDetails

from alma_lightning.errors import InputError, quote, require, some, suggest
from alma_lightning.files.cells import as_text
from alma_lightning.files.headers import wanted_as
from alma_lightning.files.log import Cells, Columns

MOST_BYTES, MOST_CASES = 32 * 2**20, 1000
MOST_LETTERS_OF_AN_ID = 200
_EXACT_BELOW = 2**53  # a larger whole number would be rounded as a float


def _plain(cell: Any) -> str | float | None:
    """Text, or a number that a float holds exactly. NaN is an empty cell."""
    if cell is None or (type(cell) in (int, float) and abs(cell) < _EXACT_BELOW):
        return cell
    is_nan = isinstance(cell, float) and math.isnan(cell)
    return "" if is_nan else json.dumps(cell) if isinstance(cell, list) else str(cell)


def checked_id(given: Any) -> str:
    sound = 0 < len(name := as_text(given)) <= MOST_LETTERS_OF_AN_ID
    require(sound, f"An id must be text of 1 to {MOST_LETTERS_OF_AN_ID} letters, or a number.")
    return name


Text = Annotated[str, StringConstraints(strip_whitespace=True)]
Cell = Annotated[bool | int | float | Text | list[Any] | None, AfterValidator(_plain)]
_NUMBER_AS_TEXT = BeforeValidator(lambda given: as_text(given) if type(given) in (int, float) else given)
Id = Annotated[Text, _NUMBER_AS_TEXT, AfterValidator(checked_id)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Refusal(BaseModel):
    detail: str


class Save(Body):
    """What the page for the bench sends. `version` is that of the case which it showed."""

    id: Id
    version: int
    action: Literal["start", "save", "cancel", "restore"] = "save"
    cells: dict[Text, Cell] = {}
    is_new_class: bool = False


def cases_body(columns: Columns, example: Cells) -> Any:
    known = [columns.id, *columns.inputs]
    case = Annotated[dict[Text, Cell], AfterValidator(lambda cells: under_known_names(cells, known))]
    listed = Annotated[list[case], Field(max_length=MOST_CASES, examples=[[example]])]
    return create_model("Cases", __base__=Body, cases=(listed, ...))


def outcomes_body(columns: Columns, label: str) -> Any:
    class Outcome(Body):
        id: Id
        label: Cell
        is_new_class: bool = False

        @model_validator(mode="before")
        @classmethod
        def _by_either_name(cls, given: Any) -> Any:
            names = {columns.id: "id", columns.label: "label"}
            return {names.get(key, key): value for key, value in given.items()} if isinstance(given, dict) else given

    listed = Annotated[list[Outcome], Field(max_length=MOST_CASES, examples=[[{"id": "7", "label": label}]])]
    return create_model("Outcomes", __base__=Body, outcomes=(listed, ...))


def under_known_names(given: Cells, known: Sequence[str]) -> Cells:
    """The first of the `known` names is the id's."""
    cells: Cells = {}
    for key, cell in given.items():
        name = key if key in known else wanted_as(key, known) or (known[0] if key == "id" else None)
        if name is None:
            hint = suggest(key[:200], known) or " GET /model lists its columns."
            raise InputError(f"The model has no column {quote(key)}.{hint}")
        require(name not in cells, f"Two columns are named {quote(name)}. Remove one.")
        cells[name] = cell
    return cells


def by_id(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        require(name not in found, f"The request has the id {some([name])} more than once. Send each once.")
        found[name] = value
    return found


def sentence(errors: Sequence[ErrorDetails]) -> str:
    """Say what pydantic found first."""
    first = errors[0]
    if first["type"] == "json_invalid":
        return f"The body is no JSON from its letter {int(first['loc'][-1]) + 1:,} on. /docs has examples."
    place = first["loc"][1:]
    if len(tried := [error["loc"] for error in errors if error["loc"][:-1] == first["loc"][:-1]]) > 2 and all(
        error["type"].endswith(("_type", "_unicode")) for error in errors[: len(tried)]
    ):  # each type of a union has failed
        place, problem = place[:-1], "It must be a number, text in UTF-8 or a list, and no object."
    elif first["type"] == "too_long":
        problem = f"A request takes up to {MOST_CASES:,} of them."
    else:
        problem = str(first["ctx"]["error"]) if first["type"] == "value_error" else f"{first['msg']}; see /docs."
    where = ", ".join(f"number {part + 1}" if isinstance(part, int) else quote(part) for part in place)
    return f"In {where or 'the body'}: {problem}"
