"""Layers that hold many members' weights in one tensor, so that one batched product serves them all.

Cases come last, as (members, width, cases): with narrow layers, that is about a quarter faster on a CPU.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class StackedLinear(nn.Module):
    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(members, outputs, inputs))
        self.bias = nn.Parameter(torch.zeros(members, outputs, 1))

    def forward(self, inputs: Tensor) -> Tensor:
        """(members, inputs, cases) to (members, outputs, cases), in the inputs' precision."""
        if inputs.dtype == torch.float64:
            return torch.baddbmm(self.bias.double(), self.weight.double(), inputs)
        return torch.baddbmm(self.bias, self.weight, inputs)

    @torch.no_grad()
    def reset(self, member: int, generator: torch.Generator) -> None:
        bound = (6 / sum(self.weight.shape[1:])) ** 0.5  # Glorot
        for parameter in (self.weight, self.bias):
            parameter[member] = torch.empty(parameter.shape[1:]).uniform_(-bound, bound, generator=generator)


def stacked_mlp(members: int, widths: Sequence[int]) -> nn.Sequential:
    layers = [part for sizes in pairwise(widths) for part in (StackedLinear(members, *sizes), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])
