"""A batch is a dict: each modality's name to its tensor, with `label`, and where needed `id`, `group` and `present`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from alma_lightning.errors import InputError, quote, require, some, suggest

LABEL, ID, GROUP, PRESENT = "label", "id", "group", "present"
ROW = "row"  # each case's position among a job's cases, where that is known
READING = "reading"  # in a table's batch, a name for the scales and the categories by which its tensors were made
RESERVED = (LABEL, ID, GROUP, PRESENT, ROW, READING)
Batch = Mapping[str, Any]


class Epoch:
    """A loader that makes its batches anew each time."""

    def __init__(self, batches: Callable[[], Iterable[Any]]) -> None:
        self._batches = batches

    def __iter__(self) -> Iterator[Any]:
        yield from self._batches()  # Lightning asks for an iterator that it then drops


class _SizedEpoch(Epoch):
    length: int

    def __len__(self) -> int:
        return self.length


def epoch_of(batches: Callable[[], Iterable[Any]], length: int | None) -> Epoch:
    if length is None:
        return Epoch(batches)
    epoch = _SizedEpoch(batches)
    epoch.length = length
    return epoch


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def listed(batches: Sequence[Any]) -> Epoch:
    """Lightning would take a list for several loaders."""
    return epoch_of(partial(iter, batches), len(batches))


def key_of(modality: str) -> str:
    """A table's modality may have the name of another key."""
    return f"{modality}_" if modality in RESERVED else modality


def size_of(inputs: Any) -> int:
    """Of a tensor or a table, or of a dict or a tuple of tensors."""
    return len(tree_leaves(inputs)[0])


def take(inputs: Any, cases: Tensor) -> Any:
    return tree_map(lambda leaf: leaf[cases] if isinstance(leaf, Tensor) else leaf.iloc[cases.numpy()], inputs)


def cells_in(batch: Batch, key: str) -> list[Any]:
    """One for each case."""
    cells = batch[key]
    is_flat = getattr(cells, "ndim", 1) == 1
    require(is_flat, f"A batch's {quote(key)} must have the shape (cases,), not {tuple(getattr(cells, 'shape', ()))}.")
    return cells.tolist() if hasattr(cells, "tolist") else list(cells)


def present_in(batch: Any, modalities: Sequence[str], is_partial: bool = False) -> Tensor:
    """What each case has (cases, modalities), once the batch is found sound. A partial one may lack modalities."""
    require(isinstance(batch, Mapping), f"A batch must be a dict with {some(modalities)}, not {type(batch).__name__}.")
    keys = list(map(key_of, modalities))
    given, lacking = [key for key in keys if key in batch], [key for key in keys if key not in batch]
    if lacking and not (is_partial and given):
        hint = suggest(lacking[0], map(str, batch)) or f" It has {some(batch, 8)}."
        raise InputError(f"A batch has no key {quote(lacking[0])}, which is a modality.{hint}")
    for key in given:
        is_sound = all(isinstance(leaf, Tensor) and leaf.ndim for leaf in tree_leaves(batch[key]) or [None])
        require(is_sound, f"A batch's {quote(key)} must be a tensor (cases, ...), or a dict or a tuple of those.")
    cases = size_of(batch[given[0]])
    parts = [(key, leaf) for key in given for leaf in tree_leaves(batch[key])]
    for key, part in [*parts, *((key, batch[key]) for key in (LABEL, ID, GROUP) if key in batch)]:
        found = f"A batch has {cases} cases in {quote(given[0])}, and {length_of(part) or 1} in {quote(key)}."
        require(length_of(part) == cases, f"{found} The first dimension must be the cases.")
    present = torch.as_tensor(batch.get(PRESENT, torch.ones(cases, len(keys)))).cpu().bool()
    shape = f"(cases, modalities), which is {(cases, len(keys))}, not {tuple(present.shape)}"
    require(present.shape == (cases, len(keys)), f"A batch's {quote(PRESENT)} must have the shape {shape}.")
    return present & torch.tensor([key in batch for key in keys])
