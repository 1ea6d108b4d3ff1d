"""calibrate and export, which make one checkpoint of another."""

from typing import Any

from alma_lightning.checkpoint import storage
from alma_lightning.cli.options import checkpoint_parser, prepared
from alma_lightning.conformal.guarantees import Guarantee
from alma_lightning.errors import require, some, warn
from alma_lightning.estimators.names import name_of
from alma_lightning.inference.loading import exported, model_in
from alma_lightning.report.summary import cautions, money, promise

_TERMS: dict[str, tuple[Any, str]] = {
    "alpha": (float, "The error that the promise allows."),
    "guarantee": (Guarantee, "What is promised."),
    "delta": (float, "The chance that the answers guarantee fails."),
    "max_cost": (float, "The most to spend on one case; inf lifts a cap."),
    "abstention_cost": (float, "What an unanswered case costs you."),
    "economise": (bool, "Let validation rows choose thresholds per stage and modalities to skip."),
    "costs": (dict[str, float], "New prices, as in --costs.barcode 25."),
}


def calibrate(arguments: list[str]) -> None:
    parser = checkpoint_parser("calibrate", "The new checkpoint.")
    for name, (kind, purpose) in _TERMS.items():
        parser.add_argument(f"--{name}", type=kind | None, help=purpose)
    given = parser.parse_args(prepared(arguments))
    require(not given.output.exists(), f"{given.output} exists already. Name a new file.")
    checkpoint = storage.load(given.ckpt_path)
    model = model_in(checkpoint, given.ckpt_path)
    changes = {name: given[name] for name in _TERMS if given[name] is not None}
    model.recalibrate(changes.pop("costs", {}), changes)
    checkpoint["alma"]["model"] = model.describe()
    storage.save(checkpoint, given.output)
    metrics: dict[str, Any] = model.forecast() | {"test": {"rows": 0}, "classes": []}
    print(promise(metrics))
    if point := metrics["expected"]:
        print(f"On validation rows, about {point['answered']:.0%} are answered, at {money(point['mean_cost'])} a case.")
    for caution in cautions(metrics):
        warn(caution)
    print(f"The checkpoint is {given.output}")


def export(arguments: list[str]) -> None:
    given = checkpoint_parser("export", "The checkpoint to hand to others.").parse_args(prepared(arguments))
    require(not given.output.exists(), f"{given.output} exists already. Name a new file.")
    checkpoint = storage.load(given.ckpt_path)
    model = model_in(checkpoint, given.ckpt_path)
    storage.save(exported(checkpoint, model), given.output)
    keeps_rows = {name_of(type(each)): each.keeps_training_rows for each in model.predictor.estimators}
    if surely := some(name for name, keeps in keeps_rows.items() if keeps):
        warn(f"{surely} decides by its training rows, so the checkpoint still holds their features and labels.")
    if perhaps := some(name for name, keeps in keeps_rows.items() if keeps is None):
        warn(f"ALMA cannot tell whether {perhaps} keeps training rows. All that it has learnt is in the checkpoint.")
    print(f"{given.output} decides alike, and holds no held-out rows and no ids. It cannot be calibrated again.")
