"""Shares and means of test rows, with 95% intervals that allow for groups."""

import torch
from scipy.special import betaincinv, stdtrit
from torch import Tensor


def mean(values: Tensor) -> float:
    return values.double().mean().item()


def weighted_mean(hits: Tensor, weights: Tensor) -> float:
    return (weights[hits].sum() / weights.sum()).item()


def interval(hits: Tensor, groups: Tensor, weights: Tensor | None = None) -> list[float]:
    """Clopper and Pearson's 95% interval for a share, with the rows discounted for how alike a group's rows are."""
    if not len(hits):
        return []
    weights = torch.ones(len(hits), dtype=torch.float64) if weights is None else weights
    share, members = weighted_mean(hits, weights), groups.unique(return_inverse=True)[1]
    residuals = members.bincount((hits.double() - share) * weights / weights.sum())
    variance = residuals.square().sum().item()
    rows = min(share * (1 - share) / variance, len(hits)) if variance > 1e-18 else len(residuals)
    low = betaincinv(share * rows, (1 - share) * rows + 1, 0.025) if share > 0 else 0
    high = betaincinv(share * rows + 1, (1 - share) * rows, 0.975) if share < 1 else 1
    return [float(low), float(high)]


def mean_interval(values: Tensor, groups: Tensor) -> list[float]:
    """Student's, from the sums of each group's residuals."""
    centre = values.mean()
    sums = groups.unique(return_inverse=True)[1].bincount(values - centre)
    count = max(len(sums), 2)
    half = stdtrit(count - 1, 0.975) * torch.sqrt(sums.square().sum() * count / (count - 1)) / len(values)
    return [(centre - half).item(), (centre + half).item()]
