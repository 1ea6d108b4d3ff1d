"""Finding the header of a table, and the wanted columns in it."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from alma_lightning.errors import quote, require, some
from alma_lightning.files.cells import fold

HEADER_WITHIN = 50  # lines


class Header(NamedTuple):
    """Of two candidates, the greater is the likelier."""

    wanted_names: int
    names: int
    minus_position: int
    width: int = 0

    @property
    def position(self) -> int:
        return -self.minus_position


def find_header(rows: Iterable[Sequence[object]], wanted: Sequence[str]) -> Header:
    best = Header(0, 0, 0)
    for position, row in enumerate(rows):
        names = [str(cell).strip() for cell in row]
        best = max(best, Header(len(set(match(names, wanted).values())), sum(map(bool, names)), -position, len(names)))
        if best.wanted_names >= len(wanted):
            break
    return best


def sheets_named(path: Path, names: list[str], sheet: str | None) -> list[str]:
    """Of a workbook's sheets or a database's tables: the one that the user has named, or else all."""
    found = [name for name in names if sheet is None or fold(name) == fold(sheet)]
    require(found or sheet is None, f"{path} has no sheet {quote(sheet)}. It has {some(names, 10)}.")
    return found


def the_one_table(path: Path, wanted_names: dict[str, int], with_rows: Collection[str]) -> str:
    """By how many of the wanted columns each sheet has. One of notes, or a list by id, has at most one."""
    require(wanted_names, f"{path} is empty. It needs a header row and a row for each case.")
    enough = min(2, max(wanted_names.values()))
    tables = [name for name, count in wanted_names.items() if count >= enough]
    with_cases = [name for name in tables if name in with_rows]
    found = f"{path} has such a table on the sheets {some(with_cases, 10)}."
    remedy = "Name one under `sheet` (--sheet), or remove the others. For results, it is --results_sheet."
    require(len(with_cases) <= 1 or not enough, f"{found} {remedy}")
    return (with_cases or tables)[0]


def wanted_as(name: str, wanted: Sequence[str]) -> str | None:
    """What a column of this name would be called once selected, if it is wanted."""
    return match([name], wanted).get(0) if name else None


def nearest_name(name: str, header: Sequence[str]) -> str | None:
    others = {_key(other): other for other in header if _key(other)}
    longer = [key for key in others if _key(name) in key and len(_key(name)) > 2]
    nearest = longer or difflib.get_close_matches(_key(name), others, n=1, cutoff=0.8)
    return others[nearest[0]] if nearest else None


_folded = lru_cache(maxsize=200_000)(fold)


@lru_cache(maxsize=200_000)
def _key(name: str) -> str:
    return re.sub(r"[\s_.\-()\[\]]", "", fold(name))


def matches_pattern(name: str, pattern: str) -> bool:
    return "*" in pattern and bool(name) and fnmatchcase(_folded(name), _folded(pattern))


def match(header: Sequence[str], wanted: Sequence[str]) -> dict[int, str]:
    """Header position -> wanted name. Letter case and punctuation count only where an exact match exists."""
    exact, patterns = set(wanted), [name for name in wanted if "*" in name]
    loose = {_key(name): name for name in exact.difference(header, patterns)}
    found = {}
    for position, name in enumerate(header):
        if name not in exact and _key(name) in loose:
            found[position] = loose[_key(name)]
        elif name in exact or any(matches_pattern(name, pattern) for pattern in patterns):
            found[position] = name
    return found
