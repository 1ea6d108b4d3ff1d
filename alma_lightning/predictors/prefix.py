"""One estimator for each prefix of the list of modalities. What a case has skipped is imputed."""

from collections.abc import Sequence

import torch
from torch import Tensor

from alma_lightning.errors import quote, require
from alma_lightning.estimators.plain import Belief, Rows
from alma_lightning.learner import Training
from alma_lightning.predictors.base import Predictor, TrainingData
from alma_lightning.predictors.imputer import fit_factors, impute
from alma_lightning.predictors.masks import by_subset, last_bought
from alma_lightning.uncertainty import MEASURES

LONGEST_SKIP = 3  # modalities in a row
_MOST_SKIPS_TRAINED = 6
_MOST_SKIPPING_ROWS = 20_000
_MOST_IMPUTER_ROWS = 5000


class PrefixPredictor(Predictor):
    """The listed order's own. Its stage for a subset is that of the subset's last modality in the list."""

    serves_any_subset = False

    def build(self) -> None:
        for stage, estimator in enumerate(self.estimators):
            estimator.shape(sum(self.widths[modality] for modality in self._seen_by(stage)), self.classes)

    def believe(
        self, features: Sequence[Tensor], bought: Tensor, tuning_groups: Tensor | None, ordered: Tensor | None
    ) -> Belief:
        belief = Belief.blank([len(bought)], self.classes)
        for subset, rows in by_subset(bought):
            stage = _stage_of(subset)
            inputs = self._inputs(stage, features, rows, subset)
            belief.put(rows, self.estimators[stage].predict(inputs, MEASURES[self.measure]))
        return belief

    def prepare(self, data: TrainingData) -> None:
        complete = data.training & data.present.all(1)
        rows = (complete if complete.any() else data.training).nonzero()[:, 0]
        rows = rows[:: len(rows) // _MOST_IMPUTER_ROWS + 1]
        self.fitted["factors"] = fit_factors(data.joined(rows))

    def begin(self, number: int, data: TrainingData, seed: int, warm: bool, skipping: bool) -> Training:
        stage, needed = number, self._needed_by(number)
        rows = (data.labelled & data.present[:, needed].all(1)).nonzero()[:, 0]
        name = quote(self.names[stage])
        require(len(rows), f"No labelled training row has all that stage {name} needs. Label or measure more rows.")
        parts = [(rows, needed)]
        if skipping and (skips := self._skips(stage)):
            # Imputed features look unlike measured ones, so the stage sees its rows once more, each with one skip.
            again = rows[:: len(rows) // _MOST_SKIPPING_ROWS + 1]
            parts += [(again[turn :: len(skips)], subset) for turn, subset in enumerate(skips)]
        inputs = torch.cat([self._inputs(stage, data.features, part_rows, subset) for part_rows, subset in parts])
        train = Rows(inputs, torch.cat([data.labels[part_rows] for part_rows, _ in parts]))
        validation = Rows(self._inputs(stage, data.features, data.validation, needed), data.labels[data.validation])
        self.estimators[stage].begin(train, validation, seed=seed, warm=warm)
        return self.estimators[stage]

    def needs(self, subset: Tensor) -> Tensor:
        return self._needed_by(_stage_of(subset))

    def estimators_behind(self, subset: Tensor) -> list[int]:
        return [_stage_of(subset)]

    def inputs_for(self, subset: Tensor, features: Sequence[Tensor], present: Tensor) -> Tensor:
        stage = _stage_of(subset)
        inputs = torch.empty(len(present), self.estimators[stage].width)
        for at_hand, rows in by_subset(present[:, : stage + 1]):
            inputs[rows] = self._inputs(stage, features, rows, at_hand)
        return inputs

    def believe_roughly(self, subset: Tensor, inputs: Tensor) -> Belief:
        return self.estimators[_stage_of(subset)].predict_roughly(inputs, MEASURES[self.measure]).shortlisted()

    def _needed_by(self, stage: int) -> Tensor:
        return torch.tensor([modality in self._seen_by(stage) for modality in range(len(self.widths))])

    def _seen_by(self, stage: int) -> range:
        return range(stage if self.encoders[stage].modality.alone else 0, stage + 1)

    def _inputs(self, stage: int, features: Sequence[Tensor], rows: Tensor, subset: Tensor) -> Tensor:
        """A stage's input for rows that all have this `subset` (modalities,)."""
        seen = self._seen_by(stage)
        joined = torch.cat([features[modality].index_select(0, rows) for modality in seen], 1)
        if len(seen) == 1 or subset[: stage + 1].all():
            return joined
        known = subset[: stage + 1].repeat_interleave(torch.tensor(self.widths[: stage + 1]))
        return impute(joined, known, self.fitted["factors"])

    def _skips(self, stage: int) -> list[Tensor]:
        """What a case has bought when it reaches the stage after one skip. Skips that end nearest it come first."""
        subsets = []
        for end in reversed(self._seen_by(stage)[2:]):
            for start in range(max(end - LONGEST_SKIP, 1), end):  # the first modality is never skipped
                subsets.append(self._needed_by(stage))
                subsets[-1][start:end] = False
        return subsets[:_MOST_SKIPS_TRAINED]


def _stage_of(subset: Tensor) -> int:
    return int(last_bought(subset[None]))
