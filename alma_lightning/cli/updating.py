"""update. A search of references needs no Lightning for it."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import pandas as pd
import torch
from jsonargparse import ArgumentParser, Namespace

from alma_lightning import seeds
from alma_lightning.checkpoint import storage
from alma_lightning.cli.inputs import files_read, read_cases
from alma_lightning.cli.options import (
    add_device_option,
    add_file_options,
    add_results_options,
    checkpoint_parser,
    prepared,
    require_new_checkpoint,
)
from alma_lightning.devices import device_named
from alma_lightning.errors import require, some, warn
from alma_lightning.files.atomic import mode_like
from alma_lightning.files.fasta import Fastas
from alma_lightning.files.lineages import LINEAGE
from alma_lightning.files.locks import Lock
from alma_lightning.files.log import Log, is_log
from alma_lightning.files.opening import require_file
from alma_lightning.files.readers import read_table
from alma_lightning.files.sequences import is_fasta, read_references, under_names
from alma_lightning.files.table import Table
from alma_lightning.inference.audits import USUAL_DEADLINE
from alma_lightning.inference.loading import model_in, with_model
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.modality import fasta_columns
from alma_lightning.predictors.choice import PREDICTORS
from alma_lightning.report import audits, words
from alma_lightning.updating import update as updating
from alma_lightning.updating.fit_rows import recall_fit_rows
from alma_lightning.updating.later import DECISION_COLUMNS, Later, columns_of


def update(arguments: list[str]) -> None:
    given = _parser().parse_args(prepared(arguments))
    if given.output.resolve() != given.ckpt_path.resolve():
        require_new_checkpoint(given.output)
        _update(given, None)
        return
    require_file(given.ckpt_path)
    running = f"Another update of {given.ckpt_path} is running. Wait for it."  # or the later would undo the earlier
    with Lock(given.ckpt_path.with_name(f".{given.ckpt_path.name}.lock"), running):
        _update(given, given.output.with_name(f"{given.output.stem}.previous{given.output.suffix}"))


def _parser() -> ArgumentParser:
    parser = checkpoint_parser("update", "A new file; or the checkpoint itself, which a running service then takes up.")
    later = "Later cases with any known outcomes: a table, the log of `serve`, or FASTA with lineages."
    parser.add_argument("--input", type=Path, required=True, help=later)
    parser.add_argument(
        "--decisions", type=Path, nargs="+", help="What `predict` wrote for a table, the earliest first."
    )
    waiting = f"After how many later cases an audit counts as wrong until it returns. At first {USUAL_DEADLINE}."
    parser.add_argument("--deadline", type=int | None, help=waiting)
    parser.add_argument(
        "--table", type=Path | None, help="The table of the fit, once, for a checkpoint of 1.2 or older."
    )
    parser.add_argument("--taxonomy", type=Path | None, help="The lineages of a FASTA file, as QIIME 2 writes them.")
    add_device_option(parser)
    add_file_options(parser)
    add_results_options(parser, "A table with a row for each result, laid out as at `fit`.")
    return parser


def _update(given: Namespace, previous: Path | None) -> None:
    checkpoint = storage.load(given.ckpt_path)
    retrains = PREDICTORS[checkpoint["alma"]["model"]["predictor_class"]].retrains
    model = model_in(checkpoint, given.ckpt_path, given.trust, trainable=retrains).to(device_named(given.device))
    record, before = checkpoint["alma"]["record"], model.fingerprint
    if retrains and given.table and not model.require_rows().learnt:
        table = _table(Namespace(**vars(given) | {"input": given.table}), model)
        recall_fit_rows(model, record["split"], Later.of(model, table, []), record["ledger"])
    model.require_rows()
    later = _later(given, model)
    change = updating.update(model, record["split"], later, given.deadline)
    record["mode"] &= mode_like(*files_read(given))
    metrics = untested_metrics(model)
    if previous and model.fingerprint != before:
        storage.save(storage.load(given.ckpt_path), previous)
    storage.save(with_model(checkpoint, model.cpu()), given.output)
    print("\n".join(_account(model, change)))
    guarantee = metrics.guarantee
    print(audits.long_run(guarantee) if guarantee.follows_audits else words.guarantee(metrics))
    for caution in (*words.cautions(metrics), *change.conflicts):
        warn(caution)
    if change.labels and not (model.predictor.retrains or later.decisions or change.conflicts):
        print("Each comes back under its own name.")
    if model.terms.audit and later.decisions is None and change.cases:
        warn("Without their decisions, the new cases only train. To follow their audits, add --decisions.")
    kept = f", and the one before is {previous}" if previous and model.fingerprint != before else ""
    print(f"The checkpoint is {given.output} (model {model.fingerprint}){kept}")


def _account(model: FittedModel, change: updating.Change) -> Iterator[str]:
    what = f"New cases: {change.cases:,}. Labels learnt from" if model.predictor.retrains else "References added"
    yield f"{what}: {change.labels:,}. New classes: {some(change.new_classes) or 'none'}."
    if change.settled:
        yield f"{change.settled:,} of those labels are the model's own."
    if change.unnamed:
        yield f"It could not name {some(change.unnamed, 10)}. Have a person label them."
    if model.terms.audit and (track := model.require_rows().track):
        yield from audits.findings(track, model.calibrated.guarantee)
    elif model.predictor.retrains:
        yield "The rows of the fit have calibrated it again. To follow cases that change, set `alma calibrate --audit`."


def _table(given: Namespace, model: FittedModel) -> Table:
    layout, markers, wanted = model.layout, fasta_columns(model.modalities), columns_of(model)
    if is_fasta(given.input):
        require(not given.fasta, "--fasta goes with a table, and --input is FASTA itself. Give one of them.")
        ranks = model.taxonomy.ranks if model.taxonomy else [layout.label]
        references = read_references(given.input, given.taxonomy, given.charset, ranks)
        return under_names(references, layout.id_column, markers).select([*wanted, LINEAGE])
    require(not given.taxonomy, "--taxonomy goes with a FASTA file. A table has a column for each rank.")
    chunks = list(read_cases(given, model, wanted))
    table = chunks[0].holding(pd.concat([chunk.cells for chunk in chunks]))
    if given.fasta:
        fasta = Fastas(given.fasta, layout.id_column, markers, given.charset)
        table = fasta.fill(table)
        fasta.warn_of_unmatched()
    return table


def _later(given: Namespace, model: FittedModel) -> Later:
    table = _table(given, model)  # before the decisions, so that a log has one for each of its cases
    if not is_log(given.input):
        return Later.of(model, table, [read_table(file, DECISION_COLUMNS) for file in given.decisions or ()])
    require(not given.decisions, f"{given.input} is a log, and holds its own decisions. Leave out --decisions.")
    with closing(Log(given.input)) as log:
        later = Later.of(model, table, [Table.in_file(given.input, log.decisions_of_cases(DECISION_COLUMNS))])
        return later._replace(withdrawn=torch.tensor(seeds.keys_of(pd.Series(log.withdrawn_outcomes(), dtype="str"))))
