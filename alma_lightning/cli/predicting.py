"""predict, which needs a checkpoint and no Lightning."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from jsonargparse import Namespace

from alma_lightning.cli.options import add_file_options, checkpoint_parser, prepared
from alma_lightning.errors import plain, quote, require
from alma_lightning.files.fasta import Fastas
from alma_lightning.files.headers import expand
from alma_lightning.files.orders import ADDED, ORDERED
from alma_lightning.files.results import Results, open_results, require_same_units
from alma_lightning.files.sequences import is_fasta, read_reads, under_names
from alma_lightning.files.sheets import write_table, write_tsv
from alma_lightning.files.tables import read_chunks, read_table
from alma_lightning.inference.lineages import FORMATS
from alma_lightning.inference.loading import load
from alma_lightning.inference.measurements import WAITING
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.on_hand import AGAINST, require_widening
from alma_lightning.inference.output import UNFINISHED
from alma_lightning.modality import Modality, fasta_columns
from alma_lightning.report.words import money

_TALLIED = ["decision", "next_modality", "bought", "promised", "reason", "rank", "note"]
_MOST_NOTES = 5
_FEWEST_FLAGS, _MANY_FLAGS = 5, 0.25  # cases, and a share of them
_POOR_READS = (
    "So many flags point to the reads' quality, unless the reference lacks most of these taxa. Denoise the reads, and "
    "check their primers and their region."
)
_OTHER_MEASUREMENTS = "So many flags point to a change in how the cases were measured. Check the source and the units."


def predict(arguments: list[str]) -> None:
    parser = checkpoint_parser("predict", "Where the decisions go: .csv, .tsv, .xlsx or .parquet.")
    parser.add_argument("--input", type=Path, required=True, help="The cases: CSV, TSV, Excel, Parquet or FASTA.")
    add_file_options(parser)
    formats = "Write another tool's table, for a model with ranks."
    parser.add_argument("--format", choices=["table", *FORMATS], default="table", help=formats)
    parser.add_argument("--keep_going", action="store_true", help="Note a cell that cannot be read, and go on.")
    parser.add_argument("--read_all", action="store_true", help="Let results that were not asked for widen a set.")
    parser.add_argument("--results", type=Path | None, help="A table with a row for each result, laid out as at `fit`.")
    given = parser.parse_args(prepared(arguments))
    fastas = given.fasta.values() if isinstance(given.fasta, dict) else [given.fasta]
    read = [Path(path).resolve() for path in (given.input, given.ckpt_path, given.results, *fastas) if path]
    require(given.output.resolve() not in read, f"Writing to {given.output} would destroy an input. Name another file.")
    model = load(given.ckpt_path, given.trust)
    decider, modalities = model.decider(), model.modalities
    decider.keep_going, decider.on_hand = given.keep_going, "read" if given.read_all else "count"
    decider.format = FORMATS.get(given.format)
    require(model.taxonomy or not decider.format, f"--format {given.format} needs lineages. Fit with `ranks`.")
    if given.read_all:
        require_widening(model.calibrated.guarantee)
    fasta = given.fasta and Fastas(given.fasta, model.layout.id_column, fasta_columns(modalities))
    tally: Counter[tuple[str, ...]] = Counter()

    def decisions() -> Iterator[pd.DataFrame]:
        for chunk in _cases(given, model, decider.columns):
            chunk = fasta.fill(chunk) if fasta else chunk
            if not any(name in chunk for name in decider.columns):
                expand(chunk, modalities[0].columns[0], "nor any other that the checkpoint knows")
            decided = decider.decide(chunk)
            tally.update(decided.value_counts(_TALLIED).to_dict())
            yield decided

    if own := decider.format:
        tables = (decided[list(own.written)].rename(columns=own.written) for decided in decisions())
        write_tsv(given.output, tables, own.has_header)
    else:
        write_table(given.output, decisions())
    if fasta:
        fasta.warn_of_unmatched()
    decider.warn_of_drift()
    counts = pd.DataFrame([(*kind, count) for kind, count in tally.items()], columns=[*_TALLIED, "cases"])
    print("\n".join(_summary(model, counts)))
    if given.read_all:
        widened = counts.cases[counts.note.str.contains(AGAINST, regex=False)].sum()
        print(f"{decider.unread:,} cases have results that they did not ask for, and these widen {widened:,} sets.")
    elif decider.unread:
        remedy = " --read_all checks the decisions against them." * (not model.calibrated.guarantee.certifies_answers)
        print(f"{decider.unread:,} finished cases have results that were not read.{remedy}")
    print(f"The decisions are in {given.output}")


def _cases(given: Namespace, model: FittedModel, columns: list[str]) -> Iterator[pd.DataFrame]:
    """The input in chunks, each with its `--results`."""
    layout = model.layout
    if is_fasta(given.input):
        reads = read_reads(given.input, given.charset, given.keep_going)
        yield under_names(reads, layout.id_column, fasta_columns(model.modalities))
        return
    if not given.results:
        yield from read_chunks(given.input, columns, given.sheet, given.charset)
        return
    require(layout.results, "This model was not fitted with `results`, so it cannot tell their columns. Fit with them.")
    settings = Results(**(layout.results or {}) | {"path": given.results})
    wanted = [*columns, *filter(None, [layout.date])]
    chunks = read_chunks(given.input, wanted, given.sheet, given.charset)
    if settings.lie_in(given.input):
        chunks = iter([read_table(given.input, wanted, given.sheet, given.charset).drop_duplicates()])
    with open_results(settings, list(layout.units or {}), layout.id_column, layout.date, given.charset) as results:
        for chunk in chunks:
            filled = results.fill(chunk)
            require_same_units(results.units, layout.units)
            yield filled
        for line in results.account():
            print(line)


def _summary(model: FittedModel, counts: pd.DataFrame) -> Iterator[str]:
    def cases(**wanted: str) -> int:
        return int(counts.cases[(counts[list(wanted)] == list(wanted.values())).all(axis=1)].sum())

    answered, waiting, abstained = (cases(decision=decision) for decision in ("answer", "acquire", "abstain"))
    guarantee, terms = model.calibrated.guarantee, model.terms
    decided = f"{answered:,} answered, {waiting:,} to measure further, {abstained:,} abstained"
    yield f"{counts.cases.sum():,} cases: {decided}."
    if model.taxonomy:
        by_rank = ", ".join(f"{plain(rank)} {cases(rank=rank):,}" for rank in model.taxonomy.ranks)
        yield f"Answers by rank: {by_rank}."
    if terms.novelty:
        novel = cases(reason="novel")
        yield f"{novel:,} are unlike any case seen. Of ordinary cases, at most {terms.novelty:.1%} would be."
        if novel >= _FEWEST_FLAGS and novel > max(_MANY_FLAGS, 3 * terms.novelty) * counts.cases.sum():
            yield _POOR_READS if fasta_columns(model.modalities) else _OTHER_MEASUREMENTS
    if not guarantee.promises:
        yield f"The {terms.guarantee} guarantee promises nothing about these decisions."
    elif len(unpromised := counts[(counts.promised == "no") & (counts.decision != "acquire")]):
        found = f"The promise does not cover {unpromised.cases.sum():,} of the finished cases"
        yield f"{found}, {cases(promised='no', decision='answer'):,} of them answered. Their `promised` is no."
    noted = counts[counts.promised == "no"].groupby(counts.note.str.removesuffix(UNFINISHED).str.strip()).cases.sum()
    for note, count in noted.drop("", errors="ignore").nlargest(_MOST_NOTES, keep="first").items():
        yield f"{count:>8,}  {plain(note)}"
    total = 0.0
    for name, count, price in _to_measure(model.modalities, counts[counts.decision == "acquire"]):
        total += price
        yield f"Measure {plain(name)} for {count:,} of them, at a cost of {money(price)}."
    if further := abstained - cases(decision="abstain", next_modality=""):
        found = f"For {further:,} of the abstentions, `next_modality` names a test that was not ordered and might help."
        yield f"{found} If you add it, write it in `{ORDERED}` with {ADDED} in front. No promise covers that."
    if waiting:
        yield f"That is {money(total)} in all. Fill in those cells (`failed` if one cannot be had) and run this again."


def _to_measure(modalities: list[Modality], waiting: pd.DataFrame) -> Iterator[tuple[str, int, float]]:
    """Each modality that is asked for, with its cases and their price. A case pays each fee once."""
    paid = [
        {fee for each in modalities if f"|{each.name}|" in f"|{own}|" for fee in each.fees} for own in waiting.bought
    ]
    for modality in modalities:
        count, price = 0, 0.0
        for kind, fees in zip(waiting.itertuples(), paid, strict=True):
            under_way = WAITING.format(quote(modality.name)) in kind.note
            if f"|{modality.name}|" in f"|{kind.next_modality}|":
                own = modality.cost + sum(amount for fee, amount in modality.fees.items() if fee not in fees)
                fees.update(modality.fees)
                count, price = (count, price) if under_way else (count + kind.cases, price + kind.cases * own)
        if count:
            yield modality.name, count, price
