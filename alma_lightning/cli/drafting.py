"""init."""

import os
import warnings
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from alma_lightning.cli.options import parser_settings
from alma_lightning.drafts.columns import guess
from alma_lightning.drafts.config import UNPRICED, draft_modalities, write_up
from alma_lightning.drafts.prices import read_prices
from alma_lightning.drafts.results import with_results
from alma_lightning.drafts.roles import roles_of
from alma_lightning.drafts.rows import propose
from alma_lightning.errors import plain, quote, require
from alma_lightning.files.atomic import write_text
from alma_lightning.files.cells import spellings, text
from alma_lightning.files.headers import expand, unselected
from alma_lightning.files.labels import check_labels
from alma_lightning.files.tables import read_chunks, read_table


def init(arguments: list[str]) -> None:
    parser = ArgumentParser(**parser_settings("init"))
    parser.add_argument("table", type=Path, help="A row for each case: CSV, TSV, Excel or Parquet.")
    parser.add_argument("--label", type=str, required=True, help="The column of classes.")
    parser.add_argument("--prices", type=Path | None, help="A price list, with the columns test, columns and price.")
    parser.add_argument("--results", type=Path | None, help="A second table, with a row for each result.")
    parser.add_argument("--output", type=Path | None, help="The config to write. Null names it after the table.")
    parser.add_argument("--sheet", type=str | None, help="The sheet of a workbook that has several tables.")
    parser.add_argument("--charset", type=str | None, help="Of a text file that is not UTF-8, such as cp1252.")
    given = parser.parse_args(arguments)
    output = given.output or Path(f"{given.table.name.partition('.')[0] or 'alma'}.yaml")
    require(not output.exists(), f"{output} exists already. Move it, or name another with --output.")
    with warnings.catch_warnings(action="ignore"):  # the whole reading repeats them
        start = next(read_chunks(given.table, [given.label], given.sheet, given.charset))
    label = expand(start, given.label, "the label")[0]
    table = read_table(given.table, [label, *unselected(start)], given.sheet, given.charset)
    require(len(table), f"{given.table} has a header and no rows.")
    table, long = with_results(table, given.table, label, given.results, given.charset)
    labels = text(table[label])
    check_labels(label, list(labels[labels != ""].unique()), int((labels != "").sum()), rare_classes=True)
    guesses = {name: guess(column, labels) for name, column in table.items() if name != label}
    roles = roles_of(table, guesses, long)
    priced = read_prices(given.prices, table.drop(columns=label), given.charset) if given.prices else []
    modalities = draft_modalities(guesses, priced)
    require(modalities, f"No column of {given.table} but {quote(label)} can be measured: all are empty, ids or leaks.")
    proposal = propose(table, label, modalities, roles["group"])

    def seen_from_the_config(path: Path) -> str:
        return str(path) if path.is_absolute() else os.path.relpath(path, output.parent)

    source: dict[str, Any] = {"path": seen_from_the_config(given.table), "label": label, **roles}
    source |= {"sheet": given.sheet, "charset": given.charset}
    if long:
        source["results"] = vars(long.settings) | {"path": seen_from_the_config(Path(long.settings.path))}
    rarest_first = labels[labels != ""].map(spellings(labels[labels != ""])).value_counts().index[::-1]
    write_text(output, write_up(source, guesses, modalities, list(rarest_first), proposal))
    for name, own in guesses.items():
        if own.role not in ("input", "rare") or "MEND" in own.note:
            print(f"Column {quote(name)}: {plain(own.note)}")
    print("\n".join([*(long.lines if long else []), *proposal.lines]))
    edit = f"Replace each {UNPRICED} in it" if any(each.price is None for each in modalities) else "Check it"
    print(f"The config is {output}. {edit}, then run: alma fit --config {output}")
