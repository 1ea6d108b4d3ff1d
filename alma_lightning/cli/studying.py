"""study."""

import os
import sys
from pathlib import Path

import yaml
from jsonargparse import ArgumentParser

from alma_lightning.cli.options import add_import_option, parser_settings, prepared, settle_paths
from alma_lightning.datamodules import TableDataModule
from alma_lightning.study.plan import Study
from alma_lightning.study.run import run


def study(arguments: list[str]) -> None:
    parser = ArgumentParser(**parser_settings("study"))
    parser.add_argument("-c", "--config", action="config", help="A YAML file, or wine, bioscan or mimic.")
    parser.add_argument("--seed_everything", type=int, default=0, help="Repeat r splits with this seed plus r.")
    parser.add_subclass_arguments(TableDataModule, "data", required=True)
    parser.add_class_arguments(Study, "study")
    parser.add_argument("--trainer.default_root_dir", type=str, default="runs/study", help="The output folder.")
    parser.add_argument("--trainer.accelerator", type=str, default="auto", help="As Lightning's.")
    add_import_option(parser)
    config = parser.parse_args(prepared(arguments, "studies"))
    settle_paths(config)
    parts, saved = parser.instantiate_classes(config), yaml.safe_load(parser.dump(config, skip_none=False))
    task = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0)) - int(os.environ.get("SLURM_ARRAY_TASK_MIN", 0))
    turn = slice(task, None, int(os.environ.get("SLURM_ARRAY_TASK_COUNT", 1)))
    if not run(parts.study, parts.data, saved, Path(config.trainer.default_root_dir), turn):
        sys.exit(1)
