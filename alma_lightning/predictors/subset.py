"""One predictor for any subset of modalities. Its input is the features, zero where not bought, and the mask.
Under `within_orders` it also gets what was ordered.

It is trained in folds, each of which leaves out some groups, so every labelled row has an out-of-fold belief. Those
beliefs choose between the estimator and a linear model, fit their temperatures, and teach the policy.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from alma_lightning import seeds
from alma_lightning.beliefs import Belief
from alma_lightning.errors import require
from alma_lightning.estimators.plain import PlainEstimator, Rows
from alma_lightning.learner import Training
from alma_lightning.predictors.base import CompleteRows, Predictor, TrainingData
from alma_lightning.predictors.blending import choose_blend
from alma_lightning.predictors.folds import FoldLearner, MaskedRows, or_all
from alma_lightning.predictors.linear import Discriminant
from alma_lightning.predictors.ramps import find_cuts, ramp_count, ramps
from alma_lightning.uncertainty import MEASURES

FOLDS = 5
_WIDEST_WITH_RAMPS = 32  # features of one modality
_MOST_CLASSES_WITH_LINEAR = 1000
_NOISE = 5  # its variance, as a multiple of a modality's width over the number of rows
_MOST_NOISE = 0.5
_MOST_TUNING_ROWS = 6000
_BLENDING_ROWS = 8000
_MASKED_ROWS = 6000  # for an estimator that sees its rows once; a larger table is not repeated
_SMOOTHING = 1e-3  # trees and neighbours give probabilities of exactly 0
_CHUNK_NUMBERS = 1_000_000


class SubsetPredictor(Predictor):
    """It has one estimator whose members are the folds, or else a whole estimator for each fold."""

    learns_from_validation = True

    def build(self) -> None:
        widths = torch.tensor(self.widths)
        self._owners = torch.arange(len(widths)).repeat_interleave(widths)  # (width,)
        self._narrow = (widths[self._owners] <= _WIDEST_WITH_RAMPS).nonzero()[:, 0]
        self._stacked = len(self.estimators) == 1
        self.folds = self.estimators[0].members_as_folds if self._stacked else len(self.estimators)
        self._maskable = len(self._owners) + ramp_count(len(self._narrow)) + len(widths)  # inputs
        for estimator in self.estimators:
            estimator.shape(self._maskable + self.sees_orders * len(widths), self.classes)

    @classmethod
    def estimators_for(cls, templates: Sequence[PlainEstimator]) -> list[PlainEstimator]:
        return [templates[0]] * (1 if templates[0].members_as_folds else FOLDS)

    def believe(
        self, features: Sequence[Tensor], bought: Tensor, tuning_groups: Tensor | None, ordered: Tensor | None
    ) -> Belief:
        belief, joined = Belief.blank([len(bought)], self.classes), torch.cat(list(features), 1)
        blend = self.fitted["blend"]
        size = max(_CHUNK_NUMBERS // (self.estimators[0].width + 10 * self.classes), 1)
        for rows in (slice(first, first + size) for first in range(0, len(bought), size)):
            inputs = self._inputs(joined[rows], bought[rows], None if ordered is None else ordered[rows])
            if tuning_groups is None:
                belief.put(rows, self._believe(inputs.double()))
            else:  # tuning needs only the probabilities
                opinions = self._out_of_fold(inputs, tuning_groups[rows], blend)
                belief.probabilities[rows] = (opinions @ opinions.new_tensor(blend)).softmax(1)
        return belief

    def prepare(self, data: TrainingData) -> None:
        rows = _learning_rows(data)
        features, present, labels = data.joined(rows), data.present[rows], data.labels[rows]
        columns, cuts = find_cuts(features[:, self._narrow], present[:, self._owners[self._narrow]], labels)
        counts = labels.bincount(minlength=self.classes).double() + 0.5
        self.fitted = {"ramp_columns": self._narrow[columns], "cuts": cuts, "log_prior": (counts / counts.sum()).log()}
        self.fitted["linear"] = []
        for fold in range(self.folds if self.classes <= _MOST_CLASSES_WITH_LINEAR else 0):
            own = self._outside(fold, data.groups[rows])
            model = Discriminant.fit(features[own], present[own], self._owners, labels[own], self.classes)
            self.fitted["linear"].append(list(model))

    def begin(self, number: int, data: TrainingData, seed: int, warm: bool, skipping: bool) -> Training:
        rows, estimator = _learning_rows(data), self.estimators[number]
        features, present, labels = data.joined(rows), data.present[rows], data.labels[rows]

        def draw_masks(own: Tensor, generator: torch.Generator) -> Tensor:
            return self.draw_masks(present[own], generator)

        def inputs(own: Tensor, bought: Tensor) -> Tensor:
            return self._inputs(features[own], bought, data.orders_of(rows[own]))

        if self._stacked:
            # Few rows for their width are learnt by heart, unless they are blurred. Ramps and masks stay sharp.
            spread = (_NOISE * torch.tensor(self.widths)[self._owners] / len(rows)).sqrt().clamp_max(_MOST_NOISE)
            noise = pad(spread, (0, estimator.width - features.shape[1]))
            ownership = one_hot(self._input_owners(), len(self.widths)).T.float()
            folds = data.groups[rows] % self.folds
            masked = MaskedRows(inputs(torch.arange(len(rows)), present), ownership, noise, labels, folds, draw_masks)
            return FoldLearner(estimator, masked, seed, warm)

        def masked_rows(own: Tensor, count: int) -> Rows:
            own = own.repeat(max(min(count // max(len(own), 1), 2 ** len(self.widths) - 1), 1))
            return Rows(inputs(own, draw_masks(own, seeds.generator(seed, count))), labels[own])

        held_out = (data.groups[rows] % self.folds == number).nonzero()[:, 0]
        train = masked_rows(self._outside(number, data.groups[rows]), _MASKED_ROWS)
        estimator.begin(train, masked_rows(held_out, _MASKED_ROWS // self.folds), seed=seed, warm=warm)
        return estimator

    def conclude(self, data: TrainingData) -> None:
        rows = self._honest_rows(data)
        most = min(_BLENDING_ROWS, _CHUNK_NUMBERS * 10 // self.classes)
        rows = (rows if len(rows) else _learning_rows(data))[:most]
        rows = rows.repeat(max(min(most // len(rows), 2 ** len(self.widths) - 1, 20), 1))
        masks = self.draw_masks(data.present[rows], seeds.generator("blend"))
        inputs = self._inputs(data.joined(rows), masks, data.orders_of(rows))
        opinions = self._out_of_fold(inputs, data.groups[rows], [1, 1, 1])
        self.fitted["chosen"], self.fitted["blend"] = choose_blend(opinions, data.labels[rows], data.groups[rows])

    def tuning_rows(self, data: TrainingData) -> CompleteRows:
        rows = self._honest_rows(data)
        return data.complete_rows(rows[data.walkable[rows]][:_MOST_TUNING_ROWS])

    def folds_of(self, groups: Tensor) -> Tensor:
        return groups % self.folds

    def inputs_for(self, subset: Tensor, features: Sequence[Tensor], present: Tensor) -> Tensor:
        return self._inputs(torch.cat(list(features), 1), present & subset, present)

    def believe_roughly(self, subset: Tensor, inputs: Tensor) -> Belief:
        return self._believe(inputs).shortlisted()

    def smooth_inputs(self, features: Tensor, bought: Tensor, ordered: Tensor | None) -> Tensor:
        """(members, rows, width) on the device of `features` (rows, width), while encoders learn. No ramp is cut yet.

        `bought` is (members, rows, modalities).
        """
        flags = [bought] if ordered is None else [bought, ~ordered.expand_as(bought)]
        kept = pad(features * bought[..., self._owners].to(features.device), (0, ramp_count(len(self._narrow))))
        return torch.cat([kept, torch.cat(flags, 2).to(kept)], 2)

    def _honest_rows(self, data: TrainingData) -> Tensor:
        """In random order. An encoder that learns has seen every training label, and queried rows are the hard ones."""
        rows = data.validation
        if not (len(rows) and any(encoder.trainable for encoder in self.encoders)):
            rows = torch.cat([rows, (data.labelled & ~data.queried & data.present.any(1)).nonzero()[:, 0]])
        return rows[torch.randperm(len(rows), generator=seeds.generator("tuning"))]

    def _outside(self, fold: int, groups: Tensor) -> Tensor:
        return or_all((groups % self.folds != fold).nonzero()[:, 0], groups)

    def _input_owners(self) -> Tensor:
        """The modality that each input belongs to. The ramps that found no cut stay zero."""
        of_ramps = self._owners[self.fitted["ramp_columns"]]
        of_ramps = pad(of_ramps, (0, ramp_count(len(self._narrow)) - len(of_ramps)))
        return torch.cat([self._owners, of_ramps, torch.arange(len(self.widths))])

    def _inputs(self, features: Tensor, bought: Tensor, ordered: Tensor | None) -> Tensor:
        """(rows, width) Features, ramps, the mask and any orders. Where those are not known, all counts as ordered."""
        sharp = ramps(features, self.fitted["ramp_columns"], self.fitted["cuts"])
        sharp = pad(sharp, (0, ramp_count(len(self._narrow)) - sharp.shape[1]))
        inputs = torch.cat([features, sharp, bought], 1).where(bought[:, self._input_owners()], 0)
        if not self.sees_orders:
            return inputs
        return torch.cat([inputs, torch.zeros_like(bought) if ordered is None else ~ordered], 1)

    def _linear(self, fold: int, inputs: Tensor) -> Tensor:
        features = inputs[:, : len(self._owners)]
        bought = inputs[:, self._maskable - len(self.widths) : self._maskable].bool()
        return Discriminant(*self.fitted["linear"][fold]).log_likelihoods(features, bought)

    def _log_probabilities(self, belief: Belief) -> Tensor:
        return (belief.probabilities + _SMOOTHING / self.classes).log()

    def _believe(self, inputs: Tensor) -> Belief:
        (of_estimator, of_linear, of_prior), measure = self.fitted["blend"], MEASURES[self.measure]
        logits = (of_prior * self.fitted["log_prior"]).repeat(self.folds, len(inputs), 1)
        if of_linear:
            logits += of_linear * torch.stack([self._linear(fold, inputs) for fold in range(self.folds)])
        beliefs = []
        if of_estimator and self._stacked:
            logits += of_estimator * self.estimators[0].logits(inputs)
        elif of_estimator:
            beliefs = [estimator.predict(inputs, measure) for estimator in self.estimators]
            logits += of_estimator * torch.stack(list(map(self._log_probabilities, beliefs)))
        folds = logits.softmax(2)
        aleatoric, epistemic = measure(folds)
        if beliefs:  # the disagreement within each fold's estimator adds to that between the folds
            _, aleatoric, within = (torch.stack(parts).mean(0) for parts in zip(*beliefs, strict=True))
            epistemic = within if self.estimators[0].own_measure else within + epistemic
        return Belief(folds.mean(0), aleatoric, epistemic)

    def _out_of_fold(self, inputs: Tensor, groups: Tensor, wanted: list[float]) -> Tensor:
        """(rows, classes, 3) What the estimator, the linear model and the prior say, in the fold without the row."""
        opinions = torch.zeros(len(inputs), self.classes, 3, dtype=torch.float64)
        opinions[..., 2] = self.fitted["log_prior"]
        for fold in range(self.folds):
            if not len(rows := (groups % self.folds == fold).nonzero()[:, 0]):
                continue
            if wanted[0] and self._stacked:
                opinions[rows, :, 0] = self.estimators[0].logits(inputs[rows], fold)[0]
            elif wanted[0]:
                opinions[rows, :, 0] = self._log_probabilities(self.estimators[fold].predict_roughly(inputs[rows]))
            if wanted[1] and self.fitted["linear"]:
                opinions[rows, :, 1] = self._linear(fold, inputs[rows])
        return opinions


def _learning_rows(data: TrainingData) -> Tensor:
    """The folds do the work of validation rows, so those are learnt from too."""
    rows = torch.cat([(data.labelled & data.present.any(1)).nonzero()[:, 0], data.validation])
    require(len(rows), "No training row has both a label and a modality. Label or measure more rows.")
    return rows
