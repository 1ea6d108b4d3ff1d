"""Columns of text from codes. In Arrow, since pandas would take longer to spell decisions than to make them."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

BLANK = -1  # the code of an empty cell
_TEXT = pd.api.types.pandas_dtype("str")


def spell(names: list[str], codes: Tensor) -> Any:
    """Names by their position (rows,)."""
    return text_column(np.array([*names, ""], object)[codes.numpy()])


def text_column(cells: Any) -> Any:
    return pd.arrays.ArrowStringArray(pa.array(cells, pa.large_string()), dtype=_TEXT)


def spell_lists(names: list[str], codes: Tensor, more: Tensor | None = None, joint: str = "|") -> Any:
    """Each row's names (rows, places), joined, and how many `more` there are. Each list is spelled once."""
    rows = torch.cat([codes, (torch.zeros(len(codes)).long() if more is None else more)[:, None]], 1).int().numpy()
    keys = pa.FixedSizeBinaryArray.from_buffers(pa.binary(4 * rows.shape[1]), len(rows), [None, pa.py_buffer(rows)])
    coded, lists = keys.dictionary_encode(), []
    for key in coded.dictionary.to_pylist():
        *listed, rest = np.frombuffer(key, np.int32).tolist()
        lists.append(joint.join([names[code] for code in listed if code != BLANK] + [f"+{rest} more"] * (rest > 0)))
    return spell(lists, torch.from_numpy(coded.indices.to_numpy().astype(np.int64)))
