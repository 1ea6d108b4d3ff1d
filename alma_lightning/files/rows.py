"""Rows of a sheet that are not cases. Each is named as it is left out, unless it is blank."""

import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np
import pandas as pd

from alma_lightning.errors import warn
from alma_lightning.files.cells import NO_RESULT
from alma_lightning.files.dates import looks_like_date
from alma_lightning.files.numbers import amount
from alma_lightning.files.problems import rows_named
from alma_lightning.files.table import Table

_SUMMARY = re.compile(r"(?i)((grand )?totals?|sum(me)?|average|avg|mean|median|gesamt|mittelwert|moyenne)[.: ]*")
_BESIDE_A_SUMMARY = re.compile(r"(?i)(min(imum)?|max(imum)?|count|n|sd|std|st\.? ?dev|standard deviation)[.: ]*")
_UNIT = re.compile(
    r"(?i)[(\[].*[)\]]|:?-{3,}:?|\D*[^\W\d]/[^\W\d].*|[%°$€£].?|units?|[kmcnpµμd]?(g|m|l|s|mol|pa|hz)|mmhg|bpm|ppm|lbs?"
    r"|in|h|min|days?|weeks?|months?|years?|yrs?|deg(rees)?|[dmy]+([-./][dmy]+)+"
)
_DASHES = ("", "-", "\u2013", "\u2014")
_QIIME_IDS = ("sample-id", "#sampleid", "#sample id", "feature-id", "#otu id", "#otuid")
_ROWS_COMPARED = 20
_MOST_SUMMARY_ROWS = 10
_FEWEST_WORDS = 3  # columns


def without_other_rows(chunks: Iterator[Table]) -> Iterator[Table]:
    """`chunks` hold stripped text."""
    first = next(chunks)
    commented, source = _is_qiime_metadata(first.cells), first.source

    def cases_in(chunk: Table) -> pd.DataFrame:
        return _without_blanks_and_headers(_without_comments(chunk.cells, source) if commented else chunk.cells, source)

    current = _without_units(cases_in(first), source)
    for following in map(cases_in, chunks):
        if len(following) <= _MOST_SUMMARY_ROWS:
            current = pd.concat([current, following])
        else:
            yield first.holding(current)
            current = following
    yield first.holding(_without_summary(current, source))


def _is_qiime_metadata(table: pd.DataFrame) -> bool:
    """Only there does # open a comment. Elsewhere, #12 is an id."""
    starts = table.iloc[:, 0]
    if starts.head(_ROWS_COMPARED).str.lower().str.startswith("#q2:").any():
        return True
    return table.columns[0].lower() in _QIIME_IDS and starts.str.startswith("#").mean() < 0.5


def _without_comments(table: pd.DataFrame, source: str) -> pd.DataFrame:
    comments = table.index[table.iloc[:, 0].str.startswith("#")]
    if len(comments):
        warn(f"{source}, {rows_named(comments)}: in QIIME's metadata, a row that starts with # is no case. Left out.")
    return table.drop(index=comments)


def _rows_equal_to(table: pd.DataFrame, cells: list[str]) -> pd.Index:
    equal = np.ones(len(table), bool)
    for position, cell in enumerate(cells):
        equal &= (table.iloc[:, position] == cell).to_numpy()
        if not equal.any():
            break
    return table.index[equal]


def _without_blanks_and_headers(table: pd.DataFrame, source: str) -> pd.DataFrame:
    blank = _rows_equal_to(table, [""] * table.shape[1])
    headers = _rows_equal_to(table, [name.strip() for name in table.columns]).difference(blank)
    if len(headers):
        warn(f"{source}, {rows_named(headers)}: the header once more is no case, and was left out.")
    return table.drop(index=blank.union(headers)) if len(blank) or len(headers) else table


def _is_measured(cell: str) -> bool:
    return bool(amount(cell)) or looks_like_date(cell)


def _without_units(table: pd.DataFrame, source: str) -> pd.DataFrame:
    """A first row that has units, or only dashes, where the rows below have numbers."""
    if len(table) < 2:
        return table
    first, *below = table.head(_ROWS_COMPARED).to_numpy().tolist()
    filled = {place: cell for place, cell in enumerate(first) if cell.lower() not in NO_RESULT}
    units = [place for place, cell in filled.items() if _UNIT.fullmatch(cell)]
    above_numbers = [place for place in units if any(_is_measured(row[place]) for row in below)]
    mostly_units = len(units) > len(filled) / 2
    only_dashes = all(cell in _DASHES for cell in first)
    if only_dashes or (above_numbers and mostly_units and not any(map(_is_measured, filled.values()))):
        content = "only dashes" if only_dashes else "units"
        warn(f"{source}, row {table.index[0]} holds {content}, not a case, and was left out.")
        return table.iloc[1:]
    return table


def _without_tallies(table: pd.DataFrame, source: str) -> pd.DataFrame:
    """Closing rows with nothing but numbers, even in the columns where every case has a word."""
    closing = list(
        takewhile(
            lambda row: all(amount(cell) for cell in table.loc[row] if cell), table.index[::-1][:_MOST_SUMMARY_ROWS]
        )
    )
    if not closing or len(table) < len(closing) + _ROWS_COMPARED:
        return table
    cases = table.iloc[: -len(closing)].tail(10 * _ROWS_COMPARED)
    has_words = [(column != "").any() and not any(map(amount, column.unique())) for _, column in cases.items()]
    tallies = [row for row in closing[::-1] if (table.loc[row][has_words] != "").sum() >= _FEWEST_WORDS]
    if tallies:
        warn(f"{source}, {rows_named(tallies)}: only numbers, where the cases have words, make no case. Left out.")
    return table.drop(index=tallies)


def _without_summary(table: pd.DataFrame, source: str) -> pd.DataFrame:
    """Closing rows that start with a word such as Total, which no other row has in that column."""
    table = _without_tallies(table, source)
    words: dict[int, str] = {}
    for row in table.index[:0:-1][:_MOST_SUMMARY_ROWS]:
        place, word = next((place, cell) for place, cell in enumerate(table.loc[row]) if cell)
        sums_up = _SUMMARY.fullmatch(word) or _BESIDE_A_SUMMARY.fullmatch(word)
        if not sums_up or (table.iloc[:, place] == word).sum() > 1:
            break
        words[row] = word
    if not any(map(_SUMMARY.fullmatch, words.values())):  # Max may be a name
        return table
    for row in sorted(words):
        warn(f"{source}, row {row} sums up the others ({words[row]}). It is no case, and was left out.")
    return table.drop(index=list(words))
