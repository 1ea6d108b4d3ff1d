"""The two additive splits: total uncertainty is that of the members' mean, and AU is the members' mean of it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Uncertainty(NamedTuple):
    """What a measure returns."""

    aleatoric: Tensor  # (cases,)
    epistemic: Tensor  # (cases,)


Measure = Callable[[Tensor], Uncertainty]


def bits(probabilities: Tensor) -> Tensor:
    """The Shannon entropy of the last dimension."""
    logs = probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()
    return (probabilities * logs).sum(-1).abs() / math.log(2)


def entropy(members: Tensor) -> Uncertainty:
    """Conditional entropy and mutual information. `members` is (members, cases, classes)."""
    aleatoric = bits(members).mean(0)
    return Uncertainty(aleatoric, epistemic=(bits(members.mean(0)) - aleatoric).clamp_min(0))


def variance(members: Tensor) -> Uncertainty:
    """Label-wise variance, split by the law of total variance. `members` is (members, cases, classes)."""
    spread = members - members.mean(0)
    return Uncertainty(aleatoric=(members * (1 - members)).sum(-1).mean(0), epistemic=spread.square().sum(-1).mean(0))
