"""The fitted parts of a cascade: an encoder and an estimator for each modality."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from alma_lightning.acquisition.calibration import Sample
from alma_lightning.checkpoint import plain_data
from alma_lightning.errors import quote, require, suggest
from alma_lightning.estimators import Belief, Estimator
from alma_lightning.estimators.names import find, name_of
from alma_lightning.modalities import Encoder, Modality, encoder_class
from alma_lightning.modalities.imputer import impute
from alma_lightning.uncertainty import MEASURES


class Evidence(NamedTuple):
    """Complete, labelled rows, encoded."""

    features: list[Tensor]  # for each modality, (rows, width)
    labels: Tensor  # (rows,)
    groups: Tensor  # (rows,)


class Stages(nn.Module):
    def __init__(
        self, encoders: Sequence[Encoder], estimators: Sequence[Estimator], classes: list[str], measure: str
    ) -> None:
        super().__init__()
        self.encoders, self.estimators, self.classes, self.measure = list(encoders), list(estimators), classes, measure
        self.factors = torch.empty(0)
        self.backbones: dict[int, Any] = {}
        for stage, (encoder, estimator) in enumerate(zip(encoders, estimators, strict=True)):
            self.add_module(f"encoder{stage}", encoder)
            self.add_module(f"estimator{stage}", estimator)
            estimator.shape(sum(encoders[seen].width for seen in self.seen_by(stage)), len(classes))
            if encoder.modality.kind == "image" and encoder.modality.training != "frozen":
                from alma_lightning.modalities.image import BackboneLearner, ImageEncoder

                assert isinstance(encoder, ImageEncoder)
                self.backbones[stage] = BackboneLearner(encoder, len(classes))
                self.add_module(f"backbone{stage}", self.backbones[stage])

    @property
    def modalities(self) -> list[Modality]:
        return [encoder.modality for encoder in self.encoders]

    @property
    def names(self) -> list[str]:
        return [modality.name for modality in self.modalities]

    @property
    def costs(self) -> Tensor:
        return torch.tensor([modality.cost for modality in self.modalities], dtype=torch.float64)

    def require_known(self, names: Iterable[str]) -> None:
        for name in names:
            require(name in self.names, f"There is no modality {quote(name)}.{suggest(name, self.names)}")

    def seen_by(self, stage: int) -> range:
        return range(stage if self.encoders[stage].modality.alone else 0, stage + 1)

    def inputs(self, stage: int, features: Sequence[Tensor], rows: Tensor, bought: int = -1) -> Tensor:
        """A stage's input for rows that have the modalities whose bits are set in `bought`."""
        seen = self.seen_by(stage)
        joined = torch.cat([features[modality].index_select(0, rows) for modality in seen], 1)
        if len(seen) == 1 or all(bought >> modality & 1 for modality in seen):
            return joined
        known = torch.cat([torch.full((self.encoders[m].width,), bool(bought >> m & 1)) for m in seen])
        return impute(joined, known, self.factors)

    def believe(self, stage: int, inputs: Tensor) -> Belief:
        return self.estimators[stage].predict(inputs, MEASURES[self.measure])

    def screen(self, stage: int, inputs: Tensor) -> Belief:
        return self.estimators[stage]._screen(inputs, MEASURES[self.measure])

    def sample(self, evidence: Evidence) -> Sample:
        """Beliefs are remembered, since a search for a policy asks for the same ones again and again."""

        @cache
        def of_all(stage: int, bought: int) -> Belief:
            return self.believe(
                stage, self.inputs(stage, evidence.features, torch.arange(len(evidence.labels)), bought)
            )

        def believe(stage: int, rows: Tensor, bought: int) -> Belief:
            return Belief(*(part[rows] for part in of_all(stage, bought)))

        return Sample(believe, evidence.labels, evidence.groups)

    def follow(self, asked_for: "Stages") -> None:
        """On resuming, take new prices. Any other change cannot apply to what is trained already."""

        def essence(stages: Stages) -> dict[str, Any]:
            own = stages.describe()
            pairs = zip(own["modalities"], own["estimators"], strict=True)
            return {
                modality["name"]: (modality | {"cost": 0, "weights": None}, estimator) for modality, estimator in pairs
            }

        require(
            essence(self) == essence(asked_for), "The checkpoint has other modalities or estimators. Fit without it."
        )
        prices, self.measure = {each.name: each.cost for each in asked_for.modalities}, asked_for.measure
        for encoder in self.encoders:
            encoder.modality = replace(encoder.modality, cost=prices[encoder.modality.name])

    def describe(self) -> dict[str, Any]:
        """Plain data, from which `rebuild` makes the same parts ready for their weights."""
        return {
            "modalities": plain_data(list(map(asdict, self.modalities))),
            "encoders": [encoder.fitted for encoder in self.encoders],
            "estimators": [
                {"name": name_of(type(each)), "settings": plain_data(each.settings)} for each in self.estimators
            ],
            "classes": self.classes,
            "measure": self.measure,
            "factors": self.factors,
        }

    @classmethod
    def rebuild(cls, description: dict[str, Any]) -> Self:
        modalities = [Modality(**modality) for modality in description["modalities"]]
        encoders = [encoder_class(m)(m, fitted) for m, fitted in zip(modalities, description["encoders"], strict=True)]
        estimators = [find(each["name"])(**each["settings"]) for each in description["estimators"]]
        stages = cls(encoders, estimators, description["classes"], description["measure"])
        stages.factors = description["factors"]
        return stages
