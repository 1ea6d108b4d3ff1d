"""A stand-in for a modality that was skipped or failed."""

import torch
from torch import Tensor

from alma_lightning import seeds

_FACTORS = 48


def fit_factors(features: Tensor, count: int = _FACTORS) -> Tensor:
    """A low-rank Gaussian over all features: rows of mean, noise variance and loadings, (2 + factors, width)."""
    mean = features.mean(0)
    centred = features - mean
    with seeds.seeded("factors"):
        _, values, directions = torch.svd_lowrank(centred, min(count, *centred.shape), niter=4)
    loadings = (directions * values).T / len(features) ** 0.5  # (factors, width)
    variance = centred.square().mean(0)
    noise = (variance - loadings.square().sum(0)).clamp_min(0) + 0.1 * variance + 1e-3
    return torch.cat([mean[None], noise[None], loadings])


def impute(features: Tensor, known: Tensor, factors: Tensor) -> Tensor:
    """Replace the columns that are not `known` (width,) by their conditional mean."""
    factors = factors[:, : len(known)].double()
    mean, noise, loadings = factors[0], factors[1], factors[2:]
    weighted = loadings[:, known] / noise[known]
    posterior = torch.linalg.solve(torch.eye(len(loadings)) + weighted @ loadings[:, known].T, weighted)
    guess = mean + (features[:, known] - mean[known]) @ posterior.T @ loadings
    return torch.where(known, features, guess.float())
