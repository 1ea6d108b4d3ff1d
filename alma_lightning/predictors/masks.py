"""What cases have bought, as boolean masks (rows, modalities)."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

MOST_MODALITIES = 256
_BITS = 62
# A subset's code is the sum of its modalities' keys. Beyond the bits, two codes agree by a chance of one in 2^62.
_KEYS = torch.randint(2**_BITS, (MOST_MODALITIES,), generator=torch.Generator().manual_seed(0))
_KEYS[:_BITS] = 1 << torch.arange(_BITS)


def last_bought(bought: Tensor) -> Tensor:
    """Each row's last modality in the list's order (rows,); -1 for a row that has none."""
    return (bought * torch.arange(1, bought.shape[1] + 1)).amax(1) - 1


def distinct_subsets(bought: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct subsets (subsets, modalities), and each row's place among them."""
    codes, which = codes_of(bought).unique(return_inverse=True)
    return bought[torch.empty_like(codes).scatter_(0, which, torch.arange(len(which)))], which


def by_subset(bought: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each distinct subset (modalities,), with the rows that have it."""
    if len(bought) == 1:
        return iter([(bought[0], torch.zeros(1, dtype=torch.long))])
    subsets, which = distinct_subsets(bought)
    return zip(subsets, which.argsort(stable=True).split(which.bincount().tolist()), strict=True)


def codes_of(bought: Tensor) -> Tensor:
    return (bought * _KEYS[: bought.shape[1]]).sum(1)


def subsets_of(codes: Tensor, modalities: int) -> Tensor:
    return (codes[:, None] >> torch.arange(modalities) & 1).bool()


def masked_inputs(features: Sequence[Tensor], bought: Tensor) -> Tensor:
    """(rows, width) The features, zero where they were not bought, and last the mask."""
    return torch.cat([*(block * bought[:, [number]] for number, block in enumerate(features)), bought], 1)
