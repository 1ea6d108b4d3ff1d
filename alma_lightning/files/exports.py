"""The columns of a laboratory's export, and its rows as entries in the results' histories."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from alma_lightning.errors import require, require_choice
from alma_lightning.files.cells import NO_VALUE, blanked, distinct, is_among, strings
from alma_lightning.files.dates import Calendar
from alma_lightning.files.headers import wanted_as
from alma_lightning.files.history import UNKNOWN, Fate, Status, status_of, with_values
from alma_lightning.files.numbers import Notation
from alma_lightning.files.problems import CellError
from alma_lightning.files.readers import read_chunks
from alma_lightning.files.table import Table
from alma_lightning.files.units import fluid_in, unit_key

_MAY_BE_A_STATUS = ("*stat*", "obx*11")
_NAMED_AS_A_STATUS = re.compile(
    r"(?i)((observation|obs|lab|test)[\W_]?)?(result[\W_]?)?status([\W_]?(code|cd))?|lbstat|obx.?11"
)
_MAY_BE_A_SPECIMEN = ("*specimen*", "lbspec", "*fluid*", "*material*", "sample*type", "sample", "matrix", "lbcat")
_NO_VALUE = {*NO_VALUE, "___"} - {"-"}  # MIMIC hides a value so, and a minus may be a result
_NO_STATUS = (
    "is no status of a result that FHIR or HL7 knows. Write final, preliminary, corrected, entered-in-error, cancelled "
    "or pending. If the column holds something else, set the results' `status` to false, or rename it."
)


@dataclass
class Results:
    """A second table, with one row for each result.

    Args:
        path: In any format that the cases' table may have. It may be that table itself.
        id: The column that holds the case's id.
        test: The column that names the test. Each name is a column that a modality can list. With several, as in
            [test, specimen], a name reads "Glucose (Urine)".
        value: The column of results. Of several, the first that is filled counts.
        unit: The column of units. Two units for one test are refused, unless they are equal.
        time: The column that says when a result was known.
        hours: The earliest and the latest time of a result, in hours after the case's `date`, as in [-24, 24].
        status: The column that says whether a result is final, corrected or withdrawn. Null finds it by its name and
            its codes, and false says that there is none.
        take: Which of a test's results counts: the latest within the `hours`, or the first.
        sheet: Its sheet in a workbook, or its table or view in a database.
    """

    path: str | Path
    id: str
    test: str | list[str]
    value: str | list[str]
    unit: str | None = None
    time: str | None = None
    hours: list[float] | None = None
    status: str | Literal[False] | None = None
    take: Literal["latest", "first"] = "latest"
    sheet: str | None = None

    def __post_init__(self) -> None:
        self.path = Path(self.path).expanduser()
        require_choice("take", self.take, ("latest", "first"))
        require(self.test and self.value, "`results` needs a column for `test`, and one for `value`.")
        if self.hours is not None:
            sound = len(self.hours) == 2 and self.hours[0] <= self.hours[1]
            require(sound, "`hours` takes the earliest and the latest hour of a result, as in [-24, 24].")
            require(self.time, "`hours` needs `time`, the column that says when each result was known.")
            self.hours = list(map(float, self.hours))

    @property
    def tests(self) -> list[str]:
        return [self.test] if isinstance(self.test, str) else list(self.test)

    @property
    def values(self) -> list[str]:
        return [self.value] if isinstance(self.value, str) else list(self.value)

    def lie_in(self, path: Path, sheet: str | None) -> bool:
        """Is that table the export itself? Each case's own cells are then repeated in its rows."""
        return Path(self.path).resolve() == path.resolve() and self.sheet in (None, sheet)


class OfTheCases(NamedTuple):
    """What reading an export needs to know of the cases' table."""

    id: str | None
    label: str
    date: str | None
    timezone: str | None
    empty: Mapping[str, Sequence[str]]  # the user's own spellings of an empty cell, by a test's name or a pattern


