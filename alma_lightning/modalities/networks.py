"""The nn.Module that a modality names as its `encoder`."""

import pickle
from pathlib import Path

import torch
from torch import nn

from alma_lightning.errors import InputError, quote
from alma_lightning.files.tables import require_file
from alma_lightning.modality import Modality
from alma_lightning.own_classes import create


def own_network(modality: Modality, pretrained: bool, width: int | None) -> nn.Module | None:
    """`pretrained` gives it the weights that the user brought. A checkpoint has its own."""
    if not modality.network:
        return None
    network = create(modality.network, **({"width": width, "in_features": width} if width else {}))
    if pretrained and modality.training != "scratch":
        if modality.weights:
            require_file(Path(modality.weights))
            try:
                network.load_state_dict(torch.load(modality.weights, map_location="cpu", weights_only=True))
            except (RuntimeError, TypeError, EOFError, pickle.UnpicklingError) as error:
                own = f"the encoder of {quote(modality.name)}"
                raise InputError(f"{modality.weights} does not fit {own}. Save its `state_dict()` there.") from error
        elif modality.network.weights:
            network.load_state_dict(modality.network.weights)
    return network
