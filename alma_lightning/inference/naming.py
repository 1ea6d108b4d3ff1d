"""What a case is called in the end: its class, a coarser taxon, or nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.references.index import Index
from alma_lightning.taxonomy import NO_TAXON, Taxonomy


@dataclass
class NamedOutcome(Outcome):
    """A novel case is not `answered`, but keeps its set, so the promise covers it too."""

    rank: Tensor  # 0 for a class, more for a coarser taxon, and -1 for no answer
    taxon: Tensor  # within that rank
    novel: Tensor


def name_cases(
    routes: Routes,
    features: Sequence[Tensor],
    calibrated: Calibrated,
    taxonomy: Taxonomy | None,
    indexes: Sequence[Index],
) -> NamedOutcome:
    end = calibrated.guarantee.outcome(routes, calibrated.thresholds)
    belief = routes.beliefs_at(end)
    if taxonomy:
        rank, taxon = taxonomy.lowest(end.sets, belief.shortlist)
    else:
        rank, taxon = end.answered.long() - 1, belief.classes_at(end.sets.byte().argmax(1, keepdim=True))[:, 0]
    novel = torch.zeros_like(end.answered)
    if calibrated.novelty:
        novel, coarser, coarser_taxon = calibrated.novelty.judge(indexes, features, routes.bought, taxonomy)
        rank, taxon = coarser.where(novel, rank), coarser_taxon.where(novel, taxon)
    rank = rank.masked_fill((routes.awaiting != NOTHING) | (end.stage == NOTHING), -1)
    end.answered = rank == 0
    return NamedOutcome(**vars(end), rank=rank, taxon=taxon.masked_fill(rank < 0, NO_TAXON), novel=novel)
