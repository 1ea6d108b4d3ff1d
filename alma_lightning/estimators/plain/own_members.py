"""A user's nn.Module in place of the perceptron."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from alma_lightning.errors import InputError, require
from alma_lightning.estimators.plain.layers import StackedLinear
from alma_lightning.own_classes import create


class OwnMembers(nn.Module):
    """A user's module for each member, under a linear head. It is called as a StackedMLP is."""

    def __init__(self, description: dict[str, Any], members: int, width: int, classes: int, outputs: int) -> None:
        super().__init__()
        self._description = description
        self._offered = {"width": width, "in_features": width, "classes": classes, "num_classes": classes}
        self.bodies = nn.ModuleList(self._body() for _ in range(members))
        self.head = StackedLinear(members, self._body_width(self.bodies[0]), outputs)

    def reset_body(self, member: int) -> None:
        """Draws from torch's global generator."""
        self.bodies[member].load_state_dict(self._body().state_dict())

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.hidden(inputs, slice(None)))

    def of_members(self, inputs: Tensor, members: slice) -> Tensor:
        weight, bias = (part[members].to(inputs) for part in (self.head.weight, self.head.bias))
        self.eval()
        return torch.baddbmm(bias, weight, self.hidden(inputs, members))

    def hidden(self, inputs: Tensor, members: slice) -> Tensor:
        """From (members, width, cases) to what the head gets, in the inputs' precision."""
        outputs = []
        for body, features in zip(list(self.bodies)[members], inputs, strict=True):
            if features.dtype == torch.float64:
                tensors = chain(body.named_parameters(), body.named_buffers())
                precise = {name: tensor.to(features) for name, tensor in tensors if tensor.is_floating_point()}
                outputs.append(functional_call(body, precise, features.T.contiguous()).T)
            else:
                outputs.append(body(features.T.contiguous()).T)
        return torch.stack(outputs)

    def _body(self) -> nn.Module:
        body = create(self._description, **self._offered)
        self._body_width(body)  # a lazy layer takes its shape here
        return body.train()

    @torch.no_grad()
    def _body_width(self, body: nn.Module) -> int:
        subject, width = f"The network {self._description['class_path']}", self._offered["width"]
        try:
            outputs = body.eval()(torch.zeros(2, width))
        except RuntimeError as error:
            remedy = "Give its constructor an argument `width`, and ALMA passes the number of features."
            raise InputError(f"{subject} fails on inputs of shape (cases, {width}). {remedy}") from error
        sound = isinstance(outputs, Tensor) and outputs.ndim == 2 and len(outputs) == 2
        require(sound, f"{subject} must give a tensor (cases, features).")
        return outputs.shape[1]
