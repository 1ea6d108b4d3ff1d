"""Format 1, which release 1.0.0 wrote, brought to format 2."""

import re
from typing import Any

import torch

from alma_lightning.drift import profile

# A network made in Python stored only the settings that it was given. These are the ones that it inherited.
NETWORK_DEFAULTS = {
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
    estimators = [
        each if each["name"] in _WITHOUT_NETWORKS else each | {"inherited": NETWORK_DEFAULTS}
        for each in stages["estimators"]
    ]
    model = {
        "order": "listed",
        "terms": old["terms"],
        "classes": stages["classes"],
        "layout": {"id_column": old["id_column"], "empty": []},
        "modalities": stages["modalities"],
        "encoders": stages["encoders"],
        "estimators": estimators,
        "measure": stages["measure"],
        "predictor_class": "PrefixPredictor",
        "taxonomy": None,
        "references": [],
        "held_out_strata": None,
        "predictor": {"factors": stages["factors"]},
        "calibrated": old["policy"] and _calibrated(old["policy"], old["evidence"]),
        "held_out": old["evidence"] or None,
    }
    record = {"history": old["history"], "split": old["split"], "ledger": old["ledger"]}
    checkpoint["alma"] = {"format": 2, "model": model, "record": record}
    checkpoint["state_dict"] = {_renamed(name): weights for name, weights in checkpoint["state_dict"].items()}


def _calibrated(policy: dict[str, Any], evidence: list[dict[str, Any]]) -> dict[str, Any]:
    _, calibration = evidence
    return {
        "policy": {"name": "ListedPolicy"} | {key: policy[key] for key in ("guarantee", "following", "offsets")},
        "thresholds": policy["thresholds"] + policy["offsets"][:, None],  # they were stored less the offsets
        "margins": torch.zeros_like(policy["offsets"]),
        "first_modality": 0,
        "profile": profile(torch.as_tensor(calibration["features"][0])),
        "forecast": None,
    }


def _renamed(name: str) -> str:
    for old, new in _RENAMED_WEIGHTS.items():
        name = re.sub(old, new, name)
    return name
