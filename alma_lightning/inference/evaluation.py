"""How a calibrated cascade does on the test rows: the content of metrics.json."""

from typing import Any

import pandas as pd
import torch
from scipy.special import betaincinv
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_confusion_matrix, multiclass_recall

from alma_lightning.conformal.guarantees import NOTHING
from alma_lightning.conformal.scores import group_weights
from alma_lightning.errors import require
from alma_lightning.inference.model import FittedModel
from alma_lightning.policy.backtest import Outcome, outcome
from alma_lightning.policy.walk import Steps
from alma_lightning.predictors.base import CompleteRows
from alma_lightning.predictors.opinions import Opinion, place_of

_SCATTER_ROWS = 400


def evaluate(model: FittedModel, rows: CompleteRows, ids: pd.Series) -> dict[str, Any]:
    if not len(ids):
        return {"test": {"rows": 0}, "stages": [{"name": name} for name in model.names], "classes": []}
    test, calibrated = model.backtest(rows), model.calibrated
    steps = test.walk(calibrated.policy, calibrated.thresholds)
    end = outcome(steps.routes(test.labels, test.groups), calibrated.thresholds)
    answers, stages = end.sets.byte().argmax(1), range(len(model.names))
    in_full = (test.believe_all(torch.arange(len(stages)) <= stage) for stage in stages)
    return {
        "test": _totals(end, test.groups) | {"full_cost": model.prices.full},
        "stages": [_stage(model, stage, steps, belief, end, test.labels) for stage, belief in enumerate(in_full)],
        "classes": [
            {"name": name} | _totals(end.take(test.labels == k), test.groups[test.labels == k])
            for k, name in enumerate(model.classes)
        ],
        "confused": _confused(model.classes, answers[end.answered], test.labels[end.answered]),
        "traces": [
            {"kind": kind, "id": ids.iloc[row], "class": model.classes[test.labels[row]]}
            | {"steps": _trace(model, steps, end, row)}
            for kind, row in _telling(end).items()
        ],
    }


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


def interval(hits: Tensor, groups: Tensor, weights: Tensor | None = None) -> list[float] | None:
    """Clopper and Pearson's 95% interval for a share, with the rows discounted for how alike a group's rows are."""
    if not len(hits):
        return None
    weights = group_weights(groups) if weights is None else weights
    share, members = _weighted_mean(hits, weights) or 0.0, groups.unique(return_inverse=True)[1]
    residuals = members.bincount((hits.double() - share) * weights / weights.sum())
    variance = residuals.square().sum().item()
    rows = min(share * (1 - share) / variance, len(hits)) if variance > 1e-18 else len(residuals)
    low = betaincinv(share * rows, (1 - share) * rows + 1, 0.025) if share > 0 else 0
    high = betaincinv(share * rows + 1, (1 - share) * rows, 0.975) if share < 1 else 1
    return [float(low), float(high)]


def _mean(values: Tensor) -> float | None:
    return values.double().mean().item() if len(values) else None


def _weighted_mean(hits: Tensor, weights: Tensor) -> float | None:
    return (weights[hits].sum() / weights.sum()).item() if len(hits) else None


def _totals(end: Outcome, groups: Tensor) -> dict[str, Any]:
    """What is promised is about a random row of a new group, so there each group counts once."""
    wrong, weights = ~end.covered[end.answered], group_weights(groups)
    return {
        "rows": len(groups),
        "groups": len(groups.unique()),
        "coverage": _weighted_mean(end.covered, weights),
        "coverage_interval": interval(end.covered, groups),
        "answered": _mean(end.answered),
        "wrong": int(wrong.sum()),
        "error_among_answered": _weighted_mean(wrong, weights[end.answered]) or 0.0,
        "error_interval": interval(wrong, groups[end.answered], weights[end.answered]),
        "mean_cost": _mean(end.cost),
        "unanswered_set_size": _mean(end.sets.sum(1)[~end.answered]),
    }


def _stage(
    model: FittedModel, stage: int, steps: Steps, in_full: Opinion, end: Outcome, labels: Tensor
) -> dict[str, Any]:
    """Shares of all test rows. Accuracy, recall and the scatter show the stage on every row, reached or not."""
    guesses, classes = in_full.probabilities.argmax(1), len(model.classes)
    buying = steps.modality == stage  # (steps, rows)
    answered, lacks_knowledge = end.answered & (end.stage == stage), steps.epistemic >= steps.aleatoric
    recall = multiclass_recall(guesses, labels, classes, average=None).tolist()
    scatter = [in_full.aleatoric, in_full.epistemic, guesses == labels]
    return {
        "name": model.names[stage],
        "cost": model.modalities[stage].cost,
        "accuracy": multiclass_accuracy(guesses, labels, classes, average="micro").item(),
        "reached": _mean(buying.any(0)),
        "answered": _mean(answered),
        "wrong": int((answered & ~end.covered).sum()),
        "open_epistemic": _mean((buying & lacks_knowledge).any(0) & ~answered),
        "recall": {name: recall[k] if (labels == k).any() else None for k, name in enumerate(model.classes)},
        "scatter": [[float(f"{value:.3g}") for value in part[:_SCATTER_ROWS].tolist()] for part in scatter],
    }


def _confused(classes: list[str], answers: Tensor, labels: Tensor) -> list[dict[str, Any]]:
    if not len(labels):
        return []
    counts = multiclass_confusion_matrix(answers, labels, len(classes)).fill_diagonal_(0).flatten()
    pairs = [divmod(pair, len(classes)) for pair in counts.argsort(descending=True, stable=True)[:10].tolist()]
    rows = [{"class": classes[a], "answer": classes[b], "rows": int(counts[a * len(classes) + b])} for a, b in pairs]
    return [row for row in rows if row["rows"]]


def _telling(end: Outcome) -> dict[str, int]:
    right = end.answered & end.covered
    kinds = {
        "Answered cheaply": -end.cost.where(right, torch.inf),
        "Answered after more measurements": end.cost.where(right & (end.step > 0), -torch.inf),
        "Answered wrongly": end.cost.where(end.answered & ~right, -torch.inf),
        "Left unanswered": end.cost.where(~end.answered, -torch.inf),
    }
    return {kind: int(fit.argmax()) for kind, fit in kinds.items() if fit.max().isfinite()}


def _trace(model: FittedModel, steps: Steps, end: Outcome, row: int) -> list[dict[str, Any]]:
    trace = []
    for step, stage in enumerate(steps.modality[:, row].tolist()):
        if stage != NOTHING:
            within = steps.scores[step, row] + steps.offsets[step, row] <= model.calibrated.thresholds[stage]
            within = end.sets[row] if step == end.step[row] else within
            names = set_names(model.classes, steps.probabilities[step, row], within)
            uncertainty = {name: getattr(steps, name)[step, row].item() for name in ("aleatoric", "epistemic")}
            trace.append({"stage": model.names[stage], "set": names} | uncertainty)
    return trace


def set_names(classes: list[str], probabilities: Tensor, within: Tensor) -> list[str]:
    """One case's set, likeliest first."""
    return [classes[k] for k in probabilities.argsort(descending=True, stable=True).tolist() if within[k]]
