"""What cases have bought, as boolean masks (rows, modalities)."""

from collections.abc import Iterator

import torch
from torch import Tensor

MOST_MODALITIES = 62  # subsets are told apart as the bits of one integer


def last_bought(bought: Tensor) -> Tensor:
    """Each row's last modality in the list's order (rows,); -1 for a row that has none."""
    return (bought * torch.arange(1, bought.shape[1] + 1)).amax(1) - 1


def by_subset(bought: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Each distinct subset (modalities,), with the rows that have it."""
    codes = (bought.long() << torch.arange(bought.shape[1])).sum(1)
    for code in codes.unique().tolist():
        rows = (codes == code).nonzero()[:, 0]
        yield bought[rows[0]], rows
