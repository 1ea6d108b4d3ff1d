"""Nearest references in each modality, weighed together. It serves any subset, and any number of classes."""

from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.beliefs import MOST_CLASSES_IN_FULL, REST, SHORTLIST, Belief, Believe
from alma_lightning.conformal.scores import groups_in_classes
from alma_lightning.errors import quote, require
from alma_lightning.estimators.plain import Rows
from alma_lightning.estimators.plain.reference import PlainReference
from alma_lightning.learner import Training
from alma_lightning.predictors.base import CompleteRows, Predictor, TrainingData
from alma_lightning.predictors.masks import last_bought, masked_inputs
from alma_lightning.references import voting
from alma_lightning.references.index import NO_CLASS, Index, Nearest

_MOST_FITTED_ROWS = 2000
_FEWEST_TUNING_ROWS = 1000  # where validation rows are fewer, training rows make up the number
_CHUNK_ROWS = 2000
Poll = Callable[[Tensor, Tensor], tuple[voting.Ballot, Tensor]]  # rows and what each has bought -> votes and EU


class Closest(NamedTuple):
    """Each row's closest reference. A row that has none gets "", -1 and NaN."""

    ids: np.ndarray
    labels: np.ndarray
    similarity: np.ndarray
    strands: np.ndarray  # "+" or "-", if they were asked for


class ReferencePredictor(Predictor):
    """Validation rows are references too: as a tuning row, none is compared with its own group."""

    searches_references = learns_from_validation = True
    retrains = False
    most_cross_rows = 5000  # each is searched among all references

    def build(self) -> None:
        for encoder, estimator in zip(self.encoders, self.searches, strict=True):
            estimator.shape(encoder.width, self.classes).index_class = encoder.index_class

    @property
    def searches(self) -> list[PlainReference]:
        """The estimator that holds each modality's references."""
        return list(self.estimators)[: len(self.names)]

    def indexes(self) -> list[Index]:
        return [search.index for search in self.searches]

    def grow(self, classes: int) -> None:
        self.classes = classes
        for search in self.searches:
            search.classes = classes

    def believer(
        self, features: Sequence[Tensor], tuning_groups: Tensor | None = None, ordered: Tensor | None = None
    ) -> Believe:
        poll = self.poll(features, tuning_groups, ordered)
        return self.in_chunks(lambda rows, bought: self._weigh(*poll(rows, bought)), _CHUNK_ROWS)

    def poll(self, features: Sequence[Tensor], groups: Tensor | None, ordered: Tensor | None) -> Poll:
        searches = Searches(self, features, groups)

        def poll(rows: Tensor, bought: Tensor) -> tuple[voting.Ballot, Tensor]:
            bought = searches.counting(bought)
            nearest = [searches.nearest(modality, rows, wanted) for modality, wanted in enumerate(bought.T)]
            votes = voting.ballot(nearest, bought)
            return votes, voting.epistemic(votes.distances, self.classes)

        return poll

    def begin(self, number: int, data: TrainingData, seed: int, warm: bool, skipping: bool) -> Training:
        rows = torch.cat([data.labelled.nonzero()[:, 0], data.validation])
        rows = rows[data.present[rows, number]]
        require(len(rows), f"No labelled training row has {quote(self.names[number])}. Label or measure more rows.")
        self.estimators[number].begin_as_part(Rows(data.features[number][rows], data.labels[rows]), data.groups[rows])
        if data.ids is not None:
            self.fitted.setdefault("ids", {})[self.names[number]] = data.ids.iloc[rows.numpy()].tolist()
        return self.estimators[number]

    def replace(
        self, modality: int, outdated: Collection[str], new: tuple[Tensor, Tensor, Tensor], ids: list[str]
    ) -> None:
        """Drop the references with the `outdated` ids, and add these points with their labels and groups."""
        kept = [name not in outdated for name in self.ids_of(modality)]
        self.fitted.setdefault("ids", {})[self.names[modality]] = [*compress(self.ids_of(modality), kept), *ids]
        self.estimators[modality].replace(torch.tensor(kept), *new)

    def ids_of(self, modality: int) -> list[str]:
        """Of its references. They are empty where the checkpoint has not kept them."""
        return self.fitted.get("ids", {}).get(self.names[modality]) or [""] * len(self.estimators[modality].labels)

    def closest(
        self, features: Sequence[Tensor], bought: Tensor, unlike: Tensor | None = None, strands: bool = False
    ) -> Closest:
        """By the dearest modality that each row has `bought`. With `unlike` (rows,), among the other classes."""
        count, costs = len(bought), torch.tensor([encoder.modality.cost for encoder in self.encoders])
        found = Closest(np.full(count, "", object), np.full(count, -1), np.full(count, np.nan), np.full(count, ""))
        dearest = costs.where(bought, -1).argmax(1).where(bought.any(1), -1)
        for modality in set(dearest.tolist()) - {-1}:
            estimator, rows = self.estimators[modality], (dearest == modality).nonzero()[:, 0]
            index, queries = estimator.index, features[modality][rows]
            nearest = (
                index.nearest(queries) if unlike is None else index.nearest_outside(queries, unlike[rows], index.labels)
            )
            matched = nearest.closest >= 0
            places, queries, nearest = rows[matched].numpy(), queries[matched], nearest.take(matched)
            ids = self.ids_of(modality)
            found.ids[places] = [ids[row] for row in nearest.closest.tolist()]
            found.labels[places] = nearest.classes[:, 0]
            found.similarity[places] = index.similarity(nearest.distances[:, 0].numpy())
            if strands:
                found.strands[places] = np.where(
                    index.opposed(queries, estimator.points.cpu()[nearest.closest]), "-", "+"
                )
        return found

    def conclude(self, data: TrainingData) -> None:
        tuning = self.tuning_rows(data)
        rows = torch.arange(min(len(tuning.labels), _MOST_FITTED_ROWS))
        masks = self.draw_masks(data.present[tuning.positions][rows], seeds.generator("masks"))
        votes, _ = self.poll(tuning.features, tuning.groups, tuning.ordered)(rows, masks)
        self.fitted["sharpness"] = voting.fit_sharpness(votes, tuning.labels[rows], self.classes)

    def tuning_rows(self, data: TrainingData) -> CompleteRows:
        rows = data.validation
        if len(rows) < _FEWEST_TUNING_ROWS and not (len(rows) and any(encoder.trainable for encoder in self.encoders)):
            fair = self.fair_rows(data)
            rows = torch.cat([rows, fair[torch.randperm(len(fair), generator=seeds.generator("tuning"))]])
            rows = rows[:_FEWEST_TUNING_ROWS]
        return data.complete_rows(rows)

    def fair_rows(self, data: TrainingData) -> Tensor:
        """A class's only group was kept for training, as no calibration row of it could be."""
        fair = data.fair_rows()
        groups_of_class = groups_in_classes(data.labels[data.labelled], data.groups[data.labelled], self.classes)
        return fair[groups_of_class[data.labels[fair]] > 1]

    def inputs_for(self, subset: Tensor, features: Sequence[Tensor], present: Tensor) -> Tensor:
        return masked_inputs(features, present & subset)

    def believe_roughly(self, subset: Tensor, inputs: Tensor) -> Belief:
        *features, bought = inputs.split([*self.widths, len(self.widths)], 1)
        return self.believer(features)(torch.arange(len(inputs)), bought.bool())

    def spread_by(self, inputs: Tensor) -> Tensor:
        *features, _ = inputs.split([*self.widths, len(self.widths)], 1)
        parts = [search.index_class.coordinates(part) for search, part in zip(self.searches, features, strict=True)]
        return torch.cat(parts, 1)

    def _weigh(self, votes: voting.Ballot, epistemic: Tensor) -> Belief:
        probabilities = voting.log_probabilities(votes, self.fitted["sharpness"], self.classes).exp()
        aleatoric = voting.aleatoric(votes, probabilities, self.classes)
        if self.classes <= MOST_CLASSES_IN_FULL:
            return Belief(voting.in_full(votes, probabilities, self.classes), aleatoric, epistemic)
        rest, named = probabilities[:, -1:], votes.classes != NO_CLASS
        highest, places = probabilities.where(named, -1).topk(min(SHORTLIST + 1, named.shape[1]))
        shortlist = torch.full((len(epistemic), SHORTLIST + 1), REST)
        shortlist[:, : places.shape[1]] = votes.classes.gather(1, places)
        shortlist[:, -1] = REST
        listed = rest.repeat(1, SHORTLIST + 1)
        listed[:, : places.shape[1]] = highest.maximum(rest)
        return Belief(listed, aleatoric, epistemic).over(shortlist)


