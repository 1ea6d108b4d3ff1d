"""What a post or a form changes in a case. What is left out stays, and None withdraws."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from alma_lightning.files.cells import PENDING, as_text
from alma_lightning.files.log import CANCELLED, CASE, STARTED, Case, Cells
from alma_lightning.files.orders import ORDERED
from alma_lightning.serving.receiving import BLANK


class Source(StrEnum):
    POST = "post"
    PAGE = "page"
    CANCELLING = "cancelling"


class Change(NamedTuple):
    case: Case  # before it
    cells: Cells  # only those that differ
    source: Source
    post: Cells | None = None  # what came, if that is new
    repeated: Sequence[str] = ()  # columns that differ, and yet stay

    @property
    def values(self) -> Cells:
        """The case's, after it."""
        return {name: value for name, value in (self.case.values | self.cells).items() if value is not None}


def posted(case: Case, cells: Cells, earlier: list[Cells], force: bool) -> Change:
    """A program may send a post twice, or all that it has each time. So a repeat of an `earlier` post changes nothing,
    and a value that it only states again does not undo what the bench has since corrected.
    """
    values, latest = case.values, case.latest
    is_repeat = any(post.keys() == cells.keys() and not differing(post, cells) for post in earlier)
    said = {name: cell for post in earlier for name, cell in post.items()}
    news = {name: cell for name, cell in differing(values, cells).items() if _says_more(name, cell, values)}

    def is_restated(name: str) -> bool:
        is_typed = name in latest and latest[name].source == Source.PAGE
        return is_typed and name in said and not differing(said, {name: cells[name]})

    repeated = [] if force else [name for name in news if is_repeat or is_restated(name)]
    changes = {name: cell for name, cell in news.items() if name not in repeated}
    post = cells if force or not is_repeat else None
    return Change(case, _started(case, changes), Source.POST, post, repeated)


def typed(case: Case, cells: Cells) -> Change:
    """A field that was emptied takes its result back."""
    changes = differing(case.values, {name: None if cell == BLANK else cell for name, cell in cells.items()})
    return Change(case, _started(case, changes), Source.PAGE)


def cancelled(case: Case) -> Change:
    """It keeps nothing, so that the case whose id it really is begins afresh."""
    return Change(case, differing(case.values, dict.fromkeys(case.values) | {CASE: CANCELLED}), Source.CANCELLING)


def restored(case: Case) -> Change:
    """As it was before it was cancelled."""
    history = list(case.history)
    while history[-1].source == Source.CANCELLING:
        history.pop()
    return Change(case, differing(case.values, Case(case.id, history).values), Source.PAGE)


def differing(values: Cells, cells: Cells) -> Cells:
    def shown(cell: Any) -> str | None:
        return None if cell is None else as_text(cell)

    return {name: cell for name, cell in cells.items() if shown(cell) != shown(values.get(name))}


def _says_more(name: str, cell: Any, values: Cells) -> bool:
    """Neither a blank nor `pending` takes the place of a result. A blank order says that nothing was ordered."""
    return name not in values and (cell != BLANK or name == ORDERED) if cell in (BLANK, PENDING) else True


def _started(case: Case, changes: Cells) -> Cells:
    begins = not case.history or (changes and case.values[CASE] == CANCELLED)
    return {CASE: STARTED} | changes if begins else changes
