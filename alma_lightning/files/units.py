"""Units and body fluids, which tell whether two results measure the same thing."""

import re
from collections.abc import Mapping
from functools import lru_cache

from alma_lightning.errors import quote, require, some
from alma_lightning.files.cells import fold

_POWERS = {"k": 3, "": 0, "d": -1, "c": -2, "m": -3, "u": -6, "n": -9, "p": -12, "f": -15}
_PREFIX = f"[{''.join(_POWERS)}]?"
_AMOUNT_PER_VOLUME = re.compile(rf"({_PREFIX})(g|mol|u|eq|kat)/({_PREFIX})l")
_COUNT_PER_VOLUME = re.compile(rf"(?:x?10[\^*e]?(\d+)|(k))?(?:cells)?/({_PREFIX})l")
_SAME = {r"[\s\[\]]|\{.*?\}": "", "\u03bc|mc(?=[gl])|mm\\^?3(?=$)": "u", "/u$": "/ul", "iu": "u"}
_FLUIDS = {
    "urine": "urin",
    "spinal fluid": "csf|spinal|liquor",
    "stool": "stool|fa?ec[ae]",
    "saliva": "saliva",
    "pleural fluid": "pleural",
    "ascites": "ascit|peritoneal",
    "joint fluid": "synovial|joint",
    "blood": r"blood|serum|plasma|\bser\b|\bplas\b|\bbld\b|^chemistry$|^ha?ematology$",
}


@lru_cache(maxsize=1000)
def unit_key(unit: str) -> str:
    """It is the same for units that are equal, such as uIU/mL and mU/L, or K/uL and 10^9/L."""
    key = fold(unit)
    for spelling, usual in _SAME.items():
        key = re.sub(spelling, usual, key)
    if found := _AMOUNT_PER_VOLUME.fullmatch(key):
        return f"10^{_POWERS[found[1]] - _POWERS[found[3]]} {found[2]}/l"
    if found := _COUNT_PER_VOLUME.fullmatch(key):
        return f"10^{int(found[1] or _POWERS[found[2] or '']) - _POWERS[found[3]]}/l"
    return key


def fluid_in(specimen: str) -> str:
    """Empty if the words name none that is known. Serum and plasma are blood."""
    return next((fluid for fluid, words in _FLUIDS.items() if re.search(words, fold(specimen))), "")


def require_same_units(found: Mapping[str, list[str]] | None, fitted: Mapping[str, list[str]] | None = None) -> None:
    """Each test has one unit at most, and that is the one with which the model was `fitted`."""
    for test, units in (found or {}).items():
        remedy = "Convert them to one, or give each unit's results a name of their own."
        require(len(units) < 2, f"The results of {quote(test)} have the units {some(units)}. {remedy}")
        before = (fitted or {}).get(test, [])
        changed = f"The results of {quote(test)} are in {some(units)}, and were in {some(before)} at the fit."
        require(len({*map(unit_key, [*units, *before])}) < 2, f"{changed} Convert them, or fit again.")


def require_same_fluids(found: Mapping[str, list[str]] | None, fitted: Mapping[str, list[str]] | None = None) -> None:
    for test, of_test in (found or {}).items():
        fluids = sorted({*of_test, *(fitted or {}).get(test, [])})
        remedy = "Fit with the specimen's column too under the results' `test`, or remove the other fluid's rows."
        require(len(fluids) < 2, f"The results of {quote(test)} come from {' and from '.join(fluids)}. {remedy}")
