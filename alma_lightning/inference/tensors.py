"""A batch of tensors, in place of a table of cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.batches import GROUP, ID, READING, Batch, cells_in, key_of, present_in, take
from alma_lightning.errors import require
from alma_lightning.files.cells import Gaps
from alma_lightning.files.parsed import Parsed
from alma_lightning.files.table import Table
from alma_lightning.inference.deciding import Decider
from alma_lightning.modalities import Encoder


def reading_of(encoders: Sequence[Encoder], classes: Sequence[str]) -> str:
    return seeds.digest([list(classes), *((encoder.modality.name, encoder.reading()) for encoder in encoders)])


def require_same_reading(batch: Any, reading: str) -> None:
    found = "This loader has scaled its table otherwise than the model did."
    remedy = "Pass its data module as `datamodule=`, or take the loader from the data module of the fit, after the fit."
    require(not hasattr(batch, "get") or batch.get(READING, reading) == reading, f"{found} {remedy}")


def features_in(batch: Batch, present: Tensor, encoders: Sequence[Encoder]) -> list[Tensor]:
    """For each modality, (cases, width); zero where it is not `present` (cases, modalities)."""
    features = [torch.zeros(len(present), encoder.width) for encoder in encoders]
    for block, encoder, has in zip(features, encoders, present.T, strict=True):
        if has.any():
            block[has] = encoder.encode_tensor(take(batch[key_of(encoder.modality.name)], has.nonzero()[:, 0]))
    return features


def as_table(batch: Batch, decider: Decider) -> Table:
    """Its ids, strata and orders. The `decider` then reads the rest from the batch, when a route asks for it."""
    present = present_in(batch, decider.names, is_partial=True)
    measured = {column for encoder in decider.encoders for column in encoder.modality.columns}
    keys = {name: name for name in decider.columns if name not in measured or name == decider.layout.strata}
    keys |= {decider.columns[-1]: ID} | ({decider.layout.group: GROUP} if decider.layout.group else {})
    decider.encoders = [_InBatch(*pair, batch) for pair in zip(decider.encoders, present.T, strict=True)]  # type: ignore[misc]
    cells = {name: cells_in(batch, key) for name, key in keys.items() if key in batch}
    return Table(pd.DataFrame(cells, range(len(present))), "The batch")


@dataclass
class _InBatch:
    """An encoder whose cells are the cases' places in a batch."""

    encoder: Encoder
    present: Tensor  # (cases,)
    batch: Batch

    def __post_init__(self) -> None:
        self.modality, self.width = self.encoder.modality, self.encoder.width

    def read(self, table: Table) -> Parsed:
        nowhere, cells = np.zeros(len(table), bool), pd.DataFrame(0, table.cells.index, self.modality.columns)
        return Parsed(cells, {}, Gaps(~self.present.numpy()[cells.index], nowhere, nowhere), [])

    def measure(self, parsed: Parsed, places: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        inputs = take(self.batch[key_of(self.modality.name)], torch.tensor(parsed.cells.index[places]))
        return self.encoder.encode_tensor(inputs).numpy(), {}
