"""fit, test, validate and prepare, on LightningCLI."""

import argparse
import copy
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from alma_lightning import requeue
from alma_lightning.cascade import Cascade
from alma_lightning.checkpoint import format3, storage
from alma_lightning.cli.options import add_import_option, add_trust_option, parser_settings, prepared, settle_paths
from alma_lightning.controller import ALMAController
from alma_lightning.datamodules import TableDataModule
from alma_lightning.errors import InputError, require
from alma_lightning.modalities import Modality
from alma_lightning.own_classes import import_own, search_working_folder
from alma_lightning.report.findings import monitoring
from alma_lightning.study import validating
from alma_lightning.study.replaying import validate_in_use
from alma_lightning.training.folder import CONFIG, FEATURES, LAST, Folder
from alma_lightning.training.sources import as_source
from alma_lightning.training.trainer import refusing_bad_settings

_FOR_ONE_CALL = ("ckpt_path", "restart", "trust", "fail_on_alarm", "by", "splits", "in_use", "every")
_DEFINE_A_JOB = ("seed_everything", "data", "model")


class _CLI(LightningCLI):
    def __init__(self, command: str, arguments: list[str], defaults: dict[str, Any] | None = None) -> None:
        search_working_folder()
        self.command, self.defaults = command, defaults or {}
        super().__init__(
            Cascade,
            TableDataModule,
            subclass_mode_data=True,
            seed_everything_default=0,
            trainer_defaults={"default_root_dir": "runs/alma", "devices": 1, "max_epochs": -1, "logger": False},
            parser_kwargs=parser_settings(command),
            args=prepared(arguments),
            run=False,
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # it would import what a checkpoint's settings name
        )
        self.model.trust = self.config.trust
        saved = yaml.safe_load(self.parser.dump(self.config, skip_none=False))
        self.saved = {key: value for key, value in saved.items() if key not in _FOR_ONE_CALL}
        # The Trainer's dozens of untouched settings would bury the run's own.
        self.saved["trainer"] = {key: value for key, value in saved["trainer"].items() if value is not None}
        self.config_init.controller.config = yaml.safe_dump(self.saved, sort_keys=False, allow_unicode=True)

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(Trainer, "trainer")
        parser.set_defaults({f"trainer.{name}": value for name, value in self.trainer_defaults.items()})
        parser.add_lightning_class_args(Cascade, "model")
        parser.set_defaults(self.defaults)
        # Settings that name no class are a TableDataModule's.
        parser.add_subclass_arguments((TableDataModule, LightningDataModule), "data", required=True)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_lightning_class_args(ALMAController, "controller")
        parser.add_argument("--ckpt_path", type=str | None, help="The checkpoint to resume or to test.")
        parser.add_argument("--restart", action="store_true", help="Start anew, even if the job is unfinished.")
        if self.command == "test":
            parser.add_argument("--fail_on_alarm", action="store_true", help="Exit with 1 unless the guarantee holds.")
        if self.command == "validate":
            parser.add_argument("--by", type=str | None, help="A column of sites or dates. Each is left out in turn.")
            parser.add_argument("--splits", type=int, default=10, help="How many random splits, without --by.")
            replaying = "Replay the table in the order of --by, with audits and updates, beside a model left alone."
            parser.add_argument("--in_use", action="store_true", help=replaying)
            parser.add_argument("--every", type=int, default=100, help="The cases between two updates, for --in_use.")
        add_import_option(parser)
        add_trust_option(parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        super().parse_arguments(parser, args)
        require(0 <= self.config.seed_everything < 2**32, "seed_everything must be from 0 to 4294967295.")

    def before_instantiate_classes(self) -> None:
        settle_paths(self.config)
        if self.config.get("import"):
            import_own(self.config["import"])

    def instantiate_trainer(self, **settings: Any) -> Trainer:
        with refusing_bad_settings():
            return super().instantiate_trainer(**settings)

    def table_data(self) -> Any:
        """The data module or, for one of the user's own, the table that it makes."""
        if not isinstance(self.datamodule, TableDataModule):
            self.datamodule.prepare_data()
            self.datamodule.setup("fit")
        return as_source(self.datamodule)

    def unfinished(self) -> Path | None:
        """The checkpoint of this same job, if the folder has one. The controller and the Trainer may differ."""
        folder = Path(self.trainer.default_root_dir)
        restarting = self.config.restart and not requeue.was_requeued()
        if restarting or not (folder / LAST).exists() or not (folder / CONFIG).exists():
            return None
        earlier = yaml.safe_load((folder / CONFIG).read_text("utf-8"))
        try:
            # Parsed anew, so that a setting which an earlier release did not have gets its default.
            parsed = self.parser.parse_object({key: earlier.get(key) for key in _DEFINE_A_JOB})
        except argparse.ArgumentError:  # it names a class that is gone
            return None
        earlier = yaml.safe_load(self.parser.dump(parsed, skip_none=False))
        if self.defaults and (self.saved["data"].get("init_args") or {}).get("calibration") == "auto":
            earlier["data"]["init_args"]["calibration"] = "auto"  # which keeps the job's split
        return folder / LAST if _job(earlier) == _job(self.saved) else None

    def defaults_of_the_job(self) -> dict[str, Any]:
        """Those under which the job that may be resumed began, where they are not today's. It may set no others."""
        with suppress(InputError):
            file = Path(self.config.ckpt_path or Path(self.trainer.default_root_dir, LAST))
            record = storage.load_without_rows(file)["alma"]["record"]
            return {name: value for name, value in record.get("defaults", {}).items() if name in format3.DEFAULTS}
        return {}


def _job(config: dict[str, Any]) -> list[Any]:
    """What defines it, with each modality's nulls spelled out."""
    job = copy.deepcopy({key: config[key] for key in _DEFINE_A_JOB})
    data = job["data"].get("init_args") or {}
    data["group"] = data.get("group") or None
    if modalities := data.get("modalities"):
        modalities[:] = [Modality(**settings) for settings in modalities]
    return list(job.values())


def fit(arguments: list[str]) -> None:
    cli = _CLI("fit", arguments)
    if defaults := cli.defaults_of_the_job():
        as_begun = _CLI("fit", arguments, defaults)
        cli = as_begun if cli.config.ckpt_path or as_begun.unfinished() else cli
    resume = (requeue.was_requeued() and cli.unfinished()) or cli.config.ckpt_path or cli.unfinished()
    if resume and resume != cli.config.ckpt_path and cli.trainer.is_global_zero:
        print(f"Going on from {resume}. To start anew instead, add --restart.")
    if not resume:
        Folder(Path(cli.trainer.default_root_dir)).drop_slurm_copies()
    cli.trainer.fit(cli.model, datamodule=cli.datamodule, ckpt_path=resume)


def test(arguments: list[str]) -> None:
    cli = _CLI("test", arguments)
    require(cli.config.ckpt_path, "`alma test` needs --ckpt_path.")
    cli.trainer.test(cli.model, datamodule=cli.datamodule, ckpt_path=cli.config.ckpt_path, verbose=False)
    if cli.config.fail_on_alarm:
        monitor = cli.model.results.monitor
        require(monitor, "There are no later cases to monitor. Name their table with --data.path.")
        require(monitor.status == "holds", f"The monitor's status is {monitor.status}. {monitoring(monitor)[-1]}")


def validate(arguments: list[str]) -> None:
    cli = _CLI("validate", arguments)
    require(not cli.config.ckpt_path, "`alma validate` fits anew, and takes no --ckpt_path. For that, use `alma test`.")
    job = cli.model, cli.table_data(), cli.config_init.controller, cli.trainer
    if cli.config.in_use:
        print(validate_in_use(*job, cli.config.by, cli.config.every))
    else:
        print(validating.validate(*job, cli.config.by, cli.config.splits))


def prepare(arguments: list[str]) -> None:
    cli = _CLI("prepare", arguments)
    data = cli.table_data()
    require(isinstance(data, TableDataModule), "`alma prepare` writes the shards of a table. Your loaders need none.")
    for line in data.prepare_ahead(Path(cli.trainer.default_root_dir, FEATURES)):
        print(line, flush=True)
    cases = data.read_cases()
    print("\n".join([f"{len(cases.ids):,} cases are ready, from {cases.written.source}", *cases.notes]))
