"""Is a case unlike any seen? And if so, which coarser taxon can still be named?

A modality's distance to the training rows becomes a p-value among the tuning rows. A case's strangeness is that of its
strangest modality, so the calibration rows, which have them all, bound the false alarms on every route.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from alma_lightning.conformal.scores import group_weights, reachable, rows_needed, threshold
from alma_lightning.errors import require
from alma_lightning.policy import Cohort, Terms
from alma_lightning.references.index import Index, Nearest
from alma_lightning.taxonomy import NO_TAXON, Taxonomy, lowest_of

_LEAST_WEIGHT = 0.02
_STEEPNESS = 8  # of the strangeness beyond the farthest tuning row
_FEWEST_ROWS_OF_EACH_OUTCOME = 5
_MOST_CALIBRATION_ROWS, _MOST_LEFT_OUT_ROWS = 10_000, 1000
_STRANGERS_NAMED = 0.1  # of the cases of a genus or a family that the training rows lack


def require_rows_for_novelty(share: float, calibration_groups: int) -> None:
    needed = rows_needed(share)
    found = f"`novelty: {share:g}` needs at least {needed:,} calibration rows and has {calibration_groups:,}."
    require(calibration_groups >= needed, f"{found} Raise `calibration` or `novelty`.")


class Judgement(NamedTuple):
    novel: Tensor  # (rows,)
    rank: Tensor  # (rows,)
    taxon: Tensor  # (rows,)
    lineage: Tensor  # (rows, ranks) the nearest class's coarser taxa
    support: Tensor  # (rows, ranks) the probability that each is right, for a case of a new class


@dataclass
class Novelty:
    usual: Tensor  # (modalities, tuning rows) their distances, in rising order
    weights: Tensor  # (modalities,) one that tells a new class better may raise more of the false alarms
    limit: float  # of strangeness
    sureness: Tensor | None = None  # (modalities, coarser ranks, 3) logistic weights: is the nearest one's taxon right?
    sure_above: Tensor | None = None  # (modalities, coarser ranks)
    farthest: Tensor | None = None  # (modalities,) that a left-out class lay. Beyond it, no taxon is named

    @classmethod
    def fit(
        cls,
        indexes: list[Index],
        compared: Tensor,
        tuning: Cohort,
        calibration: Cohort | None,
        terms: Terms,
        taxonomy: Taxonomy | None,
    ) -> Self:
        """Without `calibration` rows, the tuning rows set a rough limit. Only those `compared` (modalities,) count."""
        require(len(tuning.labels), "`novelty` needs validation rows. Raise `validation`.")
        tuned = [index.nearest(points, tuning.groups) for index, points in zip(indexes, tuning.features, strict=True)]
        usual = torch.stack([nearest.distances[:, 0] for nearest in tuned]).sort(1).values
        as_new = torch.stack([nearest.without(tuning.labels).distances[:, 0] for nearest in tuned])
        ahead = (torch.searchsorted(usual, as_new) + torch.searchsorted(usual, as_new, right=True)) / usual.shape[1]
        telling = (ahead.double().mean(1) - 1).clamp_min(1e-3).square()  # from the area under the ROC curve
        novelty = cls(usual, (telling / telling.max()).clamp_min(_LEAST_WEIGHT) * compared, 0)
        found, rows, share = tuned, tuning, terms.novelty or 0
        if calibration is not None:
            rows = calibration.first(_MOST_CALIBRATION_ROWS)
            if share:
                require_rows_for_novelty(share, len(rows.groups.unique()))
            found = [index.nearest(points, rows.groups) for index, points in zip(indexes, rows.features, strict=True)]
        by_modality = [novelty.strangeness(number, nearest.distances[:, 0]) for number, nearest in enumerate(found)]
        strangest = torch.stack(by_modality).amax(0)
        possible = reachable(share, len(rows.groups.unique()))
        novelty.limit = threshold(strangest, possible, group_weights(rows.groups)) + 1e-9 if share else math.inf
        if taxonomy and calibration is not None:
            novelty.sureness = torch.stack([_fit_sureness(nearest, tuning.labels, taxonomy) for nearest in tuned])
            novelty.farthest = as_new.amax(1)
            limits = [novelty._sure_above(*pair, rows, terms.alpha, taxonomy) for pair in enumerate(found)]
            sample = rows.first(_MOST_LEFT_OUT_ROWS)
            of_strangers = [novelty._above_strangers(*pair, sample, taxonomy) for pair in enumerate(indexes)]
            novelty.sure_above = torch.stack(of_strangers).maximum(torch.tensor(limits, dtype=torch.float64)[:, None])
        return novelty

    def strangeness(self, modality: int, distances: Tensor) -> Tensor:
        """Minus the log of a weighted p-value."""
        usual = self.usual[modality]
        as_far = len(usual) - torch.searchsorted(usual, distances.contiguous())
        beyond = ((distances + 1e-3) / (usual[-1] + 1e-3)).log().clamp_min(0)
        return (self.weights[modality] * (len(usual) + 1) / (as_far + 1)).log() + _STEEPNESS * beyond

    def strange(self, indexes: Sequence[Index], features: Sequence[Tensor]) -> Tensor:
        """Mark the modalities (rows, modalities) that would make each row novel, if it bought them."""
        distances = (index.nearest(points).distances[:, 0] for index, points in zip(indexes, features, strict=True))
        return torch.stack([self.strangeness(*pair) for pair in enumerate(distances)], 1) > self.limit

    def judge(
        self, indexes: Sequence[Index], features: Sequence[Tensor], bought: Tensor, taxonomy: Taxonomy | None
    ) -> Judgement:
        """Which rows are novel; and what each would be called, by the most telling modality that it has bought."""
        novel, shape = torch.zeros(len(bought), dtype=torch.bool), (len(bought), len(taxonomy.ranks) if taxonomy else 0)
        rank, taxon = torch.full((2, len(bought)), NO_TAXON)
        lineage, support = torch.full(shape, NO_TAXON), torch.zeros(shape, dtype=torch.float64)
        for modality in self.weights.argsort(stable=True).tolist():
            if self.weights[modality] and len(rows := bought[:, modality].nonzero()[:, 0]):
                nearest = indexes[modality].nearest(features[modality][rows])
                novel[rows] |= self.strangeness(modality, nearest.distances[:, 0]) > self.limit
                if taxonomy and self.sure_above is not None:
                    taxa, logits = self._coarser(modality, nearest, taxonomy)
                    coarser, taxon[rows] = lowest_of(taxa, logits > self.sure_above[modality])
                    rank[rows] = (coarser + 1).where(coarser >= 0, NO_TAXON)
                    lineage[rows, 1:], support[rows, 1:] = taxa, logits.sigmoid()
        return Judgement(novel, rank, taxon, lineage, support)

    def _coarser(self, modality: int, nearest: Nearest, taxonomy: Taxonomy) -> tuple[Tensor, Tensor]:
        """The nearest class's taxa (rows, coarser ranks), and the log odds that each is right."""
        assert self.sureness is not None
        taxa, evidence = _evidence(nearest, taxonomy)
        logits = (evidence * self.sureness[modality]).sum(2).cummax(1).values  # a coarser taxon is no less sure
        if self.farthest is not None:
            logits[nearest.distances[:, 0] > self.farthest[modality]] = -torch.inf
        return taxa, logits.masked_fill(taxa == NO_TAXON, -torch.inf)

    def _sure_above(self, modality: int, nearest: Nearest, rows: Cohort, alpha: float, taxonomy: Taxonomy) -> float:
        """Calibrated on rows whose whole species is left out of the search. It must hold by species and by rows."""
        nearest, labels = nearest.without(rows.labels), rows.labels
        flagged = self.strangeness(modality, nearest.distances[:, 0]) > self.limit
        flagged |= bool(rows.recognition)  # it sets nearly all of them aside
        taxa, logits = self._coarser(modality, nearest.take(flagged), taxonomy)
        truth = taxonomy.lineage[labels[flagged], 1:]
        surest_wrong = logits.masked_fill((taxa == truth) | (truth == NO_TAXON), -torch.inf).amax(1)
        return max(threshold(surest_wrong, alpha, weights) for weights in (group_weights(labels[flagged]), None)) + 1e-9

    def _above_strangers(self, modality: int, index: Index, rows: Cohort, taxonomy: Taxonomy) -> Tensor:
        """For each coarser rank (ranks,), the log odds that few rows reach once their taxon of that rank is left out.

        A left-out species nearly always finds its family, so those say nothing of a case from another one. A rank of
        one taxon has nothing to leave out, and is never the answer by itself.
        """
        limits = torch.full([len(taxonomy.ranks) - 1], math.inf, dtype=torch.float64)
        for rank, taxa in enumerate(taxonomy.lineage[:, 1:].T):
            labels = rows.labels[is_named := taxa[rows.labels] != NO_TAXON]
            if len(labels) and len(set(taxa[index.classes].tolist()) - {NO_TAXON}) > 1:
                nearest = index.nearest_outside(rows.features[modality][is_named], taxa[labels], taxa[index.labels])
                logits = self._coarser(modality, nearest, taxonomy)[1][:, rank]
                share = reachable(_STRANGERS_NAMED, len(labels.unique()))
                limits[rank] = threshold(logits, share, group_weights(labels)) + 1e-9
        return limits


