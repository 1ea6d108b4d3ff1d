"""The columns of the decisions."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma_lightning.beliefs import Belief, set_sizes
from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.errors import quote
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.inference.spelling import BLANK, spell, spell_lists, text_column
from alma_lightning.taxonomy import Taxonomy

Notes = dict[str, Tensor]  # each sentence, with the cases (rows,) that it is about
MOST_NAMED_IN_A_SET = 20  # with ranks, or beyond 1,000 classes
UNFINISHED = "It is unfinished."
WAIT = "wait"  # the decision of a case whose request a budget does not cover
FURTHER = "{} might settle it, but no guarantee covers a test that is added now."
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
    IMPLAUSIBLE = 4


@dataclass
class NamedOutcome(Outcome):
    """A novel case is not `answered`, but keeps its set, so the guarantee covers it too."""

    rank: Tensor  # 0 for a class, more for a coarser taxon, and -1 for no answer
    taxon: Tensor  # within that rank
    novel: Tensor
    doubted: Tensor  # a cell has failed the range checks
    lineage: Tensor  # (rows, ranks) the likeliest taxa, which go through the answer
    support: Tensor  # (rows, ranks) their probabilities


@dataclass
class Output:
    names: list[str]  # of the modalities
    classes: list[str]
    taxonomy: Taxonomy | None
    calibrated: Calibrated
    strata_column: str | None
    fingerprint: str

    def columns(
        self, routes: Routes, end: NamedOutcome, on_cells: Notes, remarks: Notes, further: Tensor
    ) -> dict[str, Any]:
        """Notes `on_cells` void the guarantee, and `remarks` do not. `further` (rows,) are the tests to suggest."""
        belief, taxonomy = routes.beliefs_at(end), self.taxonomy
        begun, waiting, named = end.stage != NOTHING, routes.awaiting != NOTHING, end.rank >= 0
        decision = torch.where(named, Decision.ANSWER, torch.where(waiting, Decision.ACQUIRE, Decision.ABSTAIN))
        of_the_set = belief.probabilities.where(end.sets, 0).sum(1)
        probability = of_the_set.where(named & ~end.novel, belief.probabilities.amax(1))
        if taxonomy:
            probability = end.support.gather(1, end.rank.clamp_min(0)[:, None])[:, 0].where(end.rank > 0, probability)
        reason = torch.where(belief.epistemic >= belief.aleatoric, Reason.EPISTEMIC, Reason.ALEATORIC)
        reason = reason.masked_fill(~begun | (routes.failed.any(1) & ~waiting), Reason.MISSING)
        reason = reason.masked_fill(named, BLANK).masked_fill(end.doubted, Reason.IMPLAUSIBLE)
        reason = reason.masked_fill(end.novel, Reason.NOVEL)
        taxa = taxonomy.names if taxonomy else [self.classes]
        notes = on_cells | self._unpromised(routes, end)
        promised = ~torch.stack(list(notes.values())).any(0)
        notes |= remarks
        for modality in set(further.unique().tolist()) - {NOTHING}:
            notes[FURTHER.format(quote(self.names[modality]))] = further == modality
        noted = torch.stack(list(notes.values()), 1)  # (rows, notes)
        answers = zip(end.rank.tolist(), end.taxon.tolist(), strict=True)

        def rounded(figures: Tensor) -> np.ndarray:
            return figures.where(begun, torch.nan).numpy().round(6)

        return {
            "decision": spell([kind.name.lower() for kind in Decision], decision),
            "label": text_column([taxa[rank][taxon] if rank >= 0 else "" for rank, taxon in answers]),
            "set": self._spell_sets(belief, end.sets),
            "stage": spell(self.names, end.stage),
            "next_modality": self._spell_requests(routes, further),
            "cost": end.cost.numpy().round(9),
            "aleatoric": rounded(belief.aleatoric),
            "epistemic": rounded(belief.epistemic),
            "reason": spell([kind.name.lower() for kind in Reason], reason),
            "probability": rounded(probability.masked_fill(end.doubted, torch.nan)),
            "bought": spell_lists(self.names, routes.purchases),
            "promised": spell(["no", "yes"], promised.long()),
            "rank": spell(taxonomy.ranks if taxonomy else [""], end.rank),
            "model": spell([self.fingerprint], torch.zeros_like(end.rank)),
            "note": _spell_notes(list(notes), noted),
        }

    def _unpromised(self, routes: Routes, end: NamedOutcome) -> Notes:
        """Give each reason why no guarantee covers a case, with the cases (rows,) that it holds for."""
        guarantee, strata = self.calibrated.guarantee, self.calibrated.strata
        reasons = {}
        for modality in routes.failed.any(0).nonzero()[:, 0].tolist():
            reasons[f"The measurement {quote(self.names[modality])} failed."] = routes.failed[:, modality]
        if end.novel.any():
            reasons["It is unlike any case in training."] = end.novel
        if strata:
            reasons[f"Its {quote(self.strata_column)} is no known stratum."] = routes.strata == len(strata)
        if guarantee.about_answers and self.taxonomy:
            reasons["Only answers of one class are certified."] = end.rank > guarantee.terms.depth
        if not guarantee.promises:
            reasons[f"`guarantee: {guarantee.terms.guarantee}` guarantees nothing."] = torch.ones_like(end.novel)
        return reasons | {UNFINISHED: routes.awaiting != NOTHING}

    def _spell_requests(self, routes: Routes, further: Tensor) -> Any:
        if not self.calibrated.policy.prices.max_requests:
            return spell(self.names, routes.awaiting.maximum(further))
        sequence = self.calibrated.policy.sequence
        return spell_lists(
            self.names, sequence.where(routes.awaited[:, sequence] | (sequence == further[:, None]), BLANK)
        )

    def _spell_sets(self, belief: Belief, sets: Tensor) -> Any:
        ranked = belief.probabilities.where(sets, -1).argsort(dim=1, descending=True, stable=True)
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
