"""Format 3, which release 1.2.0 wrote, brought to format 4."""

from typing import Any

import torch

from alma_lightning.files.atomic import OWNER_ONLY

DEFAULTS = {"model.order": "listed", "model.guarantee": "cascade", "model.min_probability": None}
DEFAULTS |= {"model.estimator": "DeepEnsemble", "model.alpha_new": None}
_NEVER_DRIFT = ("geo", "dna")


def upgrade(checkpoint: dict[str, Any]) -> None:
    saved = checkpoint["alma"] = checkpoint["alma"] | {"format": 4}
    model = saved["model"]
    _restart_encoders(checkpoint)
    saved["record"]["mode"] = OWNER_ONLY  # who may read its table is not known
    saved["record"]["defaults"] = DEFAULTS
    if results := model["layout"].get("results"):
        results["take"] = "first"
    model.update(recognition=None, learnt=None, track=None)
    model["keeps_rows"] = True  # until its estimators are asked
    model["trained"] = model["held_out"] and _trained(model)
    if not (calibrated := model["calibrated"]):
        return
    calibrated["surroundings"] = []
    profiles = dict(enumerate((calibrated.get("usual") or {}).pop("profiles", [])))
    profiles.setdefault(calibrated.pop("first_modality"), calibrated.pop("profile"))
    if model["held_out"]:  # these are worked out again
        calibrated["forecast"] = calibrated["profiles"] = None
        return
    kinds = [modality["kind"] for modality in model["modalities"]]
    calibrated["profiles"] = [
        _one_cell(profiles[place], len(model["classes"])) if place in profiles and kind not in _NEVER_DRIFT else None
        for place, kind in enumerate(kinds)
    ]
    if calibrated["forecast"]:  # its table of alphas was not what `calibrate` gave
        calibrated["forecast"]["frontier"] = []


def _restart_encoders(checkpoint: dict[str, Any]) -> None:
    """A job that stopped while encoders were learning begins that training again, from the weights that it had."""
    for position in checkpoint.get("callbacks", {}).values():
        position.pop("stoppers", None)
        if (position.get("queue") or [[""]])[0][0] in ("backbone", "joint"):
            position["progress"], checkpoint["optimizer_states"] = None, []


def _trained(model: dict[str, Any]) -> torch.Tensor:
    """The training counts were not kept. The tuning rows are a sample of them, and each class counts as seen."""
    tuning = model["held_out"][0]
    labels = torch.stack([tuning["labels"], tuning["groups"]]).unique(dim=1)[0] if len(tuning["labels"]) else []
    return torch.as_tensor(labels, dtype=torch.long).bincount(minlength=len(model["classes"])).clamp_min(1)


def _one_cell(counts: torch.Tensor, classes: int) -> dict[str, torch.Tensor] | None:
    """An export has one histogram (width, bins) for all classes."""
    if not counts.sum():
        return None
    return {
        "features": torch.arange(len(counts)),
        "counts": counts[None],
        "groups": counts[:1].sum(1),
        "classes": torch.ones(classes, dtype=torch.bool),
    }
