"""The commented config that `alma init` writes."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from alma_lightning.drafts.columns import Guess
from alma_lightning.drafts.prices import Priced
from alma_lightning.drafts.rows import Proposal
from alma_lightning.errors import plain
from alma_lightning.inference.audits import USUAL_AUDIT
from alma_lightning.policy import USUAL_ALPHA
from alma_lightning.predictors.masks import MOST_MODALITIES

_MOST_SINGLE_COLUMNS = 62  # of more, the numbered ones are drafted as one modality

UNPRICED = "PRICE"
_ON_PRICES = (
    f"# Replace each {UNPRICED} with what that measurement costs for one case, in any unit; 0 is fine.",
    "# Columns that are measured together belong in one modality. `given: true` marks what every case comes with.",
    "#",
)
_ROLES = ("id", "group", "date")


def draft_modalities(guesses: dict[str, Guess], priced: list[Priced]) -> list[Priced]:
    """One for each column that the price list leaves out. Coordinates go together, and so do numbered columns."""
    taken = {column for modality in priced for column in modality.columns}
    together: dict[str, list[str]] = {}
    rest = [name for name, guess in guesses.items() if guess.role == "input" and name not in taken]
    for name in rest:
        stem = re.sub(r"[\W_]*\d+$", "", name) if len(rest) + len(priced) > _MOST_SINGLE_COLUMNS else name
        together.setdefault("place" if guesses[name].kind == "geo" else stem or "values", []).append(name)
    found = [
        *priced,
        *(Priced(name if len(columns) > 1 else columns[0], columns, None) for name, columns in together.items()),
    ]
    if len(found) > MOST_MODALITIES:
        plain_ones = [modality for modality in found[len(priced) :] if guesses[modality.columns[0]].kind == "table"]
        merged = Priced("other columns", [column for modality in plain_ones for column in modality.columns], None)
        found = [*(modality for modality in found if modality not in plain_ones), merged]
    return found


def write_up(
    source: dict[str, Any],
    guesses: dict[str, Guess],
    modalities: list[Priced],
    proposal: Proposal,
    primers: list[str] | None,
) -> str:
    """`source` holds the data module's settings."""
    name = re.sub(r"[^\w-]+", "-", Path(source["path"]).name.partition(".")[0]) or "alma"
    used = {column for modality in modalities for column in modality.columns} | {source[role] for role in _ROLES}
    left_out = [column for column in guesses if column not in used and guesses[column].role != "rank"]

    is_reference = proposal.novelty is not None
    lines = [
        *(_ON_PRICES if any(modality.price is None for modality in modalities) else []),
        *(f"# {line}" for line in proposal.lines),
        "trainer:",
        f"  default_root_dir: {_yaml(f'runs/{name}')}",
        "data:",
        "  class_path: TableDataModule",
        "  init_args:",
        *(_setting(key, value, guesses) for key, value in source.items() if value),
        *(["    calibration: cross   # each specimen calibrates by being left out"] * is_reference),
        *(["    test: 0   # so that every specimen is a reference. `alma validate` holds some out"] * is_reference),
        *(["    # strata: sex   # keep the guarantee within each value of a column"] * (not is_reference)),
        "    modalities:",
        *(line for modality in modalities for line in _modality(modality, guesses, proposal.within_orders, primers)),
        *(["      # Left out. To use one, remove its #."] if left_out else []),
        *(_unused(column, guesses) for column in left_out),
        "model:",
        *(["  within_orders: true   # a case buys only among what was ordered for it"] * proposal.within_orders),
        f"  alpha: {USUAL_ALPHA}       # the share of each class's cases that may be missed",
        *(_audits(modalities) if source["id"] and not (is_reference and len(modalities) == 1) else []),
        *([] if proposal.novelty is None else _settings_of_a_reference(proposal.novelty, bool(source["ranks"]))),
        "controller:",
        '  purpose: ""   # in your own words, for the protocol',
    ]
    return "\n".join(lines) + "\n"


def _audits(modalities: list[Priced]) -> list[str]:
    prices = [modality.price for modality in modalities if modality.price is not None]
    price = f"{USUAL_AUDIT * sum(prices):.3g}" if len(prices) == len(modalities) else f"{USUAL_AUDIT:.0%} of all prices"
    return [
        "  # Audits keep that true as cases change: check the answers that are drawn, and run `alma update`.",
        f"  # They cost a label for 1 case in {1 / USUAL_AUDIT:.0f}, and up to {price} a case if measured in full.",
        f"  audit: {USUAL_AUDIT}       # remove it if nobody will check them",
    ]


def _settings_of_a_reference(novelty: float, has_ranks: bool) -> list[str]:
    return [
        *(["  estimator: NearestReference   # one specimen is enough for a taxon"] * (not has_ranks)),
        "  # alpha_new: 0.1   # the share of new taxa's specimens that may get a known name; null lifts it",
        f"  novelty: {novelty}   # the share of known taxa's cases that may be taken for new ones",
        "  min_probability: 0.9   # when less sure, answer at a coarser rank",
    ]


def _setting(key: str, value: Any, guesses: dict[str, Guess]) -> str:
    return f"    {key}: {_inline(value)}{_remark(guesses, value) if key in _ROLES else ''}"


def _inline(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_inline(setting)}" for name, setting in value.items() if setting) + "}"
    return _yaml(value) if isinstance(value, str) else str(value)


def _unused(column: str, guesses: dict[str, Guess]) -> str:
    return f"      # {_entry(Priced(column, [column], None), guesses[column].kind)}{_remark(guesses, column)}"


def _modality(
    modality: Priced, guesses: dict[str, Guess], within_orders: bool, primers: list[str] | None
) -> Iterator[str]:
    given = within_orders and modality.price == 0  # nobody orders it
    kinds = {guesses[column].kind for column in modality.columns}
    entry = f"      {_entry(modality, kinds.pop() if len(kinds) == 1 else 'table', given, primers)}"
    if len(modality.columns) == 1:
        yield entry + _remark(guesses, modality.columns[0])
    else:
        yield entry
        yield from (f"        # {plain(column)}: {plain(guesses[column].note)}" for column in modality.columns)


def _entry(modality: Priced, kind: str, given: bool = False, primers: list[str] | None = None) -> str:
    cost = UNPRICED if modality.price is None else f"{modality.price:.9f}".rstrip("0").rstrip(".")
    extras = "" if kind == "table" else f", kind: {kind}"
    extras += ", given: true" * given
    if primers and kind == "dna":
        extras += f", options: {{primers: [{', '.join(map(_yaml, primers))}]}}"
    columns = ", ".join(map(_yaml, modality.columns))
    return f"- {{name: {_yaml(modality.name)}, cost: {cost}{extras}, columns: [{columns}]}}"


def _remark(guesses: dict[str, Guess], column: str) -> str:
    return f"   # {plain(guesses[column].note)}"


def _yaml(value: str) -> str:
    """Quoted unless it is a plain word, so that no name can turn into a number, a truth value or a setting."""
    reserved = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
    if re.fullmatch(r"[A-Za-z][\w./-]*", value) and value.lower() not in reserved:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).strip()
