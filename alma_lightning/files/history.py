"""A result has a history: it is awaited, reported, corrected or withdrawn. Which result of a test counts?

The codes are those of FHIR's Observation.status, HL7's OBX-11 (table 0085) and SDTM's --STAT.
"""

import re
from collections.abc import Sequence
from enum import IntEnum, StrEnum
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from alma_lightning.files.cells import FAILED, NO_VALUE, PENDING, fold, is_among


class Status(IntEnum):
    """In the order in which entries of one moment take effect."""

    PENDING = 0
    FAILED = 1
    PRELIMINARY = 2
    FINAL = 3
    CORRECTED = 4
    WITHDRAWN = 5
    CANCELLED = 6


class Fate(StrEnum):
    """What became of an export's rows, in the words of the account."""

    USED = "are used"
    OTHER = "are of other tests"
    EMPTY = "have no value"
    STRANGER = "are of no known case"
    UNTIMELY = "lie outside the hours"
    REPEATED = "repeat a test"
    REPLACED = "were replaced"
    WITHDRAWN = "were withdrawn or cancelled"
    TORN = "differ from another of the same time"


UNKNOWN = -1
_CODES = {
    Status.PENDING: "i o registered specimeninprocess pending inprogress inprocess ordered collected received",
    Status.FAILED: "failed",
    Status.PRELIMINARY: "p r s preliminary prelim partial unverified",
    Status.FINAL: "f u v b final unknown appended verified authverified validated released complete completed resulted",
    Status.CORRECTED: "c a corrected amended modified edited editedfinal",
    Status.WITHDRAWN: "w d enteredinerror inerror deleted withdrawn retracted",
    Status.CANCELLED: "x cancelled canceled cannotbeobtained notdone rejected",
}
_STATUS_OF = {code: status for status, codes in _CODES.items() for code in codes.split()} | {"": Status.FINAL}
_IN_PLACE_OF_A_VALUE = {
    Status.PENDING: [PENDING],
    Status.FAILED: [FAILED],
    Status.CANCELLED: ["cancelled", "canceled", "test cancelled", "test canceled"],
}
_FATES = list(Fate)
_USED, _UNTIMELY, _STANDS, _REPLACED, _WITHDRAWN, _TORN = map(
    _FATES.index, (Fate.USED, Fate.UNTIMELY, Fate.REPEATED, Fate.REPLACED, Fate.WITHDRAWN, Fate.TORN)
)


def status_of(code: str) -> int:
    return _STATUS_OF.get("" if code.lower() in NO_VALUE else re.sub(r"[\W_]|\bresult\b", "", fold(code)), UNKNOWN)


def with_values(statuses: np.ndarray, values: pa.Array) -> tuple[np.ndarray, pa.Array]:
    """Bring the two in line, since a status may stand in place of a value. A correction to nothing withdraws."""
    is_report = np.isin(statuses, [Status.PRELIMINARY, Status.FINAL])
    says = {status: is_among(values, words) for status, words in _IN_PLACE_OF_A_VALUE.items()}
    is_void = np.any([is_among(values, [""]), *says.values()], 0)
    takes_back = (statuses == Status.CORRECTED) & is_void
    statuses = np.select(
        [takes_back, *(is_report & said for said in says.values())], [Status.WITHDRAWN, *says], statuses
    )
    for cells, word in ((is_void, ""), (statuses == Status.PENDING, PENDING), (statuses == Status.FAILED, FAILED)):
        values = pc.if_else(cells, word, values) if cells.any() else values
    return statuses, values


def fates(entries: pa.Table, take: str) -> np.ndarray:
    """Each entry's place in `Fate`. Of those with one `key`, which is a case and a test, at most one is used.

    They are sorted by `key`, `moment` and `status`, and also have a `value` and `timely`.
    """
    keys, moments, statuses = (entries[name].to_numpy() for name in ("key", "moment", "status"))
    values = entries["value"].combine_chunks()
    fate = np.where(entries["timely"].to_numpy(), _STANDS, _UNTIMELY)
    eventful = np.flatnonzero(np.isin(keys, keys[statuses != Status.FINAL]))
    fields = moments[eventful].tolist(), statuses[eventful].tolist(), values.take(eventful).to_pylist()
    for _, history in groupby(zip(eventful.tolist(), *fields, strict=True), lambda entry: keys[entry[0]]):
        _follow(list(history), fate)

    standing = np.flatnonzero(fate == _STANDS)[:: -1 if take == "latest" else 1]
    standing = standing[np.lexsort((statuses[standing] <= Status.FAILED, keys[standing]))]  # results before marks
    _, firsts, which = np.unique(keys[standing], return_index=True, return_inverse=True)
    fate[standing[firsts]], chosen = _USED, standing[firsts][which]
    if take == "latest":  # nothing but their order in the file tells such results apart
        is_tied = (standing != chosen) & (moments[standing] == moments[chosen]) & (statuses[standing] > Status.FAILED)
        pairs = zip(values.take(standing[is_tied]).to_pylist(), values.take(chosen[is_tied]).to_pylist(), strict=True)
        torn = chosen[is_tied][np.array([fold(one) != fold(other) for one, other in pairs], bool)]
        fate[torn] = fate[standing[is_tied & np.isin(chosen, torn)]] = _TORN
    return fate


def _follow(history: Sequence[tuple[int, int, int, str]], fate: np.ndarray) -> None:
    """Mark the entries of one case's test that a later one has ended. Each has its place, moment, status and value."""
    awaited: list[int] = []
    reported: list[tuple[int, int, int, str]] = []
    for entry in history:
        place, moment, status, value = entry
        if status == Status.PENDING:
            awaited.append(place)
            continue
        fate[awaited], awaited = _WITHDRAWN if status >= Status.WITHDRAWN else _REPLACED, []
        earlier = [report for report in reported if report[1:3] != (moment, status)]
        last = [report for report in earlier if report[1] == earlier[-1][1]]
        if status >= Status.WITHDRAWN:
            ended = [report for report in reported if fold(report[3]) == fold(value)]
            ended = (
                [report for report in ended if report[1] == ended[-1][1]]
                if value
                else last * (status == Status.WITHDRAWN)
            )
            fate[[place, *(report[0] for report in ended)]] = _WITHDRAWN
        else:
            replaces = {Status.FINAL: Status.PRELIMINARY, Status.CORRECTED: Status.CORRECTED}.get(Status(status), -1)
            ended = [report for report in last if report[2] <= replaces]
            if any(fate[report[0]] == _STANDS for report in ended):
                fate[place] = _STANDS  # however late it came
            fate[[report[0] for report in ended]] = _REPLACED
            reported.append(entry)
        reported = [report for report in reported if report not in ended]
