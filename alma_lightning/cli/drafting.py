"""init."""

import os
import warnings
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace
from tqdm.auto import tqdm

from alma_lightning.cli.options import add_results_options, parser_settings
from alma_lightning.drafts.columns import Guess, guess
from alma_lightning.drafts.config import UNPRICED, draft_modalities, write_up
from alma_lightning.drafts.prices import read_prices
from alma_lightning.drafts.results import with_results
from alma_lightning.drafts.roles import roles_of
from alma_lightning.drafts.rows import propose
from alma_lightning.drafts.taxa import (
    finest_usable_rank,
    propose_references,
    ranks_around,
    ranks_in,
    terms_to_leave_out,
)
from alma_lightning.errors import plain, quote, require, require_choice, some
from alma_lightning.files.atomic import write_text
from alma_lightning.files.cells import text
from alma_lightning.files.formats import LABEL_OF_A_FOLDER
from alma_lightning.files.labels import check_labels
from alma_lightning.files.readers import read_chunks, read_table
from alma_lightning.files.sequences import ID, SEQUENCE, is_fasta, read_references
from alma_lightning.files.table import Table

_OF_FASTA = {ID: Guess("id", "the id in each header"), SEQUENCE: Guess("input", "DNA", "dna")}


def init(arguments: list[str]) -> None:
    given = _parser().parse_args(arguments)
    output = given.output or Path(f"{given.table.name.partition('.')[0] or 'alma'}.yaml")
    require(not output.exists(), f"{output} exists already. Move it, or name another with --output.")
    table, label = _read_references(given) if is_fasta(given.table) else _read_table(given)
    table, long = with_results(table, label, given)
    labels, (finer, ranks) = text(table[label]), ranks_around(table, label)
    names = [*finer, *ranks, *terms_to_leave_out(table) * bool(finer or ranks or is_fasta(given.table))]
    known = dict.fromkeys(names, Guess("rank", "a rank")) | (_OF_FASTA if is_fasta(given.table) else {})
    columns = tqdm(list(table), "Columns", disable=None, leave=False, delay=2)
    guesses = {name: known.get(name) or guess(table, name, labels) for name in columns if name != label}
    roles = roles_of(table.cells, guesses, long)
    priced = read_prices(given.prices, table.only(list(guesses)), given.charset) if given.prices else []
    modalities = draft_modalities(guesses, priced)
    require(modalities, f"No column of {given.table} but {quote(label)} can be measured: all are empty, ids or leaks.")
    has_reads = any(guesses[column].kind == "dna" for modality in modalities for column in modality.columns)
    require(has_reads or not given.primers, f"--primers is for reads, and {given.table} has none. Leave it out.")
    if finer or ranks or is_fasta(given.table):
        proposal = propose_references(table, label, ranks, roles["group"])
        if len(modalities) == 1 and modalities[0].price is None:  # there is nothing to weigh it against
            modalities = [modalities[0]._replace(price=1)]
    else:
        check_labels(label, list(labels[labels != ""].unique()), int((labels != "").sum()), rare_classes=True)
        proposal = propose(table.cells, label, modalities, roles["group"])

    def seen_from_the_config(path: Path) -> str:
        return str(path) if path.is_absolute() else os.path.relpath(path, output.parent)

    source: dict[str, Any] = {
        "path": seen_from_the_config(given.table),
        "taxonomy": given.taxonomy and seen_from_the_config(given.taxonomy),
    }
    source |= {
        "label": label,
        "ranks": ranks,
        **roles,
        "timezone": given.timezone,
        "sheet": given.sheet,
        "charset": given.charset,
    }
    if long:
        source["results"] = vars(long.settings) | {"path": seen_from_the_config(Path(long.settings.path))}
    write_text(output, write_up(source, guesses, modalities, proposal, given.primers))
    if finer:
        print(f"The finer ranks {some(finer)} are not used. To name one of them, give it as --label.")
    for name, guessed in guesses.items():
        if (guessed.role not in ("input", "rare") and name not in known) or "MEND" in guessed.note:
            print(f"Column {quote(name)}: {plain(guessed.note)}")
    print("\n".join([*(long.lines if long else []), *proposal.lines]))
    edit = f"Replace each {UNPRICED} in it" if any(modality.price is None for modality in modalities) else "Check it"
    print(f"The config is {output}. {edit}, then run: alma fit --config {output}")


def _parser() -> ArgumentParser:
    parser = ArgumentParser(**parser_settings("init"))
    parser.add_argument("table", type=Path, help="A table with a row for each case, FASTA, or a folder of pictures.")
    label = "The column of classes. For FASTA it is a rank, and null takes the finest that can be calibrated."
    parser.add_argument("--label", type=str | None, help=label)
    parser.add_argument("--prices", type=Path | None, help="A price list, with the columns test, columns and price.")
    add_results_options(parser, "A second table, with a row for each result.")
    parser.add_argument("--taxonomy", type=Path | None, help="The lineages of a FASTA file, as QIIME 2 writes them.")
    parser.add_argument("--primers", nargs=2, type=str, help="The forward and the reverse primer of your reads.")
    parser.add_argument("--output", type=Path | None, help="The config to write. Null names it after the table.")
    parser.add_argument("--sheet", type=str | None, help="The sheet of a workbook, or the table of a database.")
    parser.add_argument("--charset", type=str | None, help="Of a text file that is not UTF-8, such as cp1252.")
    return parser


def _read_table(given: Namespace) -> tuple[Table, str]:
    """The table and its label."""
    given.label = given.label or (LABEL_OF_A_FOLDER if given.table.is_dir() else None)
    require(given.label, "Name the column of classes with --label.")
    require(not given.taxonomy, "--taxonomy goes with a FASTA file. A table has a column for each rank.")
    with warnings.catch_warnings(action="ignore"):  # the whole reading repeats them
        start = next(read_chunks(given.table, [given.label], given.sheet, given.charset))
    label = start.expand(given.label, "the label")[0]
    table = read_table(given.table, [label, *start.others], given.sheet, given.charset)
    require(len(table), f"{given.table} has a header and no rows.")
    return table, label


def _read_references(given: Namespace) -> tuple[Table, str]:
    table = read_references(given.table, given.taxonomy, given.charset)
    if not given.label:
        with warnings.catch_warnings(action="ignore"):  # of homonyms, which are named once the label is known
            return table, finest_usable_rank(table)
    require_choice("--label", given.label.casefold(), ranks_in(table))
    return table, given.label.casefold()
