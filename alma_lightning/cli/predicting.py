"""predict, which needs a checkpoint, and Lightning only if it is given a Trainer's settings."""

import io
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd
import torch
from jsonargparse import ArgumentParser, Namespace

from alma_lightning import world
from alma_lightning.cli.inputs import files_read, read_cases
from alma_lightning.cli.options import add_file_options, add_results_options, checkpoint_parser, prepared
from alma_lightning.cli.replacing import keeping_audits, require_replaceable
from alma_lightning.devices import device_named
from alma_lightning.errors import quote, require
from alma_lightning.files.atomic import mode_like
from alma_lightning.files.fasta import Fastas
from alma_lightning.files.sheets import require_table_name, require_tsv_name, write_table, write_tsv
from alma_lightning.files.table import Table
from alma_lightning.inference.deciding import Decider
from alma_lightning.inference.lineages import FORMATS
from alma_lightning.inference.loading import load
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.pieces import SLOW_PIECE, Piece, Pieces, in_pieces
from alma_lightning.inference.priorities import Bill
from alma_lightning.inference.profiles import without_guarantee
from alma_lightning.modality import fasta_columns
from alma_lightning.report.decisions import Tally

_MOST_WORKERS = 16


def predict(arguments: list[str]) -> None:
    parser = _parser(has_trainer=any(argument.startswith("--trainer") for argument in arguments))
    given = parser.instantiate(parser.parse_args(prepared(arguments)))
    _require_sound(given)
    model = load(given.ckpt_path, given.trust)
    decider = _decider(given, model)
    fasta = given.fasta and Fastas(given.fasta, model.layout.id_column, fasta_columns(model.modalities), given.charset)
    mode = mode_like(*files_read(given))
    pieces = Pieces(given.output, model, decider, mode, (given.keep_going, given.read_all, given.format, given.budget))

    def chunks() -> Iterator[Table]:
        for chunk in read_cases(given, model, decider.columns):
            chunk = fasta.fill(chunk) if fasta else chunk
            if not any(name in chunk for name in decider.columns):
                chunk.expand(model.modalities[0].columns[0], "nor any other that the checkpoint knows")
            yield chunk

    def undecided() -> Iterator[Piece]:
        count = sum(map(len, _quietly(chunks()))) if given.part or model.is_slow else None
        wanted = range(sys.maxsize) if count is None else _part_of(count, *_numbers_of(given.part or "1/1"))
        size = min(decider.chunk_rows, SLOW_PIECE) if model.is_slow else decider.chunk_rows
        workers = min(torch.get_num_threads() - 1, _MOST_WORKERS) * (len(wanted) > size)
        cut = in_pieces(_quietly(chunks()) if world.rank() else chunks(), size, wanted)
        return pieces.undecided(cut, count and len(wanted), workers if given.workers is None else given.workers)

    is_done = False
    try:
        if (_on_a_trainer if "trainer" in given else _alone)(given, pieces, undecided):
            lines, is_done = _write(given, pieces, mode), True
    finally:
        pieces.release(is_done)
    if is_done:
        if fasta:
            fasta.warn_of_unmatched()
        print("\n".join([*lines, f"The decisions are in {given.output}"]))


def _parser(has_trainer: bool) -> ArgumentParser:
    parser = checkpoint_parser("predict", "Where the decisions go: .csv, .tsv, .xlsx or .parquet.")
    cases = "The cases: a table, FASTA, FASTQ, a folder of pictures, webdataset shards, or BIOSCAN-5M's folder."
    parser.add_argument("--input", type=Path, required=True, help=cases)
    add_file_options(parser)
    formats = "Write another tool's table, for a model with ranks."
    parser.add_argument("--format", choices=["table", *FORMATS], default="table", help=formats)
    parser.add_argument("--keep_going", action="store_true", help="Note a cell that cannot be read, and go on.")
    unread = "Let results that were not asked for widen a set. false leaves them unread, for a dry run."
    parser.add_argument("--read_all", type=bool, nargs="?", const=True, default=True, help=unread)
    budget = "Ask only for the most useful measurements that this sum buys. The other cases wait."
    parser.add_argument("--budget", type=float | None, help=budget)
    add_results_options(parser, "A table with a row for each result, laid out as at `fit`.")
    parser.add_argument("--part", metavar="I/N", help="Decide only part I, from 1, of N parts of the input.")
    workers = "Processes that decode photos, for each device. Null means one less than its threads."
    parser.add_argument("--workers", type=int | None, help=workers)
    parser.epilog = "It takes a Trainer's settings as `fit` does: --trainer.accelerator gpu --trainer.devices 4"
    if has_trainer:
        from lightning.pytorch import Trainer

        from alma_lightning.training.predicting import FIXED

        parser.add_class_arguments(Trainer, "trainer", skip={*FIXED, "default_root_dir"}, instantiate=False)
        parser.set_defaults({"trainer.devices": 1})
    return parser


