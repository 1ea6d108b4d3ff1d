"""calibrate and export, which make a new file of a checkpoint."""

from typing import Any, Literal

from alma_lightning.checkpoint import storage
from alma_lightning.checkpoint.rows import rows_file
from alma_lightning.cli.options import checkpoint_parser, prepared, require_new, require_new_checkpoint
from alma_lightning.errors import require, warn
from alma_lightning.files.atomic import write_text
from alma_lightning.inference.loading import exported, model_in, with_model
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.planning.calibrating import recalibrate, usual
from alma_lightning.report.findings import new_taxa
from alma_lightning.report.sql import as_sql
from alma_lightning.report.words import cautions, guarantee, money

_TERMS: dict[str, tuple[Any, str]] = {
    "alpha": (float | dict[Any, float], "The error allowed; under balanced or classwise also {sick: 0.02}."),
    "guarantee": (str, "What is guaranteed: balanced, classwise, cascade, answers, stage or none."),
    "delta": (float, "The chance that the answers guarantee fails."),
    "max_cost": (float | Literal["inf"], "The most to spend on one case; inf lifts a cap."),
    "max_requests": (int, "How often a case may ask for measurements, under the adaptive order."),
    "abstention_cost": (float, "What an unanswered case costs you."),
    "economise": (bool, "Let the tuning rows choose thresholds per stage and modalities to skip."),
    "error_costs": (dict[Any, float], "The price of a wrong answer by true class, as in {sick: 5000, well: 500}."),
    "mean_cost": (float, "The most to spend on a case on average. Alpha follows from it."),
    "novelty": (float, "The share of ordinary cases that may be set aside as unlike any seen."),
    "alpha_new": (float | Literal["auto"], "The share of new taxa's specimens that may get a known name."),
    "rank": (str, "One of the data's ranks, at which an answer is enough."),
    "min_probability": (
        float | dict[Any, float] | Literal["auto"],
        "Never answer when less sure than this; 0 lifts it.",
    ),
    "confirm": (dict[Any, Any], "What a class needs to be the answer, as in {diabetes: [glucose]}."),
    "policy": (str | dict, "A Policy of your own, as module.Class, which competes with ALMA's."),
    "audit": (float, "The usual share of answers whose true class is to be checked."),
    "current": (list[str], "The modalities that every case gets today, as in [TSH, TT4]."),
    "strata": (str, "The column within whose values the guarantee is kept."),
    "costs": (dict[str, float], "New prices, as in --costs.barcode 25."),
}
_OPTIONAL = [
    "max_cost",
    "max_requests",
    "abstention_cost",
    "error_costs",
    "mean_cost",
    "novelty",
    "alpha_new",
    "rank",
    "min_probability",
    "confirm",
    "policy",
    "audit",
    "current",
    "strata",
]


def calibrate(arguments: list[str]) -> None:
    parser = checkpoint_parser("calibrate", "The new checkpoint.")
    for name, (kind, purpose) in _TERMS.items():
        parser.add_argument(f"--{name}", type=kind | None, help=purpose)
    lifting = "Settings to go without, such as strata or error_costs."
    parser.add_argument("--without", nargs="+", choices=_OPTIONAL, default=[], help=lifting)
    given = parser.parse_args(prepared(arguments))
    require_new_checkpoint(given.output)
    checkpoint = storage.load(given.ckpt_path)
    model = model_in(checkpoint, given.ckpt_path, given.trust)
    changes = dict.fromkeys(given.without) | {name: given[name] for name in _TERMS if given[name] is not None}
    if given.max_cost == "inf":  # YAML reads only .inf as a number
        changes["max_cost"] = None
    recalibrate(model, changes.pop("costs", None) or {}, changes)
    metrics = untested_metrics(model)
    storage.save(with_model(checkpoint, model), given.output)
    print(guarantee(metrics))
    if point := metrics.forecast.expected:
        print(f"On tuning rows, about {point['answered']:.0%} are answered, at {money(point['mean_cost'])} a case.")
        priced = f" Wrong answers add {money(point['error_cost'])} a case." if "error_cost" in point else ""
        print(f"{point['error']:.1%} of them are missed, and {point['worst_class']:.1%} of the worst class.{priced}")
    if said := new_taxa(metrics):
        print(said)
    for caution in cautions(metrics):
        warn(caution)
    print(f"The checkpoint is {given.output}, and its rows are in {rows_file(given.output)}")


def export(arguments: list[str]) -> None:
    parser = checkpoint_parser("export", "The file to hand to others.")
    purpose = "sql writes a flowchart as one SELECT, for a system that has no Python."
    parser.add_argument("--format", choices=["checkpoint", "sql"], default="checkpoint", help=purpose)
    given = parser.parse_args(prepared(arguments))
    require_new(given.output)
    checkpoint = storage.load(given.ckpt_path)
    model = model_in(checkpoint, given.ckpt_path, given.trust)
    if given.format == "sql":
        write_text(given.output, as_sql(model))
        if model.terms.audit:
            warn("A query draws no audits, so its answers have the guarantee only while the cases stay as they were.")
        print(f"{given.output} decides alike, on a table `cases` with numbers as numbers and NULL where not measured.")
        return
    require(given.output.suffix.lower() != ".sql", f"{given.output} would hold a checkpoint. Add --format sql.")
    # The model keeps what these find, since its held-out rows are about to go.
    untested_metrics(model)
    usual(model)
    model.profiles()
    storage.save(exported(checkpoint, model), given.output)
    if kept := model.kept_rows():
        warn(f"{kept} It is as private as the table.")
    print(f"{given.output} decides alike, and has no rows beside it and no ids. It cannot be calibrated again.")
