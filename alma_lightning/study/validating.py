"""`alma validate`: one job, fitted again on other splits, or with each site or later period left out."""

import copy
import json
import shutil
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from lightning.pytorch import Trainer, seed_everything
from tqdm.auto import tqdm

from alma_lightning import seeds
from alma_lightning.cascade import Cascade
from alma_lightning.controller import ALMAController
from alma_lightning.datamodules import TableDataModule
from alma_lightning.datamodules.splitting import HeldBack
from alma_lightning.errors import InputError, quote, require, warn
from alma_lightning.files.columns import column_type, read_values
from alma_lightning.files.problems import rows_named
from alma_lightning.inference.strata import strata_of, stratum_names
from alma_lightning.judging.metrics import Metrics, json_object
from alma_lightning.judging.validation import Fit, Validation
from alma_lightning.report import validation as report
from alma_lightning.training.folder import LABELS, VALIDATION_PAGE, Folder
from alma_lightning.training.together import quiet_trainer

MOST_SPLITS, _MOST_VALUES = 1000, 30


class _Part(NamedTuple):
    name: str
    seed: int  # added to the job's
    held_back: HeldBack


def validate(
    cascade: Cascade, data: TableDataModule, controller: ALMAController, trainer: Trainer, by: str | None, splits: int
) -> str:
    """Write the page and the figures to the Trainer's folder, and return the summary."""
    require(2 <= splits <= MOST_SPLITS, f"--splits must be from 2 to {MOST_SPLITS:,}, not {splits}.")
    folder, seed = Folder(Path(trainer.default_root_dir)), seeds.global_seed()
    folder.claim()
    try:
        controller.read_sheets(data, folder.path)
        design, parts = _by_column(data, by) if by else _at_random(data, splits)
        fits = []
        for part in tqdm(parts, "Fits", disable=None, leave=False):
            seed_everything((seed + part.seed) % 2**32, verbose=False)
            data.held_back = part.held_back
            try:
                fits.append(Fit(part.name, _tested(fit_apart(cascade, data, controller, trainer, folder.path))))
            except InputError as error:
                fits.append(Fit(part.name, None, str(error)))
        if not (first := next((fit.metrics for fit in fits if fit.metrics), None)):
            raise InputError(f"No fit could be tested. For {fits[0].name}: {fits[0].refusal}")
        validation = Validation.of(design, fits)
        figures = asdict(validation, dict_factory=json_object) | {"quotation": report.quotation(validation, first)}
        folder.write_validation(json.dumps(figures, indent=1, ensure_ascii=False), report.render(validation, first))
    finally:
        folder.release()
    return f"{report.summarise(validation, first)}\n\nThe page is {folder.path / VALIDATION_PAGE}"


def fit_apart(
    cascade: Cascade, data: TableDataModule, template: ALMAController, given: Trainer, folder: Path
) -> Metrics:
    """In a folder of its own. It uses the labels that the job has paid for, and asks for no more."""
    controller = copy.copy(template)
    controller.oracle, controller.draws_pages = None, False
    controller.rounds = template.rounds if data.initial_labels and not template.oracle else 0
    settings = quiet_trainer("cpu" if given.strategy.root_device.type == "cpu" else "auto")
    settings |= {name: getattr(given, name) for name in ("precision", "max_epochs", "gradient_clip_val")}
    with TemporaryDirectory() as scratch:
        if (folder / LABELS).is_dir():
            shutil.copytree(folder / LABELS, Path(scratch, LABELS))
        callbacks = [controller, *copy.deepcopy(given.early_stopping_callbacks)]
        Trainer(callbacks=callbacks, default_root_dir=scratch, **settings).fit(cascade, datamodule=data)
    assert cascade.results
    return cascade.results


def _tested(metrics: Metrics) -> Metrics:
    require(metrics.test.rows, "No row is fit to test on: each lacks something, or has its group in the fit.")
    return metrics


def _at_random(data: TableDataModule, splits: int) -> tuple[str, list[_Part]]:
    if data.split_column:
        warn(f"These splits are drawn at random, and not read from {quote(data.split_column)}. To keep it, use --by.")
    parts = [_Part(f"split {number + 1}", number, HeldBack()) for number in range(splits)]
    return f"The job was fitted again on {splits} random splits.", parts


def _by_column(data: TableDataModule, name: str) -> tuple[str, list[_Part]]:
    require(name != data.label, f"--by names the label, {quote(name)}. Name a site, a batch or a date.")
    table = data.read_columns([name])
    column = table.column(name, "--by")
    if (by_type := column_type(table, column.name))["kind"] == "date":
        with table.naming_cases():
            return _by_period(column, read_values(table, column.name, by_type).checked())
    values = stratum_names(column)
    found = f"--by takes dates, or a column of 2 to {_MOST_VALUES} values, and {quote(name)} has {len(values):,}."
    require(2 <= len(values) <= _MOST_VALUES, f"{found} Name another, or add a coarser one.")
    places = strata_of(column, values).numpy()
    _warn_of_gaps(column, places == len(values), "are never tested")
    parts = [_Part(value, 0, HeldBack(tested=places == place)) for place, value in enumerate(values)]
    return f"Each of the {len(values)} values of {quote(name)} was tested on a fit to the others.", parts


def _by_period(column: pd.Series, days: np.ndarray) -> tuple[str, list[_Part]]:
    """Cases of one date stay together."""
    _warn_of_gaps(column, np.isnan(days), "are left out")
    ends = np.unique(np.nanquantile(days, [1 / 3, 2 / 3, 1], method="lower"))
    require(len(ends) > 1, f"Most rows have the same {quote(column.name)}, so there is no later period to test.")
    parts = []
    for start, end in pairwise(ends):
        tested = (days > start) & (days <= end)
        first, last = (pd.Timestamp(day, unit="D").date() for day in (days[tested].min(), end))
        parts.append(_Part(f"{first} to {last}", 0, HeldBack(tested, unused=~(days <= end))))
    return f"Each later third of the cases, by {quote(column.name)}, was tested on a fit to all before it.", parts


def _warn_of_gaps(column: pd.Series, empty: np.ndarray, consequence: str) -> None:
    if empty.any():
        warn(f"{quote(column.name)} is empty in {rows_named(column.index[empty], 3)}, which {consequence}.")
