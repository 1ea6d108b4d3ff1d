"""A table of cases in, a table of decisions out."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.beliefs import places_for
from alma_lightning.cases import UNLABELLED, Layout
from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.errors import quote, some, warn
from alma_lightning.files.cells import text
from alma_lightning.files.ids import read_ids
from alma_lightning.files.orders import ORDERED
from alma_lightning.files.problems import rows_named
from alma_lightning.files.related import named_groups
from alma_lightning.files.table import Table
from alma_lightning.inference import audits
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.inference.explaining import Explainer, Step
from alma_lightning.inference.familiarity import unfamiliar
from alma_lightning.inference.lineages import Format, lineage_column
from alma_lightning.inference.measurements import Acquire, Measurements
from alma_lightning.inference.on_hand import (
    NEW_BY_RESULTS,
    UNWEIGHED,
    second_opinions,
    unread_results,
    unrecognised_by,
    widened,
)
from alma_lightning.inference.output import NamedOutcome, Notes, Output
from alma_lightning.inference.priorities import Bill, priorities
from alma_lightning.inference.profiles import DriftWatch
from alma_lightning.inference.spelling import BLANK, spell, text_column
from alma_lightning.inference.strata import strata_in
from alma_lightning.policy import Cohort, Read, Reading, situation_of, walk
from alma_lightning.policy.kinship import with_kin
from alma_lightning.predictors.base import CompleteRows, Predictor
from alma_lightning.predictors.reference import ReferencePredictor
from alma_lightning.references.index import Index
from alma_lightning.taxonomy import NO_TAXON, Taxonomy, lowest_of

_CHUNK_NUMBERS = 4_000_000


class Decided(NamedTuple):
    table: pd.DataFrame
    measured: Measurements
    cohort: Cohort
    routes: Routes


@dataclass
class Decider:
    """Decides on one table after another."""

    predictor: Predictor
    calibrated: Calibrated
    classes: list[str]
    layout: Layout
    taxonomy: Taxonomy | None
    indexes: Callable[[], list[Index]]  # of the training rows, for `novelty`. They take a while to build
    acquire: Acquire
    fingerprint: str  # of the model
    keep_going: bool = False  # past a cell that cannot be read
    read_all: bool = True  # the results that a finished case did not ask for
    format: Format | None = None  # another tool's, whose columns are added
    watch: DriftWatch | None = None  # is shown every chunk
    bill: Bill | None = None  # likewise
    decided: int = 0  # the cases so far
    on_hand: int = 0  # those that have such results
    contradicted: int = 0  # those in which they speak for a class outside the set

    def __post_init__(self) -> None:
        self.encoders, self.names = self.predictor.encoders, self.predictor.names
        columns = [name for encoder in self.encoders for name in encoder.modality.columns]
        strata = [self.layout.strata] if self.layout.strata and self.layout.strata not in columns else []
        orders = [ORDERED] if self.layout.within_orders else []
        group = [self.layout.group] if self.layout.group and self.layout.group not in (*columns, *strata) else []
        self.columns = [*columns, *strata, *orders, *group, self.layout.id_column or "id"]
        self._hinted: set[int] = set()

    def decide(self, cases: Table) -> pd.DataFrame:
        tables = [decided.table for decided in self.in_chunks(cases)]
        return tables[0] if len(tables) == 1 else pd.concat(tables)

    @property
    def chunk_rows(self) -> int:
        numbers_a_row = sum(encoder.width + places_for(len(self.classes)) for encoder in self.encoders)
        return max(_CHUNK_NUMBERS // numbers_a_row, 100)

    def anew(self, decided: int) -> Self:
        """For the cases that come after so many. It has counted nothing yet."""
        assert self.watch and self.bill
        other = copy(self)
        other.watch, other.bill = self.watch.anew(), Bill(self.bill.prices, self.bill.budget)
        other.decided, other.on_hand, other.contradicted = decided, 0, 0
        return other

    def counts(self) -> list[Any]:
        """All that it has gathered for the whole input, as numbers and tensors."""
        assert self.watch and self.bill
        return [self.on_hand, self.contradicted, self.watch.counts(), self.bill.items()]

    def add_counts(self, counts: list[Any]) -> None:
        assert self.watch and self.bill
        self.on_hand, self.contradicted = self.on_hand + counts[0], self.contradicted + counts[1]
        self.watch.add_counts(*counts[2])
        self.bill.add_items(*counts[3])

    def in_chunks(self, cases: Table) -> Iterator[Decided]:
        """Decide on as many cases at a time as fit in memory."""
        if len(cases) <= (size := self.chunk_rows):
            yield self.decide_at_once(cases)
            return
        for first in range(0, len(cases), size):
            yield self.decide_at_once(cases.take(slice(first, first + size)))

    def explain(self, case: Table) -> list[Step]:
        explainer, cells = self.follow(case)
        return explainer.steps(0, cells)

    @torch.no_grad()
    def follow(self, case: Table) -> tuple[Explainer, pd.DataFrame]:
        """The case's walk, and its cells under the names that the model knows."""
        measured, modalities = self._measurements(case), [encoder.modality for encoder in self.encoders]
        with measured.table.naming_cases(self.layout.id_column), measured.problems:
            cohort = self._cohort(measured)
            routes, end = self.walk(cohort, measured.read)
        _withhold(routes, end, measured.doubted)
        return Explainer(modalities, self.classes, self.calibrated, cohort, routes, end), measured.table.cells

    @torch.no_grad()
    def beliefs(self, cases: Table, masks: Tensor) -> pd.DataFrame:
        """From these modalities (cases, modalities) alone. A case that lacks any of its own, or has none, gets NaN."""
        measured, had = self._measurements(cases), torch.zeros(masks.shape, dtype=torch.bool)
        with measured.table.naming_cases(self.layout.id_column), measured.problems:
            cohort = self._cohort(measured)
            for modality in masks.any(0).nonzero()[:, 0].tolist():
                rows = masks[:, modality].nonzero()[:, 0]
                had[rows, modality] = measured.read(rows, torch.full_like(rows, modality)) == Reading.PRESENT
        _warn_of_notes(measured)
        complete = ((had & cohort.within_reach(masks)) == masks).all(1) & masks.any(1)
        belief = cohort.believe(complete.nonzero()[:, 0], masks[complete])
        names = [*self.classes, "aleatoric", "epistemic", "unfamiliar"]
        figures = torch.full((len(cases), len(names)), torch.nan, dtype=torch.float64)
        figures[complete] = torch.column_stack(
            [belief.in_full(len(self.classes)), *belief[1:], self._unfamiliar(cohort, had)[complete]]
        )
        return pd.DataFrame(figures.numpy(), cases.cells.index, names)

    @torch.no_grad()
    def measure_all(self, cases: Table) -> Measurements:
        """Read whatever these cases have, with no regard to their orders or their strata."""
        measured = self._measurements(cases)
        with measured.table.naming_cases(self.layout.id_column), measured.problems:
            measured.check(torch.ones(len(cases), len(self.names), dtype=torch.bool))
        return measured

    @torch.no_grad()
    def encode(self, cases: Table) -> tuple[Cohort, Tensor]:
        """These cases with the features of all that they have, and which modalities (rows, modalities) those are."""
        measured, rows = self._measurements(cases), torch.arange(len(cases))
        with measured.table.naming_cases(self.layout.id_column), measured.problems:
            cohort = self._cohort(measured)
            readings = [measured.read(rows, torch.full_like(rows, modality)) for modality in range(len(self.names))]
        _warn_of_notes(measured)
        return cohort, torch.stack(readings, 1) == Reading.PRESENT

    def walk(self, cohort: Cohort, read: Read | None) -> tuple[Routes, NamedOutcome]:
        """Take the cases as far as they go. Test rows come this way too."""
        calibrated = self.calibrated
        routes = walk(cohort, calibrated.policy, calibrated.guarantee, calibrated.thresholds, read, calibrated.margins)
        end = calibrated.guarantee.outcome(routes, calibrated.thresholds)
        return routes, self._name(routes, end, cohort.features, routes.bought)

    def _name(self, routes: Routes, end: Outcome, features: Sequence[Tensor], known: Tensor) -> NamedOutcome:
        """Say what each case is called: its class, a coarser taxon, or nothing. `known` is (rows, modalities)."""
        belief, taxonomy, depth = routes.beliefs_at(end), self.taxonomy, self.calibrated.guarantee.terms.depth
        if routes.kin is not None:
            end.sets = with_kin(end.sets, belief, routes.kin)
        if taxonomy:
            rank, taxon = taxonomy.lowest(end.sets, belief.shortlist)
            likeliest = belief.classes_at(belief.probabilities.where(end.sets, -1).argmax(1, keepdim=True))[:, 0]
            lineage = taxonomy.of_classes(likeliest).masked_fill((end.stage == NOTHING)[:, None], NO_TAXON)
            support = taxonomy.support(belief, lineage)
        else:
            rank, taxon = end.answered.long() - 1, belief.classes_at(end.sets.byte().argmax(1, keepdim=True))[:, 0]
            lineage = support = torch.empty(len(rank), 0)
        novel = routes.set_aside[end.step, torch.arange(len(rank))] & (routes.awaiting == NOTHING)
        rank, finest = rank.masked_fill(novel, -1), depth + novel.long()  # what is not recognised gets no known name
        novel &= known[:, ~self.predictor.circumstances].any(1)  # or nothing has looked at the specimen
        unnamed, novel = novel, novel & ~routes.failed.any(1)  # what failed might have recognised it
        if novelty := self.calibrated.novelty:
            judged = novelty.judge(self.indexes(), features, known, taxonomy)
            unnamed, novel = unnamed | judged.novel, novel | judged.novel
            rank = judged.rank.where(unnamed, rank)
            taxon = judged.taxon.where(unnamed, taxon)
            lineage = judged.lineage.where(unnamed[:, None], lineage)
            support = judged.support.where(unnamed[:, None], support)
        rank = rank.masked_fill((routes.awaiting != NOTHING) | (end.stage == NOTHING), -1)
        if depth:
            is_sure = (torch.arange(lineage.shape[1]) >= rank.maximum(finest)[:, None]) & (rank >= 0)[:, None]
            rank, taxon = lowest_of(lineage, is_sure & (lineage != NO_TAXON))
        end.answered, taxon = rank == depth, taxon.masked_fill(rank < 0, NO_TAXON)
        named = {"rank": rank, "taxon": taxon, "lineage": lineage, "support": support}
        return NamedOutcome(**vars(end), **named, novel=novel, doubted=torch.zeros_like(novel))

    def _of_specimens(self, features: Sequence[Tensor], routes: Routes, end: NamedOutcome) -> dict[str, Any]:
        """The columns that only a model with ranks or with references has."""
        columns = {"lineage": lineage_column(self.taxonomy, end)} if self.taxonomy else {}
        wants_strands = bool(self.format and "strand" in self.format.written)
        strands = np.where(end.stage != NOTHING, "+", "") if wants_strands else None
        if isinstance(self.predictor, ReferencePredictor):
            closest = self.predictor.closest(features, routes.bought & self.predictor.compared, strands=wants_strands)
            columns |= {"nearest": text_column(closest.ids), "similarity": closest.similarity}
            strands = closest.strands
        if self.format and self.taxonomy:
            columns |= self.format.columns(self.taxonomy, end) | {"strand": strands}
        return columns

    def _measurements(self, cases: Table) -> Measurements:
        table = self.layout.blanked(cases.select(self.columns))
        return Measurements(self.encoders, cases, table, self.layout, self.acquire, self.keep_going)

    def _cohort(self, measured: Measurements) -> Cohort:
        count, ordered = len(measured.table), measured.orders() if self.layout.within_orders else None
        groups = torch.arange(count)
        if self.watch and count and self.layout.group in measured.table:  # one group's cases are no sample of a batch
            names = named_groups(measured.table.cells, read_ids(measured.table, None), self.layout.group)
            groups = torch.from_numpy(names.factorize()[0])
        rows = CompleteRows(measured.features, torch.full([count], UNLABELLED), groups, ordered=ordered)
        cohort = Cohort.of(self.predictor, rows)
        cohort.strata = self._strata(measured.table)
        return cohort

    @torch.no_grad()
    def decide_at_once(self, cases: Table) -> Decided:
        measured = self._measurements(cases)
        table = measured.table
        with table.naming_cases(self.layout.id_column), measured.problems:
            cohort = self._cohort(measured)
            routes, end = self.walk(cohort, measured.read)
            if self.watch:
                self.watch.add(measured.features, routes, end)
            further = self.further_tests(cohort, routes, end)
            end, unpromised, remarks = self._with_results_on_hand(measured, cohort, routes, end)
            _withhold(routes, end, measured.doubted)
        self._hint_at_renamed_columns(table, routes.awaited)
        ids = table.cells.get(self.columns[-1], pd.RangeIndex(self.decided + 1, self.decided + len(table) + 1))
        self.decided += len(table)
        output = Output(self.names, self.classes, self.taxonomy, self.calibrated, self.layout.strata, self.fingerprint)
        unpromised = measured.notes | self._unusual_orders(cohort) | unpromised
        columns = output.columns(routes, end, unpromised, remarks, further.masked_fill(end.doubted, NOTHING))
        columns |= self._of_specimens(measured.features, routes, end)
        columns |= self._audits(table, cohort, routes, end)
        priority = priorities(self.calibrated.settling, self.calibrated.policy.prices, cohort, routes, end)
        columns["priority"] = priority.numpy()
        if self.bill:
            self.bill.add(routes, measured.pending, priority)
        decisions = pd.DataFrame({"id": ids.array, **columns}, index=cases.cells.index, copy=False)
        return Decided(decisions, measured, cohort, routes)

    def _unfamiliar(self, cohort: Cohort, bought: Tensor) -> Tensor:
        return unfamiliar(self.calibrated.surroundings, self.predictor.encoders, cohort.features, bought)

    def _audits(self, table: Table, cohort: Cohort, routes: Routes, end: NamedOutcome) -> dict[str, Any]:
        """The columns of a model under audit. A case without an id cannot be followed up, and gets empty cells."""
        if not (share := self.calibrated.guarantee.terms.audit):
            return {}
        ids = text(table.cells.get(self.columns[-1], pd.Series("", table.cells.index)))
        if (nameless := torch.tensor((ids == "").to_numpy())).any():
            warn(f"{table.source} has cases with no {quote(self.columns[-1])}, and those cannot be audited. Add ids.")
        chance = audits.chances(share, self._unfamiliar(cohort, routes.bought)) * (end.rank >= 0)
        drawn = audits.are_drawn(self.calibrated.secret, ids, chance).long().masked_fill(nameless, BLANK)
        return {"audit": spell(["no", "yes"], drawn), "audit_chance": chance.masked_fill(nameless, torch.nan).numpy()}

    def _unusual_orders(self, cohort: Cohort) -> Notes:
        if cohort.available is None:
            return {}
        words = "Its order lacks {}, which every calibration row had."
        return {
            words.format(quote(self.names[modality])): ~cohort.available[:, modality]
            for modality in self.calibrated.always_ordered
        }

    def _with_results_on_hand(
        self, measured: Measurements, cohort: Cohort, routes: Routes, end: NamedOutcome
    ) -> tuple[NamedOutcome, Notes, Notes]:
        """The outcome, the notes that take a guarantee away, and those that do not."""
        if not self.read_all or not (unread := unread_results(measured, routes)).any():
            return end, {}, {}
        guarantee = self.calibrated.guarantee
        opinions = second_opinions(self.predictor, guarantee, measured, cohort, routes, unread)
        wider, remarks = widened(routes, end, *opinions, self.classes)
        known = routes.bought | (unread & (measured.readings == Reading.PRESENT))
        if (strangers := unrecognised_by(known, cohort, routes, end)).any():
            remarks[NEW_BY_RESULTS] = strangers
        self.on_hand += int(unread.any(1).sum())
        self.contradicted += int(((wider.sets != end.sets).any(1) | strangers).sum())
        unweighed = {UNWEIGHED: unread.any(1)} if self.predictor.asks_questions else {}
        if guarantee.certifies_answers:  # a wider set would remove an answer that was certified
            return end, unweighed | remarks, {}
        if not remarks:
            return end, unweighed, {}
        routes.set_aside[end.step[strangers], strangers.nonzero()[:, 0]] = True
        judged_by = known.where(strangers[:, None], routes.bought)
        return self._name(routes, wider, cohort.features, judged_by), unweighed, remarks

    def further_tests(self, cohort: Cohort, routes: Routes, end: NamedOutcome) -> Tensor:
        """For a case that is referred and has used up its order, a modality (rows,) that would help; else NOTHING."""
        further = torch.full_like(routes.awaiting, NOTHING)
        rows = ((end.rank < 0) & (routes.awaiting == NOTHING) & (end.stage != NOTHING)).nonzero()[:, 0]
        if cohort.available is not None and len(rows):
            policy, believed = self.calibrated.policy, routes.beliefs_at(end).probabilities[rows]
            further[rows] = policy.beyond_the_order(situation_of(policy.prices, cohort, routes, rows, believed))
        return further

    def _strata(self, table: Table) -> Tensor | None:
        strata = strata_in(table, self.layout.strata, self.calibrated.strata)
        if strata is not None and self.calibrated.strata and (others := strata == len(self.calibrated.strata)).any():
            where = f"{table.source}, {rows_named(table.cells.index[others.numpy()])}"
            known = f"{quote(self.layout.strata)} is none of {some(self.calibrated.strata, 10)}"
            warn(f"{where}: {known}. Such a case gets the strictest thresholds, and no guarantee.")
        return strata

    def _hint_at_renamed_columns(self, table: Table, awaited: Tensor) -> None:
        """Rather than have a measurement bought twice."""
        for modality in set(awaited.any(0).nonzero()[:, 0].tolist()) - self._hinted:
            self._hinted.add(modality)
            for name in self.encoders[modality].modality.columns:
                if name not in table and (other := table.probably_renamed(name)):
                    lacking = f"{table.source} has no column {quote(name)}"
                    warn(f"{lacking}, but has {quote(other)}. If that is it, rename it.")
                    break


def _withhold(routes: Routes, end: NamedOutcome, doubted: Tensor) -> None:
    """A case (rows,) with a cell that fails the range checks rules out no class, and asks for nothing more."""
    if doubted.any():
        routes.awaiting[doubted], routes.awaited[doubted] = NOTHING, False
        end.doubted, end.sets[doubted], end.answered[doubted] = doubted, True, False
        end.rank[doubted], end.taxon[doubted], end.lineage[doubted] = -1, NO_TAXON, NO_TAXON


def _warn_of_notes(measured: Measurements) -> None:
    """Where the result has no column for them."""
    for words, rows in measured.notes.items():
        warn(f"{measured.table.source}, {rows_named(measured.table.cells.index[rows.numpy()], 3)}: {words}")
