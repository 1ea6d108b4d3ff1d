"""The Lightning side of a job: it trains a queue of learners within one `fit`, and keeps the job resumable."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from tqdm.auto import tqdm

from alma_lightning import checkpoint as checkpoints
from alma_lightning import drift, seeds
from alma_lightning.acquisition.oracles import Sheets
from alma_lightning.cascade import Cascade
from alma_lightning.cases import Split
from alma_lightning.encoded import Encoded
from alma_lightning.errors import InputError, require, warn
from alma_lightning.job.folder import FINAL, LABELS, LAST, METRICS, REPORT, Folder
from alma_lightning.job.takeover import lift_epoch_limit, take_over
from alma_lightning.report.summary import summarise

SAVE_EVERY = 10.0  # seconds


class Runner(Callback):
    """A subclass says what happens between rounds. A job is consistent between epochs, and is saved only there."""

    def __init__(self, rounds: int, warm_start: bool) -> None:
        self.rounds, self.warm_start = rounds, warm_start
        self.config = ""  # the command line's, to keep beside the results
        self._state: dict[str, Any] = {}
        self._folder: Folder | None = None
        self._saving = False

    def _prepare(self) -> None:
        """Called once the model and the state are in place, fresh or restored."""
        raise NotImplementedError

    def _between_rounds(self) -> None:
        """Must end in `_start_round`, `_finish` or `_pause`."""
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._data: Any = trainer.datamodule  # type: ignore[attr-defined]
        if not (isinstance(pl_module, Cascade) and hasattr(self._data, "_recall")):
            raise InputError("ALMAController needs a Cascade and `datamodule=`, such as a TableDataModule.")
        self._trainer, self._model, self._shown = trainer, pl_module, take_over(trainer) and trainer.is_global_zero
        self._folder, self._bar = Folder(Path(trainer.default_root_dir)), tqdm(disable=True)
        self._on_first_rank(self._folder.claim)
        if stage == "fit":
            self._cap, self._seed = lift_epoch_limit(trainer), seeds.global_seed()
            if len(queried := Sheets(self._folder.path / LABELS, self._data.cases).read()[1]):
                self._data._deal(queried)
            self._encoded: Encoded = pl_module._build(self._data.cases, trainer.strategy.root_device)
            self._state = {"round": 0, "queue": None, "epochs": 0, "progress": None, "seed": self._seed}
            self._resumed, pl_module._learning = False, [None]
            self._asked_for = pl_module._terms, pl_module._stages

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        stages, state, self._saved_at = self._model._stages, self._state, time.monotonic()
        if self._resumed:
            self._model._terms = self._asked_for[0]
            stages.follow(self._asked_for[1])
            self._encoded = Encoded(self._data._recall(self._model._split, newcomers=Split.TRAIN), stages.encoders)
        self._model._split = self._data._remember()
        self._prepare()
        for encoder in stages.encoders:
            if encoder.modality.kind != "image":
                self._encoded.features_of(encoder)  # a bad cell stops the job before anything is written
        self._warn_of_biased_calibration()
        self._on_first_rank(self._clear_folder)
        self._model._policy, self._model._evidence = None, []
        self._learners = [
            *(["backbone", s] for s in stages.backbones),
            *(["stage", s] for s in range(len(stages.names))),
        ]
        total = len(self._learners) * (max(self.rounds, state["round"]) + 1)
        self._bar = tqdm(total=total, disable=not self._shown or None, leave=False, bar_format="{desc} {bar} {elapsed}")
        if state["queue"] is None:
            self._start_round()
        elif state["queue"]:
            self._begin(state["progress"])
        else:
            self._between_rounds()
        pl_module.train()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._resumed:
            self._save()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.should_stop or trainer.global_step == trainer.max_steps:
            return  # one of the Trainer's limits cut the epoch short
        learner, state, strategy = self._model._learner, self._state, trainer.strategy
        state["epochs"] += 1
        over = learner.end_epoch() or state["epochs"] == self._cap
        over, due = strategy.broadcast((over, time.monotonic() - self._saved_at >= SAVE_EVERY))
        if over:
            learner.conclude()
            kind, stage = state["queue"].pop(0)
            if kind == "backbone":
                self._encoded.forget(self._model._stages.names[stage])
            self._model._learning = [None]
            self._begin() if state["queue"] else self._between_rounds()
        if due and not trainer.should_stop:
            self._save()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._model._learner:
            warn("The Trainer stopped the job early, so nothing is calibrated. Resume it from last.ckpt.")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._folder
        if trainer.is_global_zero:
            self._folder.set_aside(METRICS, REPORT, keep=True)
        self._on_first_rank(self._report)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._folder:
            self._bar.close()
            self._folder.release()
            self._folder = None

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        return self._state | {"progress": getattr(self._model._learner, "progress", None)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._state, self._seed, self._resumed = state_dict, state_dict["seed"], True

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._folder and not self._saving and (self._folder.path / LAST).exists():
            # Someone else is saving, perhaps from a signal handler in the middle of a step.
            checkpoint.clear()
            checkpoint.update(checkpoints.load(self._folder.path / LAST))
            return
        del checkpoint["loops"]  # the job counts for itself
        if not self._model._learner:
            checkpoint["optimizer_states"] = []

    def _start_round(self) -> None:
        self._state["queue"] = list(self._learners)
        self._begin()

    def _begin(self, progress: dict[str, Any] | None = None) -> None:
        """Set the first of the queue to train, from its start or from where a checkpoint left it."""
        stages, state, encoded = self._model._stages, self._state, self._encoded
        kind, stage = state["queue"][0]
        self._bar.n = (state["round"] + 1) * len(self._learners) - len(state["queue"])
        self._bar.set_description_str(f"Round {state['round']}, training {kind} {stages.names[stage]}")
        seed = seeds.derive(self._seed, kind, stage, state["round"])
        if kind == "backbone":
            learner, rows = stages.backbones[stage], encoded.labelled(range(stage, stage + 1))
            require(len(rows), "No labelled training row has an image. Label more rows.")
            learner.begin(encoded.cases.images[stages.names[stage]], rows, encoded.labels, seed)
        else:
            learner, warm = stages.estimators[stage], progress is not None or (self.warm_start and state["round"] > 0)
            if stage == 0 and progress is None:  # any backbones are trained by now
                stages.factors = encoded.factors()
            learner.begin(*encoded.lesson(stages, stage, self._model._terms.skipping), seed=seed, warm=warm)
        if progress is None:
            state["epochs"] = 0
        else:
            learner.progress = progress
        self._model._learning = [learner]
        self._trainer.strategy.setup_optimizers(self._trainer)

    def _finish(self) -> None:
        """Calibrate, once, and write the results."""
        model, encoded, folder = self._model, self._encoded, self._folder
        assert folder
        self._bar.set_description_str("Calibrating")
        model._evidence = [encoded.evidence(Split.VALIDATION), encoded.evidence(Split.CALIBRATION)]
        model._calibrate(model._terms, model._stages.costs)
        model._policy = self._trainer.strategy.broadcast(model._policy)
        model._evaluate(encoded)
        self._log(model._scalars())
        self._save(FINAL)
        self._bar.close()
        self._on_first_rank(self._report)
        self._on_first_rank(folder.drop_resume_points)
        self._trainer.should_stop = True

    def _pause(self, message: str) -> None:
        self._save()
        self._bar.close()
        self._trainer.print(message)
        self._trainer.should_stop = True

    def _save(self, name: str = LAST) -> None:
        assert self._folder
        self._saving = True
        try:
            self._trainer.save_checkpoint(self._folder.path / name, weights_only=False)
        finally:
            self._saving, self._saved_at = False, time.monotonic()

    def _log(self, scalars: dict[str, float]) -> None:
        for logger in self._trainer.loggers:
            logger.log_metrics(scalars, step=self._state["round"])
            logger.save()

    def _report(self) -> None:
        assert self._folder
        self._folder.write_results(self._model.metrics, self.config)
        if self._shown:
            print(f"{summarise(self._model.metrics)}\n\nThe report is {self._folder.path / REPORT}")

    def _clear_folder(self) -> None:
        folder = self._folder
        assert folder
        if not self._resumed:
            folder.set_aside(FINAL, LAST, METRICS, REPORT)
            folder.drop_resume_points()
        else:
            source = Path(str(self._trainer.ckpt_path)).resolve()
            own = source.parent == folder.path.resolve() and source.name != FINAL
            folder.set_aside(FINAL, METRICS, REPORT, *([] if own else [LAST]), keep=True)
        if self.config:
            folder.keep_config(self.config)

    def _warn_of_biased_calibration(self) -> None:
        present, first = self._encoded.present, self._encoded.encoders[0]
        complete, partial = present.all(0), present[0] & ~present.all(0)
        if partial.any() and first.modality.training == "frozen":
            features = self._encoded.features_of(first)
            if drift.look_unlike(features[complete], features[partial]):
                note = (
                    "The rows with every modality look unlike the rest. The promise covers only cases like those rows."
                )
                self._encoded.cases.notes.append(note)

    def _on_first_rank(self, work: Callable[[], Any]) -> Any:
        """Do `work` once. Every rank gets its result, or its complaint, so none is left waiting."""
        result = None
        if self._trainer.is_global_zero:
            try:
                result = work()
            except InputError as error:
                result = error
        if torch.distributed.is_initialized():
            result = self._trainer.strategy.broadcast(result)
        if isinstance(result, InputError):
            raise result
        return result
