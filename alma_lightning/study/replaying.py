"""`alma validate --in_use`: a lab's history, decided case by case with audits and updates, and without."""

import copy
import json
from pathlib import Path
from warnings import catch_warnings

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import Trainer
from tqdm.auto import tqdm

from alma_lightning import seeds
from alma_lightning.cascade import Cascade
from alma_lightning.controller import ALMAController
from alma_lightning.datamodules import TableDataModule
from alma_lightning.datamodules.splitting import HeldBack
from alma_lightning.errors import AlmaWarning, quote, require, warn
from alma_lightning.files.atomic import write_text
from alma_lightning.files.cells import text
from alma_lightning.files.columns import column_type, read_values
from alma_lightning.files.orders import ORDERED, spell_order
from alma_lightning.files.table import Table
from alma_lightning.inference.audits import USUAL_AUDIT
from alma_lightning.inference.model import FittedModel
from alma_lightning.report import in_use as report
from alma_lightning.study.validating import fit_apart
from alma_lightning.training.folder import Folder
from alma_lightning.updating.classes import classes_with
from alma_lightning.updating.fit_rows import SplitRecord
from alma_lightning.updating.later import DECISION_COLUMNS, Later, keys_of_names
from alma_lightning.updating.rows import settle
from alma_lightning.updating.scoring import are_wrong
from alma_lightning.updating.update import update

FIGURES, PAGE = "in_use.json", "in_use.html"
_FITTED = 0.2  # the first values of the column that have this share of the rows
_FEWEST_CASES, _MOST_UPDATES = 20, 1000


def validate_in_use(
    cascade: Cascade, data: TableDataModule, controller: ALMAController, trainer: Trainer, by: str | None, every: int
) -> str:
    """Write the page and the figures to the Trainer's folder, and return the summary."""
    require(by, "--in_use replays the table in some order. Name a column of dates or batches with --by.")
    require(every >= 1, f"--every is a number of cases, and cannot be {every}.")
    folder = Folder(Path(trainer.default_root_dir))
    folder.claim()
    try:
        controller.read_sheets(data, folder.path)
        times = _times(data, str(by))
        is_fitted = times <= np.nanquantile(times, _FITTED, method="higher")
        rows = _later_rows(data, cascade.plan.within_orders, times, is_fitted, every)
        data.held_back = HeldBack(np.zeros(len(times), bool), unused=~is_fitted)
        cascade.plan.terms = cascade.plan.terms.changed(audit=cascade.plan.terms.audit or USUAL_AUDIT)
        fit_apart(cascade, data, controller, trainer, folder.path)
        model, history = cascade.require_fitted(), _history(data, rows)
        price = model.prices.full if controller.label_cost is None else controller.label_cost
        runs = {"left_alone": replay(copy.deepcopy(model), None, history, every, price)}
        runs["in_use"] = replay(model, cascade.record.split, history, every, price)
        figures = report.figures(runs, text(data.read_columns([str(by)]).column(str(by), "--by")).iloc[rows], every)
        figures |= {"by": by, "fitted": int(is_fitted.sum()), "label_cost": price, "label": model.layout.label}
        folder.set_aside(FIGURES, PAGE)
        write_text(folder.path / FIGURES, json.dumps(figures, indent=1, ensure_ascii=False))
        write_text(folder.path / PAGE, report.render(figures, model))
    finally:
        folder.release()
    return f"{report.summarise(figures)}\n\nThe page is {folder.path / PAGE}"


