"""A user's own table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from warnings import catch_warnings

import numpy as np
import pandas as pd
import torch
from lightning.pytorch.trainer.states import TrainerFn

from alma_lightning.cases import Cases, Layout, Sizes, Split
from alma_lightning.errors import require, require_positive
from alma_lightning.files.atomic import OWNER_ONLY, in_bytes, mode_like, require_room
from alma_lightning.files.cells import text
from alma_lightning.files.dates import zone_named
from alma_lightning.files.exports import Results
from alma_lightning.files.fasta import Fastas
from alma_lightning.files.ids import read_ids
from alma_lightning.files.lineages import LINEAGE
from alma_lightning.files.log import is_log, read_log
from alma_lightning.files.problems import Problems
from alma_lightning.files.readers import read_frame, read_table
from alma_lightning.files.related import copies, likely_group, named_as_an_id
from alma_lightning.files.results import open_results
from alma_lightning.files.sequences import ID, is_fasta, read_references
from alma_lightning.files.table import Table
from alma_lightning.files.units import require_same_fluids, require_same_units
from alma_lightning.modalities import Modality
from alma_lightning.modality import fasta_columns
from alma_lightning.training.features import disk_for_features
from alma_lightning.training.plan import check_modalities, fit_encoders

from . import checks, groups
from .loading import LoadingDataModule
from .ranks import Ranks

if TYPE_CHECKING:
    CaseTable: TypeAlias = str | Path | pd.DataFrame
    LongTable: TypeAlias = Results | dict[str, Any] | None
else:
    CaseTable, LongTable = str | Path, Results | None  # in a config

_MAKE_ROOM = "Free some, or name another `cache` or `default_root_dir`. What is written already is kept."


class TableDataModule(LoadingDataModule):
    """One table: a row for each case, a column for the label, and columns for each modality.

    Args:
        path: CSV, TSV (either may be gzipped), Parquet, Excel, SQLite, SAS, Stata or SPSS. From Python, also a
            DataFrame. Or a folder of pictures with a subfolder for each class, whose columns are id, photo and label.
            Or FASTA, which has the columns id and sequence, and one for each rank of its lineages. Or the log of
            `alma serve`. Or shards in webdataset's format: one, a folder, or a pattern such as a-{00..99}.tar.
        label: The column of classes. An empty label puts the row in the pool.
        modalities: Each with a name, a cost and its columns, in the order of buying.
        id: The column that names a case. It is kept as text.
        group: A column such as patient or tray. A group never straddles two splits. false says that a column which
            looks like one is none.
        fasta: A FASTA file that holds the DNA modality's sequences, under the cases' ids; or one for each, by name.
        validation: The share (below 1) or number of complete, labelled rows that steer training.
        calibration: The share or number of them that set the thresholds. With cross, all but the test rows train, and
            calibrate out of fold. auto takes a fifth if that gives every guaranteed class ample rows or if cross
            cannot run, and else cross.
        test: The share or number of them that only report.
        initial_labels: To simulate labelling: show this many training labels, and hide the rest for the oracle.
        cache: The folder for shards, frozen features and a large table's text.
        workers: Processes that decode images, for each device.
        empty: More spellings of an empty cell, such as UNK or -999.
        sheet: The sheet of a workbook, or the table or view of a database, if it has several.
        charset: Of a text file that is not UTF-8, such as cp1252.
        split_column: A column that gives each row's split: train, validation, calibration or test.
        ranks: Columns of coarser labels, finest first, such as [genus, family, order].
        strata: A column such as sex or site. The guarantee is kept within each of its values.
        date: The column of a case's own date or time, from which the `hours` of its results count.
        results: A second table with one row for each result. Each test becomes a column.
        taxonomy: The lineages of a FASTA `path`, as QIIME 2 writes them. Null takes them from its headers.
        timezone: That of the `date` and the results' times, where they name none, such as Europe/Berlin.
        batch_size: Of its loaders. A Cascade's trainings have their own.
    """

    usual_calibration: float = 0.2  # where `auto` takes a split

    def __init__(
        self,
        path: CaseTable,
        label: str,
        modalities: Sequence[Modality],
        id: str | None = None,
        group: str | Literal[False] | None = None,
        fasta: str | Path | dict[str, str] | None = None,
        validation: float = 0.15,
        calibration: float | Literal["auto", "cross"] = "auto",
        test: float = 0.15,
        initial_labels: int | None = None,
        cache: str | Path = "~/.cache/alma",
        workers: int = 0,
        empty: Sequence[str | int | float] = (),
        sheet: str | int | None = None,
        charset: str | None = None,
        split_column: str | None = None,
        ranks: Sequence[str] = (),
        strata: str | None = None,
        date: str | None = None,
        results: LongTable = None,
        taxonomy: str | Path | None = None,
        timezone: str | None = None,
        batch_size: int = 64,
    ) -> None:
        super().__init__()
        self._frame: pd.DataFrame | None = path if isinstance(path, pd.DataFrame) else None
        file = path if self._frame is None else "The table"
        self.path, self.cache, self.split_column = Path(file).expanduser(), Path(cache).expanduser(), split_column
        self.label, self.id, self.fasta = label, id or (ID if is_fasta(self.path) else None), fasta
        self.group, self._is_ungrouped = group or None, group is False
        self.taxonomy = Path(taxonomy).expanduser() if taxonomy else None
        require(is_fasta(self.path) or not taxonomy, "`taxonomy` goes with a FASTA `path`. A table has its `ranks`.")
        self.ranks, self.strata = [ranks] if isinstance(ranks, str) else list(ranks), strata
        self.date, self.results = date, Results(**results) if isinstance(results, dict) else results
        self.timezone = timezone and zone_named(timezone).key
        self._of_tests: dict[str, Any] = {}  # their units and fluids, once the results are read
        self._account: list[str] = []
        self.added_classes: dict[str, dict[str, str]] = {}
        self.empty = [empty] if isinstance(empty, str) else list(map(str, empty))
        self.sheet, self.charset = None if sheet is None else str(sheet), charset
        self.modalities = [Modality.of(modality) for modality in modalities]
        sound = calibration in ("auto", "cross") or not isinstance(calibration, str)
        require(sound, "`calibration` is a share, a count, or the word auto or cross.")
        self.cross = None if calibration == "auto" else calibration == "cross"
        held_out = self.usual_calibration if isinstance(calibration, str) else calibration
        self.sizes = Sizes(test, 0, 0) if self.cross else Sizes(test, held_out, validation)
        self.initial_labels, self.workers, self.batch_size = initial_labels, workers, batch_size
        check_modalities(self.modalities)
        sound = all(0 <= size < np.inf for size in self.sizes)
        require(sound, "`validation`, `calibration` and `test` are shares or counts.")
        require(workers >= 0, f"workers must be 0 or more, not {workers}.")
        require_positive(initial_labels=initial_labels, batch_size=batch_size)
        self._source: Cases | None = None

    def read_columns(self, names: list[str]) -> Table:
        """Those of these columns that the table has, whether or not the job uses them."""
        return self._with_columns(self.read_cases().written, names)

    def _read(self) -> Table:
        """Subclasses make their table here."""
        table = self._read_also([])
        if is_log(self.path):  # it holds the results and the reads themselves
            return table
        if self.results:
            table = self._with_results(table, self.results)
        if self.fasta:
            fasta = Fastas(self.fasta, self.id, fasta_columns(self.modalities), self.charset)
            table = fasta.fill(table)
            fasta.warn_of_unmatched()
        return table

    def _read_also(self, others: list[str]) -> Table:
        columns = [name for modality in self.modalities for name in modality.columns]
        wanted = list(dict.fromkeys(name for name in (*self._roles().values(), *columns, *others) if name))
        if self._frame is not None:
            return read_frame(self._frame, wanted)
        if is_log(self.path):
            return read_log(self.path, list(filter(None, self._roles().values()))).select(wanted)
        if is_fasta(self.path):
            return read_references(self.path, self.taxonomy, self.charset, wanted).select([*wanted, LINEAGE])
        table = read_table(self.path, wanted, self.sheet, self.charset, self.cache)
        if self.results and self.results.lie_in(self.path, self.sheet):
            # Where a case's rows differ, its id is named as repeated.
            return table.holding(table.cells.drop_duplicates([name for name in table if name not in others]))
        return table

    def _with_results(self, table: Table, settings: Results) -> Table:
        filled_by_fasta = fasta_columns(self.modalities).values() if self.fasta else ()
        columns = [name for modality in self.modalities for name in modality.columns if name not in filled_by_fasta]
        tests, layout = [name for name in columns if name not in table], self._layout(self.modalities)
        with open_results(settings, tests, layout.for_results(), self.charset) as results:
            table, self._account = results.fill(table), results.account()
            require_same_fluids(results.entries.fluids)
            require_same_units(results.units)
            results.warn_of_absent_tests()
        self._of_tests = {"units": results.units, "fluids": results.entries.fluids}
        return table

    def _layout(self, modalities: list[Modality]) -> Layout:
        empty_in = {column: modality.empty for modality in modalities if modality.empty for column in modality.columns}
        layout = Layout(self.id, self.empty, self.label, self.strata, empty_in, cross=bool(self.cross), date=self.date)
        results = (
            {name: value for name, value in vars(self.results).items() if name != "path"} if self.results else None
        )
        return layout._replace(group=self.group, timezone=self.timezone, results=results, **self._of_tests)

    def _with_columns(self, table: Table, names: list[str]) -> Table:
        has_own_reader = type(self)._read is not TableDataModule._read  # noqa: SLF001
        if not has_own_reader and set(names) - set(table):
            with catch_warnings(action="ignore"):  # the first reading gave them
                table = self._read_also(names)
        return table.select(names)

    def _relate(self, cases: Cases) -> None:
        """Give each row its group, and note what speaks against these groups."""
        self._groups = groups.Groups(cases.table, cases.ids, self.group)
        columns = list(dict.fromkeys(name for modality in cases.modalities for name in modality.columns))
        originals = copies(cases.table[columns], cases.labels.numpy())
        self._groups.join_copies(originals)
        if len(self._groups.renamed):
            joined = self._groups.keys()
            parted = self.split_column and text(cases.table[self.split_column]).groupby(joined).nunique().max() > 1
            cases.notes.append(groups.note_on_copies(cases.table.index, originals, kept_together=not parted))
            self._groups.renamed = self._groups.renamed[:0] if parted else self._groups.renamed
        cases.groups = torch.from_numpy(self._groups.keys())
        if self.group:
            cases.notes += groups.note_on_gaps(cases.table[self.group])
        elif not self._is_ungrouped:
            roles = self._roles().values()
            others = [name for name in (*cases.table, *cases.written.others) if name not in roles]
            suspects = self._with_columns(cases.written, list(dict.fromkeys(filter(named_as_an_id, others))))
            cases.likely_groups = [
                str(name) for name, cells in suspects.cells.items() if likely_group(cells, cases.labels.numpy())
            ]

    def _unseen(self, table: Table) -> np.ndarray:
        """(rows,) to test on, whose classes the model is not to know."""
        return np.zeros(len(table), bool)

    def _roles(self) -> dict[str, str | None]:
        roles = {"the id": self.id, "the label": self.label, "the group": self.group, "the split": self.split_column}
        return (
            roles
            | {"the strata": self.strata, "the date": self.date}
            | {f"rank {place}": name for place, name in enumerate(self.ranks, 1)}
        )

    def prepare_data(self) -> None:
        """Lightning calls this on one rank, before the others read what it has written to the cache."""
        self.read_cases()

    def follow_model(self, layout: Layout) -> None:
        self.follow_orders(layout.within_orders)
        if self.results and layout.results:
            rules = replace(self.results, take=layout.results["take"]), self.timezone or layout.timezone
            if rules != (self.results, self.timezone):
                labels, (self.results, self.timezone) = self.read_cases().table[self.label], rules
                with catch_warnings(action="ignore"):  # the first reading gave them
                    table = self._read()
                    self._source = self._checked(table.holding(table.cells.assign(**{self.label: labels})))

    def amend(self, labels: dict[str, dict[int, str]], classes: dict[str, dict[str, str]]) -> None:
        source = self.read_cases()
        if labels or set(classes) - set(source.classes):
            table = source.table.copy(deep=False)
            has = {
                name: source.present[modality.name].numpy()
                for modality in source.modalities
                for name in modality.columns
            }
            for name, cells in labels.items():
                column = text(table[name]).copy()
                column.iloc[list(cells)] = list(cells.values())
                table[name] = (written := text(table[name])).where((written != "") & has.get(name, True), column)
            self.added_classes = classes
            self._source = self._checked(source.written.holding(table))

    def read_cases(self) -> Cases:
        if self._source is None:
            self._source = self._checked(self._read())
        return self._source

    def prepare_ahead(self, job: Path) -> Iterator[str]:
        """Fetch the weights and write the shards of a job in that folder, if there is room for all that it writes."""
        cases = self._source or self._as_cases(self._read())
        encoders = fit_encoders(replace(cases, split=torch.full_like(cases.split, Split.TRAIN)))
        needs = Counter(disk_for_features(cases, encoders, job))
        needs[self.cache] += sum(stream.bytes_to_write() for stream in cases.streams.values())
        shares = " and ".join(f"{in_bytes(size)} in {folder}" for folder, size in needs.items() if size)
        yield f"`prepare` and `fit` will write about {shares or 'nothing'}, beside the checkpoints."
        require_room(needs, _MAKE_ROOM)
        self._source = self._source or self._with_shards(cases)

    def _checked(self, table: Table) -> Cases:
        cases = self._as_cases(table)
        require_room({self.cache: sum(stream.bytes_to_write() for stream in cases.streams.values())}, _MAKE_ROOM)
        return self._with_shards(cases)

    def _with_shards(self, cases: Cases) -> Cases:
        for modality in cases.modalities:
            if modality.name in cases.streams:
                modality.encoder_class.fill_stream(modality, cases)
        return cases

    def _as_cases(self, table: Table) -> Cases:
        modalities = checks.resolve_columns(table, self.modalities, self._roles())
        layout = self._layout(modalities)
        table, unseen = checks.blanked_with_warning(table, layout, self.label), self._unseen(table)
        lineages = table[LINEAGE] if is_fasta(self.path) else None
        taxa = table.only([self.label, *self.ranks])
        ranks = Ranks(taxa, lineages, ~unseen, self.added_classes) if self.ranks else None
        named = ranks.labels if ranks else table[self.label]
        # A model that is only put to use reads the cells as its own fit did, and not as this table suggests.
        is_to_fit = not (self.trainer and self.trainer.state.fn in (TrainerFn.TESTING, TrainerFn.PREDICTING))
        with Problems() as problems:
            with problems.noting():
                ids = read_ids(table, self.id)
            with problems.noting():
                classes, labels = checks.classes(named.mask(unseen), list(self.added_classes), table.source)
            with problems.noting():
                parsed = checks.parse(table, modalities, self.id, strictly=is_to_fit)
        cases = Cases.unsplit(table, layout, ids, modalities, parsed)
        cases = replace(cases, classes=classes, labels=labels, unseen=torch.from_numpy(unseen))
        fastas = self.fasta.values() if isinstance(self.fasta, dict) else [self.fasta]
        results = self.results.path if self.results else None
        sources = table.source, self.path, self.taxonomy, results, *fastas
        cases.account, cases.mode = self._account, mode_like(*sources) if self._frame is None else OWNER_ONLY
        cases.users_index = None if self._frame is None else self._frame.index[table.cells.index - 1]
        if ranks:
            cases.taxonomy, cases.coarse = ranks.taxonomy(classes)
            cases.classes = cases.taxonomy.names[0]
        self._relate(cases)
        for modality in modalities:
            if (stream := modality.encoder_class.open_stream(modality, cases, self.cache, self.workers)) is not None:
                cases.streams[modality.name] = stream
        return cases
