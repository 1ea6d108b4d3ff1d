"""The paper's Algorithm 1, for one case."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.beliefs import Belief
from alma_lightning.cascade import Cascade
from alma_lightning.cases import Source, Split
from alma_lightning.conformal.scores import aps, threshold
from alma_lightning.errors import quote, require, require_positive
from alma_lightning.files.headers import expand, select_columns
from alma_lightning.files.problems import naming_cases
from alma_lightning.inference.explaining import set_names
from alma_lightning.inference.model import FittedModel
from alma_lightning.labelling.labeller import Labeller
from alma_lightning.labelling.oracles import Request
from alma_lightning.labelling.queries import neighbours
from alma_lightning.modalities import Encoder
from alma_lightning.planning.orders import only_listed
from alma_lightning.policy import Cohort
from alma_lightning.training import tasks
from alma_lightning.training.features import FeatureStore
from alma_lightning.training.tasks import Part, Task
from alma_lightning.training.together import fit_together


def trace_case(
    model: Cascade,
    datamodule: Source,
    case: pd.DataFrame,
    oracle: Callable[[pd.DataFrame], Any] | None = None,
    labels_per_step: int = 1,
    max_labels: int = 100,
) -> pd.DataFrame:
    """While the set is not one class: if EU >= AU, label the most similar pool cases and retrain; else move on.

    `datamodule` is the one that `model` was fitted on, and `case` is one row. Returns a row for each step.
    The work is done on a copy. As published, each stage is calibrated alone, so the trace carries no promise.
    """
    require(len(case) == 1, f"trace_case takes a table of one row, not {len(case)}.")
    require_positive(labels_per_step=labels_per_step)
    fitted, ledger = copy.deepcopy(model.require_fitted()), copy.deepcopy(model.record.ledger)
    whole = fitted.calibrated and model.record.split
    require(whole, "trace_case needs the checkpoint that `fit` wrote, not an export.")
    require(fitted.order == "listed", only_listed("trace_case"))
    fitted.terms = replace(fitted.terms, economise=False)  # as published, no stage learns of skips
    store = FeatureStore(datamodule.restore_split(model.record.split, fitted.classes, Split.TRAIN), fitted.encoders)
    labeller = Labeller(fitted, store, oracle, None)
    require(oracle or labeller.simulated, "trace_case needs an `oracle`, or data that hides labels.")
    labeller.apply(ledger)

    columns = [name for modality in fitted.modalities for name in modality.columns]
    case = fitted.layout.blanked(select_columns(case, columns))
    features = [torch.zeros(1, encoder.width) for encoder in fitted.encoders]
    steps, stage, labels = [], 0, 0
    while True:
        features[stage] = _encode(fitted.encoders[stage], case)
        bought = torch.arange(len(features)) <= stage
        belief = fitted.predictor.believer(features)(torch.tensor([0]), bought[None])
        names = _stage_set(fitted, store, bought, belief)
        pool = (labeller.pool() & store.present[:, fitted.predictor.needs(bought)].all(1)).nonzero()[:, 0]
        count = min(labels_per_step, max_labels - labels, len(pool))
        if len(names) == 1 or bought.all():
            action = "answer" if len(names) == 1 else "abstain"
        else:  # the published loop would not end once the pool is empty
            action = "label" if belief.epistemic >= belief.aleatoric and count > 0 else "acquire"
        step = {"stage": fitted.names[stage], "labels": labels, "set": "|".join(names)}
        step |= {"aleatoric": belief.aleatoric.item(), "epistemic": belief.epistemic.item(), "action": action}
        steps.append(step)
        if action == "label":
            inputs = fitted.predictor.inputs_for(bought, features, bought[None])
            nearest = neighbours(labeller.pool_for(bought, pool, inputs, seeds.generator(labels)), count)
            labeller.ask(Request(pool[nearest], [""] * count), torch.zeros(count), ledger)
            labeller.apply(ledger)
            labels += count
        elif action == "acquire":
            stage += 1
        else:
            return pd.DataFrame(steps)
        if labels:
            fit_together([tasks.begin(Task(Part.ESTIMATOR, stage), fitted, store, seeds.derive(stage, labels))])


def _stage_set(model: FittedModel, store: FeatureStore, bought: Tensor, belief: Belief) -> list[str]:
    """The case's set, with this stage calibrated alone."""
    calibration = Cohort.of(model.predictor, store.complete_rows(Split.CALIBRATION))
    believed = calibration.believe_all(bought)
    scores = aps(believed.probabilities).gather(1, believed.place_of(calibration.labels)[:, None])[:, 0]
    return set_names(model.classes, belief, aps(belief.probabilities) <= threshold(scores, model.terms.alpha) + 1e-9)


def _encode(encoder: Encoder, case: pd.DataFrame) -> Tensor:
    role = f"modality {quote(encoder.modality.name)}"
    cells = case[[expand(case, name, role)[0] for name in encoder.modality.columns]]
    require(not any(flag[0] for flag in encoder.gaps(cells)), f"The case needs {role} next. Fill in its cells.")
    with naming_cases(case, None):
        return encoder(cells)
