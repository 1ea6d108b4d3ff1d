"""A search of references for some modalities, and one estimator for the others, which votes beside the searches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from alma_lightning.beliefs import SHORTLIST, Belief, Believe
from alma_lightning.errors import require
from alma_lightning.estimators.plain import PlainEstimator
from alma_lightning.estimators.plain.reference import PlainReference
from alma_lightning.learner import Training
from alma_lightning.predictors.base import Predictor, TrainingData
from alma_lightning.predictors.reference import Poll, ReferencePredictor, Searches
from alma_lightning.predictors.subset import SubsetPredictor
from alma_lightning.references import voting
from alma_lightning.references.index import NO_CLASS, Nearest

_NATS_A_DISTANCE = 6  # so that a class's distance is on a scale of about 1, as in a search
_LEAST_PROBABILITY = 1e-9


class PooledPredictor(ReferencePredictor):
    """Every modality keeps its references, for `novelty` and `nearest`. The learnt part's estimators come after those.

    `fitted["searched"]` names the modalities whose searches vote.
    """

    retrains = True

    def build(self) -> None:
        super().build()
        self._learnt = torch.tensor([name not in self.fitted["searched"] for name in self.names])
        fitted = self.fitted.get("learnt", {})
        parts = self._of_learnt(self.encoders), self.estimators[len(self.names) :]
        self._parts = [SubsetPredictor(*parts, self.classes, self.measure, fitted, self.sees_orders)]  # or saved twice

    @property
    def learnt(self) -> SubsetPredictor:
        self._parts[0].measure = self.measure
        return self._parts[0]

    @classmethod
    def estimators_for(cls, templates: Sequence[PlainEstimator]) -> list[PlainEstimator]:
        search = next(template for template in templates if isinstance(template, PlainReference))
        others = [template for template in templates if not isinstance(template, PlainReference)]
        are_alike = all((type(other), other.settings) == (type(others[0]), others[0].settings) for other in others)
        require(are_alike, "Beside NearestReference, the other modalities share one estimator. Name the same for each.")
        return [search] * len(templates) + SubsetPredictor.estimators_for(others)

    @classmethod
    def first_state(cls, templates: dict[str, PlainEstimator]) -> dict[str, Any]:
        return {"searched": [name for name, template in templates.items() if isinstance(template, PlainReference)]}

    def templates(self) -> list[PlainEstimator]:
        return [self.estimators[-1 if is_learnt else 0] for is_learnt in self._learnt.tolist()]

    def prepare(self, data: TrainingData) -> None:
        self.learnt.prepare(self._learnt_data(data))
        self.fitted["learnt"] = self.learnt.fitted

    def prepare_again(self, data: TrainingData) -> None:
        self.learnt.prepare_again(self._learnt_data(data))

    def grow(self, classes: int) -> None:
        Predictor.grow(self, classes)

    def begin(self, number: int, data: TrainingData, seed: int, warm: bool, skipping: bool) -> Training:
        if number < len(self.names):
            return super().begin(number, data, seed, warm, skipping)
        return self.learnt.begin(number - len(self.names), self._learnt_data(data), seed, warm, skipping)

    def conclude(self, data: TrainingData) -> None:
        self.learnt.conclude(self._learnt_data(data))
        super().conclude(data)

    def folds_of(self, groups: Tensor) -> Tensor:
        return self.learnt.folds_of(groups)

    def poll(self, features: Sequence[Tensor], groups: Tensor | None, ordered: Tensor | None) -> Poll:
        searches, searched = Searches(self, features, groups), (~self._learnt).nonzero()[:, 0].tolist()
        orders = None if ordered is None else ordered[:, self._learnt]
        believe = self.learnt.believer(self._of_learnt(features), groups, orders)

        def poll(rows: Tensor, bought: Tensor) -> tuple[voting.Ballot, Tensor]:
            bought = searches.counting(bought)
            nearest = [searches.nearest(modality, rows, bought[:, modality]) for modality in searched]
            has_learnt = bought[:, self._learnt].any(1)
            belief = self._learnt_belief(believe, rows, bought[:, self._learnt])
            votes = voting.ballot(
                [*nearest, self._as_search(belief)], torch.column_stack([bought[:, searched], has_learnt])
            )
            remote = voting.epistemic(votes.distances[..., :-1], self.classes)
            return votes, remote.minimum(belief.epistemic).where(has_learnt, remote)

        return poll

    def _learnt_belief(self, believe: Believe, rows: Tensor, bought: Tensor) -> Belief:
        belief, having = Belief.blank([len(rows)], self.learnt.classes, shortlisted=True), bought.any(1)
        belief.put(having, believe(rows[having], bought[having]))
        return belief

    def _as_search(self, belief: Belief) -> Nearest:
        probabilities = belief.in_full(self.classes)
        highest, classes = pad(probabilities, (0, 1)).topk(min(self.classes, SHORTLIST) + 1)
        classes[:, -1] = NO_CLASS
        classes[classes == self.classes] = NO_CLASS
        distances = -highest.clamp(_LEAST_PROBABILITY, 1).log() / _NATS_A_DISTANCE
        return Nearest(classes, distances, torch.full([len(classes)], -1))

    def _of_learnt(self, of_all: Sequence[Any]) -> list[Any]:
        return [part for part, is_learnt in zip(of_all, self._learnt.tolist(), strict=True) if is_learnt]

    def _learnt_data(self, data: TrainingData) -> TrainingData:
        present = data.present[:, self._learnt]
        return data._replace(
            features=self._of_learnt(data.features),
            present=present,
            validation=data.validation[present[data.validation].any(1)],
            ordered=None if data.ordered is None else data.ordered[:, self._learnt],
        )
