"""The network that a modality names: a user's own, or one of timm's by a registered name or from the hub."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import nn

from alma_lightning.errors import InputError, quote, require, suggest
from alma_lightning.files.tables import require_file
from alma_lightning.modality import Modality
from alma_lightning.own_classes import create

_HUB = ("hf-hub:", "hf_hub:")
# timm takes these beside a model's own arguments. They would let a checkpoint name a file or a download.
_NOT_OF_THE_MODEL = ("pretrained", "checkpoint", "cache", "scriptable", "exportable")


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


def fetch_backbone(name: str, weights: str | None, pretrained: bool, size: int) -> tuple[Any, dict[str, Any]]:
    """The backbone, and the plain data from which `rebuild_backbone` makes it again without a network."""
    import timm  # slow to import

    if pretrained and weights:
        require_file(Path(weights))
    try:
        if name.startswith(_HUB):
            config, architecture, arguments = timm.models.load_model_config_from_hf(name.partition(":")[2])
        else:
            _require_registered(name)
            config, architecture, arguments = timm.models.get_pretrained_cfg(name).to_dict(), name, {}  # type: ignore[union-attr]
    except InputError:
        raise
    except Exception as error:  # the hub's client and the file's readers share no base class
        remedy = "Check its name, and run `alma prepare` where there is a network."
        raise InputError(f"Cannot find the backbone {quote(name)} ({type(error).__name__}). {remedy}") from error
    design = {"architecture": architecture, "arguments": dict(arguments), "side": size}
    design |= {"mean": list(config["mean"]), "std": list(config["std"])}
    if config.get("fixed_input_size"):
        design["arguments"]["img_size"] = size
    if not _takes_its_size(design):  # then the images are scaled to the size that it was made for
        design |= {"arguments": dict(arguments), "side": config["input_size"][-1]}
    if not pretrained:
        return rebuild_backbone(design), design
    source = {"file": weights} if weights else None
    try:
        backbone = timm.create_model(name, True, pretrained_cfg_overlay=source, num_classes=0, **design["arguments"])
    except Exception as error:
        remedy = "Run `alma prepare` where there is a network, or name a file that fits under `weights`."
        raise InputError(f"Cannot load the weights of {quote(name)} ({type(error).__name__}). {remedy}") from error
    return backbone, design


def rebuild_backbone(design: dict[str, Any]) -> Any:
    import timm

    _require_registered(design["architecture"])
    arguments = {name: own for name, own in design["arguments"].items() if not name.startswith(_NOT_OF_THE_MODEL)}
    arguments["num_classes"] = 0
    return timm.create_model(design["architecture"], **arguments)


def _require_registered(name: str) -> None:
    import timm

    model, _, tag = name.partition(".")
    if ":" in name or not timm.is_model(model):
        raise InputError(f"timm has no backbone {quote(name)}.{suggest(name, timm.list_models())}")
    tagged = timm.list_models(f"{model}.*", include_tags=True) if tag else [name]
    require(name in tagged, f"timm has no backbone {quote(name)}.{suggest(name, tagged)}")


def _takes_its_size(design: dict[str, Any]) -> bool:
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            rebuild_backbone(design).eval()(torch.zeros(1, 3, design["side"], design["side"]))
    except (RuntimeError, AssertionError, TypeError, IndexError, ZeroDivisionError):
        return False
    return True
