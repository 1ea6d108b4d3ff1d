"""The learning rate's course."""

import math


def cosine_decay(epoch: int, epochs: int) -> float:
    """The share of the first rate, which falls from 1 to 0."""
    return (1 + math.cos(math.pi * epoch / epochs)) / 2
