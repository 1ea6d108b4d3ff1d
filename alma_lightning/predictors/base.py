"""The interface between the estimators and the policy."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, ClassVar, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from alma_lightning import seeds
from alma_lightning.beliefs import Belief, Believe
from alma_lightning.estimators.plain import PlainEstimator
from alma_lightning.learner import Training
from alma_lightning.modalities import Encoder
from alma_lightning.predictors.recognition import Recognition
from alma_lightning.references.index import Index

MOST_ROWS_AT_ONCE = 20_000  # beyond it, features may lie on disk
_CHUNK_PROBABILITIES = 4_000_000
_SHARE_IN_FULL = 0.15  # of the masks drawn


def thinned(rows: Tensor) -> Tensor:
    """Evenly, to as many as are read at once."""
    return rows[:: (len(rows) - 1) // MOST_ROWS_AT_ONCE + 1 or 1]


class CompleteRows(NamedTuple):
    """Labelled rows that have every modality that they may buy, encoded."""

    features: list[Tensor]  # for each modality, (rows, width)
    labels: Tensor  # (rows,)
    groups: Tensor  # (rows,)
    positions: Tensor | None = None  # (rows,) in their table
    ordered: Tensor | None = None  # (rows, modalities) what each may buy. None allows everything


class TrainingData(NamedTuple):
    """All cases, encoded, and which of them a predictor may learn from."""

    features: list[Tensor]  # for each modality, (cases, width); zero where it is absent. It may give only rows
    present: Tensor  # (cases, modalities)
    labels: Tensor  # (cases,)
    groups: Tensor  # (cases,)
    training: Tensor  # (cases,) the training split, with its unlabelled pool
    labelled: Tensor  # (cases,) those of them that have a label
    queried: Tensor  # (cases,) those whose label a query strategy asked for
    validation: Tensor  # the validation rows' positions, in random order
    ordered: Tensor | None = None  # (cases, modalities)
    ids: pd.Series | None = None

    @property
    def walkable(self) -> Tensor:
        """(cases,) those that have all they could ask for."""
        return self.present.all(1) if self.ordered is None else self.ordered.any(1)

    def fair_rows(self) -> Tensor:
        """The labelled training rows that stand for new cases. Queried ones are the hard ones."""
        return (self.labelled & ~self.queried & self.walkable).nonzero()[:, 0]

    def orders_of(self, rows: Tensor) -> Tensor | None:
        return None if self.ordered is None else self.ordered[rows]

    def complete_rows(self, rows: Tensor) -> CompleteRows:
        features = [block[rows] for block in self.features]
        return CompleteRows(features, self.labels[rows], self.groups[rows], rows, self.orders_of(rows))

    def joined(self, rows: Tensor) -> Tensor:
        return torch.cat([features[rows] for features in self.features], 1)


class Predictor(nn.Module):
    """`features` is a tensor (rows, width) for each modality, and `bought` a mask (rows, modalities).

    A checkpoint rebuilds a predictor from its constructor's arguments, so `fitted` holds only plain data and tensors.
    """

    searches_references: ClassVar[bool] = False  # and so one training row is enough for a class
    retrains: ClassVar[bool] = True  # to learn from more rows; or does it only add them?
    serves_any_subset: ClassVar[bool] = True  # or has it learnt only those that its order leads to?
    learns_from_validation: ClassVar[bool] = False  # do its estimators train on the validation rows too?
    most_cross_rows: ClassVar[int] = 50_000  # that calibrate out of fold
    asks_questions: ClassVar[bool] = False  # of the cells, which their features must then answer exactly

    @classmethod
    def holds_its_rows(cls, templates: Sequence[PlainEstimator]) -> bool:
        """Does it train on all labelled rows at once, in memory?"""
        return True

    def __init__(
        self,
        encoders: Sequence[Encoder],
        estimators: Sequence[PlainEstimator],
        classes: int,
        measure: str,
        fitted: dict[str, Any],
        sees_orders: bool = False,
    ) -> None:
        super().__init__()
        self.encoders = list(encoders)  # in a list, or torch would save their weights twice
        self.names = [encoder.modality.name for encoder in encoders]
        self.widths = [encoder.width for encoder in encoders]
        self.estimators: Any = nn.ModuleList(estimators)
        self.classes, self.measure, self.fitted = classes, measure, fitted
        self.sees_orders = sees_orders  # what was ordered for a case tells of its class, at no cost
        self.recognition: Recognition | None = None  # under `alpha_new`, once its plan is chosen
        self.build()

    def build(self) -> None:
        """Give each estimator its shape."""
        raise NotImplementedError

    @classmethod
    def estimators_for(cls, templates: Sequence[PlainEstimator]) -> list[PlainEstimator]:
        """Those that it is made of, from the one that each modality was given."""
        return list(templates)

    @classmethod
    def first_state(cls, templates: dict[str, PlainEstimator]) -> dict[str, Any]:
        """What `fitted` holds before any training."""
        return {}

    def templates(self) -> list[PlainEstimator]:
        """The estimator that serves each modality, if it has any."""
        return list(islice(cycle(self.estimators), len(self.names)))

    def grow(self, classes: int) -> None:
        """Take more classes, after its own. If it `retrains`, it must then do so from the start."""
        self.classes = classes
        self.build()

    @property
    def settings(self) -> dict[str, Any]:
        """Its own, beside those of its estimators."""
        return {}

    def believe(
        self, features: Sequence[Tensor], bought: Tensor, tuning_groups: Tensor | None, ordered: Tensor | None
    ) -> Belief:
        """The features of a modality that a row has not bought never matter.

        With `tuning_groups` (rows,), it has learnt from these rows, and answers as if it had not.
        """
        raise NotImplementedError

    def believer(
        self, features: Sequence[Tensor], tuning_groups: Tensor | None = None, ordered: Tensor | None = None
    ) -> Believe:
        """As `believe`, for a walk over these rows, and with a shortlist among many classes."""

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            groups, orders = (None if part is None else part[rows] for part in (tuning_groups, ordered))
            return self.believe(
                [block.index_select(0, rows) for block in features], bought, groups, orders
            ).shortlisted()

        return self.in_chunks(believe, max(_CHUNK_PROBABILITIES // self.classes, 1))

    @property
    def circumstances(self) -> Tensor:
        """(modalities,) those that do not describe the specimen itself."""
        return torch.tensor([encoder.is_circumstance for encoder in self.encoders])

    @property
    def compared(self) -> Tensor:
        """(modalities,) by which a case is near others or far: the specimen's own or, if there are none, all."""
        return ~self.circumstances | self.circumstances.all()

    def telling(self, features: Sequence[Tensor], rows: Tensor, bought: Tensor) -> Tensor:
        """What these rows have `bought` (rows, modalities), less the circumstances that training never saw."""
        for modality, encoder in enumerate(self.encoders if self.serves_any_subset else ()):
            if encoder.is_circumstance:
                bought = bought.clone()
                bought[:, modality] &= encoder.tells(features[modality][rows])
        return bought

    def in_chunks(self, believe: Believe, size: int) -> Believe:
        def chunked(rows: Tensor, bought: Tensor) -> Belief:
            if 0 < len(rows) <= size:
                return believe(rows, bought)
            belief = Belief.blank([len(rows)], self.classes, shortlisted=True)
            for part in (slice(first, first + size) for first in range(0, len(rows), size)):
                belief.put(part, believe(rows[part], bought[part]))
            return belief

        return chunked

    def draw_masks(self, present: Tensor, generator: torch.Generator) -> Tensor:
        """Draw subsets of what rows have (rows, modalities), to learn from. As in use, small and cheap ones are the
        likelier, and none is empty.
        """
        costs = torch.tensor([encoder.modality.cost for encoder in self.encoders])
        given = present & torch.tensor(
            [encoder.modality.given and not encoder.is_circumstance for encoder in self.encoders]
        )
        dearness = (costs + 1e-9) / (costs[costs > 0].median() if costs.any() else 1)
        rate = torch.rand(len(present), 1, generator=generator).pow(1.5).mul(1 + _SHARE_IN_FULL).clamp_max(1)
        lots = torch.rand(present.shape, generator=generator).pow(dearness.pow(-0.3).clamp(0.5, 2))
        lots = lots.masked_fill(~present, 2)
        drawn = lots <= rate
        last_resort = (lots == lots.amin(1, keepdim=True)) & ~given.any(1, keepdim=True)
        return present & (given | drawn | last_resort)

    def begin(self, number: int, data: TrainingData, seed: int, warm: bool, skipping: bool) -> Training:
        """Set up the training of one of its estimators. With `skipping`, cases may pass over modalities."""
        raise NotImplementedError

    def prepare(self, data: TrainingData) -> None:
        """Fit what the estimators' training rests on. Called before the first of them begins, in every round."""

    def prepare_again(self, data: TrainingData) -> None:
        """As `prepare`, for estimators that go on from their weights, whose inputs must keep their meaning."""
        self.prepare(data)

    def conclude(self, data: TrainingData) -> None:
        """Fit what rests on the trained estimators. Called after the last of them, in every round."""

    def indexes(self) -> list[Index]:
        """Of its training rows, for each modality, if it searches them."""
        return []

    def describe_choice(self) -> str:
        """What the beliefs come from: estimator, linear, blend or flowchart."""
        return self.fitted.get("chosen", "estimator")

    def tuning_rows(self, data: TrainingData) -> CompleteRows:
        """The rows on which a policy is chosen."""
        return data.complete_rows(data.validation)

    def out_of_fold_rows(self, data: TrainingData) -> CompleteRows:
        """The rows that calibrate under `calibration: cross`, in random order."""
        rows = self.fair_rows(data)
        return data.complete_rows(
            rows[torch.randperm(len(rows), generator=seeds.generator("cross"))][: self.most_cross_rows]
        )

    def fair_rows(self, data: TrainingData) -> Tensor:
        return data.fair_rows()

    def folds_of(self, groups: Tensor) -> Tensor:
        """Out of fold, a row (rows,) is believed as if its whole fold had not been learnt from."""
        return groups

    # Labels are chosen for one `subset` (modalities,) at a time.

    def needs(self, subset: Tensor) -> Tensor:
        """The modalities (modalities,) that a labelled row must have to improve the beliefs from this subset."""
        return subset

    def estimators_behind(self, subset: Tensor) -> list[int]:
        """Those that must learn again for new labels to reach the beliefs from this subset."""
        return list(range(len(self.estimators)))

    def inputs_for(self, subset: Tensor, features: Sequence[Tensor], present: Tensor) -> Tensor:
        """The rows (rows, width) as they are seen with this subset bought, whatever they lack."""
        raise NotImplementedError

    def spread_by(self, inputs: Tensor) -> Tensor:
        """Coordinates of such rows, in which like cases lie near."""
        return inputs

    def believe_roughly(self, subset: Tensor, inputs: Tensor) -> Belief:
        """Believe such rows quickly, to rank a pool."""
        raise NotImplementedError