class Searches:
    """Each row is looked up once in each modality, and only when it has bought that."""

    def __init__(self, predictor: ReferencePredictor, features: Sequence[Tensor], groups: Tensor | None) -> None:
        self._estimators, self._features, self._groups = predictor.estimators, features, groups
        self._alone = torch.tensor([encoder.modality.alone for encoder in predictor.encoders])
        self._done = torch.zeros(len(features[0]), len(features), dtype=torch.bool)
        self._found: dict[int, Nearest] = {}

    def counting(self, bought: Tensor) -> Tensor:
        """Those that count (rows, modalities): after one that stands `alone`, no other."""
        last = last_bought(bought)[:, None]
        return bought & (~self._alone[last] | (torch.arange(len(self._alone)) == last))

    def nearest(self, modality: int, rows: Tensor, wanted: Tensor) -> Nearest:
        if not wanted.any():
            return _nothing(len(rows), 1)
        index = self._estimators[modality].index
        if modality not in self._found:
            self._found[modality] = _nothing(len(self._done), index.listed + 1)
        found, new = self._found[modality], rows[wanted & ~self._done[rows, modality]].unique()
        groups = None if self._groups is None else self._groups[new]
        found.classes[new], found.distances[new], _ = index.nearest(self._features[modality][new], groups)
        self._done[new, modality] = True
        return found.take(rows)


def _nothing(rows: int, places: int) -> Nearest:
    distances = torch.ones(rows, places, dtype=torch.float64)
    return Nearest(torch.full((rows, places), NO_CLASS), distances, torch.full([rows], -1))
