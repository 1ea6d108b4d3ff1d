"""Is a specimen of a class that the model knows? Under `alpha_new`, it gets a class's name only once it is recognised.

A modality vouches for a specimen that lies near its nearest class, and much nearer than the next. That owes nothing to
the estimator or the policy, so a class can be left out whole without training again, and the bound holds on any route.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from alma_lightning.modalities import Encoder
from alma_lightning.references.index import Index, Nearest

FOLDS = 5  # of the groups
_MOST_FEATURES, _MOST_RESIDUALS, _CHUNK_DISTANCES = 1024, 10_000, 4_000_000
_SHRINKAGE = 0.1
_OUT_OF_RANGE = 36  # added to the squared distance of a class that was never found at the specimen's place
_NEGLIGIBLE = 0.01  # distances are on a scale of about 1

# From rows, what each has bought and what failed: are they recognised, and by what log odds against a new class?
Recognise = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Centres(NamedTuple):
    """The classes' means, along the axes that part them best, in units of the spread within a class."""

    projection: Tensor  # (width, axes)
    means: Tensor  # (classes, axes)
    absent: Tensor  # (classes,) those that had no row

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, classes: int, axes: int) -> Self:
        features, counts = _narrowed(features), labels.bincount(minlength=classes)
        means = torch.zeros(classes, features.shape[1]).index_add_(0, labels, features) / counts.clamp_min(1)[:, None]
        sample = slice(None, None, len(labels) // _MOST_RESIDUALS + 1)
        residuals = features[sample] - means[labels[sample]]
        within = (residuals.T @ residuals).double() / len(residuals)
        within = (1 - _SHRINKAGE) * within + (_SHRINKAGE * within.diagonal().mean() + 1e-6) * torch.eye(len(within))
        whitening = torch.linalg.cholesky(within).inverse().T
        apart = (means[counts > 0] - means[counts > 0].mean(0)).double() @ whitening
        projection = (whitening @ torch.linalg.eigh(apart.T @ apart).eigenvectors[:, -axes:]).float()
        return cls(projection, means @ projection, counts == 0)

    def evidence(self, features: Tensor, kin: Tensor, strays: Callable[[slice], Tensor] | None) -> Tensor:
        """`strays` marks, for some rows, the classes (rows, classes) that were never found at their places."""
        parts, size = [torch.empty(0, 3).double()], max(_CHUNK_DISTANCES // len(self.means), 1)
        for rows in (slice(first, first + size) for first in range(0, len(features), size)):
            points = _narrowed(features[rows]).double() @ self.projection.double()
            squares = torch.cdist(points, self.means.double()).square().masked_fill(self.absent, 1e9)
            here = squares + _OUT_OF_RANGE * strays(rows) if strays else squares
            least, nearest = here.min(1, keepdim=True)
            lead = here.masked_fill(kin[:-1] == kin[nearest], 1e9).amin(1) - least[:, 0]
            parts.append(_evidence(squares.gather(1, nearest)[:, 0], lead, self.means.shape[1]))
        return torch.cat(parts)


class Ranges(NamedTuple):
    """Where each class was found, by one circumstance."""

    modality: int
    places: Tensor  # (places, coordinates)
    found: Tensor  # (places, classes) a bit for each fold that has such a row

    def strays(self, encoder: Encoder, features: Tensor, fold: int | None) -> Tensor:
        """(rows, classes) never found at or beside each row's place."""
        places, which = encoder.places(features).unique(dim=0, return_inverse=True)
        near = torch.cdist(places, self.places, p=math.inf) <= 1
        found = self.found[used := near.any(0)] & (255 if fold is None else 255 - (1 << fold))
        return (near[:, used].float() @ (found > 0).float() == 0)[which]


class Witness(NamedTuple):
    """A modality that can vouch for a specimen. It has one score without the specimen's place, and one with it."""

    modality: int
    centres: list[Centres]  # without each fold, and then of all rows. Reads have none, and are searched
    weights: Tensor  # (2, 3) of the evidence in each score
    limits: Tensor  # (2,) it vouches for a score above its own
    known: float  # the share of known classes' specimens that it vouches for


@dataclass
class Recognition:
    share: float  # of new classes' specimens that may be recognised
    classes: int  # that were left out to calibrate it
    witnesses: list[Witness]  # the best one last. The best that a case has bought decides
    ranges: list[Ranges]  # of the circumstances that cost nothing
    kin: Tensor  # (classes + 1,) under `rank`, a taxon's classes are left out together, and are no rivals

    def wanted(self, bought: Tensor) -> Tensor:
        """What could still get these rows recognised (rows, modalities)."""
        wanted, has_better = torch.zeros_like(bought), torch.zeros_like(bought[:, 0])
        for witness in reversed(self.witnesses):
            has_better = has_better | bought[:, witness.modality]
            wanted[:, witness.modality] = ~has_better
        wanted[:, self.circumstances] = wanted.any(1, keepdim=True) | bool(self.witnesses[-1].centres)
        return wanted & ~bought

    @property
    def circumstances(self) -> list[int]:
        return [ranges.modality for ranges in self.ranges]

    def recogniser(self, specimens: "Specimens") -> Recognise:
        """Each row is scored once by each witness, and only when it has bought that."""
        scores = torch.full((len(self.witnesses), 2, len(specimens.features[0])), math.nan, dtype=torch.float64)

        def recognise(rows: Tensor, bought: Tensor, failed: Tensor) -> tuple[Tensor, Tensor]:
            log_odds = torch.zeros(len(rows), dtype=torch.float64)
            recognised, undecided = torch.zeros(len(rows), dtype=torch.bool), torch.ones(len(rows), dtype=torch.bool)
            is_placed = specimens.are_placed(self.ranges, rows, bought)
            has_asked = (bought | failed | ~specimens.within_reach(rows))[:, self.circumstances].all(1)
            for witness, witness_scores in reversed(list(zip(self.witnesses, scores, strict=True))):
                deciding = undecided & bought[:, witness.modality]
                undecided &= ~deciding
                # It looks once, when the place is in: a second look would give a stranger a second chance.
                deciding &= has_asked | (not witness.centres)
                for placed in is_placed[deciding].unique().long().tolist():
                    chosen = deciding & (is_placed == placed)
                    if len(new := rows[chosen][witness_scores[placed, rows[chosen]].isnan()].unique()):
                        evidence = specimens.evidence(witness.modality, witness.centres, self.ranges * placed, new)
                        witness_scores[placed, new] = evidence @ witness.weights[placed]
                    log_odds[chosen] = witness_scores[placed, rows[chosen]]
                    recognised[chosen] = log_odds[chosen] > witness.limits[placed]
            return recognised, log_odds

        return recognise

    def describe(self) -> dict[str, Any]:
        witnesses = [list(witness._replace(centres=list(map(list, witness.centres)))) for witness in self.witnesses]  # type: ignore[arg-type]
        return vars(self) | {"witnesses": witnesses, "ranges": list(map(list, self.ranges))}

    @classmethod
    def rebuild(cls, saved: dict[str, Any]) -> Self:
        witnesses = [
            Witness(modality, [Centres(*parts) for parts in centres], *rest)
            for modality, centres, *rest in saved["witnesses"]
        ]
        return cls(
            saved["share"], saved["classes"], witnesses, [Ranges(*parts) for parts in saved["ranges"]], saved["kin"]
        )


class Specimens(NamedTuple):
    """Some rows to recognise."""

    encoders: Sequence[Encoder]
    indexes: Callable[[], list[Index]]  # of the references, which serve for reads
    features: Sequence[Tensor]
    groups: Tensor | None  # (rows,) if they are training rows. Each is then judged without its own
    ordered: Tensor | None  # (rows, modalities)
    kin: Tensor

    def within_reach(self, rows: Tensor) -> Tensor:
        return (
            torch.ones(len(rows), len(self.encoders), dtype=torch.bool) if self.ordered is None else self.ordered[rows]
        )

    def are_placed(self, ranges: list[Ranges], rows: Tensor, bought: Tensor) -> Tensor:
        """(rows,) Do all these circumstances tell something?"""
        is_placed = torch.full([len(rows)], bool(ranges))
        for number, *_ in ranges:
            is_placed &= bought[:, number] & self.encoders[number].tells(self.features[number][rows])
        return is_placed

    def evidence(self, modality: int, centres: list[Centres], ranges: list[Ranges], rows: Tensor) -> Tensor:
        groups = None if self.groups is None else self.groups[rows]
        if not centres:
            return evidence_of(self.indexes()[modality].nearest(self.features[modality][rows], groups), self.kin)
        if groups is None:
            return self.evidence_by(modality, centres[-1], ranges, rows, None)
        evidence = torch.empty(len(rows), 3, dtype=torch.float64)
        for fold in range(FOLDS):
            in_fold = groups % FOLDS == fold
            evidence[in_fold] = self.evidence_by(modality, centres[fold], ranges, rows[in_fold], fold)
        return evidence

    def evidence_by(
        self, modality: int, centres: Centres, ranges: list[Ranges], rows: Tensor, fold: int | None
    ) -> Tensor:
        def strays(part: slice) -> Tensor:
            marks = (
                known.strays(self.encoders[known.modality], self.features[known.modality][rows[part]], fold)
                for known in ranges
            )
            return torch.stack(list(marks)).any(0)

        return centres.evidence(self.features[modality][rows], self.kin, strays if ranges else None)


def evidence_of(nearest: Nearest, kin: Tensor) -> Tensor:
    taxa, distances = kin[nearest.classes], nearest.distances
    rival = distances.where(taxa != taxa[:, :1], distances[:, -1:]).amin(1)
    return _evidence(distances[:, 0], rival - distances[:, 0])


def _evidence(distance: Tensor, lead: Tensor, unit: float = 1) -> Tensor:
    """(rows, 3) from the distance to the nearest class, how much farther that of any other taxon is, and a 1."""
    return pad((torch.stack([distance, lead], 1) / unit + _NEGLIGIBLE).log(), (0, 1), value=1)


def _narrowed(features: Tensor) -> Tensor:
    return features[:, :: math.ceil(features.shape[1] / _MOST_FEATURES)]
