"""predict, which needs a checkpoint and no Lightning."""

import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd
from jsonargparse import Namespace

from alma_lightning.cli.options import add_file_options, add_results_options, checkpoint_parser, prepared
from alma_lightning.errors import InputError, require
from alma_lightning.files.atomic import mode_like
from alma_lightning.files.exports import Results
from alma_lightning.files.fasta import Fastas
from alma_lightning.files.opening import lines_of, reading
from alma_lightning.files.readers import read_chunks, read_table
from alma_lightning.files.results import open_results
from alma_lightning.files.sequences import is_fasta, read_reads, under_names
from alma_lightning.files.sheets import spooled, write_table, write_tsv
from alma_lightning.files.table import Table
from alma_lightning.files.units import require_same_fluids, require_same_units
from alma_lightning.inference.lineages import FORMATS
from alma_lightning.inference.loading import load
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.priorities import Bill
from alma_lightning.inference.profiles import without_promise
from alma_lightning.modality import fasta_columns
from alma_lightning.report.decisions import Tally

_OF_ANOTHER_TOOL = re.compile(
    r"Feature ID\tTaxon\tConfidence\n|[^\t]*\t([a-z]:[^\t]*\))?\t[-+]?\t[^\t]*\n"
)  # its first line


def predict(arguments: list[str]) -> None:
    parser = checkpoint_parser("predict", "Where the decisions go: .csv, .tsv, .xlsx or .parquet.")
    parser.add_argument(
        "--input", type=Path, required=True, help="The cases: a table, FASTA, FASTQ or a folder of pictures."
    )
    add_file_options(parser)
    formats = "Write another tool's table, for a model with ranks."
    parser.add_argument("--format", choices=["table", *FORMATS], default="table", help=formats)
    parser.add_argument("--keep_going", action="store_true", help="Note a cell that cannot be read, and go on.")
    unread = "Let results that were not asked for widen a set. false leaves them unread, for a dry run."
    parser.add_argument("--read_all", type=bool, nargs="?", const=True, default=True, help=unread)
    budget = "Ask only for the most useful measurements that this sum buys. The other cases wait."
    parser.add_argument("--budget", type=float | None, help=budget)
    add_results_options(parser, "A table with a row for each result, laid out as at `fit`.")
    given = parser.parse_args(prepared(arguments))
    fastas = given.fasta.values() if isinstance(given.fasta, dict) else [given.fasta]
    read = [Path(path).resolve() for path in (given.input, given.ckpt_path, given.results, *fastas) if path]
    require(given.output.resolve() not in read, f"Writing to {given.output} would destroy an input. Name another file.")
    _require_replaceable(given.output)
    model = load(given.ckpt_path, given.trust)
    decider, modalities = model.decider(), model.modalities
    decider.keep_going, decider.read_all = given.keep_going, given.read_all
    decider.watch = watch = model.drift_watch()
    decider.format = FORMATS.get(given.format)
    require(model.taxonomy or not decider.format, f"--format {given.format} needs lineages. Fit with `ranks`.")
    marks_them = given.budget is None or not decider.format
    require(marks_them, f"--format {given.format} cannot say which cases --budget buys for. Leave out one of them.")
    fasta = given.fasta and Fastas(given.fasta, model.layout.id_column, fasta_columns(modalities), given.charset)
    decider.bill = bill = Bill(model.prices, given.budget)
    tally = Tally(model, bill)

    def decided() -> Iterator[pd.DataFrame]:
        for chunk in read_cases(given, model, decider.columns):
            chunk = fasta.fill(chunk) if fasta else chunk
            if not any(name in chunk for name in decider.columns):
                chunk.expand(modalities[0].columns[0], "nor any other that the checkpoint knows")
            yield from (part.table for part in decider.in_chunks(chunk))

    def judged() -> Iterator[pd.DataFrame]:
        """Drift and a budget are about the whole input, so no decision is written before the last is made."""
        with spooled(decided(), given.output.parent) as tables:
            finding = watch.finding_with_warning()
            for table in tables:
                tally.add(table := without_promise(bill.rationed(table), finding))
                yield table

    mode = mode_like(given.input, given.results, *fastas)
    if own := decider.format:
        tables = (table[list(own.written)].rename(columns=own.written) for table in judged())
        write_tsv(given.output, tables, own.has_header, mode)
    else:
        write_table(given.output, judged(), mode)
    if fasta:
        fasta.warn_of_unmatched()
    print("\n".join(tally.lines()))
    if decider.on_hand:
        found = f"{decider.on_hand:,} cases have results that they did not ask for"
        remedy = "For a dry run on complete rows, leave them unread with --read_all false."
        print(f"{found}, and in {decider.contradicted:,} these speak for another class. {remedy}")
    print(f"The decisions are in {given.output}")


def _require_replaceable(output: Path) -> None:
    """Only an empty file is, or the decisions of an earlier run, in any format."""
    if not output.is_file() or not output.stat().st_size:
        return
    with suppress(InputError), warnings.catch_warnings(action="ignore"), reading(output):
        if output.suffix.lower() not in (".xlsx", ".parquet") and any(
            map(_OF_ANOTHER_TOOL.fullmatch, islice(lines_of(output, None), 1))
        ):
            return
        if {"decision", "next_modality"} <= set(next(read_chunks(output, ["decision", "next_modality"]))):
            return
    raise InputError(f"{output} holds no decisions of ALMA's, and would be destroyed. Name another file.")


def read_cases(given: Namespace, model: FittedModel, columns: list[str]) -> Iterator[Table]:
    """The input in chunks, each with its `--results`."""
    layout = model.layout
    if is_fasta(given.input):
        require(
            not given.results, "--results goes with a table of cases. Give that as --input, and the reads as --fasta."
        )
        reads = read_reads(given.input, given.charset, given.keep_going)
        yield under_names(reads, layout.id_column, fasta_columns(model.modalities))
        return
    if not given.results:
        yield from read_chunks(given.input, columns, given.sheet, given.charset)
        return
    require(layout.results, "This model was not fitted with `results`, so it cannot tell their columns. Fit with them.")
    settings = Results(**(layout.results or {}) | {"path": given.results})
    settings.sheet = given.results_sheet or settings.sheet
    wanted = [*columns, *filter(None, [layout.date])]
    chunks = read_chunks(given.input, wanted, given.sheet, given.charset)
    if settings.lie_in(given.input, given.sheet):
        whole = read_table(given.input, wanted, given.sheet, given.charset)
        chunks = iter([whole.holding(whole.cells.drop_duplicates())])
    # A fit on the log of `alma serve` has not seen which columns are tests.
    tests = list(layout.units or (name for modality in model.modalities for name in modality.columns))
    cases = layout._replace(timezone=given.timezone or layout.timezone).for_results()
    with open_results(settings, tests, cases, given.charset, in_use=True) as results:
        require_same_fluids(results.entries.fluids, layout.fluids)
        for chunk in chunks:
            filled = results.fill(chunk)
            require_same_units(results.units, layout.units)
            yield filled
        for line in results.account():
            print(line)
