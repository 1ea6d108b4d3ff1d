"""Format 1, which release 1.0.0 wrote, brought to format 2."""

import re
from typing import Any

import torch

from alma_lightning.own_classes import find_class

# A network made in Python stored only the settings that it was given. These are the ones that it inherited.
_NETWORK_DEFAULTS = {
    "hidden": [200, 50],
    "epochs": 200,
    "batch_size": 256,
    "learning_rate": 0.003,
    "weight_decay": 0.01,
    "patience": 5,
}
_WITHOUT_NETWORKS = ("RandomForest", "EvidentialKNN")
_RENAMED_WEIGHTS = {
    r"^_stages\.(?:encoder|backbone)(\d+)\.": r"fitted.encoders.\1.",
    r"^_stages\.estimator(\d+)\.": r"fitted.predictor.estimators.\1.",
}


def upgrade(checkpoint: dict[str, Any]) -> None:
    old, stages = checkpoint["alma"], checkpoint["alma"]["stages"]
    model = {
        "order": "listed",
        "terms": old["terms"],
        "classes": stages["classes"],
        "layout": {"id_column": old["id_column"], "empty": []},
        "modalities": stages["modalities"],
        "encoders": stages["encoders"],
        "estimators": [estimator | {"settings": _in_full(estimator)} for estimator in stages["estimators"]],
        "measure": stages["measure"],
        "predictor_class": "PrefixPredictor",
        "taxonomy": None,
        "references": [],
        "held_out_strata": None,
        "predictor": {"factors": stages["factors"]},
        "calibrated": old["policy"] and _calibrated(old["policy"]),
        "held_out": old["evidence"] or None,
    }
    record = {"history": old["history"], "split": old["split"], "ledger": old["ledger"]}
    checkpoint["alma"] = {"format": 2, "model": model, "record": record}
    checkpoint["state_dict"] = {_renamed(name): weights for name, weights in checkpoint["state_dict"].items()}


def fill_gaps(model: dict[str, Any], record: dict[str, Any]) -> None:
    """Give what format 1 did not store the values under which a model decides as it did."""
    model["held_out_strata"] = model["held_out_strata"] or {}
    if record["split"]:
        record["split"].setdefault("cells", {})  # without fingerprints, no change is noticed
    for modality, fitted in zip(model["modalities"], model["encoders"], strict=True):
        kind = None if modality.get("encoder") else modality["kind"]
        if kind == "dna" and "shortest" not in fitted:
            fitted |= {"shortest": 0, "strand": torch.zeros(256, dtype=torch.float64)}  # which turns no read
        elif kind == "geo":
            fitted.setdefault("points", [])
        elif kind == "image" and "design" not in fitted:
            fitted["design"] = _design(modality["backbone"], modality["size"])


def inherited_settings(taken: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """The defaults that a network had, for those of the settings that it has `taken` which were not `stored`."""
    return {name: default for name, default in _NETWORK_DEFAULTS.items() if name in taken and name not in stored}


def _in_full(estimator: dict[str, Any]) -> dict[str, Any]:
    name, stored = estimator["name"], estimator["settings"]
    if name in _WITHOUT_NETWORKS:
        return stored
    taken = find_class(name).default_settings() if "." in name else _NETWORK_DEFAULTS
    return inherited_settings(taken, stored) | stored


def _design(backbone: str, size: int) -> dict[str, Any]:
    import timm  # slow to import

    config: Any = timm.models.get_pretrained_cfg(backbone)
    arguments = {"img_size": size} if config.fixed_input_size else {}
    return {"architecture": backbone, "arguments": arguments, "side": size, "mean": config.mean, "std": config.std}


def _calibrated(policy: dict[str, Any]) -> dict[str, Any]:
    return {
        "policy": {"name": "ListedPolicy"} | {key: policy[key] for key in ("guarantee", "following", "offsets")},
        "thresholds": policy["thresholds"] + policy["offsets"][:, None],  # they were stored less the offsets
        "margins": torch.zeros_like(policy["offsets"]),
        "first_modality": 0,
        "profile": None,  # it is worked out from the held-out rows
        "forecast": None,
        "novelty": None,
    }


def _renamed(name: str) -> str:
    for old, new in _RENAMED_WEIGHTS.items():
        name = re.sub(old, new, name)
    return name
