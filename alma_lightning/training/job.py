"""One job within one `Trainer.fit`: a queue of trainings for each round, and then the calibration.

A job is consistent between epochs, and is saved only there.
"""

import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException
from tqdm.auto import tqdm

from alma_lightning import seeds, upstream
from alma_lightning.batches import length_of
from alma_lightning.cases import Split
from alma_lightning.checkpoint import storage
from alma_lightning.errors import quote, require
from alma_lightning.estimators.names import describe_estimator
from alma_lightning.files.labels import require_no_bars
from alma_lightning.guarantees import Guarantee, guarantee_for
from alma_lightning.inference.model import FittedModel, HeldOut
from alma_lightning.judging.evaluation import scalars
from alma_lightning.learner import Training, validate
from alma_lightning.planning.calibrating import calibrate, choose_plan, spending_the_budget
from alma_lightning.policy import Policy
from alma_lightning.training import tasks
from alma_lightning.training.distributed import on_first_rank, share_gradients
from alma_lightning.training.fairness import check_complete_rows
from alma_lightning.training.features import FeatureStore
from alma_lightning.training.folder import FEATURES, FINAL, LAST, Folder
from alma_lightning.training.module import JobModule, Moment
from alma_lightning.training.sources import source_of_job
from alma_lightning.training.tasks import Part, Task
from alma_lightning.training.trainer import device_name
from alma_lightning.training.watchers import Watchers

SAVE_EVERY = 10.0  # seconds


@dataclass
class Position:
    """Where a job stands, as plain data."""

    seed: int
    round: int = 0
    earlier_rounds: int = 0  # that an earlier job in this folder has paid for
    queue: list[list[Any]] | None = None  # the round's unfinished tasks; None before the first round
    epochs: int = 0  # of the first task
    progress: dict[str, Any] | None = None  # of its learner
    schedule: dict[str, Any] | None = None  # of the user's scheduler


