"""How a calibrated cascade does on the test rows: the content of metrics.json."""

from typing import Any

import torch
from scipy.special import betaincinv
from torch import Tensor
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_confusion_matrix, multiclass_recall

from alma_lightning.acquisition.calibration import Sample, rehearse
from alma_lightning.acquisition.policy import Journey, Outcome, Policy, Terms, outcome, walk
from alma_lightning.cases import Split
from alma_lightning.encoded import Encoded
from alma_lightning.stages import Stages

_SCATTER_ROWS = 400
_ALPHAS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5)


def evaluate(stages: Stages, policy: Policy, encoded: Encoded) -> dict[str, Any]:
    test, classes = stages.sample(encoded.evidence(Split.TEST)), len(stages.classes)
    journey = walk(policy, len(test.labels), test.believe)
    end = outcome(journey.routes(test.labels), policy.thresholds, policy.costs)
    in_full = walk(Policy.plain(policy.guarantee, policy.costs, classes), len(test.labels), test.believe)
    answers = end.sets.byte().argmax(1)
    ids = encoded.cases.ids.iloc[encoded.held_out(Split.TEST).numpy()]
    return {
        "test": _totals(end, test.groups) | {"full_cost": policy.costs.sum().item()},
        "stages": [_stage(stages, stage, journey, in_full, end, test.labels) for stage in range(len(policy.costs))],
        "classes": [
            {"name": name} | _totals(Outcome(*(part[test.labels == k] for part in end)), test.groups[test.labels == k])
            for k, name in enumerate(stages.classes)
        ],
        "confused": _confused(stages.classes, answers[end.answered], test.labels[end.answered]),
        "traces": [
            {"kind": kind, "id": ids.iloc[row], "class": stages.classes[test.labels[row]]}
            | {"steps": _trace(stages, policy, journey, row)}
            for kind, row in _telling(end).items()
        ],
    }


def interval(hits: Tensor, groups: Tensor) -> list[float] | None:
    """Clopper and Pearson's 95% interval for a share, with the rows discounted for how alike a group's rows are."""
    if not len(hits):
        return None
    share, members = hits.double().mean().item(), groups.unique(return_inverse=True)[1]
    residuals = members.bincount(hits.double() - share)
    variance = residuals.square().sum().item() / len(hits) ** 2
    rows = min(share * (1 - share) / variance, len(hits)) if variance > 1e-18 else len(residuals)
    low = betaincinv(share * rows, (1 - share) * rows + 1, 0.025) if share > 0 else 0
    high = betaincinv(share * rows + 1, (1 - share) * rows, 0.975) if share < 1 else 1
    return [float(low), float(high)]


def _mean(values: Tensor) -> float | None:
    return values.double().mean().item() if len(values) else None


def _totals(end: Outcome, groups: Tensor) -> dict[str, Any]:
    wrong = ~end.covered[end.answered]
    return {
        "rows": len(groups),
        "coverage": _mean(end.covered),
        "coverage_interval": interval(end.covered, groups),
        "answered": _mean(end.answered),
        "wrong": int(wrong.sum()),
        "error_among_answered": _mean(wrong) or 0.0,
        "error_interval": interval(wrong, groups[end.answered]),
        "mean_cost": _mean(end.cost),
    }


def _stage(
    stages: Stages, stage: int, journey: Journey, in_full: Journey, end: Outcome, labels: Tensor
) -> dict[str, Any]:
    """Shares of all test rows. Accuracy, recall and the scatter show the stage on every row, reached or not."""
    guesses, classes = in_full.probabilities[stage].argmax(1), len(stages.classes)
    answered, reached = end.answered & (end.stage == stage), journey.visited[stage]
    recall = multiclass_recall(guesses, labels, classes, average=None).tolist()
    scatter = [in_full.aleatoric[stage], in_full.epistemic[stage], guesses == labels]
    return {
        "name": stages.names[stage],
        "cost": stages.modalities[stage].cost,
        "accuracy": multiclass_accuracy(guesses, labels, classes, average="micro").item(),
        "reached": _mean(reached),
        "answered": _mean(answered),
        "wrong": int((answered & ~end.covered).sum()),
        "open_epistemic": _mean(reached & ~answered & (journey.epistemic[stage] >= journey.aleatoric[stage])),
        "recall": {name: recall[k] if (labels == k).any() else None for k, name in enumerate(stages.classes)},
        "scatter": [[float(f"{value:.3g}") for value in part[:_SCATTER_ROWS].tolist()] for part in scatter],
    }


def _confused(classes: list[str], answers: Tensor, labels: Tensor) -> list[dict[str, Any]]:
    if not len(labels):
        return []
    counts = multiclass_confusion_matrix(answers, labels, len(classes)).fill_diagonal_(0).flatten()
    pairs = [divmod(pair, len(classes)) for pair in counts.argsort(descending=True, stable=True)[:10].tolist()]
    rows = [{"class": classes[a], "answer": classes[b], "rows": int(counts[a * len(classes) + b])} for a, b in pairs]
    return [row for row in rows if row["rows"]]


def frontier(policy: Policy, terms: Terms, validation: Sample) -> list[dict[str, Any]]:
    """Cost against error on validation rows, so that choosing alpha from it spends no calibration or test row."""
    if not len(validation.labels):
        return []
    routes = validation.routes(policy)
    alphas = sorted({terms.alpha, *(alpha for alpha in _ALPHAS if alpha * (len(routes.labels) + 1) >= 1)})
    ends = {alpha: rehearse(policy, routes, alpha) for alpha in alphas}
    return [
        {"alpha": alpha, "error": _mean(~end.covered), "answered": _mean(end.answered), "mean_cost": _mean(end.cost)}
        for alpha, end in ends.items()
    ]


def _telling(end: Outcome) -> dict[str, int]:
    right = end.answered & end.covered
    kinds = {
        "Answered cheaply": -end.cost.where(right, torch.inf),
        "Answered after more measurements": end.cost.where(right & (end.stage > 0), -torch.inf),
        "Answered wrongly": end.cost.where(end.answered & ~right, -torch.inf),
        "Left unanswered": end.cost.where(~end.answered, -torch.inf),
    }
    return {kind: int(fit.argmax()) for kind, fit in kinds.items() if fit.max().isfinite()}


def _trace(stages: Stages, policy: Policy, journey: Journey, row: int) -> list[dict[str, Any]]:
    return [
        {
            "stage": name,
            "set": set_names(stages.classes, journey.probabilities[stage, row], journey.scores[stage, row] <= limits),
            "aleatoric": journey.aleatoric[stage, row].item(),
            "epistemic": journey.epistemic[stage, row].item(),
        }
        for stage, (name, limits) in enumerate(zip(stages.names, policy.thresholds, strict=True))
        if journey.visited[stage, row]
    ]


def set_names(classes: list[str], probabilities: Tensor, within: Tensor) -> list[str]:
    """One case's set, likeliest first."""
    return [classes[k] for k in probabilities.argsort(descending=True, stable=True).tolist() if within[k]]
