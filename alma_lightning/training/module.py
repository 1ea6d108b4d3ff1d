"""The LightningModule's side of a job: it holds the model, and passes each step on to the learner of the moment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor

from alma_lightning.batches import ID, Batch, Epoch, listed
from alma_lightning.checkpoint import storage
from alma_lightning.errors import InputError, require
from alma_lightning.files.atomic import OWNER_ONLY
from alma_lightning.files.table import Table
from alma_lightning.inference.model import NO_ROWS, NOT_CALIBRATED, FittedModel
from alma_lightning.judging.evaluation import scalars, validation_figures
from alma_lightning.judging.metrics import Metrics
from alma_lightning.learner import Training, end_validation
from alma_lightning.modalities import Modality
from alma_lightning.training.evaluating import LoadedCases, TestRows, TuningRows
from alma_lightning.training.features import FeatureStore
from alma_lightning.training.optimising import Optimising
from alma_lightning.training.plan import Plan
from alma_lightning.training.sources import hooked, source_of_job, users_batches, users_classes, users_loader
from alma_lightning.training.testing import metrics_on_test
from alma_lightning.upstream import LeanModule


@dataclass
class Record:
    """What a job has done, as plain data."""

    history: dict[str, Any] = field(default_factory=lambda: {"rounds": []})
    split: dict[str, Any] = field(default_factory=dict)  # which rows went where. None if their file is missing
    ledger: dict[str, dict[str, Any]] = field(default_factory=dict)  # the labels that were bought
    defaults: dict[str, Any] = field(default_factory=dict)  # that it began under, where they are not today's
    mode: int = OWNER_ONLY  # for a file that holds any of its cases

    def require_rows(self) -> None:
        require(self.split is not None, NO_ROWS)


@dataclass
class Moment:
    """What a call of the Trainer is working on. It is no module, or torch would save the learner's weights twice."""

    learner: Training | None = None
    name: str = ""  # under which its losses are logged
    batches: Epoch = field(default_factory=lambda: listed([]))  # of the coming epoch
    validation_batches: Epoch = field(default_factory=lambda: listed([]))
    train_losses: list[Tensor] = field(default_factory=list)
    validation_losses: list[Tensor] = field(default_factory=list)
    is_validated: bool = False  # since the last step
    last_loss: float = 0
    evaluated: Any = None  # the cases of `validate` or `test`
    decided: int = 0  # cases of the loader of `predict`, so far
    passed: Sequence[Any] = ()  # modalities with the encoders that a checkpoint cannot make again

    def take_losses(self, validated: bool) -> dict[str, float]:
        losses, self.train_losses, members = self.train_losses, [], getattr(self.learner, "members", 1)
        figures = {"train_loss": torch.stack(losses).mean().item() / members} if losses else {}
        if validated and self.learner and self.learner.validation_loss is not None:
            figures["val_loss"] = self.learner.validation_loss
        self.last_loss = figures.get("val_loss", figures.get("train_loss", self.last_loss))
        return figures


