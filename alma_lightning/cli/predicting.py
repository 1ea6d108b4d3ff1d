"""predict, which needs a checkpoint and no Lightning."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from alma_lightning.cli.options import checkpoint_parser, prepared
from alma_lightning.errors import plain, require
from alma_lightning.files.fasta import Fasta
from alma_lightning.files.headers import expand
from alma_lightning.files.sheets import write_table
from alma_lightning.files.tables import read_chunks
from alma_lightning.inference.loading import load
from alma_lightning.report.summary import money


def predict(arguments: list[str]) -> None:
    parser = checkpoint_parser("predict", "Where the decisions go: .csv, .tsv, .xlsx or .parquet.")
    parser.add_argument("--input", type=Path, required=True, help="The cases: CSV, TSV, Excel or Parquet.")
    parser.add_argument("--fasta", type=Path | None, help="Sequences for the DNA modality, under the cases' ids.")
    parser.add_argument("--sheet", type=str | None, help="The sheet of a workbook that has several tables.")
    parser.add_argument("--charset", type=str | None, help="Of a text file that is not UTF-8, such as cp1252.")
    given = parser.parse_args(prepared(arguments))
    read = [path.resolve() for path in (given.input, given.ckpt_path, given.fasta) if path]
    require(given.output.resolve() not in read, f"Writing to {given.output} would destroy an input. Name another file.")
    model = load(given.ckpt_path)
    decider, modalities = model.decider(), model.modalities
    sequences = [modality.columns[0] for modality in modalities if modality.encoder_class.takes_fasta]
    fasta = given.fasta and Fasta(given.fasta, model.layout.id_column, sequences)
    tally: Counter[tuple[str, str]] = Counter()

    unpromised: Counter[str] = Counter()

    def decisions() -> Iterator[pd.DataFrame]:
        for chunk in read_chunks(given.input, decider.columns, given.sheet, given.charset):
            chunk = fasta.fill(chunk) if fasta else chunk
            if not any(name in chunk for name in decider.columns):
                expand(chunk, modalities[0].columns[0], "nor any other that the checkpoint knows")
            decided = decider.decide(chunk)
            tally.update(decided.value_counts(["decision", "next_modality"]).to_dict())
            unpromised.update(decided.decision[decided.promised == "no"].value_counts().to_dict())
            yield decided

    write_table(given.output, decisions())
    if fasta:
        fasta.warn_of_unmatched()
    decider.warn_of_drift()
    answered, abstained = tally["answer", ""], tally["abstain", ""]
    waiting = tally.total() - answered - abstained
    print(f"{tally.total():,} cases: {answered:,} answered, {waiting:,} to measure further, {abstained:,} abstained.")
    if model.terms.guarantee == "stage":
        print("The stage guarantee promises nothing about these decisions.")
    elif unpromised:
        counts = f"{unpromised.total():,} had a failed measurement, and {unpromised['answer']:,} of those are answered"
        print(f"{counts}. The promise does not cover them: their `promised` is no.")
    orders = [(modality, count) for modality in modalities if (count := tally["acquire", modality.name])]
    for modality, count in orders:
        print(f"Measure {plain(modality.name)} for {count:,} of them, at a cost of {money(count * modality.cost)}.")
    if orders:
        total = money(sum(count * modality.cost for modality, count in orders))
        print(f"That is {total} in all. Fill in those cells (`failed` if one cannot be had) and run this again.")
    print(f"The decisions are in {given.output}")
