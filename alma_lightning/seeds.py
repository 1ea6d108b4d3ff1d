"""Random state is not in a checkpoint, so every draw is derived from the seed and from where the job stands."""

import hashlib
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
import torch

_HASHED_AT_ONCE = 100_000  # names, each of which becomes a Python object


def global_seed() -> int:
    """The seed given to `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def digest(parts: object, size: int = 12) -> str:
    """`size` bytes, in hex, that are the same in every process. They also name what is cached."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=size).hexdigest()


def derive(*parts: int | str) -> int:
    return int(digest(parts, 4), 16)


def keys_of(names: pd.Series, seed: int = 0) -> np.ndarray:
    """A stable 64-bit hash of each name."""
    slices = (names.iloc[first : first + _HASHED_AT_ONCE] for first in range(0, len(names) or 1, _HASHED_AT_ONCE))
    keys = [pd.util.hash_array(part.to_numpy(object), hash_key=f"{seed:016x}", categorize=False) for part in slices]
    return np.concatenate(keys).view(np.int64)


def generator(*parts: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive(*parts))


@contextmanager
def seeded(*parts: int | str) -> Iterator[None]:
    """Seed torch's global CPU generator for code that takes no generator, and put it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive(*parts))
        yield


def seed_all(seed: int) -> None:
    """A user's data set may draw from any of these."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
