"""Features are made in plain float32, so that a CPU later sees those that a GPU calibrated on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def plain_float32(device: torch.device) -> Iterator[None]:
    """No autocast, TF32 or bfloat16 products. Reading torch's older flags fails once a user has set the newer."""
    backends: Any = torch.backends
    operations = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
    operations += [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
    reduced = [
        (operation, operation.fp32_precision)
        for operation in operations
        if operation.fp32_precision not in ("ieee", "none")
    ]
    try:
        for operation, _ in reduced:
            operation.fp32_precision = "ieee"
        with torch.autocast(device.type, enabled=False):
            yield
    finally:
        for operation, precision in reduced:
            operation.fp32_precision = precision
