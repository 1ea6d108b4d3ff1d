"""The pool's novel cases, one from each cluster, so that an expert's hour names as many new classes as it can."""

import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.conformal.scores import first_of_each
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.novelty import Novelty
from alma_lightning.policy import Cohort
from alma_lightning.predictors.base import TrainingData

_MOST_SEARCHED = 20_000
_PASSES = 2  # a search lists few neighbours, so a large cluster can come apart in one


def novel_clusters(model: FittedModel, data: TrainingData, pool: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """One row for each cluster, the largest first, and the clusters' sizes. No calibration row is read."""
    model.keep_references(data)
    tuning = Cohort.of(model.predictor, model.predictor.tuning_rows(data))
    novelty = Novelty.fit(model.indexes(), model.predictor.compared, tuning, None, model.terms, None)
    rows = pool.nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=seeds.generator(seed, "novel"))[:_MOST_SEARCHED]]
    features = [tensor[rows] for tensor in data.features]
    rows = rows[novelty.judge(model.indexes(), features, data.present[rows], None)[0]]
    most_telling = (data.present[rows] * novelty.weights).argmax(1)
    found = [(rows[:0], rows[:0])]
    for modality in most_telling.unique().tolist():
        members = rows[most_telling == modality]
        sizes = torch.ones_like(members)
        for _ in range(_PASSES):
            points, places = data.features[modality][members], torch.arange(len(members))
            nearest = model.encoders[modality].index_class(points, places, places).nearest(points)
            near = (novelty.strangeness(modality, nearest.distances) <= novelty.limit) & (nearest.classes >= 0)
            ends = near.nonzero()[:, 0].numpy(), nearest.classes[near].numpy()
            edges = coo_array((near[near].numpy(), ends), (len(members), len(members)))
            cluster = torch.from_numpy(connected_components(edges, directed=False)[1]).long()
            members, sizes = members[first_of_each(cluster)], cluster.bincount(sizes).long()
        found.append((members, sizes))
    rows, sizes = map(torch.cat, zip(*found, strict=True))
    order = sizes.argsort(descending=True, stable=True)
    return rows[order], sizes[order]