def _evidence(nearest: Nearest, taxonomy: Taxonomy) -> tuple[Tensor, Tensor]:
    """The taxa, and (rows, coarser ranks, 3): the distance, how much farther any other taxon is, and a 1."""
    listed = taxonomy.of_classes(nearest.classes)[..., 1:]  # (rows, listed, ranks)
    others = nearest.distances[..., None].where(listed != listed[:, :1], nearest.distances[:, -1:, None]).amin(1)
    distance = nearest.distances[:, :1].expand_as(others)
    return listed[:, 0], torch.stack([distance, others - distance, torch.ones_like(others)], 2)


def _fit_sureness(nearest: Nearest, labels: Tensor, taxonomy: Taxonomy) -> Tensor:
    from sklearn.linear_model import LogisticRegression  # slow to import

    taxa, evidence = _evidence(nearest.without(labels), taxonomy)
    weights = torch.zeros(taxa.shape[1], 3, dtype=torch.float64)
    for rank, right in enumerate((taxa == taxonomy.lineage[labels, 1:]).T):
        weights[rank, 2] = ((right.sum() + 1) / ((~right).sum() + 1)).log()
        if min(right.sum(), (~right).sum()) >= _FEWEST_ROWS_OF_EACH_OUTCOME:
            model = LogisticRegression(C=1000, max_iter=300).fit(evidence[:, rank, :2].numpy(), right.numpy())
            weights[rank] = torch.tensor([*model.coef_[0], *model.intercept_])
    return weights
