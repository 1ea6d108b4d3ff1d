"""Finding the header of a table, and the wanted columns in it."""

import difflib
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import pandas as pd

from alma_lightning.errors import InputError, quote, some, suggest
from alma_lightning.files.cells import fold
from alma_lightning.files.problems import source_of

HEADER_WITHIN = 50  # lines


class Header(NamedTuple):
    """Of two candidates, the greater is the likelier."""

    wanted_names: int
    names: int
    minus_position: int

    @property
    def position(self) -> int:
        return -self.minus_position


def find_header(rows: Iterable[Sequence[object]], wanted: Sequence[str]) -> Header:
    best = Header(0, 0, 0)
    for position, row in enumerate(rows):
        names = [str(cell).strip() for cell in row]
        best = max(best, Header(len(set(_match(names, wanted).values())), sum(map(bool, names)), -position))
        if best.wanted_names >= len(wanted):
            break
    return best


def select_columns(table: pd.DataFrame, wanted: Sequence[str]) -> pd.DataFrame:
    """Keep the wanted columns, under the wanted spelling. The whole header stays in `attrs`, for messages."""
    header = [str(name).strip() for name in table.columns]
    found = _match(header, wanted)
    names = list(found.values())
    if len(set(names)) < len(names):
        name = quote(next(name for name in names if names.count(name) > 1))
        raise InputError(f"{source_of(table)} has two columns named {name}. Rename or remove one.")
    selected = table.take(list(found), axis=1)
    if selected.columns.tolist() != names:
        selected.columns = names
    # One string, because pandas copies attrs deeply at every step.
    selected.attrs = {"others": "\n".join(n for i, n in enumerate(header) if i not in found)} | table.attrs
    return selected


def expand(table: pd.DataFrame, pattern: str, role: str) -> list[str]:
    """The columns of a selected table that a name or pattern stands for; at least one."""
    if pattern in table:
        return [pattern]
    names = [name for name in table.columns if _matches_pattern(name, pattern)]
    if not names:
        others = unselected(table)
        hint = suggest(pattern, others or table.columns) or f" It has {some([*table.columns, *others], 8)}."
        raise InputError(f"{source_of(table)} has no column {quote(pattern)} ({role}).{hint}")
    return names


def wanted_as(name: str, wanted: Sequence[str]) -> str | None:
    """What a column of this name would be called once selected, if it is wanted."""
    return _match([name], wanted).get(0) if name else None


def probably_renamed(table: pd.DataFrame, name: str) -> str | None:
    """The unselected column that seems to stand for this one, which a selected table lacks."""
    others = {_key(other): other for other in unselected(table) if _key(other)}
    longer = [key for key in others if _key(name) in key and len(_key(name)) > 2]
    nearest = longer or difflib.get_close_matches(_key(name), others, n=1, cutoff=0.8)
    return others[nearest[0]] if nearest else None


def unselected(table: pd.DataFrame) -> list[str]:
    return [name for name in table.attrs.get("others", "").split("\n") if name]


@lru_cache(maxsize=10_000)
def _key(name: str) -> str:
    return re.sub(r"[\s_.\-()\[\]]", "", fold(name))


def _matches_pattern(name: str, pattern: str) -> bool:
    return "*" in pattern and bool(name) and fnmatchcase(fold(name), fold(pattern))


def _match(header: Sequence[str], wanted: Sequence[str]) -> dict[int, str]:
    """Header position -> wanted name. Letter case and punctuation count only where an exact match exists."""
    exact, patterns = set(wanted), [name for name in wanted if "*" in name]
    loose = {_key(name): name for name in exact.difference(header, patterns)}
    found = {}
    for position, name in enumerate(header):
        if name not in exact and _key(name) in loose:
            found[position] = loose[_key(name)]
        elif name in exact or any(_matches_pattern(name, pattern) for pattern in patterns):
            found[position] = name
    return found
