"""A flowchart as a learner. It has one idle step, so that a job treats it as it does any training."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from alma_lightning.guarantees import guarantee_for
from alma_lightning.inference.model import FittedModel
from alma_lightning.planning.flowchart.search import grow
from alma_lightning.predictors.flowchart import FlowchartPredictor
from alma_lightning.training.features import FeatureStore, census_of


class ChartLearner:
    def __init__(self, model: FittedModel, store: FeatureStore) -> None:
        assert isinstance(model.predictor, FlowchartPredictor)
        self._model, self._predictor, self._store = model, model.predictor, store
        self.progress: dict[str, Any] = {}
        self.validation_loss: float | None = None

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self._predictor.anchor])

    def learning_rate_now(self) -> None:
        return None

    def batches(self) -> Iterable[Any]:
        return [()]

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        return self._predictor.anchor * 0

    def end_epoch(self) -> bool:
        return True

    def conclude(self) -> None:
        cases = self._store.cases
        terms = replace(self._model.terms, calibration_groups=len(cases.groups[cases.calibrating()].unique()))
        guarantee = guarantee_for(terms).sized_for(census_of(cases, self._store.labels))
        grow(self._predictor, guarantee, self._model.prices, self._store.training_data())
