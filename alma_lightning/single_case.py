"""The paper's Algorithm 1, for one case."""

import copy
from collections.abc import Callable
from typing import Any

import pandas as pd
import torch

from alma_lightning import seeds
from alma_lightning.cascade import Cascade
from alma_lightning.cases import Source, Split
from alma_lightning.conformal.routes import NOTHING, Routes
from alma_lightning.errors import InputError, quote, require, require_positive
from alma_lightning.files.table import Table
from alma_lightning.inference.model import FittedModel
from alma_lightning.labelling.labeller import Labeller
from alma_lightning.labelling.oracles import Request
from alma_lightning.labelling.queries import neighbours
from alma_lightning.planning.calibrating import calibrate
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
    The case follows the model's own plan, on a copy. Its labels are chosen for it, so the trace carries no guarantee.
    """
    require(len(case) == 1, f"trace_case takes a table of one row, not {len(case)}.")
    require_positive(labels_per_step=labels_per_step)
    fitted, ledger = copy.deepcopy(model.require_fitted()), copy.deepcopy(model.record.ledger)
    whole = fitted.calibrated and model.record.split
    require(whole, "trace_case needs the alma.ckpt and the alma.rows that `fit` wrote, not an export.")
    require(not fitted.predictor.asks_questions, "A flowchart has no EU for trace_case to go by. Use `explain`.")
    datamodule.follow_model(fitted.layout)
    store = FeatureStore(datamodule.restore_split(model.record.split, fitted.classes, Split.TRAIN), fitted.encoders)
    labeller = Labeller(fitted, store, oracle, None)
    require(oracle or labeller.simulated, "trace_case needs an `oracle`, or data that hides labels.")
    labeller.apply(ledger)

    written = store.cases.written
    is_its_own = case.index[0] in written.cells.index and case.equals(written.cells.loc[case.index])
    table = written.holding(case) if is_its_own else Table(case)
    rows, step, labels = [], 0, 0
    learnt_from = [0] * len(fitted.predictor.estimators)  # how many of the new labels
    while True:
        walked, _ = fitted.decider().follow(table)
        _require_measured(fitted, walked.routes, step)
        step = min(step, int(walked.end.step))  # with more labels, the route may end sooner
        stage, belief = int(walked.routes.stage[step]), walked.routes.beliefs.take((step, 0))
        bought = walked.routes.bought_up_to(stage)[0]
        if outdated := [
            number for number in fitted.predictor.estimators_behind(bought) if learnt_from[number] < labels
        ]:
            _retrain(fitted, store, outdated, labels)
            learnt_from = [labels if number in outdated else count for number, count in enumerate(learnt_from)]
            continue
        names, size = walked.set_at(0, step)
        pool = (labeller.pool() & store.present[:, fitted.predictor.needs(bought)].all(1)).nonzero()[:, 0]
        count = min(labels_per_step, max_labels - labels, len(pool))
        if step == walked.end.step and walked.routes.awaiting == NOTHING:
            action = "answer" if size == 1 else "abstain"
        else:  # the published loop would not end once the pool is empty
            action = "label" if belief.epistemic >= belief.aleatoric and count > 0 else "acquire"
        row = {"stage": fitted.names[stage], "labels": labels, "set": "|".join(names)}
        rows.append(
            row | {"aleatoric": belief.aleatoric.item(), "epistemic": belief.epistemic.item(), "action": action}
        )
        if action == "label":
            inputs = fitted.predictor.inputs_for(bought, walked.cohort.features, bought[None])
            nearest = neighbours(labeller.pool_for(bought, pool, inputs, seeds.generator(labels)), count)
            labeller.ask(Request(pool[nearest], [""] * count), torch.zeros(count), ledger)
            labeller.apply(ledger)
            labels += count
        elif action == "acquire":
            step += 1
        else:
            return pd.DataFrame(rows)


def _require_measured(model: FittedModel, routes: Routes, step: int) -> None:
    if step >= (routes.stage != NOTHING).sum() and routes.awaiting != NOTHING:
        raise InputError(f"The case needs modality {quote(model.names[int(routes.awaiting)])} next. Fill in its cells.")
    require(routes.bought.any(), "Every measurement of the case has failed, so there is nothing to trace.")


def _retrain(model: FittedModel, store: FeatureStore, estimators: list[int], labels: int) -> None:
    """The policy stays, and its thresholds are set again."""
    trainings = [Task(Part.ESTIMATOR, number) for number in estimators]
    fit_together([tasks.begin(task, model, store, seeds.derive(task.number, labels)) for task in trainings])
    model.predictor.conclude(store.training_data())
    calibrate(model, model.calibrated.policy, model.calibrated.guarantee, model.modalities, model.layout.strata)
