"""Training the estimators again on all their rows, with the recent ones counting more. The encoders stay."""

import math

import torch

from alma_lightning import seeds
from alma_lightning.inference.learnt import LearntRows
from alma_lightning.inference.model import FittedModel
from alma_lightning.learner import Learner
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.planning.flowchart.search import grow
from alma_lightning.predictors.flowchart import FlowchartPredictor
from alma_lightning.training.together import fit_together

_MOST_REPEATS = 12  # of the latest case. Repeats weigh a row for any estimator
_SHORTEST_HALF_LIFE = 500  # cases. After a larger fit, it is half its rows
_WARM_SHARE = 0.12  # of the epochs


def retrain(model: FittedModel, rows: LearntRows, cases_seen: int, warm: bool) -> None:
    predictor, shape = model.predictor, (model.predictor.widths, model.layout.within_orders)
    model.keep_references(rows.training_data(*shape))
    data, seed = _repeated(rows, cases_seen).training_data(*shape), seeds.derive("update", cases_seen)
    if isinstance(predictor, FlowchartPredictor):
        grow(predictor, HeldOutCohorts.of(model, None).guarantee(model.terms), model.prices, data)
        return
    (predictor.prepare_again if warm else predictor.prepare)(data)
    learners = []
    for number, estimator in enumerate(predictor.estimators):
        # A copy is no further neighbour.
        training = rows.training_data(*shape) if estimator.keeps_training_rows else data
        learners.append(
            learner := predictor.begin(number, training, seed + number, warm, model.calibrated.guarantee.skipping)
        )
        if warm and isinstance(learner, Learner):
            learner.epochs = math.ceil(_WARM_SHARE * learner.epochs)
    fit_together(learners)
    predictor.conclude(data)
    model.eval()


def _repeated(rows: LearntRows, cases_seen: int) -> LearntRows:
    """A row's repeats share its group, and so its fold. Together the later rows gain at most as many as all have."""
    is_later = rows.is_later
    half_life = max(int((~is_later).sum()) / 2, _SHORTEST_HALF_LIFE)
    extra = (_MOST_REPEATS - 1) * 0.5 ** ((cases_seen - rows.arrival) / half_life) * is_later
    extra *= min(len(extra) / max(extra.sum().item(), 1), 1)
    return rows.take(torch.repeat_interleave(1 + extra.round().long()))
