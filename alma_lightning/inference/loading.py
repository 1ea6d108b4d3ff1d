"""A fitted model from its checkpoint, and a checkpoint to hand to others."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from alma_lightning.checkpoint import storage
from alma_lightning.checkpoint.rows import PRIVATE
from alma_lightning.inference.model import FittedModel

_WEIGHTS_PREFIX = "fitted."  # where a Cascade keeps its model
_GROUPS = re.compile(r"fitted\.predictor\.estimators\.\d+\.row_groups")


def load(path: str | Path, trust: bool = False, modalities: Sequence[Any] = ()) -> FittedModel:
    """The fitted model in a checkpoint, ready to `decide`. Only with `trust` may the file hold what could run code.

    `modalities` are as the fit had them, and are needed only for an encoder that the checkpoint cannot make again.
    """
    return model_in(storage.load_without_rows(Path(path)), Path(path), trust, modalities)


def model_in(
    checkpoint: dict[str, Any], path: Path, trust: bool, modalities: Sequence[Any] = (), trainable: bool = False
) -> FittedModel:
    with storage.reading(path):
        model = FittedModel.rebuild(checkpoint["alma"]["model"], trainable, trust=trust, passed=modalities)
        weights = {name.removeprefix(_WEIGHTS_PREFIX): tensor for name, tensor in checkpoint["state_dict"].items()}
        model.load_state_dict(weights)
    return model.eval()


def with_model(checkpoint: dict[str, Any], model: FittedModel) -> dict[str, Any]:
    """The checkpoint, with this model in place of its own."""
    weights = {_WEIGHTS_PREFIX + name: tensor for name, tensor in model.state_dict().items()}
    return checkpoint | {"alma": checkpoint["alma"] | {"model": model.describe()}, "state_dict": weights}


def exported(checkpoint: dict[str, Any], model: FittedModel) -> dict[str, Any]:
    """What it takes to decide alike. Parts are named one by one, so that nothing private comes along unseen."""
    record = {name: checkpoint["alma"]["record"][name] for name in ("history", "mode")}
    record |= {"split": {}, "ledger": {}}
    # A group is the hash of an id, and only tuning needs it.
    references = [[points, labels, groups * 0] for points, labels, groups in model.references if model.terms.novelty]
    described: dict[str, Any] = model.describe() | PRIVATE["model"] | {"references": references}
    described["predictor"] = {name: value for name, value in described["predictor"].items() if name != "ids"}
    weights = {
        name: tensor * 0 if _GROUPS.fullmatch(name) else tensor for name, tensor in checkpoint["state_dict"].items()
    }
    return {
        "alma": {"format": storage.FORMAT, "model": described, "record": record, "reorder": False},
        "state_dict": weights,
        "pytorch-lightning_version": checkpoint["pytorch-lightning_version"],
    }