def replay(model: FittedModel, split: SplitRecord | None, history: Table, every: int, price: float) -> pd.DataFrame:
    """A row for each case of the `history`, which has all its measurements and its label. A label has this `price`.

    Referrals and audits are measured in full, and labelled before the next cases come. Without the fit's `split`, the
    model is left alone.
    """
    parts, starts = [], range(0, len(history), every)
    for first in tqdm(starts, "Updates", disable=None if split else True, leave=False):
        cases, decider = history.take(slice(first, first + every)), model.decider()
        decider.read_all = False
        with catch_warnings(action="ignore", category=AlmaWarning):
            decided = decider.decide_at_once(cases)
            decisions, (classes, taxonomy, labels) = decided.table, classes_with(model, cases)
            is_answered = torch.tensor((decisions.decision == "answer").to_numpy())
            is_audited = torch.tensor((decisions.audit == "yes").to_numpy()) & bool(split)
            is_due, later = is_audited | ~is_answered, Later.of(model, cases, [Table(decisions[DECISION_COLUMNS])])
            rows = later.encoded(torch.full_like(labels, -1), labels, labels)
            measured = rows.present.where(is_due[:, None], decided.routes.bought)
            is_labelled = is_due & ~settle(model, rows)[0]
            if split:
                update(model, split, later._replace(table=_as_measured(model, cases, measured, is_labelled)))
        wrong = is_answered & are_wrong(keys_of_names(decisions.label), labels, classes, taxonomy)
        figures = {"wrong": wrong, "answered": is_answered, "audited": is_audited, "labelled": is_labelled}
        figures |= {"cost": model.prices.total(measured) + price * is_labelled, "tests": decisions.cost.to_numpy()}
        figures |= {f"measured {name}": has for name, has in zip(model.names, measured.T, strict=True)}
        parts.append(pd.DataFrame(figures).assign(label=np.array(classes, object)[labels.numpy()]))
    return pd.concat(parts, ignore_index=True)


def _as_measured(model: FittedModel, cases: Table, measured: torch.Tensor, is_labelled: torch.Tensor) -> Table:
    """With only the cells that the lab would have had."""
    known = dict.fromkeys(model.taxonomy.ranks if model.taxonomy else [model.layout.label], is_labelled)
    for modality, has in zip(model.modalities, measured.T, strict=True):
        known |= {name: has | known.get(name, has) for name in modality.columns}
    kept = {name: cases[name].where(is_known.numpy()) for name, is_known in known.items() if name in cases}
    return cases.holding(pd.DataFrame(dict(cases.cells.items()) | kept))


def _times(data: TableDataModule, name: str) -> np.ndarray:
    """(rows,) NaN where the cell is empty."""
    table = data.read_columns([name])
    by_type = column_type(table, name := str(table.column(name, "--by").name))
    require(name != data.label, f"--by names the label, {quote(name)}. Name a batch or a date.")
    found = f"--in_use needs an order, and {quote(name)} holds neither dates nor numbers."
    require(by_type["kind"] != "category", f"{found} Name another column, or number its values.")
    with table.naming_cases():
        return read_values(table, name, by_type).checked()


def _later_rows(
    data: TableDataModule, within_orders: bool, times: np.ndarray, is_fitted: np.ndarray, every: int
) -> np.ndarray:
    """Their positions, in order. Those of one time come at random, since a table may be sorted by class."""
    cases, is_later = data.read_cases(), ~is_fitted & ~np.isnan(times)
    present = torch.stack(list(cases.present.values()), 1)
    is_usable = ((cases.labels >= 0) & (present.any(1) if within_orders else present.all(1))).numpy()
    if left_out := int((~is_fitted & ~(is_later & is_usable)).sum()):
        warn(f"{left_out:,} rows lack their time, their label or a modality, and are not replayed.")
    rows = np.random.default_rng(seeds.global_seed()).permutation(np.flatnonzero(is_later & is_usable))
    found = f"After the first {is_fitted.sum():,} rows, which are for the fit, {len(rows):,} are left to replay."
    require(len(rows) >= _FEWEST_CASES, f"{found} Name a finer column with --by.")
    require(len(rows) <= _MOST_UPDATES * every, f"{found} That is over {_MOST_UPDATES:,} updates. Raise --every.")
    return rows[times[rows].argsort(kind="stable")]


def _history(data: TableDataModule, rows: np.ndarray) -> Table:
    cases = data.cases
    added = {} if cases.id_column else {"id": "row " + cases.ids}
    if cases.ordered is not None:
        names, nothing = list(cases.present), np.zeros(len(cases.present), bool)
        added[ORDERED] = [spell_order(order, nothing, names) for order in cases.ordered.numpy()]
    return cases.written.holding(cases.table.assign(**added)).take(rows)
