"""Random changes to a batch of images (images, 3, size, size) that leave their class as it is."""

import torch
from torch import Tensor

_FARTHEST_SHIFT = 0.1  # of the side


def flip(images: Tensor) -> Tensor:
    flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(flipped, images.flip(-1), images)


def shift(images: Tensor) -> Tensor:
    """Each image by an amount of its own. Its edge fills the gap."""
    size = images.shape[-1]
    farthest = round(_FARTHEST_SHIFT * size)
    shifts = torch.randint(-farthest, farthest + 1, (2, len(images), 1), device=images.device)
    rows, columns = (torch.arange(size, device=images.device) + shifts).clamp(0, size - 1)
    images = images.gather(2, rows[:, None, :, None].expand_as(images))
    return images.gather(3, columns[:, None, None, :].expand_as(images))


AUGMENTATIONS = {"flip": flip, "shift": shift}
GENTLE = ("flip", "shift")  # for a backbone that is pretrained
