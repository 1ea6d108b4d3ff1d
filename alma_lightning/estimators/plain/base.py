"""What every estimator shares once it is trained."""

import math
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn

from alma_lightning.beliefs import Belief
from alma_lightning.errors import InputError, require
from alma_lightning.uncertainty import Measure, entropy


class Rows(NamedTuple):
    """Labelled features."""

    features: Tensor  # (cases, width)
    labels: Tensor  # (cases,)


class PlainEstimator(nn.Module):
    own_measure: ClassVar[bool] = False
    keeps_training_rows: ClassVar[bool | None] = None  # in its checkpoint; None where that is not known
    most_classes: ClassVar[float] = math.inf  # that it can serve in a usual amount of memory
    settings: dict[str, Any]  # the public class's arguments

    def __init__(self) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.zeros(()))  # DDP and optimisers want a parameter, even where none is trained
        self.width = self.classes = 0
        self.register_load_state_dict_pre_hook(_resize_buffers)

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> Self:
        """A plain estimator has no arguments of its own. Each setting becomes the attribute of that name."""
        estimator = cls()
        if any(name in vars(estimator) or callable(getattr(cls, name, None)) for name in settings):
            raise LookupError("A setting would hide a part of the estimator.")
        vars(estimator).update(settings, settings=settings)
        return estimator

    def build(self, width: int, classes: int) -> None:
        """Register parameters and buffers. A buffer may change its shape later."""

    def forward(self, features: Tensor) -> Tensor:
        """Members' probabilities (members, cases, classes) for float64 features (cases, width)."""
        raise NotImplementedError

    def believe(self, features: Tensor, measure: Measure) -> Belief:
        """An estimator that has its own measure overrides this."""
        members = self(features)
        if members.shape[1:] != (len(features), self.classes):
            wanted = f"{type(self).__name__}.forward must give (members, cases, classes), not {tuple(members.shape)}."
            raise InputError(f"{wanted} One member is probabilities[None].")
        return Belief(members.mean(0), *measure(members))

    @property
    def members_as_folds(self) -> int:
        """How many of its members can each be trained on rows of their own. Such an estimator has `logits`."""
        return 0

    @property
    def weights_a_feature(self) -> int:
        """How many trained weights each input brings, where that is known before it is built."""
        return 0

    @property
    def chunk_rows(self) -> int:
        return min(max(1_000_000 // self.classes, 16), 1024)

    def shape(self, width: int, classes: int) -> Self:
        limit = f"{type(self).__name__} serves up to {self.most_classes:,} classes, and there are {classes:,}."
        require(classes <= self.most_classes, f"{limit} Use NearestReference or DeepEnsemble.")
        self.width, self.classes = width, classes
        self.build(width, classes)
        return self

    def predict(self, features: Tensor, measure: Measure = entropy) -> Belief:
        """Beliefs on the CPU, in bounded memory. Float64 keeps rounding from tying a case to its batch."""
        return self._predict(features, measure, torch.float64)

    def predict_roughly(self, features: Tensor, measure: Measure = entropy) -> Belief:
        """For ranking a pool, where the last digits do not matter."""
        return self.predict(features, measure)

    @torch.no_grad()
    def _predict(self, features: Tensor, measure: Measure, precision: torch.dtype) -> Belief:
        belief, device, was_training = Belief.blank([len(features)], self.classes), self.anchor.device, self.training
        lacks_float64 = device.type == "mps"
        if lacks_float64:
            self.cpu()
        if was_training:
            self.eval()
        for first in range(0, len(features), self.chunk_rows):
            chunk = slice(first, first + self.chunk_rows)
            belief.put(chunk, self.believe(features[chunk].to(self.anchor.device, precision), measure))
        if was_training:
            self.train()
        if lacks_float64:
            self.to(device)
        require(belief.probabilities.sum().isfinite(), f"{type(self).__name__} gave probabilities that are not finite.")
        return belief


def _resize_buffers(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, buffer in module.named_buffers():
        saved = state.get(prefix + name, buffer)
        if (saved.shape, saved.dtype) != (buffer.shape, buffer.dtype):
            buffer.data = torch.empty_like(saved, device=buffer.device)
