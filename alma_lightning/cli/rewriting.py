"""calibrate and export, which make one checkpoint of another."""

from typing import Any

from alma_lightning.checkpoint import storage
from alma_lightning.cli.options import checkpoint_parser, prepared
from alma_lightning.conformal.guarantees import Guarantee
from alma_lightning.errors import InputError, require, some, warn
from alma_lightning.estimators.names import name_of
from alma_lightning.inference.loading import exported, model_in
from alma_lightning.report.words import cautions, money, promise

_TERMS: dict[str, tuple[Any, str]] = {
    "alpha": (
        float | dict[Any, float],
        "The error that the promise allows; under classwise also {sick: 0.02, well: 0.2}.",
    ),
    "guarantee": (Guarantee, "What is promised."),
    "delta": (float, "The chance that the answers guarantee fails."),
    "max_cost": (float, "The most to spend on one case; inf lifts a cap."),
    "abstention_cost": (float, "What an unanswered case costs you."),
    "economise": (bool, "Let validation rows choose thresholds per stage and modalities to skip."),
    "error_costs": (dict[Any, float], "The price of a wrong answer by true class, as in {sick: 5000, well: 500}."),
    "mean_cost": (float, "The most to spend on a case on average. Alpha follows from it."),
    "novelty": (float, "The share of ordinary cases that may be set aside as unlike any seen."),
    "strata": (str, "The column within whose values the promise is kept."),
    "costs": (dict[str, float], "New prices, as in --costs.barcode 25."),
}
_OPTIONAL = ["max_cost", "abstention_cost", "error_costs", "mean_cost", "novelty", "strata"]


def calibrate(arguments: list[str]) -> None:
    parser = checkpoint_parser("calibrate", "The new checkpoint.")
    for name, (kind, purpose) in _TERMS.items():
        parser.add_argument(f"--{name}", type=kind | None, help=purpose)
    lifting = "Terms to go without, such as strata or error_costs."
    parser.add_argument("--without", nargs="+", choices=_OPTIONAL, default=[], help=lifting)
    given = parser.parse_args(prepared(arguments))
    require(not given.output.exists(), f"{given.output} exists already. Name a new file.")
    checkpoint = storage.load(given.ckpt_path)
    model = model_in(checkpoint, given.ckpt_path, given.trust)
    changes = dict.fromkeys(given.without) | {name: given[name] for name in _TERMS if given[name] is not None}
    if changes.get("guarantee", "classwise") != "classwise" and "alpha" not in changes and model.terms.class_alphas:
        raise InputError("This checkpoint has an alpha for each class, which only classwise takes. Add --alpha.")
    model.recalibrate(changes.pop("costs", None) or {}, changes)
    checkpoint["alma"]["model"] = model.describe()
    storage.save(checkpoint, given.output)
    metrics: dict[str, Any] = model.forecast() | {"test": {"rows": 0}, "classes": []}
    print(promise(metrics))
    if point := metrics["expected"]:
        print(f"On validation rows, about {point['answered']:.0%} are answered, at {money(point['mean_cost'])} a case.")
        priced = f" Wrong answers add {money(point['error_cost'])} a case." if "error_cost" in point else ""
        print(f"{point['error']:.1%} of them are missed.{priced}")
    for caution in cautions(metrics):
        warn(caution)
    print(f"The checkpoint is {given.output}")


def export(arguments: list[str]) -> None:
    given = checkpoint_parser("export", "The checkpoint to hand to others.").parse_args(prepared(arguments))
    require(not given.output.exists(), f"{given.output} exists already. Name a new file.")
    checkpoint = storage.load(given.ckpt_path)
    model = model_in(checkpoint, given.ckpt_path, given.trust)
    storage.save(exported(checkpoint, model), given.output)
    keeps_rows = {name_of(type(each)): each.keeps_training_rows for each in model.predictor.estimators}
    if surely := some(name for name, keeps in keeps_rows.items() if keeps):
        warn(
            f"{surely} decides by its training rows, so the checkpoint still holds their features and labels."
            + " NearestReference counts the validation rows among them." * ("NearestReference" in keeps_rows)
        )
    if model.references and model.terms.novelty:
        warn(
            "`novelty` compares a case with the training rows, so the checkpoint still holds their features and labels."
        )
    if perhaps := some(name for name, keeps in keeps_rows.items() if keeps is None):
        warn(f"ALMA cannot tell whether {perhaps} keeps training rows. All that it has learnt is in the checkpoint.")
    print(f"{given.output} decides alike, and holds no held-out rows and no ids. It cannot be calibrated again.")
