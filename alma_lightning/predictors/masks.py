"""What cases have bought, as boolean masks (rows, modalities)."""

from collections.abc import Iterator

import torch
from torch import Tensor

MOST_MODALITIES = 62  # subsets are told apart as the bits of one integer
_SHARE_IN_FULL = 0.15


def last_bought(bought: Tensor) -> Tensor:
    """Each row's last modality in the list's order (rows,); -1 for a row that has none."""
    return (bought * torch.arange(1, bought.shape[1] + 1)).amax(1) - 1


def distinct_subsets(bought: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct subsets (subsets, modalities), and each row's place among them."""
    codes, which = codes_of(bought).unique(return_inverse=True)
    return subsets_of(codes, bought.shape[1]), which


def by_subset(bought: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each distinct subset (modalities,), with the rows that have it."""
    if len(bought) == 1:
        return iter([(bought[0], torch.zeros(1, dtype=torch.long))])
    subsets, which = distinct_subsets(bought)
    return zip(subsets, which.argsort(stable=True).split(which.bincount().tolist()), strict=True)


def codes_of(bought: Tensor) -> Tensor:
    return (bought.long() << torch.arange(bought.shape[1])).sum(1)


def subsets_of(codes: Tensor, modalities: int) -> Tensor:
    return (codes[:, None] >> torch.arange(modalities) & 1).bool()


def random_masks(present: Tensor, costs: Tensor, given: Tensor, generator: torch.Generator) -> Tensor:
    """Parts of what rows have, to train on. As in use, small and cheap subsets are the likelier, and none is empty."""
    dearness = (costs + 1e-9) / (costs[costs > 0].median() if costs.any() else 1)
    rate = torch.rand(len(present), 1, generator=generator).pow(1.5).mul(1 + _SHARE_IN_FULL).clamp_max(1)
    # Under the rate, a modality is kept. The lowest lot is kept in any case.
    lots = torch.rand(present.shape, generator=generator).pow(dearness.pow(-0.3).clamp(0.5, 2)).masked_fill(~present, 2)
    return present & (given | (lots <= rate) | (lots == lots.amin(1, keepdim=True)) & ~(present & given).any(1, True))
