"""A few telling cases, step by step."""

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.beliefs import REST, Belief, set_sizes
from alma_lightning.conformal.routes import Outcome, Routes
from alma_lightning.inference.model import FittedModel
from alma_lightning.judging.metrics import Table

_MOST_NAMED = 100


def traces(model: FittedModel, routes: Routes, end: Outcome, ids: pd.Series) -> Table:
    right = end.answered & end.covered
    fitness = {
        "Answered cheaply": -end.cost.where(right, torch.inf),
        "Answered after more measurements": end.cost.where(right & (end.step > 0), -torch.inf),
        "Answered wrongly": end.cost.where(end.wrong, -torch.inf),
        "Left unanswered": end.cost.where(~end.answered, -torch.inf),
    }
    table = []
    for kind, row in ((kind, int(own.argmax())) for kind, own in fitness.items() if own.max().isfinite()):
        steps = _steps(model, routes, end, row)
        table.append({"kind": kind, "id": ids.iloc[row], "class": model.classes[routes.labels[row]], "steps": steps})
    return table


def set_names(classes: list[str], belief: Belief, within: Tensor) -> list[str]:
    """Name the set (1, places) of one case, likeliest first."""
    ranked = belief.probabilities.argsort(dim=1, descending=True, stable=True)
    members = belief.classes_at(ranked)[within.gather(1, ranked)]
    return [classes[member] for member in members.tolist() if member != REST]


def _steps(model: FittedModel, routes: Routes, end: Outcome, row: int) -> Table:
    purchases, table = routes.purchases[row].tolist(), []
    for step in range(int(end.step[row]) + 1):
        count = purchases.index(int(routes.stage[step, row])) + 1
        bought, purchases = ", ".join(model.names[each] for each in purchases[:count]), purchases[count:]
        within = end.sets[[row]] if step == end.step[row] else routes.sets(model.calibrated.thresholds, step, [row])
        belief = routes.beliefs.take((step, [row]))
        names, size = set_names(model.classes, belief, within), int(set_sizes(within, len(model.classes)))
        uncertainty = {"aleatoric": belief.aleatoric.item(), "epistemic": belief.epistemic.item()}
        table.append({"stage": bought, "set": names[:_MOST_NAMED], "size": size} | uncertainty)
    return table
