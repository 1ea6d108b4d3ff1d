"""Which columns of a laboratory's export hold the case, the test, the value, the unit and the time."""

import re
import warnings
from pathlib import Path
from typing import NamedTuple

from alma_lightning.drafts.columns import own_date
from alma_lightning.errors import InputError, quote, require, some
from alma_lightning.files.cells import text
from alma_lightning.files.columns import column_type
from alma_lightning.files.readers import read_chunks
from alma_lightning.files.results import Results, open_results
from alma_lightning.files.table import Table

# The usual names of each, the likeliest first.
_NAMES = {
    "test": "(lab)?test(name|code|id)? analyte assay itemid loinc(code)? parameter component labname variable code",
    "value": "valuenum (lab|test)?result(value)? value measurement",
    "unit": "(result|value)?(units?|uom)",
    "time": "(store|result|report|verifi)(ed|d)?(at|time|date|datetime) reported resulted .*",
}
_HOURS = (-24, 24)
_FEWEST_RESULTS_A_CASE = 1.2


class Long(NamedTuple):
    """What was found of a table of results."""

    settings: Results
    id_column: str  # of the cases' table, as is `date`
    date: str | None
    units: dict[str, list[str]]
    lines: list[str]  # for the user


def with_results(
    table: Table, path: Path, label: str, export: Path | None, charset: str | None
) -> tuple[Table, Long | None]:
    """The cases with a column for each test, if there is an `export` of results or the table itself is one."""
    if export and export.resolve() != path.resolve():
        with warnings.catch_warnings(action="ignore"):  # the whole reading repeats them
            settings, id_column = _guess_results(export, next(read_chunks(export, ["*"], charset=charset)), table)
    elif own := _guess_own_results(path, table, label):
        settings, id_column = own, own.id
        same_in_a_case = table.cells.groupby(text(table[id_column])).nunique().max() <= 1
        of_the_results = [settings.test, settings.value, settings.unit]
        of_the_cases = [name for name in table if same_in_a_case[name] and name not in of_the_results]
        table = table.holding(table.cells[of_the_cases].drop_duplicates())
    else:
        require(not export, f"{path} has no id that repeats with several tests and one label. Go without --results.")
        return table, None
    date = own_date(table.cells.drop(columns=label))
    settings.hours = list(_HOURS) if date and settings.time else None
    with open_results(settings, ["*"], id_column, date, charset) as results:
        table, lines = results.fill(table), results.account()
    columns = ", ".join(f"{role} {quote(name)}" for role in _NAMES if (name := getattr(settings, role)))
    when = "Each test's first result counts, however late: set `date` and `hours`, so that nothing leaks in."
    if settings.hours:
        when = f"Each test's first result within a day of {quote(date)} counts. Set `hours` to what is known in time."
    lines = [f"{settings.path} has a row for each result, with the {columns}. {when}", *lines]
    return table, Long(settings, id_column, date, results.units, lines)


def _guess_results(path: Path, export: Table, cases: Table) -> tuple[Results, str]:
    """The settings for this export, of which these are the first rows; and the column of ids in the cases' table."""
    roles = _roles(export)
    if lacking := [role for role in ("test", "value") if role not in roles]:
        raise InputError(
            f"No column of {path} looks like the {lacking[0]}: {some(export, 12)}. Name it {quote(lacking[0])}."
        )
    ids = {name: set(own) - {""} for name in cases if (own := text(cases[name]))[own != ""].is_unique}
    others = [name for name in export if name not in roles.values()]
    shared = {(theirs, ours): text(export[theirs]).isin(ids[ours]).mean() for theirs in others for ours in ids}
    best = max(shared, key=lambda pair: (shared[pair] * (1 + (pair[0] == pair[1])) > 1, shared[pair]), default=None)
    if not (best and shared[best]):
        raise InputError(f"No column of {path} holds ids of the cases. Give each result the id of its case.")
    return Results(path, best[0], **roles), best[1]  # type: ignore[arg-type]


def _guess_own_results(path: Path, table: Table, label: str) -> Results | None:
    """If the table itself has a row for each result: some id repeats, with one label and several tests."""
    roles = _roles(table.holding(table.cells.drop(columns=label)))
    if not {"test", "value"} <= roles.keys():
        return None
    for name in (name for name in table if name != label and name not in roles.values()):
        of_cases = table.cells.groupby(text(table[name]))
        few_repeats = len(table.cells.drop_duplicates([name, roles["test"]])) > len(table) / 4
        several_tests = of_cases[roles["test"]].nunique().mean() >= _FEWEST_RESULTS_A_CASE
        if few_repeats and several_tests and of_cases[label].nunique().max() == 1:
            return Results(path, name, **roles)  # type: ignore[arg-type]
    return None


def _roles(table: Table) -> dict[str, str]:
    keys, roles = {name: re.sub(r"[\W_]", "", name.casefold()) for name in table}, {}
    for role, choices in _NAMES.items():
        found = [name for pattern in choices.split() for name, key in keys.items() if re.fullmatch(pattern, key)]
        with warnings.catch_warnings(action="ignore"):
            found = [name for name in found if role != "time" or column_type(table, name)["kind"] == "date"]
        if found:
            roles[role] = found[0]
    return roles
