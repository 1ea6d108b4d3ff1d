"""The LightningModule's side of a job: it holds the model, and passes each step on to the learner of the moment."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import Split
from alma_lightning.checkpoint import storage
from alma_lightning.errors import InputError, require
from alma_lightning.estimators.base import Epochs
from alma_lightning.files.atomic import OWNER_ONLY
from alma_lightning.files.table import Table
from alma_lightning.inference.model import NO_ROWS, FittedModel
from alma_lightning.judging.evaluation import scalars, validation_figures
from alma_lightning.judging.metrics import Metrics
from alma_lightning.modalities import Learner
from alma_lightning.training.features import FeatureStore
from alma_lightning.training.optimising import Optimising
from alma_lightning.training.plan import Plan
from alma_lightning.training.testing import metrics_on_test
from alma_lightning.training.trainer import source_of_job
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


class JobModule(LeanModule):
    def __init__(self, plan: Plan, optimising: Optimising) -> None:
        super().__init__()
        self.plan, self.optimising, self.record = plan, optimising, Record()
        self.fitted: FittedModel | None = None
        self.trust = False  # may a checkpoint that the Trainer loads hold what could run code?
        self.results: Metrics | None = None
        self.metrics: dict[str, Any] = {}  # the same, as metrics.json has them
        self._learner: list[Learner] = []  # in a list, or torch would save its weights twice
        self._losses: list[Tensor] = []  # of this epoch

    def require_fitted(self) -> FittedModel:
        if self.fitted is None:
            raise InputError("This cascade is not calibrated yet. Let `fit` finish, and use its alma.ckpt.")
        return self.fitted

    def start(self, model: FittedModel) -> None:
        """A new job, with a model that is still to be trained."""
        self.fitted, self.record = model, Record()
        self.train_next(None)

    @property
    def learner(self) -> Learner | None:
        return self._learner[0] if self._learner else None

    def train_next(self, learner: Learner | None) -> None:
        self._learner = [] if learner is None else [learner]

    def evaluate(self, store: FeatureStore, is_the_fit: bool = False) -> None:
        self.results = replace(metrics_on_test(self.require_fitted(), store, is_the_fit), **self.record.history)
        self.metrics = self.results.as_json()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if not self.learner:  # Lightning asks before the job has begun
            return torch.optim.SGD(self.parameters())
        return self.optimising.configure(self.learner, clipping=bool(self.trainer.gradient_clip_val))

    def train_dataloader(self) -> Epochs:
        return Epochs(self.batches)

    def val_dataloader(self) -> Epochs:
        return Epochs(lambda: [()])  # one step scores all the rows, on every rank, so none is padded or repeated

    def test_dataloader(self) -> Epochs:
        return self.val_dataloader()

    def predict_dataloader(self) -> Epochs:
        return Epochs(lambda: [source_of_job(self.trainer).read_cases().written])

    def batches(self) -> Iterable[Any]:
        """One epoch of the learner of the moment."""
        if not self.learner:
            return ()
        self.optimising.before_epoch(self.learner)
        return self.learner.batches()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # a learner's batches are there already

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        loss = self._learner[0].training_step(batch, batch_index)
        self._losses.append(loss.detach())
        return loss

    def log_epoch(self, learner: Learner, name: str) -> dict[str, float]:
        """The losses of the epoch that has ended, as means over the learner's members."""
        losses, self._losses = self._losses, []
        figures = {"train_loss": torch.stack(losses).mean().item() / getattr(learner, "members", 1)} if losses else {}
        if learner.validation_loss is not None:
            figures["val_loss"] = learner.validation_loss
        named = {f"{name}/{figure}": value for figure, value in figures.items()}
        self.log_dict(figures | named, batch_size=1, sync_dist=self.trainer.world_size > 1)
        return figures

    def validation_step(self, batch: Any, batch_index: int) -> None:
        with torch.autocast(self.device.type, enabled=False):
            self.log_dict(validation_figures(self.require_fitted()), batch_size=1, sync_dist=True)

    def test_step(self, batch: Any, batch_index: int) -> None:
        model = self.require_fitted()
        self.record.require_rows()
        data = source_of_job(self.trainer)
        data.follow_model(model.layout)
        cases = data.restore_split(self.record.split, model.classes, Split.TEST, novel=bool(model.terms.novelty))
        testable = len(cases.rows(Split.TEST)) or cases.later.any()
        require(testable, "No row is fit to test on: the fit has used them all.")
        with torch.autocast(self.device.type, enabled=False):  # as it was calibrated, and as it will decide
            self.evaluate(FeatureStore(cases, model.encoders))
        self.log_dict(scalars(self.metrics), batch_size=1, sync_dist=True)

    def predict_step(self, batch: pd.DataFrame | Table, batch_index: int) -> pd.DataFrame:
        require(
            isinstance(batch, pd.DataFrame | Table),
            "`predict` takes a data module, or a loader that yields DataFrames.",
        )
        with torch.autocast(self.device.type, enabled=False):
            return self.require_fitted().decide(batch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = {"model": self.require_fitted().describe(), "record": vars(self.record), "reorder": self.plan.reorder}
        checkpoint["alma"] = {"format": storage.FORMAT} | saved

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        storage.upgrade(checkpoint)  # a user's own CheckpointIO will not have done it
        saved = checkpoint["alma"]
        with storage.reading("The checkpoint"):
            self.record = Record(**saved["record"])
            self.fitted = FittedModel.rebuild(saved["model"], trainable=True, trust=self.trust)

    def load_state_dict(self, *arguments: Any, **settings: Any) -> Any:
        with storage.reading("The checkpoint"):
            return super().load_state_dict(*arguments, **settings)
