"""The rows on which a tree is grown.

On labels alone, a tree takes the luck of a few rows for a rule. So a smoother model has a say in each row's class, out
of fold, and labels some imagined rows where real ones are few.
"""

from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from alma_lightning import seeds
from alma_lightning.errors import require
from alma_lightning.policy import Cohort
from alma_lightning.predictors.base import CompleteRows, TrainingData
from alma_lightning.predictors.flowchart import FlowchartPredictor, growing_rows
from alma_lightning.predictors.panel import FOLDS, PanelPredictor

_MOST_ROWS = 20_000
_FEWEST_ROWS = 2000  # imagined ones make up the number
_WEIGHT_OF_THE_TEACHER = 0.7
_DISCOUNT_OF_IMAGINED = 0.5  # at 0 they would count in full, and at 1 add nothing to the number of rows
_SWAPPED = 0.5  # the share of an imagined row's columns that come from other rows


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
    """Repeat the rows, and let each repeat take some of its columns from other rows of its class."""
    originals = torch.arange(_FEWEST_ROWS) % len(real.labels)
    labels, features = real.labels[originals], [own[originals] for own in real.features]
    ordered = None if real.ordered is None else real.ordered[originals]
    by_class, sizes = real.labels.argsort(stable=True), real.labels.bincount()
    starts, is_repeat = sizes.cumsum(0) - sizes, torch.arange(_FEWEST_ROWS) >= len(real.labels)
    for modality, encoder in enumerate(predictor.encoders):
        for _, of_a_column in groupby(range(encoder.width), encoder.column_of):
            columns = torch.tensor(list(of_a_column))
            donors = by_class[starts[labels] + (torch.rand(_FEWEST_ROWS) * sizes[labels]).long()]
            swapped = is_repeat & (torch.rand(_FEWEST_ROWS) < _SWAPPED)
            if ordered is not None:
                swapped &= ordered[:, modality] & ordered[donors, modality]
            rows = swapped.nonzero()
            features[modality][rows, columns] = real.features[modality][donors[rows], columns]
    return CompleteRows(features, labels, torch.arange(_FEWEST_ROWS), ordered=ordered)
