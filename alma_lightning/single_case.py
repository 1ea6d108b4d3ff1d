"""The paper's Algorithm 1, for one case."""

import copy
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.acquisition import oracles
from alma_lightning.acquisition.queries import Pool, neighbours
from alma_lightning.cascade import Cascade
from alma_lightning.cases import Split
from alma_lightning.conformal.scores import aps, threshold
from alma_lightning.encoded import Encoded
from alma_lightning.errors import quote, require, require_positive
from alma_lightning.estimators.together import fit_together
from alma_lightning.evaluation import set_names
from alma_lightning.files.cells import naming_cases
from alma_lightning.files.tables import expand, select_columns
from alma_lightning.job.labelling import Labeller
from alma_lightning.modalities import Encoder


def trace_case(
    model: Cascade,
    datamodule: Any,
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
    model._require_policy()
    stages, cases = copy.deepcopy(model._stages), datamodule._recall(model._split, Split.TRAIN)
    encoded, ledger = Encoded(cases, stages.encoders), copy.deepcopy(model._ledger)
    labeller = Labeller(stages, encoded, oracle, None)
    require(oracle or labeller.simulated, "trace_case needs an `oracle`, or data that hides labels.")
    labeller.apply(ledger)
    case = select_columns(case, [name for modality in stages.modalities for name in modality.columns])
    features, steps, stage, bought = [_encode(stages.encoders[0], case)], [], 0, 0
    while True:
        inputs = stages.inputs(stage, features, torch.zeros(1, dtype=torch.long))
        belief, rows = stages.believe(stage, inputs), cases.rows(Split.CALIBRATION)
        scores = aps(stages.believe(stage, stages.inputs(stage, encoded.features, rows)).probabilities)
        limit = threshold(scores[torch.arange(len(rows)), cases.labels[rows]], model._terms.alpha)
        names = set_names(stages.classes, belief.probabilities[0], aps(belief.probabilities[0]) <= limit + 1e-9)
        pool = (labeller.pool() & encoded.present[list(stages.seen_by(stage))].all(0)).nonzero()[:, 0]
        count = min(labels_per_step, max_labels - bought, len(pool))
        if len(names) == 1 or stage == len(stages.names) - 1:
            action = "answer" if len(names) == 1 else "abstain"
        else:  # the published loop would not end once the pool is empty
            action = "label" if belief.epistemic >= belief.aleatoric and count > 0 else "acquire"
        uncertainty = {"aleatoric": belief.aleatoric.item(), "epistemic": belief.epistemic.item()}
        steps.append(
            {"stage": stages.names[stage], "labels": bought, "set": "|".join(names), **uncertainty, "action": action}
        )
        if action == "label":
            view = Pool(
                len(pool), labeller.view(stage, pool), stages.estimators[stage].predict, inputs, seeds.generator(bought)
            )
            labeller.ask(oracles.Request(pool[neighbours(view, count)], [""] * count), torch.zeros(count), ledger)
            labeller.apply(ledger)
            bought += count
        elif action == "acquire":
            stage += 1
            features.append(_encode(stages.encoders[stage], case))
        else:
            return pd.DataFrame(steps)
        if bought:
            stages.estimators[stage].begin(*encoded.lesson(stages, stage), seed=seeds.derive(stage, bought))
            fit_together([stages.estimators[stage]])


def _encode(encoder: Encoder, case: pd.DataFrame) -> Tensor:
    role = f"modality {quote(encoder.modality.name)}"
    cells = case[[expand(case, name, role)[0] for name in encoder.modality.columns]]
    require(not any(flag[0] for flag in encoder.gaps(cells)), f"The case needs {role} next. Fill in its cells.")
    with naming_cases(case, None):
        return encoder(cells)
