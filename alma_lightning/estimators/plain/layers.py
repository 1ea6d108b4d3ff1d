"""Layers that hold many members' weights in one tensor, so that one batched product serves them all.

Cases come last, as (members, width, cases): with narrow layers, that is about a quarter faster on a CPU.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

CHUNK_CASES = 256  # the hidden layers then stay in the processor's cache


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


class StackedMLP(nn.Sequential):
    def of_members(self, inputs: Tensor, members: slice) -> Tensor:
        """As `forward`, for some members that all get the same inputs, in their precision and on their device."""
        layers = [layer for layer in self if isinstance(layer, StackedLinear)]
        weights = [layer.weight[members].to(inputs) for layer in layers]
        biases = [layer.bias[members].to(inputs) for layer in layers]
        if inputs.shape[2] > CHUNK_CASES:  # what no case has bought is zero
            used = inputs[0].any(1)
            inputs, weights[0] = inputs[0, used].expand(len(inputs), -1, -1), weights[0][..., used]

        def outputs_of(chunk: Tensor) -> Tensor:
            for place, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
                chunk = torch.baddbmm(bias, weight, chunk.relu_() if place else chunk)
            return chunk

        return torch.cat([outputs_of(chunk) for chunk in inputs.split(CHUNK_CASES, 2)], 2)


def stacked_mlp(members: int, widths: Sequence[int]) -> StackedMLP:
    layers = [part for sizes in pairwise(widths) for part in (StackedLinear(members, *sizes), nn.ReLU(inplace=True))]
    return StackedMLP(*layers[:-1])


class MeanCrossEntropy(torch.autograd.Function):
    """A stacked MLP's loss for each member, with its gradient written out.

    Autograd gives the same numbers, and spends a quarter of the step on copies and bookkeeping.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, labels: Tensor, *parameters: Tensor) -> Tensor:
        """Inputs (members, width, cases), labels (members, cases), then each layer's weight and bias."""
        ctx.layer_inputs, ctx.weights, ctx.labels = [], parameters[::2], labels[:, None]
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            ctx.layer_inputs.append(inputs.relu_() if ctx.layer_inputs else inputs)
            inputs = torch.bmm(weight, inputs).add_(bias)
        ctx.logs = inputs.float().log_softmax(1)
        return ctx.logs.gather(1, ctx.labels).mean((1, 2)).neg_()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        errors = ctx.logs.exp().scatter_add_(1, ctx.labels, ctx.logs.new_full((), -1).expand_as(ctx.labels))
        precision = ctx.layer_inputs[-1].dtype  # lower under mixed precision
        errors = errors.mul_(upstream[:, None, None] / errors.shape[2]).to(precision)
        gradients: list[Tensor] = []
        for inputs, weight in zip(reversed(ctx.layer_inputs), reversed(ctx.weights), strict=True):
            gradients[:0] = torch.bmm(errors, inputs.to(precision).mT), errors.sum(2, keepdim=True)
            if weight is not ctx.weights[0]:
                errors = torch.bmm(weight.to(precision).mT, errors)
                torch.ops.aten.threshold_backward.grad_input(errors, inputs, 0, grad_input=errors)
        return None, None, *gradients
