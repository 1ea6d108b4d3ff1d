"""Where a fitted model runs when no Trainer says so."""

import torch

from alma_lightning.errors import InputError, quote


def device_named(name: str) -> torch.device:
    """One of torch's, or `gpu`, or `auto` for a GPU if there is one."""
    gpu = torch.accelerator.current_accelerator(check_available=True) if name in ("auto", "gpu") else None
    try:
        return torch.zeros(1, device=gpu or {"auto": "cpu", "gpu": "cuda"}.get(name, name)).device
    except (RuntimeError, AssertionError, ImportError) as error:
        remedy = "Name one that this machine has, such as cpu, cuda, cuda:1 or mps."
        raise InputError(f"torch {torch.__version__} cannot use the device {quote(name)}. {remedy}") from error
