"""The rows on which a tree is grown.

On labels alone, a tree takes the luck of a few rows for a rule. So a smoother model has a say in each row's class, out
of fold, and labels some imagined rows where real ones are few.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from alma_lightning import seeds
from alma_lightning.errors import require
from alma_lightning.modalities.questions import EMPTY
from alma_lightning.policy import Cohort
from alma_lightning.predictors.base import CompleteRows, TrainingData
from alma_lightning.predictors.flowchart import FlowchartPredictor, growing_rows
from alma_lightning.predictors.panel import FOLDS, PanelPredictor

_MOST_ROWS = 20_000
_FEWEST_ROWS = 2000  # imagined ones make up the number
_WEIGHT_OF_THE_TEACHER = 0.7
_DISCOUNT_OF_IMAGINED = 0.5  # at 0 they would count in full, and at 1 add nothing to the number of rows
_BLUR = 0.6  # of an imagined amount, in standard deviations
_FEWEST_CUTS_OF_AN_AMOUNT = 8


class Lessons(NamedTuple):
    rows: CompleteRows  # in random order
    counts: Tensor  # (rows, classes) what each row counts for in each class


def lessons_from(data: TrainingData, predictor: FlowchartPredictor) -> Lessons:
    real = data.complete_rows(growing_rows(data)[:_MOST_ROWS])
    require(len(real.labels) > 1, "A flowchart needs training rows with a label and every modality. Add some.")
    labelled, everything = one_hot(real.labels, predictor.classes).double(), torch.ones(len(data.features)).bool()
    if not PanelPredictor.can_learn(data, everything, predictor.classes):
        return Lessons(real, labelled)
    teacher = PanelPredictor(data, everything, predictor.classes, FOLDS, boosted=True)
    believed = Cohort.of(teacher, real, tuning=True).believe_all(everything).probabilities
    shares = labelled.lerp(believed, _WEIGHT_OF_THE_TEACHER)
    if len(shares) >= _FEWEST_ROWS:
        return Lessons(real, shares)
    with seeds.seeded("imagined rows"):
        rows = _with_imagined(real, predictor)
        taught = Cohort.of(teacher, rows).believe_all(everything).probabilities[len(shares) :]
        labels = torch.cat([real.labels, taught.multinomial(1)[:, 0]])
    worth = (len(shares) / len(labels)) ** _DISCOUNT_OF_IMAGINED
    return Lessons(rows._replace(labels=labels), torch.cat([shares, taught]) * worth)


def _with_imagined(real: CompleteRows, predictor: FlowchartPredictor) -> CompleteRows:
    """Repeat the rows, and blur the amounts in each repeat."""
    rows = torch.arange(_FEWEST_ROWS)
    originals, is_repeat = rows % len(real.labels), rows >= len(real.labels)
    features = torch.cat(real.features, 1)[originals]
    amounts = torch.tensor([len(questions) >= _FEWEST_CUTS_OF_AN_AMOUNT for questions in predictor.questions()])
    features += _BLUR * torch.randn_like(features) * (is_repeat[:, None] & amounts & (features != EMPTY))
    ordered = None if real.ordered is None else real.ordered[originals]
    return CompleteRows(list(features.split(predictor.widths, 1)), real.labels[originals], rows, ordered=ordered)