class Entries:
    """Yields the rows of the wanted tests that say something, in chunks. Its attributes are whole after the last."""

    def __init__(self, settings: Results, wanted: list[str], cases: OfTheCases, charset: str | None) -> None:
        self.settings, self.cases, self._wanted, self._charset = settings, cases, wanted, charset
        self.tests: dict[str, int] = {}
        self.column_of: dict[str, str | None] = {}  # each test, as the file spells it
        self.units: dict[str, str] = {}  # the first spelling of each
        self.fluids: dict[str, list[str]] = {}  # of each test
        self.rows, self.passed_over = 0, Counter[Fate]()
        self.calendar, self.notation = Calendar(cases.timezone), Notation()
        self.status, self.specimen = settings.status, ""  # columns

    def __iter__(self) -> Iterator[pa.Table]:
        settings = self.settings
        roles = dict.fromkeys(settings.tests, "test") | dict.fromkeys(settings.values, "value")
        roles |= {name: role for role in ("id", "unit", "time", "status") if (name := getattr(settings, role))}
        wanted = [*roles, *_MAY_BE_A_SPECIMEN, *_MAY_BE_A_STATUS * (settings.status is None)]
        for chunk in read_chunks(Path(settings.path), wanted, settings.sheet, self._charset):
            for name, role in roles.items():
                chunk.expand(name, f"the results' {role}")
            others = [name for name in chunk if name not in roles and not wanted_as(name, [self.cases.label])]
            if self.status is None:
                self.status = _status_column(chunk, [name for name in others if wanted_as(name, _MAY_BE_A_STATUS)])
            self.specimen = self.specimen or _specimen_column(chunk, others)
            with chunk.naming_cases(settings.id):
                yield self._entries(chunk)
        for name in (name for name in self._wanted if "*" not in name):
            self.tests.setdefault(name, len(self.tests))

    def _entries(self, chunk: Table) -> pa.Table:
        settings, self.notation, self.rows = self.settings, chunk.notation, self.rows + len(chunk)
        tests = _each(_test_names(chunk, settings.tests), self._number_of_test)
        self.passed_over[Fate.OTHER] += int((tests < 0).sum())
        chunk, tests = chunk.take(tests >= 0), tests[tests >= 0]
        values = self._values(chunk, tests)
        is_empty, statuses = is_among(values, [""]), np.full(len(chunk), Status.FINAL)
        if self.status:
            statuses = _each(strings(chunk[self.status]), status_of)
            if (unknown := (statuses == UNKNOWN) & ~is_empty).any():
                raise CellError(chunk[self.status], unknown, _NO_STATUS)
        statuses, values = with_values(statuses, values)
        kept = ~(is_empty & np.isin(statuses, [UNKNOWN, Status.PRELIMINARY, Status.FINAL]))
        self.passed_over[Fate.EMPTY] += int((~kept).sum())
        chunk, tests = chunk.take(kept), tests[kept]
        self._note_fluids(chunk, tests)
        units = _each(strings(chunk[settings.unit]), self._number_of_unit) if settings.unit else np.full(len(chunk), -1)
        times = self.calendar.milliseconds(chunk[settings.time]) if settings.time else pa.nulls(len(chunk), pa.int64())
        columns = [chunk.cells.index.to_numpy(), strings(chunk[settings.id]), tests, values.filter(kept), units, times]
        return pa.table([*columns, statuses[kept]], ["row", "id", "test", "value", "unit", "time", "status"])

    def _values(self, chunk: Table, tests: np.ndarray) -> pa.Array:
        """Empty where there is none."""
        columns = [_filled(chunk, name, _NO_VALUE) for name in self.settings.values]
        values = pd.DataFrame({"value": pd.array(pc.coalesce(*columns), "str")})
        for pattern, marks in self.cases.empty.items():
            of_pattern = np.isin(tests, [number for name, number in self.tests.items() if wanted_as(name, [pattern])])
            values = values.mask(blanked(values, {"value": marks}).isna() & of_pattern[:, None])
        return strings(values["value"])

    def _note_fluids(self, chunk: Table, tests: np.ndarray) -> None:
        if self.specimen:
            (spelled, which), names = distinct(strings(chunk[self.specimen])), list(self.tests)
            fluids = np.array(list(map(fluid_in, spelled)), object)[which]
            for test, fluid in set(zip(tests[fluids != ""].tolist(), fluids[fluids != ""], strict=True)):
                self.fluids[names[test]] = sorted({*self.fluids.get(names[test], []), fluid})

    def _number_of_test(self, name: str) -> int:
        if name not in self.column_of:
            # One list, so that a test's exact name goes before another that is spelt nearly alike.
            self.column_of[name] = wanted_as(name, [*self.tests, *self._wanted])
        column = self.column_of[name]
        return -1 if column is None else self.tests.setdefault(column, len(self.tests))

    def _number_of_unit(self, name: str) -> int:
        if (key := unit_key(name)) in (*NO_VALUE, "0"):
            return -1
        self.units.setdefault(key, name)
        return list(self.units).index(key)


def _each(cells: pa.Array, number_of: Callable[[str], int]) -> np.ndarray:
    spelled, which = distinct(cells)
    return np.array(list(map(number_of, spelled)), np.int32)[which]


def _filled(chunk: Table, name: str, marks: Collection[str]) -> pa.Array:
    """Null for these marks, and for the concept 0, by which OMOP says that there is none."""
    cells = strings(chunk[name])
    return pc.if_else(is_among(cells, [*marks, *["0"] * name.lower().endswith("concept_id")]), None, cells)


def _test_names(chunk: Table, columns: list[str]) -> pa.Array:
    first, *others = (_filled(chunk, name, [""]).cast(pa.string()) for name in columns)
    if others:
        rest = pc.binary_join_element_wise(*(qualifier.fill_null("") for qualifier in others), ", ")
        rest = pc.utf8_trim(rest, ", ")
        first = pc.if_else(
            pc.equal(rest, ""), first, pc.coalesce(pc.binary_join_element_wise(first, " (", rest, ")", ""), rest)
        )
    return first.fill_null("")


def _status_column(chunk: Table, names: list[str]) -> str | None:
    """One with a usual name and some code; or else one with nothing but statuses, not all of them letters."""
    for name in sorted(names, key=lambda name: not _NAMED_AS_A_STATUS.fullmatch(name)):
        filled = [cell for cell in distinct(strings(chunk[name]))[0] if cell.lower() not in NO_VALUE]
        codes = [cell for cell in filled if status_of(cell) != UNKNOWN]
        is_spelt_out = any(len(code) > 1 and status_of(code) == Status.FINAL for code in codes) and codes == filled
        if codes and (_NAMED_AS_A_STATUS.fullmatch(name) or is_spelt_out):
            return name
    return None


def _specimen_column(chunk: Table, names: list[str]) -> str:
    likely = [name for pattern in _MAY_BE_A_SPECIMEN for name in names if wanted_as(name, [pattern])]
    return next((name for name in likely if any(map(fluid_in, distinct(strings(chunk[name].head(5000)))[0]))), "")
