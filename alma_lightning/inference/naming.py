"""What a case is called in the end: its class, a coarser taxon, or nothing."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from alma_lightning.conformal.guarantees import NOTHING, final_sets, limits_of
from alma_lightning.policy.walk import Steps
from alma_lightning.predictors.opinions import classes_at
from alma_lightning.taxonomy import NO_TAXON

if TYPE_CHECKING:
    from alma_lightning.inference.model import FittedModel


class Names(NamedTuple):
    sets: Tensor  # (rows, places) A novel case keeps its own, so the promise covers it too
    shortlist: Tensor | None  # (rows, places)
    rank: Tensor  # (rows,) 0 for a class, more for a coarser taxon, and -1 for no answer
    taxon: Tensor  # (rows,) within that rank
    novel: Tensor  # (rows,)


def name_cases(model: "FittedModel", steps: Steps, features: Sequence[Tensor], strata: Tensor | None) -> Names:
    final, calibrated, taxonomy = steps.final, model.calibrated, model.taxonomy
    stage, waiting = steps.modality[final], steps.awaiting != NOTHING
    limits = limits_of(calibrated.thresholds, torch.zeros_like(stage) if strata is None else strata, stage)
    sets = final_sets(
        steps.scores[final], steps.offsets[final], limits, torch.where(waiting, 0, steps.widening)[:, None]
    )
    sets &= (stage != NOTHING)[:, None]
    shortlist = None if steps.shortlist is None else steps.shortlist[final]
    if taxonomy:
        rank, taxon = taxonomy.lowest(sets, shortlist)
    else:
        rank, taxon = (sets.sum(1) == 1).long() - 1, classes_at(sets.byte().argmax(1, keepdim=True), shortlist)[:, 0]
    novel = torch.zeros_like(waiting)
    if calibrated.novelty:
        novel, coarser, coarser_taxon = calibrated.novelty.judge(model.indexes(), features, steps.bought, taxonomy)
        rank, taxon = coarser.where(novel, rank), coarser_taxon.where(novel, taxon)
    rank = rank.masked_fill(waiting | (stage == NOTHING), -1)
    return Names(sets, shortlist, rank, taxon.masked_fill(rank < 0, NO_TAXON), novel)