def _require_sound(given: Namespace) -> None:
    read = [file.resolve() for file in (given.ckpt_path, *files_read(given))]
    require(given.output.resolve() not in read, f"Writing to {given.output} would destroy an input. Name another file.")
    marks_them = given.budget is None or given.format not in FORMATS
    require(marks_them, f"--format {given.format} cannot say which cases --budget buys for. Leave out one of them.")
    (require_tsv_name if given.format in FORMATS else require_table_name)(given.output)
    require((given.workers or 0) >= 0, f"--workers must be 0 or more, not {given.workers}.")
    if given.part:
        _numbers_of(given.part)
        require(given.budget is None, "--budget is for the whole input, so it cannot go with --part. Leave out one.")
        require(not given.output.exists(), f"{given.output} exists already. Give each --part a new file of its own.")
    require_replaceable(given.output)


def _numbers_of(part: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", part.strip())
    number, parts = map(int, found.groups()) if found else (0, 0)
    require(1 <= number <= parts, f"--part cannot be {quote(part)}. Write I/N with I from 1 to N, as in 2/8.")
    return number, parts


def _part_of(cases: int, number: int, parts: int) -> range:
    return range(cases * (number - 1) // parts, cases * number // parts)


def _quietly(chunks: Iterator[Table]) -> Iterator[Table]:
    """What there is to say of the input is said once."""
    while True:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
            chunk = next(chunks, None)
        if chunk is None:
            return
        yield chunk


def _decider(given: Namespace, model: FittedModel) -> Decider:
    decider = model.decider()
    decider.keep_going, decider.read_all, decider.format = given.keep_going, given.read_all, FORMATS.get(given.format)
    require(model.taxonomy or not decider.format, f"--format {given.format} needs lineages. Fit with `ranks`.")
    decider.watch, decider.bill = model.drift_watch(), Bill(model.prices, given.budget)
    return decider


def _alone(given: Namespace, pieces: Pieces, undecided: Callable[[], Iterator[Piece]]) -> bool:
    """Importing Lightning takes longer than most inputs do."""
    pieces.model.to(device_named("auto" if pieces.model.is_slow else "cpu"))
    pieces.claim()
    for piece in undecided():
        pieces.decide(piece)
    return True


def _on_a_trainer(given: Namespace, pieces: Pieces, undecided: Callable[[], Iterator[Piece]]) -> bool:
    from alma_lightning.training.predicting import decide_on

    return decide_on(vars(given.trainer), pieces, undecided)


def _write(given: Namespace, pieces: Pieces, mode: int) -> list[str]:
    """Join the pieces, now that drift and a budget can be judged on the whole input. Returns the summary."""
    pieces.add_counts()
    decider, watch, bill = pieces.decider, pieces.decider.watch, pieces.decider.bill
    assert watch and bill
    finding, tally = watch.finding_with_warning(), Tally(pieces.model, bill)

    def judged() -> Iterator[pd.DataFrame]:
        for table in pieces.tables():
            tally.add(table := without_guarantee(bill.rationed(table), finding))
            yield table

    if other := decider.format:
        tables = (table[list(other.written)].rename(columns=other.written) for table in judged())
        write_tsv(given.output, keeping_audits(given.output, tables), other.has_header, mode)
    else:
        write_table(given.output, keeping_audits(given.output, judged()), mode)
    lines = [f"An earlier run had decided {pieces.kept:,} of the cases."] * bool(pieces.kept) + list(tally.lines())
    if decider.on_hand:
        found = f"{decider.on_hand:,} cases have results that they did not ask for"
        remedy = "For a dry run on complete rows, leave them unread with --read_all false."
        lines.append(f"{found}, and in {decider.contradicted:,} these speak for another class. {remedy}")
    return lines
