"""The network that a modality names: a user's own, one of timm's, or a vision model of transformers."""

import json
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from alma_lightning.errors import InputError, quote, require, suggest
from alma_lightning.files.opening import require_file
from alma_lightning.modalities import hub
from alma_lightning.modalities.vision_model import fetch_vision_model, rebuild_vision_model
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
                encoder = f"the encoder of {quote(modality.name)}"
                raise InputError(
                    f"{modality.weights} does not fit {encoder}. Save its `state_dict()` there."
                ) from error
        elif modality.network.weights:
            network.load_state_dict(modality.network.weights)
    return network


def fetch_backbone(
    name: str, revision: str | None, weights: str | None, pretrained: bool, size: int
) -> tuple[Any, dict[str, Any]]:
    """The backbone, and the plain data from which `rebuild_backbone` makes it again without a network."""
    if pretrained and weights:
        require_file(Path(weights))
    if not (name.startswith(_HUB) or "/" in name or Path(name, "config.json").is_file()):
        return _timm_backbone(name, revision, weights, pretrained, size)
    name, _, pinned = name.partition(":")[2].partition("@") if name.startswith(_HUB) else (name, "", "")
    revision = revision or pinned or None
    if _is_of_timm(name, revision):
        return _timm_backbone(f"hf-hub:{name}@{revision or 'main'}", None, weights, pretrained, size)
    remedy = "Name the folder of your own copy as `backbone`."
    require(not weights, f"`weights` is for timm's models, and {quote(name)} is none. {remedy}")
    backbone, design, native_side = fetch_vision_model(name, revision, pretrained)
    return backbone, design | {"side": size if _takes(lambda: backbone, size) else native_side}


def rebuild_backbone(design: dict[str, Any]) -> Any:
    if "config" in design:
        return rebuild_vision_model(design)
    import timm  # slow to import

    _require_registered(design["architecture"])
    arguments = {name: value for name, value in design["arguments"].items() if not name.startswith(_NOT_OF_THE_MODEL)}
    arguments["num_classes"] = 0
    return timm.create_model(design["architecture"], **arguments)


def _is_of_timm(repository: str, revision: str | None) -> bool:
    from huggingface_hub import hf_hub_download

    if Path(repository).is_dir():
        return False
    hub.require_findable(repository)
    with hub.fetching(repository):
        config = Path(hf_hub_download(repository, "config.json", revision=revision))
        return "architecture" in json.loads(config.read_bytes())


def _timm_backbone(
    name: str, revision: str | None, weights: str | None, pretrained: bool, size: int
) -> tuple[Any, dict[str, Any]]:
    import timm

    with hub.fetching(name):
        if name.startswith(_HUB):
            config, architecture, arguments = timm.models.load_model_config_from_hf(name.partition(":")[2])
        else:
            _require_registered(name)
            config, architecture, arguments = timm.models.get_pretrained_cfg(name).to_dict(), name, {}  # type: ignore[union-attr]
    design = {"architecture": architecture, "arguments": dict(arguments), "side": size}
    design |= {"mean": list(config["mean"]), "std": list(config["std"])}
    if config.get("fixed_input_size"):
        design["arguments"]["img_size"] = size
    if not _takes(lambda: rebuild_backbone(design), size):  # then the images are scaled to the size it was made for
        design |= {"arguments": dict(arguments), "side": config["input_size"][-1]}
    if not pretrained:
        return rebuild_backbone(design), design
    source = {"file": weights} if weights else None
    if revision and not weights:
        require(config.get("hf_hub_id"), f"{quote(name)} is not on the hub, so it has no `revision`. Remove that.")
        source = {"hf_hub_id": f"{config['hf_hub_id']}@{revision}"}
    with hub.fetching(weights or name):
        headless = design["arguments"] | {"num_classes": 0}
        return timm.create_model(name, True, pretrained_cfg_overlay=source, **headless), design


def _require_registered(name: str) -> None:
    import timm

    model, _, tag = name.partition(".")
    if ":" in name or not timm.is_model(model):
        raise InputError(f"timm has no backbone {quote(name)}.{suggest(name, timm.list_models())}")
    tagged = timm.list_models(f"{model}.*", include_tags=True) if tag else [name]
    require(name in tagged, f"timm has no backbone {quote(name)}.{suggest(name, tagged)}")


def _takes(build: Callable[[], nn.Module], side: int) -> bool:
    """Does this backbone take images of that side?"""
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            build().eval()(torch.zeros(1, 3, side, side))
    except InputError:
        raise
    except (RuntimeError, AssertionError, TypeError, IndexError, ValueError, ZeroDivisionError):
        return False
    return True
