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
from alma_lightning.beliefs import Belief, Believe
from alma_lightning.errors import require
from alma_lightning.estimators.plain import PlainEstimator, Rows
from alma_lightning.learner import Training
from alma_lightning.predictors.base import CompleteRows, Predictor, TrainingData, thinned
from alma_lightning.predictors.blending import blend_with_trees, choose_blend
from alma_lightning.predictors.boosting import BoostedTrees
from alma_lightning.predictors.folds import FoldLearner, MaskedRows, or_all
from alma_lightning.predictors.likely_masks import likely_masks, linear_turns
from alma_lightning.predictors.linear import Discriminant
from alma_lightning.predictors.ramps import find_cuts, ramp_count, ramps
from alma_lightning.uncertainty import MEASURES

FOLDS = 5
_MANY_MODALITIES = 16
_WIDEST_WITH_RAMPS = 32  # features of one modality
_MOST_CLASSES_WITH_LINEAR = 1000
_NOISE = 5  # its variance, as a multiple of a modality's width over the number of rows
_MOST_NOISE = 0.5
_MOST_TUNING_ROWS = 6000
_BLENDING_ROWS = 8000
_FEWEST_BOOSTED_ROWS, _BOOSTED_ROWS = 1000, 12_000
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

    @classmethod
    def holds_its_rows(cls, templates: Sequence[PlainEstimator]) -> bool:
        return not templates[0].members_as_folds

    def believe(
        self, features: Sequence[Tensor], bought: Tensor, tuning_groups: Tensor | None, ordered: Tensor | None
    ) -> Belief:
        return self._believe_joined(self._with_ramps(torch.cat(list(features), 1)), bought, tuning_groups, ordered)

    def believer(
        self, features: Sequence[Tensor], tuning_groups: Tensor | None = None, ordered: Tensor | None = None
    ) -> Believe:
        """A search asks about its rows again and again, so they are joined once."""
        if tuning_groups is None:
            return super().believer(features, None, ordered)
        joined = self._with_ramps(torch.cat(list(features), 1))

        def believe(rows: Tensor, bought: Tensor) -> Belief:
            orders = None if ordered is None else ordered[rows]
            return self._believe_joined(joined.index_select(0, rows), bought, tuning_groups[rows], orders).shortlisted()

        return self.in_chunks(believe, self._chunk_rows)

    @property
    def _chunk_rows(self) -> int:
        return max(_CHUNK_NUMBERS // (self.estimators[0].width + 10 * self.classes), 1)

    def _believe_joined(
        self, joined: Tensor, bought: Tensor, tuning_groups: Tensor | None, ordered: Tensor | None
    ) -> Belief:
        belief, blend, size = Belief.blank([len(bought)], self.classes), self.fitted["blend"], self._chunk_rows
        for rows in (slice(first, first + size) for first in range(0, len(bought), size)):
            inputs = self._masked(joined[rows], bought[rows], None if ordered is None else ordered[rows])
            if tuning_groups is None:
                belief.put(rows, self._believe(inputs.double()))
            else:  # tuning needs only the probabilities
                opinions = self._out_of_fold(inputs, tuning_groups[rows], blend)
                belief.probabilities[rows] = (opinions @ opinions.new_tensor(blend)).softmax(1)
        return belief

    def prepare(self, data: TrainingData) -> None:
        rows = thinned(_learning_rows(data))
        features, present, labels = data.joined(rows), data.present[rows], data.labels[rows]
        columns, cuts = find_cuts(features[:, self._narrow], present[:, self._owners[self._narrow]], labels)
        self.fitted = {"ramp_columns": self._narrow[columns], "cuts": cuts}
        if len(self.widths) > _MANY_MODALITIES:
            costs = torch.tensor([encoder.modality.cost for encoder in self.encoders])
            self.fitted["turns"] = linear_turns(features, self._owners, labels, costs)
        self.prepare_again(data)

    def prepare_again(self, data: TrainingData) -> None:
        learning = _learning_rows(data)
        rows = thinned(learning)
        features, present, labels = data.joined(rows), data.present[rows], data.labels[rows]
        counts = data.labels[learning].bincount(minlength=self.classes).double() + 0.5
        self.fitted |= {"log_prior": (counts / counts.sum()).log(), "linear": []}
        for fold in range(self.folds if self.classes <= _MOST_CLASSES_WITH_LINEAR else 0):
            outside = self._outside(fold, data.groups[rows])
            model = Discriminant.fit(features[outside], present[outside], self._owners, labels[outside], self.classes)
            self.fitted["linear"].append(list(model))

    def draw_masks(self, present: Tensor, generator: torch.Generator) -> Tensor:
        masks = super().draw_masks(present, generator)
        if "turns" not in self.fitted:
            return masks
        given = present & torch.tensor([encoder.modality.given for encoder in self.encoders])
        is_random = torch.rand(len(masks), 1, generator=generator) < 0.5
        return masks.where(is_random, given | likely_masks(self.fitted["turns"], present, generator))

    def begin(self, number: int, data: TrainingData, seed: int, warm: bool, skipping: bool) -> Training:
        rows, estimator = _learning_rows(data), self.estimators[number]
        present, labels = data.present[rows], data.labels[rows]

        def draw_masks(places: Tensor, generator: torch.Generator) -> Tensor:
            return self.draw_masks(present[places], generator)

        def inputs(places: Tensor, bought: Tensor) -> Tensor:
            return self._inputs(data.joined(rows[places]), bought, data.orders_of(rows[places]))

        if self._stacked:
            # Few rows for their width are learnt by heart, unless they are blurred. Ramps and masks stay sharp.
            spread = (_NOISE * torch.tensor(self.widths)[self._owners] / len(rows)).sqrt().clamp_max(_MOST_NOISE)
            noise = pad(spread, (0, estimator.width - len(self._owners)))
            ownership = one_hot(self._input_owners(), len(self.widths)).T.float()
            folds = data.groups[rows] % self.folds
            masked = MaskedRows(
                lambda places: inputs(places, present[places]), ownership, noise, labels, folds, draw_masks
            )
            return FoldLearner(estimator, masked, seed, warm)

        def masked_rows(places: Tensor, count: int) -> Rows:
            places = places.repeat(max(min(count // max(len(places), 1), 2 ** len(self.widths) - 1), 1))
            return Rows(inputs(places, draw_masks(places, seeds.generator(seed, count))), labels[places])

        held_out = (data.groups[rows] % self.folds == number).nonzero()[:, 0]
        train = masked_rows(self._outside(number, data.groups[rows]), _MASKED_ROWS)
        estimator.begin(train, masked_rows(held_out, _MASKED_ROWS // self.folds), seed=seed, warm=warm)
        return estimator

    def conclude(self, data: TrainingData) -> None:
        rows = self._honest_rows(data)
        most = min(_BLENDING_ROWS, _CHUNK_NUMBERS * 10 // self.classes)
        rows = rows[:most] if len(rows) else _at_most(most, _learning_rows(data))
        rows = rows.repeat(max(min(most // len(rows), 2 ** len(self.widths) - 1, 20), 1))
        masks = self.draw_masks(data.present[rows], seeds.generator("blend"))
        inputs = self._inputs(data.joined(rows), masks, data.orders_of(rows))
        opinions = self._out_of_fold(inputs, data.groups[rows], [1, 1, 1])
        self.fitted["chosen"], self.fitted["blend"] = choose_blend(opinions, data.labels[rows], data.groups[rows])
        self.fitted["trees"] = []
        if len(_learning_rows(data)) >= _FEWEST_BOOSTED_ROWS and BoostedTrees.can_learn(
            len(self._owners), self.classes
        ):
            self._try_trees(data, rows, inputs, opinions)

    def _try_trees(self, data: TrainingData, rows: Tensor, inputs: Tensor, opinions: Tensor) -> None:
        """One fold after another, for as long as they earn their place on those of these `rows` that they left out."""
        learning, groups, grown = _at_most(_BOOSTED_ROWS, _learning_rows(data)), data.groups[rows], []
        repeats = min(_BOOSTED_ROWS // len(learning), 2 ** len(self.widths) - 1)
        learning, opinions = learning.repeat(repeats), pad(opinions, (0, 1))
        masks = self.draw_masks(data.present[learning], seeds.generator("trees"))
        features = data.joined(learning).where(masks[:, self._owners], torch.nan)
        for fold in range(self.folds):
            outside = self._outside(fold, data.groups[learning])
            if not (
                trees := BoostedTrees.fit(features[outside], data.labels[learning[outside]], self.classes, repeats)
            ):
                return
            grown.append(list(trees))
            left_out, judged = groups % self.folds == fold, groups % self.folds <= fold
            opinions[left_out, :, 3] = trees.log_probabilities(self._for_trees(inputs[left_out]))
            if fold in (0, self.folds - 1):
                blend = blend_with_trees(
                    opinions[judged], self.fitted["blend"], data.labels[rows[judged]], groups[judged]
                )
                if not blend:
                    return
        self.fitted |= {"trees": grown, "blend": blend, "chosen": "trees"}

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
        return self._masked(self._with_ramps(features), bought, ordered)

    def _with_ramps(self, features: Tensor) -> Tensor:
        """And with the mask of a case that has bought everything."""
        sharp = ramps(features, self.fitted["ramp_columns"], self.fitted["cuts"])
        sharp = pad(sharp, (0, ramp_count(len(self._narrow)) - sharp.shape[1]))
        return pad(torch.cat([features, sharp], 1), (0, len(self.widths)), value=1)

    def _masked(self, inputs: Tensor, bought: Tensor, ordered: Tensor | None) -> Tensor:
        inputs = inputs.where(torch.from_numpy(bought.numpy()[:, self._input_owners().numpy()]), 0)
        if not self.sees_orders:
            return inputs
        return torch.cat([inputs, torch.zeros_like(bought) if ordered is None else ~ordered], 1)

    def _linear(self, fold: int, inputs: Tensor) -> Tensor:
        return Discriminant(*self.fitted["linear"][fold]).log_likelihoods(*self._features_and_mask(inputs))

    def _features_and_mask(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return inputs[:, : len(self._owners)], inputs[:, self._maskable - len(self.widths) : self._maskable].bool()

    def _for_trees(self, inputs: Tensor) -> Tensor:
        features, bought = self._features_and_mask(inputs)
        return features.where(bought[:, self._owners], torch.nan)

    def _log_probabilities(self, belief: Belief) -> Tensor:
        return (belief.probabilities + _SMOOTHING / self.classes).log()

    def _believe(self, inputs: Tensor) -> Belief:
        (of_estimator, of_linear, of_prior, *of_trees), measure = self.fitted["blend"], MEASURES[self.measure]
        logits = (of_prior * self.fitted["log_prior"]).repeat(self.folds, len(inputs), 1)
        if of_linear:
            logits += of_linear * torch.stack([self._linear(fold, inputs) for fold in range(self.folds)])
        for weight in of_trees:
            known = self._for_trees(inputs)
            logits += weight * torch.stack(
                [BoostedTrees(*trees).log_probabilities(known) for trees in self.fitted["trees"]]
            )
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
        """(rows, classes, wanted) What the estimator, the linear model, the prior and any trees say, out of fold."""
        opinions = torch.zeros(len(inputs), self.classes, len(wanted), dtype=torch.float64)
        opinions[..., 2], folds = self.fitted["log_prior"], groups % self.folds
        order, sizes = folds.argsort(stable=True), folds.bincount().tolist()
        for fold, (rows, said) in enumerate(
            zip(inputs.index_select(0, order).split(sizes), opinions.split(sizes), strict=True)
        ):
            if not len(rows):
                continue
            if wanted[0] and self._stacked:
                said[..., 0] = self.estimators[0].logits(rows, fold)[0]
            elif wanted[0]:
                said[..., 0] = self._log_probabilities(self.estimators[fold].predict_roughly(rows))
            if wanted[1] and self.fitted["linear"]:
                said[..., 1] = self._linear(fold, rows)
            if wanted[3:]:
                said[..., 3] = BoostedTrees(*self.fitted["trees"][fold]).log_probabilities(self._for_trees(rows))
        return torch.empty_like(opinions).index_copy_(0, order, opinions)


def _at_most(count: int, rows: Tensor) -> Tensor:
    """At random, since the table may be sorted by class or by date."""
    return rows if len(rows) <= count else rows[torch.randperm(len(rows), generator=seeds.generator("sample"))[:count]]


def _learning_rows(data: TrainingData) -> Tensor:
    """The folds do the work of validation rows, so those are learnt from too."""
    rows = torch.cat([(data.labelled & data.present.any(1)).nonzero()[:, 0], data.validation])
    require(len(rows), "No training row has both a label and a modality. Label or measure more rows.")
    return rows
