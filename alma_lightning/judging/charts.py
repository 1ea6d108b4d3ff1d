"""A flowchart as the boxes of a drawing, with what became of the test rows at each end."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alma_lightning.conformal.routes import Routes
from alma_lightning.inference.chart import End, Fork, asks_on, charts_of, count_questions
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.output import NamedOutcome
from alma_lightning.judging.metrics import Table
from alma_lightning.modalities.questions import Question
from alma_lightning.policy import Cohort
from alma_lightning.predictors.flowchart import FlowchartPredictor


def drawn_charts(model: FittedModel, tested: tuple[Cohort, Routes, NamedOutcome] | None) -> Table:
    """Each has its `stratum`, the number of its `questions`, and its first `box`."""
    if not isinstance(model.predictor, FlowchartPredictor):
        return []
    nodes = strata = wrong = torch.zeros(0, dtype=torch.long)
    if tested:
        rows, routes, end = tested
        finished = ~routes.failed.any(1)
        nodes = model.predictor.tree.reach(torch.cat(list(rows.features), 1), routes.bought, rows.available)[finished]
        strata, wrong = routes.strata[finished], end.wrong[finished]
    table, names = [], [*(model.calibrated.strata or []), None]
    for place, (stratum, chart) in enumerate(zip(names, charts_of(model), strict=True)):
        box = _Drawing(model, nodes[strata == place], wrong[strata == place]).box(chart)
        table.append({"stratum": stratum, "questions": count_questions(chart), "box": box})
    return table


class _Drawing:
    def __init__(self, model: FittedModel, nodes: Tensor, wrong: Tensor) -> None:
        self._nodes, self._wrong = nodes, wrong
        self._columns = {
            name: column for encoder in model.encoders for name, column in encoder.fitted["columns"].items()
        }

    def box(self, chart: Fork | End) -> dict[str, Any]:
        if isinstance(chart, End):
            here = torch.isin(self._nodes, torch.tensor(chart.nodes))
            counts = {"cases": int(here.sum()), "of": len(here), "wrong": int(self._wrong[here].sum())}
            return {"label": chart.label, "classes": chart.classes, "further": chart.further} | counts
        fork = chart.yes if asks_on(chart) and isinstance(chart.yes, Fork) else chart
        branches = [*self._branches(fork), *([("not ordered", chart.no)] if fork is not chart else [])]
        return {
            "if_ordered": chart.modality if fork is not chart else "",
            "measure": fork.measure,
            "question": self._wording(fork.question) if fork.question else f"Was {fork.modality} ordered?",
            "branches": [[answer, self.box(below)] for answer, below in branches],
        }

    def _branches(self, fork: Fork) -> Iterator[tuple[str, Fork | End]]:
        for answer, below in ((True, fork.yes), (False, fork.no)):
            yield ("yes" if answer else "no") + ", or empty" * (fork.if_empty is answer), below

    def _wording(self, question: Question) -> str:
        if question.relation == "above":
            amount, unit = np.format_float_positional(question.value, trim="-"), self._columns[question.column]["unit"]
            return f"Is {question.column} above {amount} {unit}".strip() + "?"
        return f"Is {question.column} " + ("empty?" if question.relation == "empty" else f'"{question.value}"?')
