"""How a calibrated cascade does on the test rows: the content of metrics.json."""

from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor
from torchmetrics.functional.classification import binary_calibration_error

from alma_lightning.conformal.guarantees import NOTHING, limits_of
from alma_lightning.conformal.scores import group_weights
from alma_lightning.errors import require
from alma_lightning.inference.intervals import interval, weighted_mean
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.naming import Names, name_cases
from alma_lightning.inference.savings import savings
from alma_lightning.policy.backtest import Backtest, Outcome
from alma_lightning.policy.walk import Reading, Steps, walk
from alma_lightning.predictors.base import CompleteRows
from alma_lightning.predictors.opinions import MOST_CLASSES_IN_FULL, Opinion, classes_at, place_of, set_sizes

_SCATTER_ROWS = 400
_MOST_CLASSES_LISTED = 200  # beyond 1,000: those with the most test rows
_MOST_NAMED_IN_A_TRACE = 100
_MOST_ROUTES = 8
_WORTH_ROWS = 2000
_CALIBRATION_EDGES = (0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1.01)


class Walked(NamedTuple):
    """Rows that have taken the walk that `decide` takes."""

    rows: Backtest
    present: Tensor  # (rows, modalities)
    steps: Steps
    names: Names
    end: Outcome  # `answered` means with a class


def walk_rows(model: FittedModel, rows: CompleteRows, readings: Tensor | None, strata: Tensor | None) -> Walked:
    """Without `readings` (rows, modalities), every modality is present."""
    test, calibrated = model.backtest(rows), model.calibrated
    test.strata = strata
    known = torch.full((len(test), len(model.names)), Reading.PRESENT) if readings is None else readings
    parts = calibrated.thresholds, lambda own, asked: known[own, asked], calibrated.margins, strata
    steps = walk(calibrated.policy, len(test), test.classes, test.believe, *parts)
    names, final = name_cases(model, steps, rows.features, strata), steps.final
    covered = names.sets[final[1], place_of(test.labels, names.shortlist)]
    answered = names.rank == 0
    end = Outcome(final[0], steps.modality[final], names.sets, answered, covered, steps.spent[final])
    return Walked(test, known == Reading.PRESENT, steps, names, end)


def evaluate(
    model: FittedModel, rows: CompleteRows, ids: pd.Series, readings: Tensor | None, strata: Tensor | None
) -> dict[str, Any]:
    """Of labelled rows whose walks finish."""
    if not len(ids):
        stages = [{"name": each.name, "cost": each.cost} for each in model.modalities]
        return {"test": {"rows": 0}, "stages": stages, "classes": []}
    walked = walk_rows(model, rows, readings, strata)
    test, end, count = walked.rows, walked.end, len(model.classes)
    listed = list(range(count))
    if count > MOST_CLASSES_IN_FULL:
        tested, counts = test.labels.unique(return_counts=True)
        listed = tested[counts.argsort(descending=True, stable=True)[:_MOST_CLASSES_LISTED]].tolist()
    figures: dict[str, Any] = {
        "test": _totals(end, test.groups, count) | {"full_cost": model.prices.full},
        "stages": [_stage(model, stage, walked, listed) for stage in range(len(model.names))],
        "classes": [_class(model, walked, label) for label in listed],
        "class_count": count,
        "confused": _confused(model.classes, walked.names.taxon[end.answered], test.labels[end.answered]),
        "routes": _routes(model, walked),
        "calibration": _calibration(walked),
        "traces": [
            {"kind": kind, "id": ids.iloc[row], "class": model.classes[test.labels[row]]}
            | {"steps": _trace(model, walked, row)}
            for kind, row in _telling(end).items()
        ],
    }
    if walked.present.all():
        figures["savings"] = savings(model, test, end)
        for stage, worth in zip(figures["stages"], _worth(test, len(model.names)), strict=True):
            stage["worth"] = worth
    if strata is not None:
        names = model.calibrated.strata or []
        figures["strata"] = [
            {"name": name} | _totals(end.take(strata == k), test.groups[strata == k], count)
            for k, name in enumerate(names)
        ]
    if model.taxonomy:
        figures["ranks"] = _ranks(model, walked)
    if model.calibrated.novelty:
        figures["test"]["novel"] = _mean(walked.names.novel)
    return figures