class Job:
    def __init__(self, trainer: Trainer, module: JobModule, folder: Folder, warm_start: bool) -> None:
        """Builds a new model. If the job resumes, Lightning puts the checkpoint's in its place before `open`."""
        self.trainer, self.module, self.folder, self.warm_start = trainer, module, folder, warm_start
        self.data, self.position, self.resumed = source_of_job(trainer), Position(seeds.global_seed()), False
        self._most_epochs = upstream.lift_epoch_limit(trainer)  # it caps each training, not the job
        self._asked_for, self.store = module.plan.build(self.data.cases, trainer.strategy.root_device)
        self._bar, self._saving, self._saved_at = tqdm(disable=True), False, time.monotonic()
        module.start(self._asked_for)
        module.now.passed = self.data.modalities
        self.watchers, self.between_epochs, self.is_over = Watchers(trainer), False, False
        self.watchers.restart_averages()
        self._plan: tuple[Policy, Guarantee] | None = None

    @property
    def model(self) -> FittedModel:
        return self.module.require_fitted()

    def state_dict(self) -> dict[str, Any]:
        learner = self.module.learner
        schedule = self.module.optimising.schedule()
        return vars(self.position) | {"schedule": schedule, "progress": learner.progress if learner else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.model is not self._asked_for:
            self.position, self.resumed = Position(**state), True

    def check_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A class that a sheet has added needs a new model. That starts from all the labels in the folder."""
        self.watchers.forget_foreign_files(checkpoint.get("callbacks", {}))
        lacking = set(self._asked_for.classes) - set(self.model.classes)
        if lacking & set(self.data.added_classes) or any(map(self._asked_for.terms.is_unnamed, lacking)):
            checkpoint["optimizer_states"] = []
            self.module.start(self._asked_for)

    def open(self) -> None:
        """Bring the model and the cases together, now that any checkpoint is loaded."""
        model = self.model
        if self.resumed:
            self.module.record.require_rows()
            same = _trained_parts(model) == _trained_parts(self._asked_for)
            require(same, "The checkpoint has other modalities or estimators, or another `order`. Fit without it.")
            cross = model.layout.cross  # under `auto`, a job keeps what it began with
            alike = model.layout.within_orders == self._asked_for.layout.within_orders
            alike &= self.data.cross in (None, cross)
            require(alike, "The checkpoint differs in `within_orders` or `calibration: cross`. Fit without it.")
            require(model.joint == self._asked_for.joint, "The checkpoint differs in `joint`. Fit without it.")
            model.reprice(self._asked_for.modalities, self._asked_for.terms)
            model.predictor.measure = self._asked_for.predictor.measure
            self.data.follow_model(model.layout)
            cases = self.data.restore_split(self.module.record.split, model.classes, newcomers=Split.TRAIN)
            self.data.require_unchanged(self.module.record.split)
            cases.layout = cases.layout._replace(cross=cross)
            model.layout, model.taxonomy = cases.layout, cases.taxonomy
            self.store = FeatureStore(cases, model.encoders)
        else:
            require(model is self._asked_for, "That checkpoint was exported, and holds no job. Fit without it.")
            require_no_bars([*model.classes, *model.names])
        self.data.encoders, self.store.folder = list(model.encoders), self.folder.path / FEATURES
        self.module.record.split, self.module.record.mode = self.data.describe_split(), self.store.cases.mode

    def start(self, rounds: int, config: str, shown: bool) -> None:
        for encoder in self.model.encoders:
            if not encoder.trainable or self.store.cases.feed:
                self.store.features_of(encoder)  # a bad cell or batch stops the job before anything is written
        is_binding = guarantee_for(self.model.terms).promises and not self.data.has_own_split
        self.store.cases.notes += check_complete_rows(self.store, is_binding)
        self.store.settle()
        source = Path(str(self.trainer.ckpt_path)) if self.resumed else None
        on_first_rank(self.trainer, lambda: self.folder.make_room(source, config))
        self.model.calibration = self.model.held_out = None
        total = len(tasks.round_of(self.model)) * (max(rounds, self.position.round) + 1)
        self._bar = tqdm(total=total, disable=not shown or None, leave=False, bar_format="{desc} {bar} {elapsed}")
        self._saved_at = time.monotonic()
        if self.position.queue is None:
            self._fill_queue()
            self.save()

    def advance(self) -> bool:
        """Do the round's tasks that need no gradient, up to one that does. Returns whether there is such a one."""
        while self.position.queue and not self.module.learner:
            learner = self._begin_task()
            if learner is not None and learner.weights_trained is not None:
                self._train(learner)
                break
            if learner is not None:
                learner.conclude()
                losses = {"val_loss": learner.validation_loss} if learner.validation_loss is not None else {}
                self.log(losses | {f"{tasks.name_of(self._task, self.model)}/{key}": losses[key] for key in losses})
            self._end_task()
            self.save_if_due()
            if self.trainer.received_sigterm:
                raise SIGTERMException
        return self.module.learner is not None

    def end_epoch(self, is_stopped: bool) -> None:
        """Conclude the training if it is over."""
        learner, position, now = self.module.learner, self.position, self.module.now
        assert learner and learner.weights_trained is not None
        position.epochs += 1
        self._bar.refresh()
        self.module.log_losses(validated=False)
        is_done = learner.end_epoch() or is_stopped or position.epochs == self._most_epochs
        if not self.trainer.strategy.broadcast(is_done):
            self.module.optimising.after_epoch(now.last_loss)
            self._prepare_epoch()
            return
        if not now.is_validated:  # or the last steps would be lost to the weights that did best before them
            validate(learner)
        self.watchers.take_averages(learner.weights_trained)
        learner.conclude()
        self._end_task()

    def next_round(self) -> None:
        self.position.round += 1
        self.store.settle()
        self._plan = self.model.held_out = None
        self._fill_queue()

    def pause(self, message: str) -> None:
        self._plan = self.model.held_out = None
        self.save()
        self.close()
        self.trainer.print(message)
        self.trainer.should_stop = self.is_over = True

    @property
    def held_out(self) -> HeldOut:
        """The rows for this round's plan and calibration."""
        if self.model.held_out is None:
            self.model.held_out = self.store.held_out_for(self.model)
        return self.model.held_out

    def choose_plan(self) -> tuple[Policy, Guarantee]:
        """The plan that would run if this round were the last. It is chosen once for each round."""
        if self._plan is None:
            model = self.model
            self._bar.set_description_str("Choosing the plan")
            model.held_out = self.held_out
            self._plan = choose_plan(model, model.terms, model.modalities, model.layout.strata)
        return self._plan

    def calibrate(self) -> None:
        """Once, at the end. Every rank takes the first one's result."""
        model, store, plan = self.model, self.store, self.choose_plan()
        self._bar.set_description_str("Calibrating")
        model.keep_references(store.training_data())
        plan = spending_the_budget(model, *plan, model.layout.strata)
        calibrate(model, *plan, model.modalities, model.layout.strata)
        model.calibration = self.trainer.strategy.broadcast(model.calibration)
        caveats = [*store.cases.notes, *_discarded_tuning(model), *_own_labels(store)]
        self.module.record.history |= {"device": device_name(self.trainer), "caveats": caveats}
        self.module.record.history["trained_on"] = self._digest()
        self.module.evaluate(store, is_the_fit=True)
        self.log(scalars(self.module.metrics))
        self.watchers.offer(self.folder.path / FINAL)  # or loading it would make a saver forget which is "best"
        self.save(FINAL)
        self.close()
        self.trainer.should_stop = self.is_over = True

    def close(self) -> None:
        self._bar.close()

    def log(self, figures: dict[str, float]) -> None:
        for logger in self.trainer.loggers:
            logger.log_metrics(figures, step=self.position.round)
            logger.save()

    def save(self, name: str = LAST) -> None:
        self._saving = True
        try:
            self.trainer.save_checkpoint(self.folder.path / name, weights_only=False)
        finally:
            self._saving, self._saved_at = False, time.monotonic()

    def save_if_due(self) -> None:
        due = self.trainer.strategy.broadcast(time.monotonic() - self._saved_at >= SAVE_EVERY)
        if due and not self.trainer.should_stop:
            self.save()

    def amend(self, checkpoint: dict[str, Any], running: bool) -> None:
        """Make what Lightning is about to save a point from which the job can go on."""
        if running and not (self._saving or self.between_epochs) and (self.folder.path / LAST).exists():
            # Someone else is saving, perhaps from a signal handler in the middle of a step.
            checkpoint.clear()
            checkpoint.update(storage.load(self.folder.path / LAST))
            return
        del checkpoint["loops"]  # the job counts for itself
        for averager in self.watchers.averagers:
            checkpoint["callbacks"][averager.state_key] = {"latest_update_step": 0}  # as the steps will count
        if not self.module.learner:
            checkpoint["optimizer_states"] = []

    def _digest(self) -> str:
        """Name the table's content and what is trained on it, in any order of rows."""
        cells = {name: sums.tolist() for name, (_, sums) in self.module.record.split["cells"].items()}
        order, modalities, estimators = _trained_parts(self.model)
        parts = cells, modalities, estimators
        order += " joint" * self.model.joint
        return seeds.digest((order, self.data.sizes, self.model.layout, [sorted(part.items()) for part in parts]))

    @property
    def _task(self) -> Task:
        assert self.position.queue
        part, number = self.position.queue[0]
        return Task(Part(part), number)

    def _fill_queue(self) -> None:
        self.position.queue = [[task.part.value, task.number] for task in tasks.round_of(self.model)]

    def _begin_task(self) -> Training | None:
        position, (part, number) = self.position, self._task
        self._bar.n = (position.round + 1) * len(tasks.round_of(self.model)) - len(position.queue or ())
        self._bar.set_description_str(f"Round {position.round}, training {part} {number + 1}")
        seed = seeds.derive(position.seed, part.value, number, position.round)
        warm = position.progress is not None or (self.warm_start and position.round > 0)
        return tasks.begin(self._task, self.model, self.store, seed, warm)

    def _train(self, learner: Training) -> None:
        """From its start, or from where a checkpoint left it."""
        position, learner.is_averaged = self.position, bool(self.watchers.averagers)
        if position.progress is None:
            position.epochs, position.schedule = 0, None
            self.watchers.begin()
        else:
            learner.progress = position.progress
        self.module.optimising.saved_schedule = position.schedule
        self.module.now = Moment(learner, tasks.name_of(self._task, self.model))
        share_gradients(self.trainer, learner)
        self.trainer.strategy.setup_optimizers(self.trainer)
        self._prepare_epoch()

    def _prepare_epoch(self) -> None:
        now = self.module.now
        assert now.learner
        now.batches, now.validation_batches = now.learner.batches(), now.learner.validation_batches()
        self.watchers.before_epoch(length_of(now.batches), length_of(now.validation_batches))

    def _end_task(self) -> None:
        assert self.position.queue
        self.position.queue.pop(0)
        self.position.progress, self.module.now = None, Moment()
        if not self.position.queue:
            self.model.predictor.conclude(self.store.training_data())
        self.watchers.restart_averages()  # so that they are the weights which are calibrated and saved


def _discarded_tuning(model: FittedModel) -> Iterator[str]:
    for encoder in model.encoders:
        if encoder.fitted.get("tuned") is False:
            found = f"Training did not improve {quote(encoder.modality.name)} on the validation rows"
            yield f"{found}, so it keeps its first weights. Try a lower `learning_rate`, or set `training: frozen`."


def _own_labels(store: FeatureStore) -> Iterator[str]:
    if store.settled_by is None:
        return
    for encoder, count in zip(store.encoders, store.settled_by.sum(0), strict=True):
        if count:
            found = f"{count:,} rows had no label, and {quote(encoder.modality.name)} named them."
            yield f"{found} Those labels are the model's own. They train the other modalities, and calibrate nothing."


def _trained_parts(model: FittedModel) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """What cannot change once training has begun. Prices can, and so can the file that first gave a backbone."""
    unpriced = [replace(modality, cost=0, fees={}, after=[], weights=None) for modality in model.modalities]
    modalities = {modality.name: asdict(modality) for modality in unpriced}
    estimators = dict(zip(model.names, map(describe_estimator, model.predictor.templates()), strict=False))
    return model.order, modalities, estimators | model.predictor.settings
