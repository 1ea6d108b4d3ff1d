"""Which columns of a laboratory's export hold the case, the test, the value, the unit and the time."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jsonargparse import Namespace

from alma_lightning.drafts.columns import BIRTH, own_date
from alma_lightning.errors import InputError, quote, require, some
from alma_lightning.files.cells import strings, text
from alma_lightning.files.dates import from_hl7, looks_like_date
from alma_lightning.files.exports import OfTheCases, Results
from alma_lightning.files.history import Fate
from alma_lightning.files.readers import read_chunks
from alma_lightning.files.results import open_results
from alma_lightning.files.table import Table

# The usual names of each, the likeliest first. OMOP's start with measurement, and SDTM's with lb.
_NAMES = {
    "test": "(lab)?test(name|code|id)? lbtestcd lbtest measurementconceptid measurementsourcevalue analyte assay "
    "itemid loinc(code)? parameter component labname variable code",
    "value": "lbstresc valuenum valueasnumber lbstresn (lab|test)?result(value)? value valuesourcevalue "
    "valueasconceptid measurement lborres",
    "unit": "(result|value)?(units?|uom) lbstresu lborresu unitsourcevalue unitconceptid",
    "time": "(store|result|report|verifi)(ed|d)?(at|time|date|datetime) reported resulted issued measurementdatetime "
    "lbdtc (collect|draw|observ|effective|specimen|sampl).* .*",
}
_ONLY_NUMBERS = re.compile(r"(?i)value[\W_]?(num|as[\W_]?number)")  # such a column lacks results like POS and <5
_HOURS = (-24, 24)
_FEWEST_RESULTS_A_CASE = 1.2


class Long(NamedTuple):
    """What was found of a table of results."""

    settings: Results
    id_column: str  # of the cases' table, as is `date`
    date: str | None
    units: dict[str, list[str]]
    lines: list[str]  # for the user


def with_results(table: Table, label: str, given: Namespace) -> tuple[Table, Long | None]:
    """The cases with a column for each test, if the command was `given` an export or the table itself is one."""
    path, export, sheet = given.table, given.results, given.results_sheet
    if export and (export.resolve() != path.resolve() or sheet not in (None, given.sheet)):
        with warnings.catch_warnings(action="ignore"):  # the whole reading repeats them
            settings, id_column = _guess_results(export, next(read_chunks(export, ["*"], sheet, given.charset)), table)
        settings.sheet = sheet
    elif guessed := _guess_own_results(path, table, label):
        settings, id_column = replace(guessed, sheet=given.sheet), guessed.id
        same_in_a_case = table.cells.groupby(text(table[id_column])).nunique().max() <= 1
        of_the_results = [*settings.tests, *settings.values, settings.unit]
        of_the_cases = [name for name in table if same_in_a_case[name] and name not in of_the_results]
        table = table.holding(table.cells[of_the_cases].drop_duplicates())
    else:
        require(not export, f"{path} has no id that repeats with several tests and one label. Go without --results.")
        return table, None
    date = own_date(table.cells.drop(columns=label))
    settings.hours = list(_HOURS) if date and settings.time else None
    return _filled(table, settings, OfTheCases(id_column, label, date, given.timezone, {}), given.charset)


def _filled(table: Table, settings: Results, cases: OfTheCases, charset: str | None) -> tuple[Table, Long]:
    """Where the whole export shows a guess to be wrong, it is read again."""
    with open_results(settings, ["*"], cases, charset) as results:
        entries, filled = results.entries, results.fill(table)
        if any(len(fluids) > 1 for fluids in entries.fluids.values()):
            return _filled(table, replace(settings, test=[*settings.tests, entries.specimen]), cases, charset)
        account, settings.status = results.account(), entries.status
    if settings.hours and not results.counts[Fate.USED]:
        filled, long = _filled(table, replace(settings, hours=None), cases, charset)
        found = f"By {quote(settings.time)}, no result lies within a day of {quote(cases.date)}. Check both columns."
        return filled, long._replace(lines=[found, *long.lines])
    roles = {"test": settings.tests, "value": settings.values}
    roles |= {role: [name] for role in ("unit", "time", "status") if (name := getattr(settings, role))}
    columns = ", ".join(f"{role} {' with '.join(map(quote, names))}" for role, names in roles.items())
    when = "Each test's latest result counts, however late: set `date` and `hours`, so that nothing leaks in."
    if settings.hours:
        when = f"Each test's latest result within a day of {quote(cases.date)} counts."
        when += " Set `hours` to what is known in time."
    lines = [f"{settings.path} has a row for each result, with the {columns}. {when}", *account]
    return filled, Long(settings, str(cases.id), cases.date, results.units, lines)


def _guess_results(path: Path, export: Table, cases: Table) -> tuple[Results, str]:
    """The settings for this export, of which these are the first rows; and the column of ids in the cases' table."""
    roles = _roles(export)
    if lacking := [role for role in ("test", "value") if role not in roles]:
        raise InputError(
            f"No column of {path} looks like the {lacking[0]}: {some(export, 12)}. Name it {quote(lacking[0])}."
        )
    ids = {name: set(cells) - {""} for name in cases if (cells := text(cases[name]))[cells != ""].is_unique}
    others = [name for name in export if name not in _named(roles)]
    shared = {
        (of_export, of_cases): text(export[of_export]).isin(ids[of_cases]).mean()
        for of_export in others
        for of_cases in ids
    }
    best = max(shared, key=lambda pair: (shared[pair] * (1 + (pair[0] == pair[1])) > 1, shared[pair]), default=None)
    if not (best and shared[best]):
        raise InputError(f"No column of {path} holds ids of the cases. Give each result the id of its case.")
    return Results(path, best[0], **roles), best[1]


