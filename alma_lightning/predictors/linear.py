"""The linear candidate: discriminant analysis, which is exact for any subset of modalities from one fit.

Within a class the features are Gaussian, with a covariance of a few factors plus noise. So a subset needs only a
system as large as the number of factors (Woodbury's identity).
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from alma_lightning.predictors.imputer import fit_factors
from alma_lightning.predictors.masks import distinct_subsets

_FACTORS = 48
_FACTORS_AMONG_MANY_MODALITIES = 6  # there, nearly every row has a subset of its own to solve for
_MANY_MODALITIES = 10
_MOST_ROWS = 10_000


class Discriminant(NamedTuple):
    """A class's score is a sum over the modalities bought, less what their shared factors explain."""

    slopes: Tensor  # (width, classes)
    intercepts: Tensor  # (modalities, classes)
    projection: Tensor  # (width, factors)
    precisions: Tensor  # (modalities, factors, factors) what each modality tells of the factors
    class_factors: Tensor  # (modalities, factors, classes) each class's mean, projected

    @classmethod
    def fit(cls, features: Tensor, present: Tensor, owners: Tensor, labels: Tensor, classes: int) -> Self:
        """`features` (rows, width) are zero where not `present` (rows, modalities). `owners` is (width,)."""
        step, modalities = len(labels) // _MOST_ROWS + 1, present.shape[1]
        features, known, labels = features[::step].double(), present[::step, owners].double(), labels[::step]
        members = one_hot(labels, classes).double().T
        overall = features.sum(0) / known.sum(0).clamp_min(1)
        means = (members @ features + overall) / (members @ known + 1)  # (classes, width), shrunk by one row
        # Scaled up where rows are missing, so that each column's variance stays right.
        residuals = (features - means[labels]) * known / known.mean(0).clamp_min(1e-9).sqrt()
        count = _FACTORS if modalities <= _MANY_MODALITIES else _FACTORS_AMONG_MANY_MODALITIES
        factors = fit_factors(residuals, count)
        noise, loadings = factors[1] + 0.02 * features.var(0, correction=0), factors[2:]
        slopes, projection = (means / noise).T, (loadings / noise).T
        columns = [owners == modality for modality in range(modalities)]
        intercepts = torch.stack([-(means.T[block] * slopes[block]).sum(0) / 2 for block in columns])
        precisions = torch.stack([loadings[:, block] @ projection[block] for block in columns])
        class_factors = torch.stack([(means[:, block] @ projection[block]).T for block in columns])
        return cls(slopes, intercepts, projection, precisions, class_factors)

    def log_likelihoods(self, features: Tensor, bought: Tensor) -> Tensor:
        """(rows, classes), up to a constant for each row. `features` are zero where not `bought`."""
        features, (subsets, which) = features.double(), distinct_subsets(bought)
        subsets = subsets.double()
        precision = torch.tensordot(subsets, self.precisions, 1) + torch.eye(self.projection.shape[1])
        class_factors = torch.tensordot(subsets, self.class_factors, 1)  # (subsets, factors, classes)
        explained = torch.linalg.solve(precision, class_factors)
        intercepts = subsets @ self.intercepts + (class_factors * explained).sum(1) / 2
        shared = ((features @ self.projection)[:, None] @ explained[which if len(subsets) > 1 else 0])[:, 0]
        return features @ self.slopes - shared + intercepts[which]