def validation_figures(model: FittedModel) -> dict[str, float]:
    """Of the tuning rows. The loss and the accuracy are with every modality bought."""
    require(model.held_out and len(model.held_out.tuning.labels), "This checkpoint holds no validation rows.")
    assert model.held_out
    tuning, expected = model.backtest_tuning(model.held_out.tuning), model.forecast()["expected"]
    opinion = tuning.believe_all(torch.ones(len(model.names), dtype=torch.bool))
    right = opinion.probabilities.gather(1, place_of(tuning.labels, opinion.shortlist)[:, None])
    return {
        "val_loss": -right.clamp_min(1e-9).log().mean().item(),
        "val_accuracy": (opinion.likeliest == tuning.labels).double().mean().item(),
        "val_coverage": 1 - expected["error"],
        "val_answered": expected["answered"],
        "val_mean_cost": expected["mean_cost"],
    }


def scalars(metrics: dict[str, Any]) -> dict[str, float]:
    """The figures that a logger can take."""
    parts = {"test": metrics["test"]}
    parts |= {f"stage/{each['name']}": each for each in metrics["stages"]}
    parts |= {f"class/{each['name']}": each for each in metrics["classes"]}
    return {
        f"{prefix}/{name}": float(value)
        for prefix, figures in parts.items()
        for name, value in figures.items()
        if isinstance(value, int | float)
    }


def _mean(values: Tensor) -> float | None:
    return values.double().mean().item() if len(values) else None


def _totals(end: Outcome, groups: Tensor, classes: int) -> dict[str, Any]:
    """What is promised is about a random row of a new group, so there each group counts once."""
    wrong, weights = ~end.covered[end.answered], group_weights(groups)
    return {
        "rows": len(groups),
        "groups": len(groups.unique()),
        "coverage": weighted_mean(end.covered, weights),
        "coverage_interval": interval(end.covered, groups),
        "answered": _mean(end.answered),
        "wrong": int(wrong.sum()),
        "error_among_answered": weighted_mean(wrong, weights[end.answered]) or 0.0,
        "error_interval": interval(wrong, groups[end.answered], weights[end.answered]),
        "mean_cost": _mean(end.cost),
        "unanswered_set_size": _mean(set_sizes(end.sets, classes)[~end.answered]),
    }


def _class(model: FittedModel, walked: Walked, label: int) -> dict[str, Any]:
    """Sensitivity and the like are shares of the answered cases."""
    end, groups = walked.end, walked.rows.groups
    has, called = walked.rows.labels == label, walked.names.taxon == label
    figures = {"name": model.classes[label]} | _totals(end.take(has), groups[has], len(model.classes))
    shares = {
        "sensitivity": (called, has),
        "specificity": (~called, ~has),
        "ppv": (has, called),
        "npv": (~has, ~called),
    }
    for name, (hits, among) in shares.items():
        rows = among & end.answered
        weights = torch.ones(int(rows.sum()), dtype=torch.float64)
        figures |= {name: _mean(hits[rows]), f"{name}_interval": interval(hits[rows], groups[rows], weights)}
    return figures


def _stage(model: FittedModel, stage: int, walked: Walked, listed: list[int]) -> dict[str, Any]:
    """Shares of all test rows. Accuracy, recall and the scatter show the stage on every row that has it."""
    steps, end, prefix = walked.steps, walked.end, torch.arange(len(model.names)) <= stage
    having = walked.rows.take((walked.present | ~prefix).all(1).nonzero()[:, 0])
    in_full = having.believe_all(prefix) if len(having) else Opinion.blank(0, having.classes)
    right, buying = in_full.likeliest == having.labels, steps.modality == stage
    answered, lacks_knowledge = end.answered & (end.stage == stage), steps.epistemic >= steps.aleatoric
    hits, rows = (having.labels[own].bincount(minlength=having.classes).tolist() for own in (right, slice(None)))
    scatter = [in_full.aleatoric, in_full.epistemic, right]
    return {
        "name": model.names[stage],
        "cost": model.modalities[stage].cost,
        "accuracy": _mean(right),
        "reached": _mean(buying.any(0)),
        "answered": _mean(answered),
        "wrong": int((answered & ~end.covered).sum()),
        "open_epistemic": _mean((buying & lacks_knowledge).any(0) & ~answered),
        "recall": {model.classes[k]: hits[k] / rows[k] if rows[k] else None for k in listed},
        "scatter": [[float(f"{value:.3g}") for value in part[:_SCATTER_ROWS].tolist()] for part in scatter],
    }


def _worth(test: Backtest, modalities: int) -> list[dict[str, float | None]]:
    """Each modality's accuracy alone, and what leaving it out of everything loses."""
    sample, alone = test.first(_WORTH_ROWS), torch.eye(modalities, dtype=torch.bool)

    def accuracy(subset: Tensor) -> float:
        return _mean(sample.believe_all(subset).likeliest == sample.labels) or 0.0

    whole = accuracy(alone.any(0))
    return [{"alone": accuracy(own), "lost": whole - accuracy(~own) if modalities > 1 else None} for own in alone]


