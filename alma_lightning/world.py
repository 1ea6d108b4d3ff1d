"""The processes that train together. Outside DDP there is one, and these functions change nothing."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

Value = TypeVar("Value")


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def summed(tensor: Tensor, device: torch.device) -> Tensor:
    """Add up every rank's tensor, by way of the device that the ranks talk over."""
    if not distributed.is_initialized():
        return tensor
    total = tensor.to(device)
    distributed.all_reduce(total)
    return total.to(tensor.device)


def agreed(value: Value, group: Any = None) -> Value:
    """The first rank's value, so that no rank can judge otherwise."""
    values = [value]
    if distributed.is_initialized():
        distributed.broadcast_object_list(values, group=group)
    return values[0]


def gathered(value: Value, group: Any = None) -> list[Value]:
    """Every rank's value, on every rank."""
    values = [value] * size()
    if distributed.is_initialized():
        distributed.all_gather_object(values, value, group)
    return values


def copy_from_first_rank(tensors: Iterable[Tensor]) -> None:
    if distributed.is_initialized():
        for tensor in tensors:
            distributed.broadcast(tensor, 0)
