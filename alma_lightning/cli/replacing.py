"""What `predict` may write over. Earlier decisions may be, but an update still needs those of audits and referrals."""

import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import pandas as pd

from alma_lightning.errors import InputError, warn
from alma_lightning.files.atomic import mode_like, replacing
from alma_lightning.files.cells import text
from alma_lightning.files.opening import lines_of, reading
from alma_lightning.files.readers import read_chunks

_FIRST_LINE_OF_ANOTHER_TOOL = re.compile(r"Feature ID\tTaxon\tConfidence\n|[^\t]*\t([a-z]:[^\t]*\))?\t[-+]?\t[^\t]*\n")
_OF_AN_AUDIT = ["id", "decision", "label", "audit"]


def require_replaceable(output: Path) -> None:
    """Only an empty file is, or the decisions of an earlier run, in any format."""
    if _is_free(output):
        return
    with suppress(InputError), warnings.catch_warnings(action="ignore"), reading(output):
        if output.suffix.lower() not in (".xlsx", ".parquet") and any(
            map(_FIRST_LINE_OF_ANOTHER_TOOL.fullmatch, islice(lines_of(output, None), 1))
        ):
            return
        if {"decision", "next_modality"} <= set(next(read_chunks(output, ["decision", "next_modality"]))):
            return
    raise InputError(f"{output} holds no decisions of ALMA's, and would be destroyed. Name another file.")


def keeping_audits(output: Path, tables: Iterator[pd.DataFrame]) -> Iterator[pd.DataFrame]:
    """Pass on the new decisions. If they lack an audit or a referral of the file that they replace, that is copied."""
    due: set[tuple[str, str]] = set()
    with suppress(InputError), warnings.catch_warnings(action="ignore"):  # another tool's table has none
        for chunk in () if _is_free(output) else read_chunks(output, _OF_AN_AUDIT):
            if "audit" not in chunk:
                break
            due |= _due(chunk.cells)
    for table in tables:
        if due:
            due -= _due(table)
        yield table
    if due:
        names = (output.with_stem(f"{output.stem}-{number}") for number in count(1))
        copy = next(name for name in names if not name.exists())
        with replacing(copy, mode_like(output)) as draft:
            shutil.copyfile(output, draft)
        found = f"{output} held {len(due):,} audits or referrals that this run lacks, so it is kept as {copy}."
        warn(f"{found} Give `alma update` both, the earlier first.")


def _is_free(output: Path) -> bool:
    return not output.is_file() or not output.stat().st_size


def _due(decisions: pd.DataFrame) -> set[tuple[str, str]]:
    """The id and the answer of each case whose outcome is to be found."""
    if not set(_OF_AN_AUDIT) <= set(decisions):
        return set()
    ids, decision, label, audit = (text(decisions[name]) for name in _OF_AN_AUDIT)
    is_due = (audit == "yes") | (decision == "abstain")
    return set(zip(ids[is_due], label[is_due], strict=True))