class JobModule(LeanModule):
    def __init__(self, plan: Plan, optimising: Optimising, modalities: list[Modality]) -> None:
        super().__init__()
        self.plan, self.optimising, self.modalities, self.record = plan, optimising, modalities, Record()
        self.fitted: FittedModel | None = None
        self.trust = False  # may a checkpoint that the Trainer loads hold what could run code?
        self.results: Metrics | None = None
        self.metrics: dict[str, Any] = {}  # the same, as metrics.json has them
        self.now = Moment()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, such as an average of the weights, takes no part in the job."""
        return super().__getstate__() | {"now": Moment(), "optimising": self.optimising.unused()}

    def require_fitted(self) -> FittedModel:
        if self.fitted is None:
            raise InputError(NOT_CALIBRATED)
        return self.fitted

    def start(self, model: FittedModel) -> None:
        """A new job, with a model that is still to be trained."""
        self.fitted, self.record, self.now = model, Record(), Moment()

    @property
    def learner(self) -> Training | None:
        return self.now.learner

    def evaluate(self, store: FeatureStore, is_the_fit: bool = False) -> None:
        self.results = replace(metrics_on_test(self.require_fitted(), store, is_the_fit), **self.record.history)
        self.metrics = self.results.as_json()

    def forward(self, batch: Batch) -> Tensor:
        """The classes' probabilities (cases, classes), from all the modalities that each case has."""
        with torch.no_grad(), self._in_full_precision():
            return self.require_fitted().probabilities(batch)

    # Training. A job has many trainings, so Lightning asks for the loaders again in every epoch.

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if not self.learner:  # Lightning asks before the job has begun
            return torch.optim.SGD(self.parameters())
        return self.optimising.configure(self.learner, clipping=bool(self.trainer.gradient_clip_val))

    def train_dataloader(self) -> Epoch:
        if not self.learner:
            return Epoch(tuple)
        self.optimising.before_epoch(self.learner)
        return self.now.batches

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # an encoder moves what it takes, and ids and masks stay on the CPU

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        assert self.now.learner
        loss = self.now.learner.training_step(batch, batch_index)
        self.now.train_losses.append(loss.detach())
        self.now.is_validated = False
        return loss

    def log_losses(self, validated: bool) -> None:
        """Since they were last logged, as means over the learner's members."""
        figures = self.now.take_losses(validated)
        named = {f"{self.now.name}/{figure}": value for figure, value in figures.items()}
        self.log_dict(figures | named, batch_size=1, sync_dist=self.trainer.world_size > 1)

    # Validating: within `fit` the training of the moment, and afterwards the whole model.

    def val_dataloader(self) -> Epoch:
        if self.trainer.state.fn == TrainerFn.FITTING:
            return self.now.validation_batches
        model, loader = self.require_fitted(), users_batches(self.trainer, "val")
        self.now.evaluated = (
            TuningRows(model) if loader is None else LoadedCases(model, loader, users_classes(self.trainer), None)
        )
        return self.now.evaluated.batches()

    def on_validation_model_zero_grad(self) -> None:
        """DDP expects the gradients that it was left."""

    def validation_step(self, batch: Any, batch_index: int) -> None:
        with self._in_full_precision():
            if self.trainer.state.fn != TrainerFn.FITTING:
                self.now.evaluated.add(batch)
            elif self.learner:
                self.now.validation_losses.append(self.learner.validation_losses(batch).cpu())

    def on_validation_epoch_end(self) -> None:
        losses, self.now.validation_losses = self.now.validation_losses, []
        if self.trainer.state.fn != TrainerFn.FITTING:
            figures = validation_figures(self.require_fitted(), self.now.evaluated.cohort())
            self.log_dict(figures, batch_size=1, sync_dist=True)
        elif self.learner and not self.trainer.sanity_checking:
            end_validation(self.learner, losses)
            self.now.is_validated = True
            self.log_losses(validated=True)

    def test_dataloader(self) -> Epoch:
        model, loader = self.require_fitted(), users_batches(self.trainer, "test")
        if loader is None:
            self.record.require_rows()
            self.now.evaluated = TestRows(model, source_of_job(self.trainer), self.record.split)
        else:
            self.now.evaluated = LoadedCases(model, loader, users_classes(self.trainer), self.record.split)
        return self.now.evaluated.batches()

    def test_step(self, batch: Batch, batch_index: int) -> None:
        with self._in_full_precision():
            self.now.evaluated.add(batch)

    def on_test_epoch_end(self) -> None:
        self.evaluate(self.now.evaluated.store())
        self.log_dict(scalars(self.metrics), batch_size=1, sync_dist=True)

    def predict_dataloader(self) -> Any:
        loader = users_loader(self.trainer, "predict")
        return listed([source_of_job(self.trainer).read_cases().written]) if loader is None else loader

    def predict_step(
        self, batch: pd.DataFrame | Table | Batch, batch_index: int, dataloader_idx: int = 0
    ) -> pd.DataFrame:
        batch = hooked(self.trainer, batch, loader=dataloader_idx)
        with self._in_full_precision():
            decisions = self.require_fitted().decide(batch)
        if isinstance(batch, Mapping) and ID not in batch:  # the numbers go on from those of the last batch
            first = self.now.decided * bool(batch_index) + 1
            decisions["id"] = pd.array(range(first, first + len(decisions))).astype("str")
            self.now.decided = first + len(decisions) - 1
        return decisions

    def _in_full_precision(self) -> torch.autocast:
        """As the model was calibrated, and as it will decide."""
        return torch.autocast(self.device.type, enabled=False)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = {"model": self.require_fitted().describe(), "record": vars(self.record), "reorder": self.plan.reorder}
        checkpoint["alma"] = {"format": storage.FORMAT} | saved

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        storage.upgrade(checkpoint)  # a user's own CheckpointIO will not have done it
        saved, passed = checkpoint["alma"], [*self.modalities, *self.now.passed]
        with storage.reading("The checkpoint"):
            self.record = Record(**saved["record"])
            self.fitted = FittedModel.rebuild(saved["model"], trainable=True, trust=self.trust, passed=passed)

    def load_state_dict(self, *arguments: Any, **settings: Any) -> Any:
        require(self.fitted, "A new Cascade has no weights to fill. Use Cascade.load_from_checkpoint.")
        with storage.reading("The checkpoint"):
            return super().load_state_dict(*arguments, **settings)
