"""Fine-tuning a pretrained backbone, and keeping the result only if the validation rows find it no worse."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, layer_norm, linear

from alma_lightning import seeds, world
from alma_lightning.modalities.backbone_learner import BackboneLearner

_FIRST_EPOCH = 0.3  # of the learning rate, while AdamW's moments settle
_MOST_PROBE_ROWS = 5000
_PROBE_PENALTY = 1 / 16  # for each feature
_TEMPERATURES = (0.35, 0.5, 0.7, 1, 1.4, 2, 3)


class FineTuner(BackboneLearner):
    """The head starts as a linear probe of the backbone, since a random one would wreck good features at once."""

    usual_batch_size = 32
    usual_augmentations = ("flip", "shift")
    label_smoothing = 0.1

    def usual_learning_rate(self) -> float:
        return self._encoder.learning_rate

    def configure_optimizers(self) -> torch.optim.Optimizer:
        weights = [each for each in self._encoder.parameters() if each.requires_grad]
        return torch.optim.AdamW(weights, self._learning_rate)

    def learning_rate_now(self) -> float:
        is_warming_up = self.progress["epoch"] == 0 and self._epochs > 1
        return super().learning_rate_now() * (_FIRST_EPOCH if is_warming_up else 1)

    def batches(self) -> Iterator[tuple[Any, Tensor]]:
        if "before" not in self.progress:
            shortfall, head = self._probe()
            self._encoder.head.load_state_dict(head)
            weights = {name: each.to("cpu", copy=True) for name, each in self._encoder.state_dict().items()}
            self.progress["before"] = {"shortfall": shortfall, "weights": weights}
        yield from super().batches()

    def logits(self, outputs: Tensor) -> Tensor:
        return super().logits(layer_norm(outputs, outputs.shape[1:]))

    def conclude(self) -> None:
        before = self.progress["before"]
        super().conclude()
        is_worse = bool(len(self._validation)) and self._probe()[0] > before["shortfall"]
        if is_worse:
            self._encoder.load_state_dict(before["weights"])
        self._encoder.fitted["tuned"] = self._encoder.fitted.get("tuned", False) or not is_worse
        self._encoder.zero_grad()

    def _probe(self) -> tuple[list[float], dict[str, Tensor]]:
        """Fit a linear head to the backbone as it is. Returns its errors and loss on the validation rows, and the head.

        The errors come first, since the loss punishes a tuned backbone for having learnt its training rows by heart.
        """
        rows = self._rows[torch.randperm(len(self._rows), generator=seeds.generator("probe"))[:_MOST_PROBE_ROWS]]
        head = _logistic_regression(self._embed(rows), self._labels[rows], self._encoder.head.out_features)
        logits, truth = linear(self._embed(self._validation), **head), self._labels[self._validation]
        loss = min(cross_entropy(logits / heat, truth).item() for heat in _TEMPERATURES)
        return world.agreed(([int((logits.argmax(1) != truth).sum()), loss], head))

    def _embed(self, rows: Tensor) -> Tensor:
        """(rows, width) on every rank."""
        embeddings = torch.zeros(len(rows), self._encoder.head.in_features)
        ascending, places = rows.sort()
        for inputs, own in self._examples.in_order(ascending, self._batch_size):
            embeddings[places[torch.searchsorted(ascending, own)]] = self._encoder.embed(inputs)
        return world.summed(embeddings, self._encoder.device)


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
