"""Training encoders and the estimator end to end, on random subsets of the modalities.

Only training rows teach it. The validation rows choose the epoch, so the policy can still be tuned on them.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from alma_lightning import seeds, world
from alma_lightning.cases import Split
from alma_lightning.errors import require
from alma_lightning.inference.model import FittedModel
from alma_lightning.predictors.subset import SubsetPredictor
from alma_lightning.schedule import cosine_decay
from alma_lightning.training.features import FeatureStore

_USUAL_BATCH = 32
_PATIENCE = 15  # epochs
_WINDOW, _BLOCK = 32, 1000  # rows are mixed among so many blocks of neighbours, so that few shards are open at a time
_MOST_CHECKED_ROWS = 1000
_MASKS_A_CHECKED_ROW = 4
_HEAD_START_STEPS, _HEAD_START_BATCH, _MOST_HEAD_START_ROWS = 100, 64, 5000
_TEMPERATURES = (0.7, 1, 1.4, 2, 3)
_LABEL_SMOOTHING = 0.05


class _Batch(NamedTuple):
    rows: Tensor  # (rows,)
    examples: dict[int, Any]  # for each encoder that learns
    bought: Tensor  # (members, rows, modalities) each member sees subsets of its own


class JointLearner:
    deals_rows_to_ranks = True

    def __init__(self, model: FittedModel, store: FeatureStore, seed: int, warm: bool) -> None:
        assert isinstance(model.predictor, SubsetPredictor)
        self._predictor, self._estimator = model.predictor, model.predictor.estimators[0]
        self._store, self._seed, self._device = store, seed, self._estimator.anchor.device
        self._learning = {place: encoder for place, encoder in enumerate(store.encoders) if encoder.trainable}
        self._weights = nn.ModuleList([self._estimator.net, *self._learning.values()])
        self._present, self._ordered = store.present, store.ordered
        self._rows = (store.labelled & self._present.any(1)).nonzero()[:, 0]
        self._validation = store.held_out(Split.VALIDATION)[:_MOST_CHECKED_ROWS].sort().values
        require(len(self._rows) > 1, "`joint` needs training rows that have a label. Label more rows.")
        modalities = [encoder.modality for encoder in self._learning.values()]
        sizes = [size for each in modalities if (size := each.training_options().batch_size)]
        self._batch_size, self._epochs = min(sizes, default=_USUAL_BATCH), max(each.epochs or 1 for each in modalities)
        self._having = {place: self._present[:, place].nonzero()[:, 0] for place in self._learning}
        self.progress: dict[str, Any] = {"epoch": 0, "stale": 0}
        self.validation_loss: float | None = None
        for modality in modalities:
            store.forget(modality.name)
        if not warm:
            self._estimator.reset(seed)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        rate = self._estimator.learning_rate
        groups: list[dict[str, Any]] = [{"params": list(self._estimator.net.parameters())}]
        for encoder in self._learning.values():
            weights = [each for each in encoder.parameters() if each.requires_grad]
            groups.append(
                {"params": weights, "lr": encoder.learning_rate, "relative_rate": encoder.learning_rate / rate}
            )
        return torch.optim.AdamW(groups, rate, weight_decay=self._estimator.weight_decay)

    def learning_rate_now(self) -> float:
        return self._estimator.learning_rate * cosine_decay(self.progress["epoch"], self._epochs)

    def batches(self) -> Iterator[_Batch]:
        if "best" not in self.progress:
            self._give_a_head_start()
        rank, ranks = world.rank(), world.size()
        order = _mixed(self._rows, seeds.generator(self._seed, self.progress["epoch"]))
        count = max(math.ceil(len(order) / ranks), 2)  # as many on every rank, and two for batch normalisation
        own = order[(rank * count + torch.arange(count)) % len(order)]
        batches = own.tensor_split(math.ceil(count / self._batch_size))
        streams = {place: self._examples(place, batches) for place in self._learning}
        generator = seeds.generator(self._seed, self.progress["epoch"], rank)
        self._weights.train()
        torch.manual_seed(generator.initial_seed())  # for augmentation and dropout
        for rows in batches:
            examples = {place: next(stream) for place, stream in streams.items()}
            yield _Batch(rows, examples, self._masks(rows, generator))

    def training_step(self, batch: _Batch, batch_index: int) -> Tensor:
        learnt = {place: self._learning[place].live_features(own) for place, own in batch.examples.items()}
        # Each row counts in full too: what only all modalities tell would drown in the noise of the smaller subsets.
        bought = torch.cat([batch.bought, self._present[batch.rows].expand_as(batch.bought)], 1)
        rows, features = batch.rows.repeat(2), self._joined(batch.rows, learnt).repeat(2, 1)
        return cross_entropy(self._logits(features, rows, bought), self._labels(rows), label_smoothing=_LABEL_SMOOTHING)

    @torch.no_grad()
    def end_epoch(self) -> bool:
        finite = all(each.isfinite().all() for each in self._estimator.net.parameters())
        require(finite, "The joint loss turned to NaN. Set a lower `learning_rate` under the modalities' `options`.")
        self.progress["epoch"] += 1
        self._keep_if_best()
        # The loss can lie flat for long before the encoders find what they tell together.
        is_stale = self.progress["stale"] >= _PATIENCE and self.progress["epoch"] >= self._epochs / 2
        return self.progress["epoch"] >= self._epochs or is_stale

    def conclude(self) -> None:
        self._weights.load_state_dict(self.progress["best"])
        self._weights.zero_grad()
        self._measure()
        for encoder in self._learning.values():
            encoder.fitted["tuned"] = encoder.fitted.get("tuned", False) or self.progress["best_epoch"] > 0
        self.progress = {}

    def _give_a_head_start(self) -> None:
        """The estimator first learns from the features as they are, since a random one would wreck good ones."""
        generator = seeds.generator(self._seed, "head start")
        rows = self._rows[torch.randperm(len(self._rows), generator=generator)[:_MOST_HEAD_START_ROWS]].sort().values
        features, optimizer = self._settled_features(rows), self._estimator.configure_optimizers()
        self._estimator.train()
        torch.manual_seed(generator.initial_seed())
        for places in torch.randint(len(rows), (_HEAD_START_STEPS, _HEAD_START_BATCH), generator=generator):
            with torch.enable_grad():
                logits = self._logits(features[places], rows[places], self._masks(rows[places], generator))
                cross_entropy(logits, self._labels(rows[places]), label_smoothing=_LABEL_SMOOTHING).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)  # DDP expects the gradients that it was left
        self._keep_if_best()

    @torch.no_grad()
    def _keep_if_best(self) -> None:
        """Without validation rows, the last epoch counts as the best."""
        progress = self.progress
        world.copy_from_first_rank(self._weights.state_dict().values())  # each has batch statistics of its own
        self.validation_loss = loss = self._check() if len(self._validation) else None
        progress["stale"] += 1
        if loss is None or "best" not in progress or loss < progress["lowest"]:
            best = {name: each.to("cpu", copy=True) for name, each in self._weights.state_dict().items()}
            progress |= {"lowest": loss, "best": best, "best_epoch": progress["epoch"], "stale": 0}

    def _check(self) -> float:
        """The loss on the validation rows, at the best temperature, since one is fitted afterwards."""
        self._measure()
        features = self._settled_features(self._validation).repeat(_MASKS_A_CHECKED_ROW, 1)
        rows = self._validation.repeat(_MASKS_A_CHECKED_ROW)
        logits = self._logits(features, rows, self._masks(rows, seeds.generator("checks")))
        loss = torch.stack([cross_entropy(logits / heat, self._labels(rows)) for heat in _TEMPERATURES]).min()
        return world.agreed(loss.item())

    def _measure(self) -> None:
        for place, encoder in self._learning.items():
            rows = self._having[place][self._store.cases.split[self._having[place]] == Split.TRAIN]
            encoder.settle(self._store.cases, rows)

    @torch.no_grad()
    def _settled_features(self, rows: Tensor) -> Tensor:
        """(rows, width) as they would be in use."""
        self._weights.eval()
        batches, learnt = rows.split(self._batch_size), {}
        for place, encoder in self._learning.items():
            learnt[place] = torch.cat(list(map(encoder.live_features, self._examples(place, batches))))
        return self._joined(rows, learnt)

    def _examples(self, place: int, batches: tuple[Tensor, ...]) -> Iterator[Any]:
        """A row that lacks the modality gets a neighbour's, which its mask hides. So no rank ever skips an encoder."""
        having = self._having[place]
        stand_ins = [having[torch.searchsorted(having, rows).clamp_max(len(having) - 1)] for rows in batches]
        return self._learning[place].examples(self._store.cases, stand_ins)

    def _joined(self, rows: Tensor, learnt: dict[int, Tensor]) -> Tensor:
        encoders = enumerate(self._store.encoders)
        parts = [learnt[place] if place in learnt else self._store.features_of(own)[rows] for place, own in encoders]
        return torch.cat([part.to(self._device).float() for part in parts], 1)

    def _masks(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        members = self._estimator.members
        return self._predictor.draw_masks(self._present[rows].repeat(members, 1), generator).unflatten(0, (members, -1))

    def _logits(self, features: Tensor, rows: Tensor, bought: Tensor) -> Tensor:
        """(members, classes, rows)"""
        ordered = None if self._ordered is None else self._ordered[rows]
        return self._estimator.net(self._predictor.smooth_inputs(features, bought, ordered).mT).float()

    def _labels(self, rows: Tensor) -> Tensor:
        return self._store.labels[rows].to(self._device).expand(self._estimator.members, -1)


def _mixed(rows: Tensor, generator: torch.Generator) -> Tensor:
    """In random order, a window of blocks at a time."""
    blocks = torch.randperm(int(rows.max()) // _BLOCK + 1, generator=generator)[rows // _BLOCK]
    shuffle = torch.randperm(len(rows), generator=generator)
    return rows[shuffle[(blocks[shuffle] // _WINDOW).argsort(stable=True)]]
