"""The later cases that `predict` and `update` are given."""

from collections.abc import Iterator
from pathlib import Path

from jsonargparse import Namespace

from alma_lightning.errors import require
from alma_lightning.files.exports import Results
from alma_lightning.files.readers import read_chunks, read_table
from alma_lightning.files.results import open_results
from alma_lightning.files.sequences import is_fasta, read_reads, under_names
from alma_lightning.files.table import Table
from alma_lightning.files.units import require_same_fluids, require_same_units
from alma_lightning.inference.model import FittedModel
from alma_lightning.modality import fasta_columns


def files_read(given: Namespace) -> list[Path]:
    """All that hold cases."""
    fastas = given.fasta.values() if isinstance(given.fasta, dict) else [given.fasta]
    others = [given.get("table"), given.get("taxonomy"), *(given.get("decisions") or ())]
    return [Path(file) for file in (given.input, given.results, *fastas, *others) if file]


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
