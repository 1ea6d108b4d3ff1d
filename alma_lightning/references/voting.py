"""From distances to probabilities. A class's score falls with its distance in each modality that was bought."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alma_lightning.references.index import NO_CLASS, Nearest

_START = 3.0  # of each sharpness
_PULL_TO_START = 0.05  # in rows
_MISLABELLED = 0.005  # the share of rows that may lie anywhere, and so should not blunt the fit


class Ballot(NamedTuple):
    """The classes that any modality lists. The last place stands for each of the others."""

    classes: Tensor  # (rows, places) NO_CLASS where a place is idle
    distances: Tensor  # (rows, places, modalities)


def ballot(nearest: Sequence[Nearest], bought: Tensor) -> Ballot:
    listed = [search.classes.where(bought[:, [number]], NO_CLASS) for number, search in enumerate(nearest)]
    classes = torch.cat(listed, 1).sort(1, descending=True).values
    classes[:, 1:].masked_fill_(classes[:, 1:] == classes[:, :-1], NO_CLASS)
    classes[:, -1] = NO_CLASS
    distances = []
    for search in nearest:
        known, order = search.classes.sort(1)
        places = torch.searchsorted(known, classes).clamp_max(known.shape[1] - 1)
        found = search.distances.gather(1, order.gather(1, places))
        distances.append(found.where(known.gather(1, places) == classes, search.distances[:, -1:]))
    return Ballot(classes, torch.stack(distances, 2).where(bought[:, None], 0))


def log_probabilities(votes: Ballot, sharpness: Tensor, classes: int) -> Tensor:
    """(rows, places) `sharpness` (2, modalities) weighs a distance and its root."""
    # No matrix product, whose rounding could part classes that tie.
    logits = -(votes.distances * sharpness[0] + votes.distances.sqrt() * sharpness[1]).sum(2)
    named = votes.classes != NO_CLASS
    counts = named.double()
    counts[:, -1] = classes - named.sum(1)
    return logits - (logits + counts.log()).logsumexp(1, keepdim=True)


def in_full(votes: Ballot, probabilities: Tensor, classes: int) -> Tensor:
    """(rows, classes)"""
    spread = probabilities[:, -1:].repeat(1, classes + 1)
    return spread.scatter_(1, votes.classes % (classes + 1), probabilities)[:, :-1]


def aleatoric(votes: Ballot, probabilities: Tensor, classes: int) -> Tensor:
    """The entropy (rows,), in bits."""
    named, terms = votes.classes != NO_CLASS, torch.special.entr(probabilities) / math.log(2)
    return (terms * named).sum(1) + terms[:, -1] * (classes - named.sum(1))


def epistemic(distances: Tensor, classes: int) -> Tensor:
    """(rows,) in bits, from a ballot's distances. It is high when the nearest is hardly nearer than the farthest."""
    remoteness = (distances.amin(1) / distances[:, -1]).nan_to_num(1).amin(1)
    return remoteness.square() * math.log2(classes)


def fit_sharpness(votes: Ballot, labels: Tensor, classes: int) -> Tensor:
    """By maximum likelihood, on rows that were compared with no reference of their own group."""
    found = votes.classes == labels[:, None]
    places = found.byte().argmax(1).where(found.any(1), found.shape[1] - 1)[:, None]
    with torch.inference_mode(False), torch.enable_grad():
        votes, places = Ballot(*(part.clone() for part in votes)), places.clone()
        logs = torch.zeros(2, votes.distances.shape[2], dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([logs], max_iter=25, tolerance_change=1e-4, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            right = log_probabilities(votes, _START * logs.clamp(-8, 6).exp(), classes).gather(1, places)
            total = _PULL_TO_START * logs.square().sum() - (right.exp() + _MISLABELLED / classes).log().sum()
            (total := total / max(len(labels), 1)).backward()
            return total

        optimizer.step(loss)
    return _START * logs.detach().clamp(-8, 6).exp()
