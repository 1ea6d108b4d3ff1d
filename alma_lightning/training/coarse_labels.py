"""Rows that are named only to genus or family. Each trains the species of that taxon which it plainly matches, or else
the taxon's unnamed class.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED, Cases
from alma_lightning.modalities import Encoder
from alma_lightning.predictors.base import TrainingData
from alma_lightning.taxonomy import NO_TAXON

_MOST_SAMPLED_ROWS = 1000
_USUAL = 0.95  # the share of rows whose own class lies within a plain match


def resolve_coarse_labels(cases: Cases, data: TrainingData, encoders: Sequence[Encoder]) -> Tensor:
    """The labels (cases,) with those rows filled in. A row is matched by the dearest modality that it has."""
    assert cases.taxonomy and cases.coarse is not None
    waiting = data.training & ~data.labelled & (cases.coarse != UNLABELLED)
    labels = data.labels.where(~waiting, cases.coarse)
    for modality in sorted(range(len(encoders)), key=lambda number: -encoders[number].modality.cost):
        features, present = data.features[modality], data.present[:, modality]
        rows, references = (waiting & present).nonzero()[:, 0], (data.labelled & present).nonzero()[:, 0]
        waiting &= ~present
        if not (len(rows) and len(references)):
            continue
        index = encoders[modality].index_class(features[references], data.labels[references], data.groups[references])
        sample = references[:: len(references) // _MOST_SAMPLED_ROWS + 1]
        usual = index.nearest(features[sample], data.groups[sample])
        to_own_class = usual.distances[usual.classes == data.labels[sample, None]]
        radius = min(to_own_class.quantile(_USUAL).item(), index.farthest_match) if len(to_own_class) else 0
        nearest, lineage = index.nearest(features[rows]), cases.taxonomy.lineage[cases.coarse[rows], None]
        within = ((cases.taxonomy.of_classes(nearest.classes) == lineage) | (lineage == NO_TAXON)).all(2)
        matches = within & (nearest.distances <= radius) & (nearest.classes >= 0)
        first = nearest.classes.gather(1, matches.byte().argmax(1, keepdim=True))[:, 0]
        labels[rows] = torch.where(matches.any(1), first, labels[rows])
    return labels
