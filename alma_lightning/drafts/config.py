"""The commented config that `alma init` writes."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml

from alma_lightning.drafts.columns import Guess
from alma_lightning.drafts.prices import Priced
from alma_lightning.errors import plain, quote, some
from alma_lightning.files.cells import empty_and_failed, spellings, text
from alma_lightning.files.columns import results_among_marks
from alma_lightning.files.problems import rows_named
from alma_lightning.files.related import NO_COPY, copies
from alma_lightning.guarantees import guarantee_for
from alma_lightning.policy import Terms
from alma_lightning.predictors.masks import MOST_MODALITIES

UNPRICED = "PRICE"
_ALPHA, _CALIBRATION = 0.05, 0.2
_COMFORTABLE = 5  # times the fewest rows that work
_SPARSE = 0.25
_MOST_CLASSES_SPELLED = 30


def draft_modalities(guesses: dict[str, Guess], priced: list[Priced]) -> list[Priced]:
    """One for each column that the price list leaves out. Coordinates go together, and so do numbered columns."""
    taken = {column for each in priced for column in each.columns}
    together: dict[str, list[str]] = {}
    rest = [name for name, own in guesses.items() if own.role == "input" and name not in taken]
    for name in rest:
        stem = re.sub(r"[\W_]*\d+$", "", name) if len(rest) + len(priced) > MOST_MODALITIES else name
        together.setdefault("place" if guesses[name].kind == "geo" else stem or "values", []).append(name)
    found = [*priced, *(Priced(name if len(own) > 1 else own[0], own, None) for name, own in together.items())]
    if len(found) > MOST_MODALITIES:
        plain_ones = [each for each in found[len(priced) :] if guesses[each.columns[0]].kind == "table"]
        merged = Priced("other columns", [column for each in plain_ones for column in each.columns], None)
        found = [*(each for each in found if each not in plain_ones), merged]
    return found


def rows_enough(table: pd.DataFrame, label: str, modalities: list[Priced], group: str | None) -> list[str]:
    labels = text(table[label])
    usable, sparse = (labels != "").to_numpy().copy(), []
    for each in modalities:
        cells = table[each.columns]
        empty, failed = empty_and_failed(cells, results_among_marks(cells, place=False))
        usable &= ~(empty | failed)
        sparse += [each.name] * bool((empty | failed).mean() > _SPARSE)
    measured = table[[column for each in modalities for column in each.columns]]
    originals = copies(measured, pd.factorize(labels.where(labels != ""))[0])
    is_copy = (originals != NO_COPY) & (originals != np.arange(len(table)))
    units = table[usable & ~is_copy].drop_duplicates(group) if group else table[usable & ~is_copy]
    what, count = f"groups of {quote(group)}" if group else "rows", round(_CALIBRATION * len(units))
    needed, for_answers = (guarantee_for(Terms(guarantee=each)).rows_needed(_ALPHA) for each in ("cascade", "answers"))
    judgement = "That is enough."
    if count < needed:
        more = f"{math.ceil(needed / _CALIBRATION) - len(units):,} more"
        judgement = f"That is TOO FEW: label {more}{' that have everything' * bool(sparse)}, or raise alpha."
    elif count < _COMFORTABLE * needed:
        judgement = "That is enough, though more would lower the bill."
    lines = [
        f"{usable.sum():,} of {len(table):,} rows have a label and every modality, "
        f"and about {count:,} {what} will calibrate.",
        f"At alpha = {_ALPHA}, `cascade` needs {needed} and `answers` needs {for_answers} answered. {judgement}",
    ]
    if is_copy.any():
        lines.append(
            f"{is_copy.sum():,} rows are copies of others: {rows_named(table.index[is_copy], 3)}. They count once."
        )
    if sparse:
        remedy = "If that is a remark and no measurement, remove it, and more rows count."
        lines.append(f"Many rows lack {some(sparse)}. {remedy}")
    meant = spellings(labels[labels != ""])
    sizes = labels[units.index].map(meant).value_counts().reindex(sorted(set(meant.values())), fill_value=0)
    scarce = some(sizes[sizes * _CALIBRATION < needed].sort_values(kind="stable").index)
    by_class = f"too few for {scarce}" if scarce else "each has enough"
    return [*lines, f"`classwise` needs {needed} of each class: {by_class}."]


def write_up(
    source: dict[str, Any], guesses: dict[str, Guess], modalities: list[Priced], classes: list[str], enough: list[str]
) -> str:
    """`source` holds the data module's settings."""
    name = re.sub(r"[^\w-]+", "-", Path(source["path"]).name.partition(".")[0]) or "alma"
    used = {column for each in modalities for column in each.columns} | set(source.values())
    left_out = [column for column in guesses if column not in used]

    def for_each_class(first: float, others: float) -> str:
        shown = classes[:_MOST_CLASSES_SPELLED]
        return "{" + ", ".join(f"{_yaml(each)}: {others if place else first}" for place, each in enumerate(shown)) + "}"

    lines = [
        f"# Replace each {UNPRICED} with what that measurement costs for one case, in any unit; 0 is fine.",
        "# Columns that are measured together belong in one modality. `given: true` marks what every case comes with.",
        "#",
        *(f"# {line}" for line in enough),
        "trainer:",
        f"  default_root_dir: {_yaml(f'runs/{name}')}",
        "data:",
        "  class_path: TableDataModule",
        "  init_args:",
        *(_setting(key, value, guesses) for key, value in source.items() if value),
        "    # strata: sex   # keep the promise within each value of a column",
        "    modalities:",
        *(line for each in modalities for line in _modality(each, guesses)),
        *(["      # Left out. To use one, remove its #."] if left_out else []),
        *(_unused(column, guesses) for column in left_out),
        "model:",
        "  order: adaptive   # choose each case's next measurement",
        f"  alpha: {_ALPHA}       # the share of cases whose true class may be missed",
        "  # To state each class's sensitivity, use these two in place of that alpha:",
        "  # guarantee: classwise",
        f"  # alpha: {for_each_class(0.05, 0.2)}",
        "  # To price a wrong answer by its true class, and spend least on tests and errors together:",
        "  # guarantee: none",
        f"  # error_costs: {for_each_class(5000, 500)}",
        "controller:",
        '  purpose: ""   # in your own words, for the protocol',
    ]
    return "\n".join(lines) + "\n"


