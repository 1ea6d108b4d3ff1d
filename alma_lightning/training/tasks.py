"""The trainings that make up a round. A job, the study and `trace_case` all set them up here."""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from typing import NamedTuple

from torch import Tensor

from alma_lightning.cases import Split
from alma_lightning.errors import require, some
from alma_lightning.guarantees import guarantee_for
from alma_lightning.inference.model import FittedModel
from alma_lightning.learner import Training
from alma_lightning.modalities import Encoder
from alma_lightning.planning.flowchart.search import grow
from alma_lightning.predictors.flowchart import FlowchartPredictor
from alma_lightning.predictors.subset import SubsetPredictor
from alma_lightning.training.encoders import RECIPES, FineTuner, HeadLearner
from alma_lightning.training.features import FeatureStore, census_of
from alma_lightning.training.feeds import Feed, TableFeed
from alma_lightning.training.joint import JointLearner
from alma_lightning.training.loader_feed import LoaderFeed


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


def begin(task: Task, model: FittedModel, store: FeatureStore, seed: int, warm: bool = False) -> Training | None:
    """Give the task's learner its rows. With `warm`, an estimator goes on from the weights that it has.

    None means that the task needed no learner, and is done.
    """
    if task.part == Part.CHART:
        _grow_chart(model, store)
        return None
    if task.part == Part.JOINT:
        assert isinstance(model.predictor, SubsetPredictor)
        if not warm:
            model.predictor.estimators[0].reset(seed)
        feed, settle = _feed(store, [encoder for encoder in model.encoders if encoder.trainable], store.present.any(1))
        return JointLearner(model.predictor, feed, store.ordered, seed, settle)
    if task.part == Part.ENCODER:
        encoder = model.encoders[task.number]
        feed, settle = _feed(store, [encoder], store.present[:, task.number])
        if encoder.recipe == "own" and isinstance(feed, TableFeed):
            feed.keep_examples()
        return (FineTuner if encoder.recipe == "finetune" else HeadLearner)(encoder, feed, seed, settle)
    data = store.training_data()
    if task.number == 0:
        model.predictor.prepare(data)
    return model.predictor.begin(task.number, data, seed, warm or model.joint, guarantee_for(model.terms).skipping)


def _feed(store: FeatureStore, encoders: list[Encoder], rows: Tensor) -> tuple[Feed, Callable[[], None]]:
    """For encoders that are about to learn from these `rows` (cases,); and what to call when they have changed."""
    names = [encoder.modality.name for encoder in encoders]
    require((store.labelled & rows).any(), f"No labelled training row has {some(names)}. Label more rows.")
    sizes = [size for encoder in encoders if (size := encoder.modality.training_options().batch_size)]
    size = min(sizes or [RECIPES[encoders[0].recipe if len(encoders) == 1 else "own"].batch_size])

    def settle() -> None:
        for name, encoder in zip(names, encoders, strict=True):
            store.forget(name)
            encoder.settle(
                store.cases, ((store.cases.split == Split.TRAIN) & store.cases.present[name]).nonzero()[:, 0]
            )

    for name in names:
        store.forget(name)
    return LoaderFeed(store, encoders, rows) if store.cases.feed else TableFeed(store, encoders, rows, size), settle


def _grow_chart(model: FittedModel, store: FeatureStore) -> None:
    assert isinstance(model.predictor, FlowchartPredictor)
    cases = store.cases
    terms = replace(model.terms, calibration_groups=len(cases.groups[cases.calibrating()].unique()))
    guarantee = guarantee_for(terms).sized_for(census_of(cases, store.labels))
    grow(model.predictor, guarantee, model.prices, store.training_data())
