"""A few telling cases, step by step."""

from collections.abc import Callable

import pandas as pd
import torch

from alma_lightning.inference.explaining import Explainer, Step
from alma_lightning.judging.metrics import Table

_MOST_RESULTS = 16  # of one modality
_LONGEST_RESULT = 60  # letters


def traces(explainer: Explainer, case_at: Callable[[int], tuple[str, pd.DataFrame]]) -> Table:
    """`case_at` gives a row's id and its cells."""
    end, right = explainer.end, explainer.end.answered & explainer.end.covered
    fitness = {
        "Answered cheaply": -end.cost.where(right, torch.inf),
        "Answered after more measurements": end.cost.where(right & (end.step > 0), -torch.inf),
        "Answered wrongly": end.cost.where(end.wrong, -torch.inf),
        "Left unanswered": end.cost.where(~end.answered, -torch.inf),
    }
    table = []
    for kind, row in ((kind, int(own.argmax())) for kind, own in fitness.items() if own.max().isfinite()):
        (name, cells), truth = case_at(row), explainer.classes[explainer.routes.labels[row]]
        steps = [_briefly(step) for step in explainer.steps(row, cells) if step.status == "bought"]
        table.append({"kind": kind, "id": name, "class": truth, "steps": steps})
    return table


def _briefly(step: Step) -> dict[str, object]:
    results = {name: cell[:_LONGEST_RESULT] for name, cell in list(step.results.items())[:_MOST_RESULTS]}
    return vars(step) | {"results": results, "more_results": len(step.results) - len(results)}
