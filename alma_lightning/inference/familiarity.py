"""How far a case lies from the training rows: in each modality, its distance to the nearest of some k-means centres.

A centre is the mean of ten rows at least, so no row is kept.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self
from warnings import catch_warnings

import torch
from torch import Tensor

from alma_lightning.drift import FEWEST_ROWS
from alma_lightning.modalities import Encoder

UNFAMILIAR = 0.95  # about the share of ordinary cases that lie below it, in one modality
_MOST_ROWS, _MOST_FEATURES, _MOST_CENTRES = 4000, 512, 64
_FOLDS = 4  # one of which shows what distances are usual
_NEGLIGIBLE = 0.01  # of a mean square. Features are on a scale of about 1
_LEAST_SPREAD = 0.1  # of the log distances, where nearly all rows lie on a centre


class Surroundings(NamedTuple):
    """Of one modality."""

    centres: Tensor  # (centres, width)
    usual: Tensor  # (2,) the median and the UNFAMILIAR quantile of the log distance

    @classmethod
    def fit(cls, encoder: Encoder, features: Tensor, groups: Tensor) -> Self | None:
        from scipy.cluster.vq import kmeans2  # slow to import

        step = len(groups) // _MOST_ROWS + 1
        points, checking = _points(encoder, features[::step]), groups[::step] % _FOLDS == 0
        if min(checking.sum(), (~checking).sum()) < FEWEST_ROWS:
            return None
        rows = points[~checking]
        starts = rows[:: max(2 * FEWEST_ROWS, math.ceil(len(rows) / _MOST_CENTRES))].unique(dim=0)
        with catch_warnings(action="ignore"):  # of centres that no row is nearest to
            centres, owners = map(torch.from_numpy, kmeans2(rows.numpy(), starts.numpy(), 8, minit="matrix"))
        centres = centres[owners.bincount(minlength=len(centres)) >= FEWEST_ROWS]
        usual = _log_distances(points[checking], centres).quantile(points.new_tensor([0.5, UNFAMILIAR]))
        return cls(centres.float(), usual)

    def log_odds(self, encoder: Encoder, features: Tensor) -> Tensor:
        """(rows,) 0 at the usual median, and those of UNFAMILIAR at that quantile."""
        median, far = self.usual.tolist()
        distances = _log_distances(_points(encoder, features), self.centres.double())
        return (distances - median) / max(far - median, _LEAST_SPREAD) * math.log(UNFAMILIAR / (1 - UNFAMILIAR))


def unfamiliar(
    surroundings: Sequence[Surroundings | None], encoders: Sequence[Encoder], features: Sequence[Tensor], bought: Tensor
) -> Tensor:
    """(rows,) From 0 to 1, by the modalities that each row has `bought`. It is NaN where none of them can tell."""
    log_odds = torch.full(bought.shape, math.nan, dtype=torch.float64)
    for modality, around in enumerate(surroundings):
        if around and (rows := bought[:, modality]).any():
            log_odds[rows, modality] = around.log_odds(encoders[modality], features[modality][rows])
    return log_odds.nanmean(1).sigmoid()


def _points(encoder: Encoder, features: Tensor) -> Tensor:
    watched = encoder.watched_features()
    points = features[:, watched] if len(watched) else encoder.index_class.coordinates(features)
    return points[:, :: math.ceil(points.shape[1] / _MOST_FEATURES)].double()


def _log_distances(points: Tensor, centres: Tensor) -> Tensor:
    return (torch.cdist(points, centres).amin(1).square() / points.shape[1] + _NEGLIGIBLE).log()
