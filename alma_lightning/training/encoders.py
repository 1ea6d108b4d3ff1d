"""Training one encoder under a linear head of its own. Each round goes on from the last."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, layer_norm, linear

from alma_lightning import seeds, world
from alma_lightning.batches import LABEL, Batch, Epoch, epoch_of, key_of, length_of
from alma_lightning.cases import Split
from alma_lightning.errors import quote
from alma_lightning.learner import Learner, copy_of, tempered_losses
from alma_lightning.modalities.augmentation import GENTLE
from alma_lightning.modalities.precision import plain_float32
from alma_lightning.training.feeds import Feed

_FIRST_EPOCH = 0.3  # of the learning rate, while AdamW's moments settle
_MOST_PROBE_ROWS = 5000
_PROBE_PENALTY = 1 / 16  # for each feature
_TEMPERATURES = (0.35, 0.5, 0.7, 1, 1.4, 2, 3)


class Recipe(NamedTuple):
    batch_size: int
    augmentations: tuple[str, ...]
    checked_rows: int
    patience: int | None = None
    label_smoothing: float = 0


RECIPES = {
    "own": Recipe(32, (), 2000, patience=15),
    "scratch": Recipe(100, ("flip",), 500),  # as in the paper
    "finetune": Recipe(32, GENTLE, 500, label_smoothing=0.1),
}


class FeedLearner(Learner):
    """Of encoders. Augmentation and dropout are seeded by the epoch and the rank, so it resumes exactly."""

    deals_rows_to_ranks = True
    feed: Feed
    seed: int

    def before_first_epoch(self) -> None:
        """It may change the weights."""

    def batches(self) -> Epoch:
        seed = seeds.derive(self.seed, self.progress["epoch"])
        epoch = self.feed.shuffled(seed)

        def seeded() -> Iterator[Batch]:
            if not self.progress.setdefault("begun", False):
                self.before_first_epoch()
                self.progress["begun"] = True
            self.weights_trained.train()
            seeds.seed_all(seeds.derive(seed, world.rank()))
            yield from epoch

        return epoch_of(seeded, length_of(epoch))


class HeadLearner(FeedLearner):
    def __init__(self, encoder: Any, feed: Feed, seed: int, settle: Callable[[], None]) -> None:
        self._encoder, self.feed, self.seed, self._settle = encoder, feed, seed, settle
        self._recipe, modality = RECIPES[encoder.recipe], encoder.modality
        options, self.patience = modality.training_options(), self._recipe.patience
        self._augmentations = options.augmentations(self._recipe.augmentations, encoder.augmentations)
        rate = options.learning_rate or (0.1 if encoder.recipe == "scratch" else encoder.learning_rate)
        remedy = "Scale its inputs, or set a lower `learning_rate` under its `options`."
        super().__init__(encoder, modality.epochs, rate, f"The loss of {quote(modality.name)} turned to NaN. {remedy}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self._encoder.recipe != "scratch":
            return super().configure_optimizers()
        return torch.optim.SGD(self._encoder.parameters(), self.learning_rate, momentum=0.9, weight_decay=5e-4)

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        outputs, labels = self._outputs(batch, self._augmentations)
        return cross_entropy(self._encoder.head(outputs), labels, label_smoothing=self._recipe.label_smoothing)

    def validation_batches(self) -> Epoch:
        return self.feed.sample(Split.VALIDATION, self._recipe.checked_rows)

    def validation_losses(self, batch: Batch) -> Tensor:
        outputs, labels = self._outputs(batch)
        return tempered_losses(self._encoder.head(outputs), labels, [1])

    def conclude(self) -> None:
        super().conclude()
        self._settle()

    def _outputs(self, batch: Batch, augmentations: Any = ()) -> tuple[Tensor, Tensor]:
        """What the head gets, and the labels."""
        outputs, cases = self._encoder.for_head(batch[key_of(self._encoder.modality.name)], augmentations)
        return outputs, batch[LABEL].to(outputs.device)[cases]


class FineTuner(HeadLearner):
    """The head starts as a linear probe of the backbone, since a random one would wreck good features at once. The
    result is kept only if the validation rows find it no worse.
    """

    def learning_rate_now(self) -> float:
        is_warming_up = self.progress["epoch"] == 0 and self.epochs > 1
        return super().learning_rate_now() * (_FIRST_EPOCH if is_warming_up else 1)

    def before_first_epoch(self) -> None:
        shortfall, head = self._probe()
        self._encoder.head.load_state_dict(head)
        self.progress["before"] = {"shortfall": shortfall, "weights": copy_of(self._encoder.state_dict())}

    def conclude(self) -> None:
        before = self.progress["before"]
        super().conclude()
        if is_worse := bool(before["shortfall"]) and self._probe()[0] > before["shortfall"]:
            self._encoder.load_state_dict(before["weights"])
        self._encoder.fitted["tuned"] = self._encoder.fitted.get("tuned", False) or not is_worse

    def _outputs(self, batch: Batch, augmentations: Any = ()) -> tuple[Tensor, Tensor]:
        outputs, labels = super()._outputs(batch, augmentations)
        return layer_norm(outputs, outputs.shape[1:]), labels

    def _probe(self) -> tuple[list[float], dict[str, Tensor]]:
        """Fit a linear head to the backbone as it is. Returns its errors and loss on the validation rows, and the head.

        The errors come first, since the loss punishes a tuned backbone for having learnt its training rows by heart.
        """
        features, labels = self._embedded(self.feed.sample(Split.TRAIN, _MOST_PROBE_ROWS))
        head, shortfall = _logistic_regression(features, labels, self._encoder.head.out_features), []
        if checks := self._embedded(self.validation_batches()):
            logits, truth = linear(checks[0], **head), checks[1]
            loss = tempered_losses(logits, truth, _TEMPERATURES).mean(0).min().item()
            shortfall = [int((logits.argmax(1) != truth).sum()), loss]
        return world.agreed((shortfall, head))

    @torch.no_grad()
    def _embedded(self, batches: Epoch) -> list[Tensor]:
        """The features and the labels, if there are any."""
        with plain_float32(self._encoder.eval().device):
            return [torch.cat(parts).cpu() for parts in zip(*map(self._outputs, batches), strict=True)]


@torch.enable_grad()
def _logistic_regression(features: Tensor, labels: Tensor, classes: int) -> dict[str, Tensor]:
    """Unlike scikit-learn's, it has a row for every class, whether or not a label names it."""
    weight = torch.zeros(classes, features.shape[1], requires_grad=True)
    bias = torch.zeros(classes, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=100, history_size=10, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        penalty = _PROBE_PENALTY * features.shape[1] * weight.square().sum() + bias.square().sum()
        total = cross_entropy(linear(features, weight, bias), labels) + penalty / (2 * len(labels))
        total.backward()
        return total

    optimizer.step(loss)
    return {"weight": weight.detach(), "bias": bias.detach()}
