"""What every estimator shares."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from alma_lightning import seeds
from alma_lightning.errors import require
from alma_lightning.uncertainty import Measure, entropy


class Rows(NamedTuple):
    """Labelled features."""

    features: Tensor  # (cases, width)
    labels: Tensor  # (cases,)


class Belief(NamedTuple):
    """What an estimator makes of some cases, in float64."""

    probabilities: Tensor  # (cases, classes)
    aleatoric: Tensor  # (cases,)
    epistemic: Tensor  # (cases,)


class Epochs:
    """A loader with no fixed length or content: each epoch asks anew, so one `fit` can serve many trainings."""

    def __init__(self, batches: Callable[[], Iterable[Any]]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches())


class LeanModule(LightningModule):
    """Lightning notes the running hook on the module some forty times a step, which tells when steps are small."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_current_fx_name":
            self.__dict__[name] = value
        else:
            super().__setattr__(name, value)


class Estimator(LeanModule):
    """Subclass this and write `build`, `finish` and `forward`. Keep what is learnt in buffers or parameters.

    The constructor's arguments are saved in checkpoints, so they must be numbers, text or lists of them.
    """

    own_measure: ClassVar[bool] = False
    settings: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        given = inspect.signature(cls.__init__).bind_partial(self, *args, **kwargs)
        given.apply_defaults()
        parameters = list(given.signature.parameters.values())[1:]
        named = {
            p.name: given.arguments[p.name]
            for p in parameters
            if p.name in given.arguments and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        self.__dict__["settings"] = named | kwargs
        return self

    def __init__(self) -> None:
        super().__init__()
        self.anchor = nn.Parameter(torch.zeros(()))  # DDP and optimisers want a parameter, even where none is trained
        self.width = self.classes = self.seed = 0
        self.rows: Rows | None = None
        self.progress: dict[str, Any] = {}
        self.register_load_state_dict_pre_hook(_resize_buffers)

    def build(self, width: int, classes: int) -> None:
        """Register parameters and buffers. A buffer may change its shape later."""

    def finish(self, rows: Rows) -> None:
        """Learn from the training rows in closed form, after any gradient descent. Draw from `self.seed`."""

    def forward(self, features: Tensor) -> Tensor:
        """Members' probabilities (members, cases, classes) for float64 features (cases, width)."""
        raise NotImplementedError

    def believe(self, features: Tensor, measure: Measure) -> Belief:
        """An estimator that has its own measure overrides this."""
        members = self(features)
        return Belief(members.mean(0), *measure(members))

    @property
    def chunk_rows(self) -> int:
        return 1024

    def predict(self, features: Tensor, measure: Measure = entropy) -> Belief:
        """Beliefs on the CPU, in bounded memory. Float64 keeps rounding from tying a case to its batch."""
        return self._predict(features, measure, torch.float64)

    def _screen(self, features: Tensor, measure: Measure = entropy) -> Belief:
        """For ranking a pool, where the last digits do not matter."""
        return self.predict(features, measure)

    @torch.no_grad()
    def _predict(self, features: Tensor, measure: Measure, precision: torch.dtype) -> Belief:
        belief = Belief(*(torch.empty(len(features), *more, dtype=torch.float64) for more in ([self.classes], [], [])))
        device, training = self.anchor.device, self.training
        self.eval().to("cpu" if device.type == "mps" else device)  # Apple's GPUs lack float64
        for first in range(0, len(features), self.chunk_rows):
            chunk = features[first : first + self.chunk_rows].to(self.anchor.device, precision)
            for whole, part in zip(belief, self.believe(chunk, measure), strict=True):
                whole[first : first + len(chunk)] = part
        self.train(training).to(device)
        require(belief.probabilities.sum().isfinite(), f"{type(self).__name__} gave probabilities that are not finite.")
        return belief

    def shape(self, width: int, classes: int) -> Self:
        self.width, self.classes = width, classes
        self.build(width, classes)
        return self

    def begin(self, rows: Rows, validation: Rows | None = None, seed: int = 0, warm: bool = False) -> None:
        """Take the rows for one training. `Trainer.fit` then needs no loader."""
        if not self.width:
            self.shape(rows.features.shape[1], int(rows.labels.max()) + 1)
        self.rows, self.seed, self.progress = Rows(rows.features.float(), rows.labels), seed, {}

    def batches(self) -> Iterable[Any]:
        """One epoch."""
        return [()]

    def end_epoch(self) -> bool:
        """Is the training over?"""
        return True

    def conclude(self) -> None:
        assert self.rows is not None
        self.finish(Rows(*(part.to(self.anchor.device) for part in self.rows)))
        self.rows, self.progress = None, {}

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        return self.anchor * 0

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD([self.anchor])

    # The rest serves a Trainer that fits this estimator alone.

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.rows is None:
            self.trainer.fit_loop.setup_data()
            features, labels = zip(*self.trainer.train_dataloader or (), strict=True)
            self.begin(Rows(torch.cat(features), torch.cat(labels)), seed=seeds.global_seed())

    def train_dataloader(self) -> Epochs:
        require(self.rows is not None, "Give `fit` a loader of (features, labels), or call `begin` first.")
        return Epochs(self.batches)

    def on_train_epoch_end(self) -> None:
        self.trainer.should_stop |= self.end_epoch()

    def on_train_end(self) -> None:
        self.conclude()

    def predict_step(self, batch: Any, batch_index: int) -> Belief:
        return self.predict(batch if isinstance(batch, Tensor) else batch[0])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(hyper_parameters=self.settings, shape=[self.width, self.classes])

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not self.width:
            self.shape(*checkpoint["shape"])


def _resize_buffers(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name, buffer in module.named_buffers():
        saved = state.get(prefix + name, buffer)
        if (saved.shape, saved.dtype) != (buffer.shape, buffer.dtype):
            buffer.data = torch.empty_like(saved, device=buffer.device)
