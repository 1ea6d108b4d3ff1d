"""Finding the header of a table, and the wanted columns in it."""

import difflib
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from alma_lightning.files.cells import fold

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
        best = max(best, Header(len(set(match(names, wanted).values())), sum(map(bool, names)), -position))
        if best.wanted_names >= len(wanted):
            break
    return best


def wanted_as(name: str, wanted: Sequence[str]) -> str | None:
    """What a column of this name would be called once selected, if it is wanted."""
    return match([name], wanted).get(0) if name else None


def nearest_name(name: str, header: Sequence[str]) -> str | None:
    others = {_key(other): other for other in header if _key(other)}
    longer = [key for key in others if _key(name) in key and len(_key(name)) > 2]
    nearest = longer or difflib.get_close_matches(_key(name), others, n=1, cutoff=0.8)
    return others[nearest[0]] if nearest else None


@lru_cache(maxsize=200_000)
def _key(name: str) -> str:
    return re.sub(r"[\s_.\-()\[\]]", "", fold(name))


def matches_pattern(name: str, pattern: str) -> bool:
    return "*" in pattern and bool(name) and fnmatchcase(fold(name), fold(pattern))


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
