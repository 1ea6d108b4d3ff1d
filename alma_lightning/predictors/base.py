"""The interface between the estimators and the policy."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from alma_lightning.estimators.plain import Belief, PlainEstimator
from alma_lightning.modalities import Encoder, Learner
from alma_lightning.predictors.opinions import Believe, Opinion
from alma_lightning.references.index import Index
from alma_lightning.uncertainty import MEASURES

_CHUNK_PROBABILITIES = 4_000_000


class CompleteRows(NamedTuple):
    """Labelled rows that have every modality, encoded."""

    features: list[Tensor]  # for each modality, (rows, width)
    labels: Tensor  # (rows,)
    groups: Tensor  # (rows,)
    positions: Tensor | None = None  # (rows,) in their table


class TrainingData(NamedTuple):
    """All cases, encoded, and which of them a predictor may learn from."""

    features: list[Tensor]  # for each modality, (cases, width); zero where it is absent
    present: Tensor  # (cases, modalities)
    labels: Tensor  # (cases,)
    groups: Tensor  # (cases,)
    training: Tensor  # (cases,) the training split, with its unlabelled pool
    labelled: Tensor  # (cases,) those of them that have a label
    queried: Tensor  # (cases,) those whose label a query strategy asked for
    validation: Tensor  # the validation rows' positions, in random order

    def complete_rows(self, rows: Tensor) -> CompleteRows:
        return CompleteRows([features[rows] for features in self.features], self.labels[rows], self.groups[rows], rows)


class Predictor(nn.Module):
    """`features` is a tensor (rows, width) for each modality, and `bought` a mask (rows, modalities).

    A checkpoint rebuilds a predictor from its constructor's arguments, so `fitted` holds only plain data and tensors.
    """

    serves_rare_classes: ClassVar[bool] = False  # is one training row enough for a class?

    def __init__(
        self,
        encoders: Sequence[Encoder],
        estimators: Sequence[PlainEstimator],
        classes: int,
        measure: str,
        fitted: dict[str, Any],
    ) -> None:
        super().__init__()
        self.names = [encoder.modality.name for encoder in encoders]
        self.widths = [encoder.width for encoder in encoders]
        self.estimators: Any = nn.ModuleList(estimators)
        self.classes, self.measure, self.fitted = classes, measure, fitted

    @classmethod
    def estimator_count(cls, template: PlainEstimator, modalities: int) -> int:
        """How many copies of an estimator it is made of."""
        raise NotImplementedError

    def believe(self, features: Sequence[Tensor], bought: Tensor) -> Belief:
        """The features of a modality that a row has not bought never matter."""
        raise NotImplementedError

    def believe_tuning(self, features: Sequence[Tensor], bought: Tensor, groups: Tensor) -> Belief:
        """Of its `tuning_rows`, as if it had not learnt from them. Only the probabilities are needed."""
        return self.believe(features, bought)

    def believer(self, features: Sequence[Tensor], tuning_groups: Tensor | None = None) -> Believe:
        """For a walk over these rows. With `tuning_groups` (rows,), they are its own tuning rows."""

        def believe(rows: Tensor, bought: Tensor) -> Opinion:
            size = max(_CHUNK_PROBABILITIES // self.classes, 1)
            if len(rows) > size:
                opinion = Opinion.blank(len(rows), self.classes)
                for part in torch.arange(len(rows)).split(size):
                    opinion.put(part, believe(rows[part], bought[part]))
                return opinion
            own = [each.index_select(0, rows) for each in features]
            if tuning_groups is None:
                return Opinion.of(self.believe(own, bought))
            return Opinion.of(self.believe_tuning(own, bought, tuning_groups[rows]))

        return believe

    def begin(self, number: int, data: TrainingData, seed: int, warm: bool, skipping: bool) -> Learner:
        """Set up the training of one of its estimators. With `skipping`, cases may pass over modalities."""
        raise NotImplementedError

    def prepare(self, data: TrainingData) -> None:
        """Fit what the estimators' training rests on. Called before the first of them begins, in every round."""

    def conclude(self, data: TrainingData) -> None:
        """Fit what rests on the trained estimators. Called after the last of them, in every round."""

    def indexes(self) -> list[Index]:
        """Of its training rows, for each modality, if it searches them."""
        return []

    def describe_choice(self) -> str:
        """What the beliefs come from: estimator, linear or blend."""
        return "estimator"

    def tuning_rows(self, data: TrainingData) -> CompleteRows:
        """The rows on which a policy is chosen."""
        return data.complete_rows(data.validation)

    # Labels are chosen for one stage at a time: a modality, with those listed before it.

    def needs(self, stage: int) -> Tensor:
        """The modalities (modalities,) that a labelled row must have to teach this stage."""
        return torch.arange(len(self.widths)) <= stage

    def stage_inputs(self, stage: int, features: Sequence[Tensor], present: Tensor) -> Tensor:
        """The rows as that stage sees them (rows, width), whatever they lack."""
        raise NotImplementedError

    def spread_by(self, inputs: Tensor) -> Tensor:
        """Coordinates of such rows, in which like cases lie near."""
        return inputs

    def believe_roughly(self, stage: int, inputs: Tensor) -> Opinion:
        return Opinion.of(self.estimators[stage].predict_roughly(inputs, MEASURES[self.measure]))
