"""Format 2, which release 1.1.0 wrote, brought to format 3."""

import math
from statistics import fmean
from typing import Any

from alma_lightning.checkpoint import format1

_TUNED = {"cascade": ["widening"], "classwise": ["floor", "discount"], "none": ["shift"]}
_OF_THE_GUARANTEE = ("guarantee", "widening", "floor", "discount", "weights", "leniency", "threshold", "closing")
_OF_THE_MODEL = ("terms", "order", "chosen", "strata_column")  # a forecast repeated these


def upgrade(checkpoint: dict[str, Any]) -> None:
    saved = checkpoint["alma"] = {"reorder": False} | checkpoint["alma"] | {"format": 3}
    format1.fill_gaps(saved["model"], saved["record"])  # release 1.1.0 passed them on when it saved such a model again
    for modality, fitted in zip(saved["model"]["modalities"], saved["model"]["encoders"], strict=True):
        if modality["kind"] == "table" and "columns" in fitted:
            _recall_training_values(fitted, modality["encoding"])
        elif modality["kind"] == "array" and "shapes" in fitted:
            fitted["seen"] = [[-math.inf, math.inf] for _ in fitted["shapes"]]
        elif modality["kind"] == "text" and "terms" in fitted:
            fitted["signs"] = False
        elif modality["kind"] == "text" and "model" in fitted:
            fitted["model"]["habits"] = {"pooling": ["mean"], "prompt": "", "pools_prompt": True}
        elif modality["kind"] == "dna":
            fitted["fewest_letters"] = 0
    if taxonomy := saved["model"]["taxonomy"]:
        taxonomy["spelled"] = taxonomy["names"]
    saved["model"]["joint"] = False
    names = [modality["name"] for modality in saved["model"]["modalities"]]
    for figures in saved["record"]["history"]["rounds"]:  # each was judged by the prefixes of the list
        figures |= {"subsets": [names[: stage + 1] for stage in range(len(names))], "reached": [1.0] * len(names)}
    if split := saved["record"]["split"]:
        split["marks"] = {}
    if calibrated := saved["model"]["calibrated"]:
        _part_policy_and_guarantee(calibrated, saved["model"]["terms"])
        if saved["model"]["held_out"]:  # it is worked out again, with the cost of errors
            calibrated["usual"] = None
        if forecast := calibrated["forecast"]:
            calibrated["forecast"] = {name: value for name, value in forecast.items() if name not in _OF_THE_MODEL}


def _recall_training_values(fitted: dict[str, Any], encoding: str) -> None:
    """Work out what a table's training rows held, as far as its scales tell. Where they do not, no check fails."""
    for name, column in fitted["columns"].items():
        if column["kind"] == "category":
            column["gaps"] = True
            if "pending" in map(str.lower, column["names"]):
                fitted["results"].setdefault(name, []).append("pending")
        else:
            knots = column["knots"]
            column["seen"] = [knots[0], knots[-1]] if len(knots) > 1 else [-math.inf, math.inf]
            column["gaps"] = column["width"] > 1 or encoding != "rank"


def _part_policy_and_guarantee(calibrated: dict[str, Any], terms: dict[str, Any]) -> None:
    """A policy held the settings of every guarantee, some switched off by an infinity."""
    old = {"widening": 0, "floor": -math.inf, "discount": None, "weights": None} | calibrated["policy"]
    old["floor"] = None if old["floor"] == -math.inf else old["floor"]
    tuned = ["weights", *_TUNED.get(old["guarantee"], [])]
    if "shift" in tuned:
        old["shift"] = old["threshold"] - math.log(fmean(terms["error_costs"].values()))
    calibrated["guarantee"] = {name: old[name] for name in tuned}
    calibrated["policy"] = {name: value for name, value in old.items() if name not in (*_OF_THE_GUARANTEE, "shift")}
    if old["name"] == "LearntPolicy":
        calibrated["policy"]["weights"] = old["weights"]
