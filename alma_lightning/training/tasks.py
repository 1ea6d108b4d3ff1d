"""The trainings that make up a round. A job, the study and `trace_case` all set them up here."""

from enum import StrEnum
from typing import NamedTuple

from alma_lightning.cases import Split
from alma_lightning.errors import quote, require
from alma_lightning.guarantees import guarantee_for
from alma_lightning.inference.model import FittedModel
from alma_lightning.modalities import Learner
from alma_lightning.training.charting import ChartLearner
from alma_lightning.training.features import FeatureStore
from alma_lightning.training.joint import JointLearner


class Part(StrEnum):
    """The words are stored in checkpoints, and seeds derive from them."""

    ENCODER = "backbone"
    ESTIMATOR = "stage"
    CHART = "flowchart"
    JOINT = "joint"


class Task(NamedTuple):
    part: Part
    number: int  # of the encoder or the estimator


def round_of(model: FittedModel) -> list[Task]:
    """Encoders come first, since the estimators learn from their features."""
    if model.predictor.asks_questions:
        return [Task(Part.CHART, 0)]
    encoders = [Task(Part.ENCODER, number) for number, encoder in enumerate(model.encoders) if encoder.trainable]
    estimators = [Task(Part.ESTIMATOR, number) for number in range(len(model.predictor.estimators))]
    return ([Task(Part.JOINT, 0)] if model.joint else encoders) + estimators


def name_of(task: Task, model: FittedModel) -> str:
    """What a logger calls its losses."""
    if task.part == Part.ENCODER:
        return f"encoder/{model.names[task.number]}"
    return f"estimator/{task.number + 1}" if task.part == Part.ESTIMATOR else task.part.value


def begin(task: Task, model: FittedModel, store: FeatureStore, seed: int, warm: bool = False) -> Learner:
    """Give the task's learner its rows. With `warm`, an estimator goes on from the weights that it has."""
    if task.part == Part.CHART:
        return ChartLearner(model, store)
    if task.part == Part.JOINT:
        return JointLearner(model, store, seed, warm)
    if task.part == Part.ENCODER:
        encoder = model.encoders[task.number]
        rows = (store.labelled & store.present[:, task.number]).nonzero()[:, 0]
        require(len(rows), f"No labelled training row has {quote(encoder.modality.name)}. Label more rows.")
        store.forget(encoder.modality.name)
        validation = store.held_out(Split.VALIDATION)
        return encoder.begin(store.cases, rows, validation[store.present[validation, task.number]], store.labels, seed)
    data = store.training_data()
    if task.number == 0:
        model.predictor.prepare(data)
    return model.predictor.begin(task.number, data, seed, warm or model.joint, guarantee_for(model.terms).skipping)
