"""Among many modalities, a random mask is hardly ever one that a case will have. These are closer to those."""

import math

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_MOST_ROWS, _MOST_TURNS = 3000, 30
_SHUFFLING = 0.6  # of each modality's turn, on the log scale


def linear_turns(features: Tensor, owners: Tensor, labels: Tensor, costs: Tensor) -> Tensor:
    """Each modality's place (modalities,), from 1, in forward selection by least squares. `owners` is (width,)."""
    rows = slice(None, None, len(labels) // _MOST_ROWS + 1)
    columns, classes = (
        part - part.mean(0) for part in (features[rows], one_hot(labels[rows].unique(return_inverse=True)[1]).float())
    )
    turns, prices = torch.full([len(costs)], float(len(costs))), costs + costs.mean() / 100 + 1e-9
    for turn in range(1, min(_MOST_TURNS, len(costs))):
        explained = (columns.T @ classes).square().sum(1) / (columns.square().sum(0) + 1) - classes.var(0).sum()
        gains = torch.zeros(len(costs)).index_add_(0, owners, explained) / prices
        turns[best := gains.masked_fill(turns < turn, -math.inf).argmax()] = turn
        chosen = columns[:, owners == best]
        projection = torch.linalg.solve(chosen.T @ chosen + torch.eye(chosen.shape[1]), chosen.T)
        columns, classes = (part - chosen @ (projection @ part) for part in (columns, classes))
    return turns


def likely_masks(turns: Tensor, present: Tensor, generator: torch.Generator) -> Tensor:
    """The starts of that order, a little shuffled, of what rows have (rows, modalities)."""
    shuffled = (turns.log() + _SHUFFLING * torch.randn(present.shape, generator=generator)).masked_fill(
        ~present, math.inf
    )
    sizes = torch.rand(len(present), 1, generator=generator) * math.log(_MOST_TURNS)
    return present & (shuffled <= sizes.maximum(shuffled.amin(1, keepdim=True)))