def _routes(model: FittedModel, walked: Walked) -> list[dict[str, Any]]:
    codes = torch.zeros(len(walked.rows), dtype=torch.long)
    for bought in walked.steps.modality:
        codes = (codes * (len(model.names) + 1) + bought + 1).unique(return_inverse=True)[1]
    routes = []
    for code in codes.bincount().argsort(descending=True, stable=True)[:_MOST_ROUTES].tolist():
        own = codes == code
        end, route = walked.end.take(own), walked.steps.modality[:, own.byte().argmax()].tolist()
        figures = {"share": _mean(own), "cost": _mean(end.cost), "answered": _mean(end.answered)}
        routes.append({"modalities": [model.names[each] for each in route if each != NOTHING]} | figures)
    return routes


def _calibration(walked: Walked) -> dict[str, Any]:
    """Does a case's likeliest class, where it stops, come true as often as its probability says?"""
    probability, place = walked.steps.probabilities[walked.steps.final].max(1)
    right = classes_at(place[:, None], walked.names.shortlist)[:, 0] == walked.rows.labels
    bins = torch.bucketize(probability, torch.tensor(_CALIBRATION_EDGES).double(), right=True)
    points = [
        {"rows": int(own.sum()), "probability": _mean(probability[own]), "right": _mean(right[own])}
        | {"interval": interval(right[own], walked.rows.groups[own], torch.ones(int(own.sum())).double())}
        for own in (bins == number for number in bins.unique())
    ]
    return {"bins": points, "error": binary_calibration_error(probability.clamp(0, 1), right.long(), n_bins=10).item()}


def _ranks(model: FittedModel, walked: Walked) -> list[dict[str, Any]]:
    assert model.taxonomy
    truth, names, figures = model.taxonomy.lineage[walked.rows.labels], walked.names, []
    for rank, name in enumerate(model.taxonomy.ranks):
        own = names.rank == rank
        figures.append({"name": name, "answered": _mean(own), "wrong": int((names.taxon != truth[:, rank])[own].sum())})
    return figures


def _confused(classes: list[str], answers: Tensor, labels: Tensor) -> list[dict[str, Any]]:
    pairs, counts = (labels * len(classes) + answers)[labels != answers].unique(return_counts=True)
    commonest = counts.argsort(descending=True, stable=True)[:10]
    named = (divmod(pair, len(classes)) for pair in pairs[commonest].tolist())
    return [
        {"class": classes[a], "answer": classes[b], "rows": rows}
        for (a, b), rows in zip(named, counts[commonest].tolist(), strict=True)
    ]


def _telling(end: Outcome) -> dict[str, int]:
    right = end.answered & end.covered
    kinds = {
        "Answered cheaply": -end.cost.where(right, torch.inf),
        "Answered after more measurements": end.cost.where(right & (end.step > 0), -torch.inf),
        "Answered wrongly": end.cost.where(end.answered & ~right, -torch.inf),
        "Left unanswered": end.cost.where(~end.answered, -torch.inf),
    }
    return {kind: int(fit.argmax()) for kind, fit in kinds.items() if fit.max().isfinite()}


def _trace(model: FittedModel, walked: Walked, row: int) -> list[dict[str, Any]]:
    steps, end, trace = walked.steps, walked.end, []
    stratum = torch.tensor(0) if walked.rows.strata is None else walked.rows.strata[row]
    for step, stage in enumerate(steps.modality[:, row]):
        if stage != NOTHING:
            within = steps.scores[step, row] + steps.offsets[step, row] <= limits_of(
                model.calibrated.thresholds, stratum, stage
            )
            within = end.sets[row] if step == end.step[row] else within
            shortlist = range(len(within)) if steps.shortlist is None else steps.shortlist[step, row].tolist()
            names = set_names(
                [model.classes[k] if k >= 0 else "" for k in shortlist], steps.probabilities[step, row], within
            )
            uncertainty = {name: getattr(steps, name)[step, row].item() for name in ("aleatoric", "epistemic")}
            size = int(set_sizes(within[None], len(model.classes)))
            trace.append(
                {"stage": model.names[stage], "set": list(filter(None, names))[:_MOST_NAMED_IN_A_TRACE], "size": size}
                | uncertainty
            )
    return trace


def set_names(classes: list[str], probabilities: Tensor, within: Tensor) -> list[str]:
    """One case's set, likeliest first."""
    return [classes[k] for k in probabilities.argsort(descending=True, stable=True).tolist() if within[k]]
