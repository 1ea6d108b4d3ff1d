"""A table of cases in, a table of decisions out."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning import drift
from alma_lightning.beliefs import Belief, places_for, set_sizes
from alma_lightning.cases import UNLABELLED, Layout
from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.errors import quote, some, warn
from alma_lightning.files.headers import probably_renamed, select_columns
from alma_lightning.files.orders import ORDERED
from alma_lightning.files.problems import naming_cases, rows_named, source_of
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.inference.measurements import Acquire, Measurements
from alma_lightning.inference.spelling import BLANK, spell, spell_lists, text_column
from alma_lightning.inference.strata import strata_in
from alma_lightning.policy import Cohort, Read, further_test, walk
from alma_lightning.predictors.base import CompleteRows, Predictor
from alma_lightning.references.index import Index
from alma_lightning.taxonomy import NO_TAXON, Taxonomy

MOST_NAMED_IN_A_SET = 20  # with ranks, or beyond 1,000 classes
_CHUNK_NUMBERS = 4_000_000
_DRIFT_CHUNKS, _DRIFT_ROWS_A_CHUNK = 100, 1000
UNFINISHED = "It is unfinished."
FURTHER = "{} might settle it, but no promise covers a test that is added now."
_MOST_NOTES = 4  # of one case


class Decision(IntEnum):
    ABSTAIN = 0
    ACQUIRE = 1
    ANSWER = 2


class Reason(IntEnum):
    """Why a case has no answer."""

    ALEATORIC = 0
    EPISTEMIC = 1
    MISSING = 2
    NOVEL = 3


@dataclass
class NamedOutcome(Outcome):
    """A novel case is not `answered`, but keeps its set, so the promise covers it too."""

    rank: Tensor  # 0 for a class, more for a coarser taxon, and -1 for no answer
    taxon: Tensor  # within that rank
    novel: Tensor


@dataclass
class Decider:
    """Decides on one table after another, and keeps a sample of what they bought to check for drift."""

    predictor: Predictor
    calibrated: Calibrated
    classes: list[str]
    layout: Layout
    taxonomy: Taxonomy | None
    indexes: list[Index]  # of the training rows, for `novelty`
    acquire: Acquire
    fingerprint: str  # of the model
    keep_going: bool = False  # past a cell that cannot be read

    def __post_init__(self) -> None:
        self.encoders, self.names = self.predictor.encoders, self.predictor.names
        columns = [name for encoder in self.encoders for name in encoder.modality.columns]
        strata = [self.layout.strata] if self.layout.strata and self.layout.strata not in columns else []
        orders = [ORDERED] if self.layout.within_orders else []
        self.columns = [*columns, *strata, *orders, self.layout.id_column or "id"]
        self._decided = 0
        self._hinted: set[int] = set()
        self._sampled: list[list[Tensor]] = []  # for each chunk and modality, some features

    @torch.no_grad()
    def decide(self, cases: pd.DataFrame) -> pd.DataFrame:
        numbers_a_row = sum(encoder.width + places_for(len(self.classes)) for encoder in self.encoders)
        size = max(_CHUNK_NUMBERS // numbers_a_row, 100)
        if len(cases) <= size:
            return self._decide(cases)
        return pd.concat([self._decide(cases.iloc[first : first + size]) for first in range(0, len(cases), size)])

    def walk(self, cohort: Cohort, read: Read) -> tuple[Routes, NamedOutcome]:
        """Take the cases as far as they go. Test rows come this way too."""
        own = self.calibrated
        routes = walk(cohort, own.policy, own.guarantee, own.thresholds, read, own.margins)
        return routes, self._name(routes, cohort.features)

    def warn_of_drift(self) -> None:
        for modality, parts in enumerate(zip(*self._sampled, strict=True)):
            encoder, usual = self.encoders[modality], self.calibrated.profile_of(modality)
            if usual is None or sum(map(len, parts)) < drift.FEWEST_ROWS:
                continue
            if columns := encoder.drifted_columns(torch.cat(parts), usual):
                where = f"{quote(encoder.modality.name)} (column {some(columns)})"
                found = f"These cases look unlike the calibration rows in {where}"
                warn(f"{found}, so the promise may not hold for them. Check the units and the source.")

    def _name(self, routes: Routes, features: Sequence[Tensor]) -> NamedOutcome:
        """Say what each case is called in the end: its class, a coarser taxon, or nothing."""
        end = self.calibrated.guarantee.outcome(routes, self.calibrated.thresholds)
        belief = routes.beliefs_at(end)
        if self.taxonomy:
            rank, taxon = self.taxonomy.lowest(end.sets, belief.shortlist)
        else:
            rank, taxon = end.answered.long() - 1, belief.classes_at(end.sets.byte().argmax(1, keepdim=True))[:, 0]
        novel = torch.zeros_like(end.answered)
        if novelty := self.calibrated.novelty:
            novel, coarser, coarser_taxon = novelty.judge(self.indexes, features, routes.bought, self.taxonomy)
            rank, taxon = coarser.where(novel, rank), coarser_taxon.where(novel, taxon)
        rank = rank.masked_fill((routes.awaiting != NOTHING) | (end.stage == NOTHING), -1)
        end.answered = rank == 0
        return NamedOutcome(**vars(end), rank=rank, taxon=taxon.masked_fill(rank < 0, NO_TAXON), novel=novel)

    def _decide(self, cases: pd.DataFrame) -> pd.DataFrame:
        table = self.layout.blanked(select_columns(cases, self.columns))
        measured = Measurements(self.encoders, cases, table, self.layout, self.acquire, self.keep_going)
        unlabelled = CompleteRows(measured.features, torch.full([len(table)], UNLABELLED), torch.arange(len(table)))
        with naming_cases(table, self.layout.id_column), measured.problems:
            ordered = measured.orders() if self.layout.within_orders else None
            cohort = Cohort.of(self.predictor, unlabelled._replace(ordered=ordered))
            cohort.strata = self._strata(table)
            routes, end = self.walk(cohort, measured.read)
        further = self._further_tests(cohort, routes, end)
        self._hint_at_renamed_columns(table, routes.awaiting)
        if len(self._sampled) < _DRIFT_CHUNKS:
            sample = slice(None, None, len(table) // _DRIFT_ROWS_A_CHUNK + 1)
            bought = routes.bought[sample].T
            self._sampled.append([own[sample][rows] for own, rows in zip(measured.features, bought, strict=True)])
        ids = table.get(self.columns[-1], pd.RangeIndex(self._decided + 1, self._decided + len(table) + 1))
        self._decided += len(table)
        columns = self._output(routes, end, measured.notes, further)
        return pd.DataFrame({"id": ids.array, **columns}, index=cases.index, copy=False)

    def _further_tests(self, cohort: Cohort, routes: Routes, end: NamedOutcome) -> Tensor:
        """For a case that is still open and has used up its order, a modality (rows,) that would help; else NOTHING."""
        further = torch.full_like(routes.awaiting, NOTHING)
        rows = ((end.rank < 0) & (routes.awaiting == NOTHING) & (end.stage != NOTHING)).nonzero()[:, 0]
        if cohort.available is not None and len(rows):
            believed = routes.beliefs_at(end).probabilities[rows]
            further[rows] = further_test(self.calibrated.policy, cohort, routes, rows, believed)
        return further

    def _strata(self, table: pd.DataFrame) -> Tensor | None:
        strata = strata_in(table, self.layout.strata, self.calibrated.strata)
        if strata is not None and self.calibrated.strata and (others := strata == len(self.calibrated.strata)).any():
            where = f"{source_of(table)}, {rows_named(table.index[others.numpy()])}"
            known = f"{quote(self.layout.strata)} is none of {some(self.calibrated.strata, 10)}"
            warn(f"{where}: {known}. Such a case gets the strictest thresholds, and no promise.")
        return strata

    def _hint_at_renamed_columns(self, table: pd.DataFrame, awaiting: Tensor) -> None:
        """Rather than have a measurement bought twice."""
        for modality in set(awaiting.unique().tolist()) - {NOTHING} - self._hinted:
            self._hinted.add(modality)
            for name in self.encoders[modality].modality.columns:
                if name not in table and (other := probably_renamed(table, name)):
                    lacking = f"{source_of(table)} has no column {quote(name)}"
                    warn(f"{lacking}, but has {quote(other)}. If that is it, rename it.")
                    break

    def _output(
        self, routes: Routes, end: NamedOutcome, on_cells: dict[str, Tensor], further: Tensor
    ) -> dict[str, Any]:
        belief, taxonomy = routes.beliefs_at(end), self.taxonomy
        begun, waiting, named = end.stage != NOTHING, routes.awaiting != NOTHING, end.rank >= 0
        decision = torch.where(named, Decision.ANSWER, torch.where(waiting, Decision.ACQUIRE, Decision.ABSTAIN))
        of_the_set = belief.probabilities.where(end.sets, 0).sum(1)
        probability = of_the_set.where(named & ~end.novel, belief.probabilities.amax(1))
        reason = torch.where(belief.epistemic >= belief.aleatoric, Reason.EPISTEMIC, Reason.ALEATORIC)
        reason = reason.masked_fill(~begun | (routes.failed.any(1) & ~waiting), Reason.MISSING)
        reason = reason.masked_fill(named, BLANK).masked_fill(end.novel, Reason.NOVEL)
        taxa = taxonomy.names if taxonomy else [self.classes]
        notes = on_cells | self._unpromised(routes, end)
        promised = ~torch.stack(list(notes.values())).any(0)
        for modality in set(further.unique().tolist()) - {NOTHING}:
            notes[FURTHER.format(quote(self.names[modality]))] = further == modality
        noted = torch.stack(list(notes.values()), 1)  # (rows, notes)
        answers = zip(end.rank.tolist(), end.taxon.tolist(), strict=True)

        def rounded(figures: Tensor) -> np.ndarray:
            return figures.where(begun, torch.nan).numpy().round(6)

        return {
            "decision": spell([each.name.lower() for each in Decision], decision),
            "label": text_column([taxa[rank][taxon] if rank >= 0 else "" for rank, taxon in answers]),
            "set": self._spell_sets(belief, end.sets),
            "stage": spell(self.names, end.stage),
            "next_modality": spell(self.names, routes.awaiting.maximum(further)),
            "cost": end.cost.numpy().round(9),
            "aleatoric": rounded(belief.aleatoric),
            "epistemic": rounded(belief.epistemic),
            "reason": spell([each.name.lower() for each in Reason], reason),
            "probability": rounded(probability),
            "bought": spell_lists(self.names, routes.purchases),
            "promised": spell(["no", "yes"], promised.long()),
            "rank": spell(taxonomy.ranks if taxonomy else [""], end.rank),
            "model": spell([self.fingerprint], torch.zeros_like(end.rank)),
            "note": _spell_notes(list(notes), noted),
        }

    def _unpromised(self, routes: Routes, end: NamedOutcome) -> dict[str, Tensor]:
        """Give each reason why no promise covers a case, with the cases (rows,) that it holds for."""
        guarantee, strata = self.calibrated.guarantee, self.calibrated.strata
        reasons = {}
        for modality in routes.failed.any(0).nonzero()[:, 0].tolist():
            reasons[f"The measurement {quote(self.names[modality])} failed."] = routes.failed[:, modality]
        if self.calibrated.novelty:
            reasons["It is unlike any case in training."] = end.novel
        if strata:
            reasons[f"Its {quote(self.layout.strata)} is no known stratum."] = routes.strata == len(strata)
        if guarantee.about_answers and self.taxonomy:
            reasons["Only answers of one class are certified."] = end.rank > 0
        if not guarantee.promises:
            reasons[f"`guarantee: {guarantee.terms.guarantee}` promises nothing."] = torch.ones_like(end.novel)
        return reasons | {UNFINISHED: routes.awaiting != NOTHING}

    def _spell_sets(self, belief: Belief, sets: Tensor) -> Any:
        ranked = belief.probabilities.argsort(dim=1, descending=True, stable=True)
        members = belief.classes_at(ranked).where(sets.gather(1, ranked), BLANK)
        if belief.shortlist is None and not self.taxonomy:
            return spell_lists(self.classes, members)
        members = members[:, :MOST_NAMED_IN_A_SET]
        more = set_sizes(sets, len(self.classes)) - (members != BLANK).sum(1)
        return spell_lists(self.classes, members, more)


def _spell_notes(notes: list[str], noted: Tensor) -> Any:
    """Join each case's first few notes. `noted` is (rows, notes)."""
    firsts = noted.byte().argsort(dim=1, descending=True, stable=True)[:, :_MOST_NOTES]
    more = (noted.sum(1) - _MOST_NOTES).clamp_min(0)
    return spell_lists(notes, firsts.where(noted.gather(1, firsts), BLANK), more, joint=" ")