def _guess_own_results(path: Path, table: Table, label: str) -> Results | None:
    """If the table itself has a row for each result: some id repeats, with one label and several tests."""
    roles = _roles(table.holding(table.cells.drop(columns=label)))
    if not {"test", "value"} <= roles.keys():
        return None
    for name in (name for name in table if name != label and name not in _named(roles)):
        of_cases = table.cells.groupby(text(table[name]))
        few_repeats = len(table.cells.drop_duplicates([name, roles["test"]])) > len(table) / 4
        several_tests = of_cases[roles["test"]].nunique().mean() >= _FEWEST_RESULTS_A_CASE
        if few_repeats and several_tests and of_cases[label].nunique().max() == 1:
            return Results(path, name, **roles)
    return None


def _roles(table: Table) -> dict[str, Any]:
    keys = {name: re.sub(r"[\W_]", "", name.casefold()) for name in table}
    roles: dict[str, Any] = {}
    for role, choices in _NAMES.items():
        found = [name for pattern in choices.split() for name, key in keys.items() if re.fullmatch(pattern, key)]
        found = [name for name in dict.fromkeys(found) if _can_be(role, table[name])]
        if not found and role == "test":
            break
        if found:
            roles[role] = _with_the_words(table, found) if role == "value" else found[0]
    return roles


def _named(roles: dict[str, Any]) -> list[str]:
    return [name for columns in roles.values() for name in ([columns] if isinstance(columns, str) else columns)]


def _can_be(role: str, column: pd.Series) -> bool:
    cells, name = text(column), str(column.name)
    if role == "time":
        times = from_hl7(strings(cells[cells != ""].head(200))).to_pylist()
        plausible = [
            time for time in times if looks_like_date(time) and not re.match(r"(?!19|20)\d{4}|\d{4}-(?![01])", time)
        ]
        return not BIRTH.search(name) and len(plausible) > len(times) / 2
    is_unmapped = name.lower().endswith("concept_id") and role != "value" and (cells == "0").any()
    return not is_unmapped and (role != "unit" or (cells != "").any())


def _with_the_words(table: Table, names: list[str]) -> str | list[str]:
    """The likeliest column of values. If that holds only numbers, also the next that fills any of its gaps."""
    lacking = text(table[names[0]]) == ""
    others = [name for name in names[1:] if not text(table[name])[lacking].isin(["", "0"]).all()]
    return [names[0], others[0]] if others and _ONLY_NUMBERS.fullmatch(names[0]) else names[0]
