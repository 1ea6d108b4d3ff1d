"""Training encoders and the estimator end to end, on random subsets of the modalities.

Only training rows teach it. The validation rows choose the epoch, so the policy can still be tuned on them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from alma_lightning import seeds, world
from alma_lightning.batches import LABEL, PRESENT, ROW, Batch, Epoch, key_of
from alma_lightning.cases import Split
from alma_lightning.learner import tempered_losses, trainable, validate
from alma_lightning.predictors.subset import SubsetPredictor
from alma_lightning.training.encoders import FeedLearner
from alma_lightning.training.feeds import Feed

_MOST_CHECKED_ROWS = 1000
_MASKS_A_CHECKED_ROW = 4
_HEAD_START_STEPS, _HEAD_START_BATCH, _MOST_HEAD_START_ROWS = 100, 64, 5000
_TEMPERATURES = (0.7, 1, 1.4, 2, 3)
_LABEL_SMOOTHING = 0.05
_ON_NAN = "The joint loss turned to NaN. Set a lower `learning_rate` under the modalities' `options`."


class JointLearner(FeedLearner):
    patience = 15

    def __init__(
        self, predictor: SubsetPredictor, feed: Feed, ordered: Tensor | None, seed: int, settle: Callable[[], None]
    ) -> None:
        self._predictor, self._estimator = predictor, predictor.estimators[0]
        self.feed, self.seed, self._ordered, self._settle = feed, seed, ordered, settle
        self._learning = [encoder for encoder in predictor.encoders if encoder.trainable]
        epochs = max(encoder.modality.epochs or 1 for encoder in self._learning)
        weights = nn.ModuleList([self._estimator.net, *self._learning])
        super().__init__(weights, epochs, self._estimator.learning_rate, _ON_NAN)
        # The loss can lie flat for long before the encoders find what they tell together.
        self.fewest_epochs, self._is_settled = epochs // 2, False

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups: list[dict[str, Any]] = [{"params": list(self._estimator.net.parameters())}]
        for encoder in self._learning:
            rates = {"lr": encoder.learning_rate, "relative_rate": encoder.learning_rate / self.learning_rate}
            groups.append({"params": trainable(encoder)} | rates)
        return torch.optim.AdamW(groups, self.learning_rate, weight_decay=self._estimator.weight_decay)

    def before_first_epoch(self) -> None:
        """The estimator first learns from the features as they are, since a random one would wreck good ones."""
        self.weights_trained.eval()
        self._settle()
        with torch.no_grad():
            sample = [self._encoded(batch) for batch in self.feed.sample(Split.TRAIN, _MOST_HEAD_START_ROWS)]
        parts = [torch.cat(part) for part in zip(*sample, strict=True)]
        optimizer = self._estimator.configure_optimizers()
        self._estimator.train()
        torch.manual_seed(seeds.derive(self.seed, "head start"))
        for rows in torch.randint(len(parts[0]), (_HEAD_START_STEPS, _HEAD_START_BATCH)):
            with torch.enable_grad():
                self._loss([part[rows] for part in parts], in_full_too=False).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)  # DDP expects the gradients that it was left
        for weight in self._estimator.net.parameters():
            weight.data = world.agreed(weight.data.cpu()).to(weight.device)  # a stream gives each rank other rows
        validate(self)
        self.progress["best_epoch"] = 0 if "best" in self.progress else 1

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        self._is_settled = False
        return self._loss(self._encoded(batch), in_full_too=True)

    def validation_batches(self) -> Epoch:
        return self.feed.sample(Split.VALIDATION, _MOST_CHECKED_ROWS)

    def validation_losses(self, batch: Batch) -> Tensor:
        if not self._is_settled:
            self._settle()
            self._is_settled = True
        features, labels, present, ordered = (torch.cat([part] * _MASKS_A_CHECKED_ROW) for part in self._encoded(batch))
        logits = self._logits(features, self._masks(present, seeds.generator("checks")), ordered)
        return tempered_losses(logits, labels.expand(len(logits), -1), _TEMPERATURES)

    def conclude(self) -> None:
        has_learnt = self.is_averaged or self.progress["best_epoch"] > 0 or self.validation_loss is None
        super().conclude()
        self._settle()
        for encoder in self._learning:
            encoder.fitted["tuned"] = encoder.fitted.get("tuned", False) or has_learnt

    def _encoded(self, batch: Batch) -> list[Tensor]:
        """The features (cases, width), the labels, and what each case has and may buy (cases, modalities)."""
        device, present = self._estimator.anchor.device, batch[PRESENT].cpu()
        features = [
            encoder.live_features(batch[key_of(encoder.modality.name)])
            if encoder.trainable
            else self.feed.frozen_features(encoder, batch)
            for encoder in self._predictor.encoders
        ]
        ordered = present if self._ordered is None else self._ordered[batch[ROW].cpu()]
        return [torch.cat([part.to(device).float() for part in features], 1), batch[LABEL].to(device), present, ordered]

    def _loss(self, encoded: Sequence[Tensor], in_full_too: bool) -> Tensor:
        """What only all modalities tell would drown in the noise of the smaller subsets, unless rows count in full."""
        features, labels, present, ordered = encoded
        bought = self._masks(present, torch.default_generator)
        if in_full_too:
            bought = torch.cat([bought, present.expand_as(bought)], 1)
            features, labels, ordered = (torch.cat([part, part]) for part in (features, labels, ordered))
        logits = self._logits(features, bought, ordered)
        settings: dict[str, Any] = {"label_smoothing": _LABEL_SMOOTHING, "reduction": "none"}
        return cross_entropy(logits, labels.expand(len(logits), -1), **settings).mean()  # deterministic on CUDA too

    def _masks(self, present: Tensor, generator: torch.Generator) -> Tensor:
        """(members, cases, modalities) Each member sees subsets of its own."""
        members = self._estimator.members
        return self._predictor.draw_masks(present.repeat(members, 1), generator).unflatten(0, (members, -1))

    def _logits(self, features: Tensor, bought: Tensor, ordered: Tensor) -> Tensor:
        """(members, classes, cases)"""
        inputs = self._predictor.smooth_inputs(features, bought, None if self._ordered is None else ordered)
        return self._estimator.net(inputs.mT).float()
