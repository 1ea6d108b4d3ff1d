"""One case, result by result: what it bought, what was found, and how that moved the classes."""

import math
from dataclasses import dataclass, field, replace

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.beliefs import REST, Belief, set_sizes
from alma_lightning.conformal.routes import NOTHING, Outcome, Routes
from alma_lightning.files.cells import text
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.modalities import Modality
from alma_lightning.policy import Cohort

_MOST_IN_A_SET = 100
_MOST_CLASSES = 10  # with their probabilities


@dataclass
class Step:
    """One modality. The figures are as they stand once it is known."""

    step: int = 0  # from 1. Those of one request share it
    modality: str = ""
    status: str = "bought"  # or failed, or awaited
    results: dict[str, str] = field(default_factory=dict)  # each column's cell
    cost: float = 0
    set: list[str] = field(default_factory=list)  # at the end of its step, likeliest first
    set_size: int = 0
    probabilities: dict[str, float] = field(default_factory=dict)
    change: dict[str, float] = field(default_factory=dict)  # at first, from each class's share of the held-out rows
    aleatoric: float = math.nan
    epistemic: float = math.nan


@dataclass
class Explainer:
    """Of some cases that have walked."""

    modalities: list[Modality]
    classes: list[str]
    calibrated: Calibrated
    cohort: Cohort
    routes: Routes
    end: Outcome

    def steps(self, row: int, cells: pd.DataFrame) -> list[Step]:
        """`cells` has this case's one row. What failed or is awaited comes last."""
        routes, steps, number = self.routes, [Step()], 0
        before, bought = (self.calibrated.usual or {}).get("shares"), torch.zeros_like(routes.bought[[row]])
        for modality in routes.purchases[row][routes.purchases[row] != NOTHING].tolist():
            bought[0, modality] = True
            belief = self.cohort.believe(torch.tensor([row]), bought)
            step = self._with(Step(number + 1), modality, cells)
            now, step.cost = belief.in_full(len(self.classes))[0], self.calibrated.policy.prices.total(bought).item()
            step.set, step.set_size = self.set_at(row, number)
            step.probabilities, step.change = self._largest(now), {} if before is None else self._largest(now - before)
            step.aleatoric, step.epistemic = belief.aleatoric.item(), belief.epistemic.item()
            steps.append(step)
            before, number = now, number + (modality == int(routes.stage[number, row]))
        for status, modalities in (("failed", routes.failed[row]), ("awaited", routes.awaited[row])):
            unchanged = replace(steps[-1], step=number + 1, status=status, change={})
            unchanged.cost = self.end.cost[row].item()  # a failed test is paid for
            steps += [self._with(unchanged, modality, cells) for modality in modalities.nonzero()[:, 0].tolist()]
        return steps[1:]

    def _with(self, step: Step, modality: int, cells: pd.DataFrame) -> Step:
        measured = self.modalities[modality]
        results = {name: text(cells[name]).iloc[0] for name in measured.columns if name in cells}
        return replace(step, modality=measured.name, results=results)

    def set_at(self, row: int, step: int) -> tuple[list[str], int]:
        is_last = step == self.end.step[row]
        within = self.end.sets[[row]] if is_last else self.routes.sets(self.calibrated.thresholds, step, [row])
        names = set_names(self.classes, self.routes.beliefs.take((step, [row])), within)
        return names[:_MOST_IN_A_SET], int(set_sizes(within, len(self.classes)))

    def _largest(self, figures: Tensor) -> dict[str, float]:
        """Of one figure for each class."""
        largest = figures.abs().argsort(descending=True, stable=True)[:_MOST_CLASSES].tolist()
        return {self.classes[label]: round(figures[label].item(), 6) for label in largest}


def set_names(classes: list[str], belief: Belief, within: Tensor) -> list[str]:
    """Name the set (1, places) of one case, likeliest first."""
    ranked = belief.probabilities.argsort(dim=1, descending=True, stable=True)
    members = belief.classes_at(ranked)[within.gather(1, ranked)]
    return [classes[member] for member in members.tolist() if member != REST]
