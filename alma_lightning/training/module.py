"""The LightningModule's side of a job: it holds the model, and passes each step on to the learner of the moment."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from alma_lightning.cases import Split
from alma_lightning.checkpoint import storage
from alma_lightning.errors import InputError, require
from alma_lightning.inference.evaluation import evaluate, scalars
from alma_lightning.inference.model import FittedModel
from alma_lightning.modalities import Learner
from alma_lightning.training.features import FeatureStore
from alma_lightning.training.plan import Plan
from alma_lightning.upstream import LeanModule, datamodule_of


@dataclass
class Record:
    """What a job has done, as plain data."""

    history: dict[str, Any] = field(default_factory=lambda: {"rounds": []})
    split: dict[str, Any] = field(default_factory=dict)  # which rows went where
    ledger: dict[str, dict[str, Any]] = field(default_factory=dict)  # the labels that were bought


class JobModule(LeanModule):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.record = plan, Record()
        self.fitted: FittedModel | None = None
        self.metrics: dict[str, Any] = {}
        self._learner: list[Learner] = []  # in a list, or torch would save its weights twice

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

    def evaluate(self, store: FeatureStore) -> None:
        model, ids = self.require_fitted(), store.cases.ids.iloc[store.held_out(Split.TEST).numpy()]
        tested = evaluate(model, store.complete_rows(Split.TEST), ids)
        columns = {name: words for encoder in model.encoders for name, words in encoder.describe_columns().items()}
        self.metrics = (
            self.record.history | model.forecast() | tested | {"notes": store.cases.notes, "columns": columns}
        )

    def setup(self, stage: str) -> None:
        driven = stage != "fit" or self.fitted is not None
        require(driven, "A Cascade is fitted by its controller: Trainer(callbacks=[ALMAController()]).")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return (self.learner or self.require_fitted().predictor.estimators[0]).configure_optimizers()

    def batches(self) -> Iterable[Any]:
        """One epoch of the learner of the moment."""
        return self.learner.batches() if self.learner else ()

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # a learner's batches are there already

    def training_step(self, batch: Any, batch_index: int) -> Tensor:
        return self._learner[0].training_step(batch, batch_index)

    def test_step(self, batch: Any, batch_index: int) -> None:
        model = self.require_fitted()
        cases = datamodule_of(self.trainer).restore_split(self.record.split, model.classes, newcomers=Split.TEST)
        require(len(cases.rows(Split.TEST)), "No row is fit to test on: labelled, complete, and unused by `fit`.")
        self.evaluate(FeatureStore(cases, model.encoders))
        self.log_dict(scalars(self.metrics), batch_size=1, sync_dist=True)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = {"model": self.require_fitted().describe(), "record": vars(self.record), "reorder": self.plan.reorder}
        checkpoint["alma"] = {"format": storage.FORMAT} | saved

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        storage.upgrade(checkpoint)  # a user's own CheckpointIO will not have done it
        saved = checkpoint["alma"]
        self.fitted, self.record = FittedModel.rebuild(saved["model"], trainable=True), Record(**saved["record"])