def _setting(key: str, value: str, guesses: dict[str, Guess]) -> str:
    return f"    {key}: {_yaml(value)}{_remark(guesses, value) if key in ('id', 'group') else ''}"


def _unused(column: str, guesses: dict[str, Guess]) -> str:
    return f"      # {_entry(Priced(column, [column], None), guesses[column].kind)}{_remark(guesses, column)}"


def _modality(modality: Priced, guesses: dict[str, Guess]) -> Iterator[str]:
    kinds = {guesses[column].kind for column in modality.columns}
    entry = f"      {_entry(modality, kinds.pop() if len(kinds) == 1 else 'table')}"
    if len(modality.columns) == 1:
        yield entry + _remark(guesses, modality.columns[0])
    else:
        yield entry
        yield from (f"        # {plain(column)}: {plain(guesses[column].note)}" for column in modality.columns)


def _entry(modality: Priced, kind: str) -> str:
    cost = UNPRICED if modality.price is None else f"{modality.price:.9f}".rstrip("0").rstrip(".")
    own = "" if kind == "table" else f", kind: {kind}"
    columns = ", ".join(map(_yaml, modality.columns))
    return f"- {{name: {_yaml(modality.name)}, cost: {cost}{own}, columns: [{columns}]}}"


def _remark(guesses: dict[str, Guess], column: str) -> str:
    return f"   # {plain(guesses[column].note)}"


def _yaml(value: str) -> str:
    """Quoted unless it is a plain word, so that no name can turn into a number, a truth value or a setting."""
    reserved = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
    if re.fullmatch(r"[A-Za-z][\w./-]*", value) and value.lower() not in reserved:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()
