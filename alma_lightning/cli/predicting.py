"""predict and calibrate, which need a checkpoint and nothing else."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from jsonargparse import ArgumentParser

from alma_lightning import checkpoint as checkpoints
from alma_lightning.cascade import Cascade
from alma_lightning.cli.options import add_import_option, parser_settings, prepared
from alma_lightning.conformal.guarantees import Guarantee
from alma_lightning.errors import plain, require, warn
from alma_lightning.files.fasta import Fasta
from alma_lightning.files.sheets import write_table
from alma_lightning.files.tables import expand, read_chunks
from alma_lightning.report.summary import cautions, money, promise

_TERMS: dict[str, tuple[Any, str]] = {
    "alpha": (float, "The error that the promise allows."),
    "guarantee": (Guarantee, "What is promised."),
    "delta": (float, "The chance that the answers guarantee fails."),
    "max_cost": (float, "The most to spend on one case; inf lifts a cap."),
    "abstention_cost": (float, "What an unanswered case costs you."),
    "economise": (bool, "Let validation rows choose thresholds per stage and modalities to skip."),
    "costs": (dict[str, float], "New prices, as in --costs.barcode 25."),
}


def _parser(command: str, output: str) -> ArgumentParser:
    parser = ArgumentParser(**parser_settings(command))
    parser.add_argument("--ckpt_path", type=Path, required=True, help="The alma.ckpt that `fit` wrote.")
    parser.add_argument("--output", type=Path, required=True, help=output)
    add_import_option(parser)
    return parser


def predict(arguments: list[str]) -> None:
    parser = _parser("predict", "Where the decisions go: .csv, .tsv, .xlsx or .parquet.")
    parser.add_argument("--input", type=Path, required=True, help="The cases: CSV, TSV, Excel or Parquet.")
    parser.add_argument("--fasta", type=Path | None, help="Sequences for the DNA modality, under the cases' ids.")
    given = parser.parse_args(prepared(arguments))
    read = [path.resolve() for path in (given.input, given.ckpt_path, given.fasta) if path]
    require(given.output.resolve() not in read, f"Writing to {given.output} would destroy an input. Name another file.")
    model = Cascade.load_from_checkpoint(given.ckpt_path)
    desk, modalities = model._desk(), model._stages.modalities
    fasta = given.fasta and Fasta(given.fasta, desk.id_column, [m.columns[0] for m in modalities if m.kind == "dna"])
    tally: Counter[tuple[str, str]] = Counter()

    def decisions() -> Iterator[pd.DataFrame]:
        for chunk in read_chunks(given.input, desk.wanted):
            chunk = fasta.fill(chunk) if fasta else chunk
            if (
                not any(name in chunk for modality in modalities for name in modality.columns)
                and desk.wanted[-1] not in chunk
            ):
                expand(chunk, modalities[0].columns[0], "nor any other that the checkpoint knows")
            decided = desk.decide(chunk)
            tally.update(decided.value_counts(["decision", "next_modality"]).to_dict())
            yield decided

    write_table(given.output, decisions())
    if fasta:
        fasta.warn_of_unmatched()
    model._warn_of_drift(desk)
    answered, abstained = tally["answer", ""], tally["abstain", ""]
    waiting = tally.total() - answered - abstained
    print(f"{tally.total():,} cases: {answered:,} answered, {waiting:,} to measure further, {abstained:,} abstained.")
    orders = [(modality, count) for modality in modalities if (count := tally["acquire", modality.name])]
    for modality, count in orders:
        print(f"Measure {plain(modality.name)} for {count:,} of them, at a cost of {money(count * modality.cost)}.")
    if orders:
        total = money(sum(count * modality.cost for modality, count in orders))
        print(f"That is {total} in all. Fill in those cells (`failed` if one cannot be had) and run this again.")
    print(f"The decisions are in {given.output}")


def calibrate(arguments: list[str]) -> None:
    parser = _parser("calibrate", "The new checkpoint.")
    for name, (kind, purpose) in _TERMS.items():
        parser.add_argument(f"--{name}", type=kind | None, help=purpose)
    given = parser.parse_args(prepared(arguments))
    require(not given.output.exists(), f"{given.output} exists already. Name a new file.")
    model = Cascade.load_from_checkpoint(given.ckpt_path)
    model.recalibrate(**{name: given[name] for name in _TERMS if given[name] is not None})
    checkpoint = checkpoints.load(given.ckpt_path)
    model.on_save_checkpoint(checkpoint)
    checkpoints.save(checkpoint, given.output)
    metrics = model._forecast()
    print(promise(metrics))
    for point in (point for point in metrics["frontier"] if point["alpha"] == metrics["terms"]["alpha"]):
        print(f"On validation rows, about {point['answered']:.0%} are answered, at {money(point['mean_cost'])} a case.")
    for caution in cautions(metrics):
        warn(caution)
    print(f"The checkpoint is {given.output}")
