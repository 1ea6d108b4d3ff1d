"""Lightning's hooks, passed on to the job."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from alma_lightning import upstream
from alma_lightning.cases import Source
from alma_lightning.errors import InputError, tolerate_any_letter, warn
from alma_lightning.report.summary import summarise
from alma_lightning.training.conflicts import write_conflicts
from alma_lightning.training.distributed import end_at_once_on_sigterm, on_first_rank
from alma_lightning.training.fairness import require_named_groups
from alma_lightning.training.folder import CONFLICTS, FINAL, METRICS, PROTOCOL, REPORT, Folder
from alma_lightning.training.job import Job
from alma_lightning.training.module import JobModule, Moment
from alma_lightning.training.sources import end_call, source_of_job, users_loader
from alma_lightning.training.trainer import mark_as_terminated, take_over, warn_of_idle_settings


class JobCallback(Callback):
    """A subclass says what happens before the first round and between rounds."""

    job: Job

    def __init__(self, rounds: int, warm_start: bool, purpose: str) -> None:
        self.rounds, self.warm_start, self.purpose = rounds, warm_start, purpose
        self.config = ""  # the command line's, to keep beside the results
        self.draws_pages = True
        self._folder: Folder | None = None  # while it is claimed
        self._fitting = self._shown = False

    def read_sheets(self, data: Source, folder: Path) -> None:
        """The labels and the classes can still change."""

    def before_building(self, trainer: Trainer, module: JobModule, data: Source, folder: Path) -> None:
        """Must draw the split."""
        raise NotImplementedError

    def before_rounds(self, job: Job) -> None:
        """The model and the cases are in place, fresh or restored."""

    def between_rounds(self, job: Job) -> None:
        """Must end in `job.next_round`, `job.pause` or `self.finish`."""
        raise NotImplementedError

    def finish(self, job: Job) -> None:
        job.calibrate()
        if self.draws_pages:
            conflicts = job.model, job.folder.path / CONFLICTS, job.module.record.mode
            on_first_rank(job.trainer, lambda: write_conflicts(*conflicts))
            on_first_rank(job.trainer, lambda: self._report(job.module, job.folder.path / FINAL))
        on_first_rank(job.trainer, job.folder.drop_resume_points)
        job.store.leave_folder()
        on_first_rank(job.trainer, job.folder.drop_features)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not isinstance(pl_module, JobModule):
            raise InputError("ALMAController needs a Cascade.")
        if stage == "fit":
            warn_of_idle_settings(trainer)
        self._shown = take_over(trainer) or self._shown  # a second call of the Trainer finds its bar gone
        pl_module.now = Moment(passed=getattr(upstream.datamodule_of(trainer), "modalities", ()))
        if stage in ("validate", "predict"):
            return
        tolerate_any_letter()
        self._folder = Folder(Path(trainer.default_root_dir, "fast_dev_run" * upstream.is_a_dev_run(trainer)))
        on_first_rank(trainer, self._folder.claim)
        if stage == "fit" or users_loader(trainer, "test") is None:
            self.read_sheets(source_of_job(trainer), self._folder.path)
        if stage == "fit":
            require_named_groups((data := source_of_job(trainer)).read_cases())
            data.follow_orders(pl_module.plan.within_orders)
            pl_module.plan.suit(data.read_cases())
            self.before_building(trainer, pl_module, data, self._folder.path)
            self.job, self._fitting = Job(trainer, pl_module, self._folder, self.warm_start), True

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        end_at_once_on_sigterm(trainer)
        self.job.open()
        self.before_rounds(self.job)
        self.job.start(self.rounds, self.config, self._shown)
        self._go_on()
        pl_module.train()

    def _go_on(self) -> None:
        """Up to the next epoch that Lightning is to run, or to the job's end."""
        while not (self.job.advance() or self.job.is_over):
            self.between_rounds(self.job)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        end_at_once_on_sigterm(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.job.between_epochs = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        is_stopped = self.job.watchers.take_request_to_stop()
        if trainer.should_stop or trainer.global_step == trainer.max_steps:
            return  # one of the Trainer's limits cut the epoch short
        self.job.end_epoch(is_stopped)
        self._go_on()
        self.job.between_epochs = True
        self.job.save_if_due()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.job.module.learner:
            warn("The Trainer stopped the job early, so nothing is calibrated. Resume it from last.ckpt.")
        elif self.job.model.calibration:
            for path in self.job.watchers.offer(self.job.folder.path / FINAL):
                trainer.save_checkpoint(path, weights_only=False)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._folder and isinstance(pl_module, JobModule)
        if trainer.is_global_zero:
            self._folder.set_aside(METRICS, REPORT, PROTOCOL, keep=True)
        on_first_rank(trainer, lambda: self._report(pl_module, trainer.ckpt_path))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._fitting:
            self.job.close()
            self.job.watchers.release()
        if self._folder:
            self._folder.release()
        self._folder, self._fitting = None, False
        end_call(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        mark_as_terminated(exception)
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        return self.job.state_dict() if hasattr(self, "job") else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._fitting:
            self.job.load_state_dict(state_dict)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fitting:
            self.job.check_checkpoint(checkpoint)

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if hasattr(self, "job"):
            self.job.amend(checkpoint, running=self._fitting)

    def _report(self, module: JobModule, checkpoint: str | Path | None) -> None:
        assert self._folder and module.results
        module.results.checkpoint = module.metrics["checkpoint"] = Path(checkpoint).name if checkpoint else None
        self._folder.write_results(module.results, self.config, self.purpose)
        if self._shown:
            where = f"The report is {self._folder.path / REPORT}, and {PROTOCOL} beside it is the page to print."
            print(f"{summarise(module.results)}\n\n{where}")
