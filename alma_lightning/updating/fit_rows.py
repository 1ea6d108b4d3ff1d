"""How later cases stand to the rows of the fit, which the checkpoint's `split` lists."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Split
from alma_lightning.errors import quote, require, some, warn
from alma_lightning.files.ids import read_ids
from alma_lightning.files.related import named_groups
from alma_lightning.inference.audits import places_of
from alma_lightning.inference.learnt import OF_THE_FIT, LearntRows
from alma_lightning.inference.model import FittedModel
from alma_lightning.predictors.reference import ReferencePredictor
from alma_lightning.updating.classes import classes_with
from alma_lightning.updating.later import Later

SplitRecord = dict[str, Any]
_MOST_LACKING = 0.05  # of the fit's rows, from a table that has been corrected since


def used_by_the_fit(model: FittedModel, split: SplitRecord, later: Later) -> Tensor:
    """(cases,) A test row, or one of the pool, has taught and calibrated nothing."""
    if not model.layout.id_column:
        return torch.zeros(len(later.keys), dtype=torch.bool)
    rows, parts = model.require_rows(), split["split"]
    held_out = torch.isin(later.keys, split["keys"][(parts == Split.VALIDATION) | (parts == Split.CALIBRATION)])
    if model.predictor.retrains and rows.learnt:
        return held_out | torch.isin(later.keys, rows.learnt.keys[~rows.learnt.is_later])
    trained = torch.isin(later.keys, split["keys"][parts == Split.TRAIN]) & are_references(model, later)
    return held_out | (trained & ~torch.isin(later.keys, rows.track.keys) if rows.track else trained)


def are_references(model: FittedModel, later: Later) -> Tensor:
    """(cases,) A checkpoint that kept no ids cannot tell, and counts each as one."""
    assert isinstance(model.predictor, ReferencePredictor)
    known = {name for modality in range(len(model.names)) for name in model.predictor.ids_of(modality)}
    return torch.tensor([name in known for name in later.ids], dtype=torch.bool) | ("" in known)


def groups_of(model: FittedModel, split: SplitRecord, later: Later) -> Tensor:
    """(cases,) A row of the fit's table keeps the one that it had there."""
    column = model.layout.group if model.layout.group in later.table else None
    if (
        model.layout.group
        and not column
        and any(name in later.table for modality in model.modalities for name in modality.columns)
    ):
        found = f"{later.table.source} has no column {quote(model.layout.group)}, so each case is a group of its own."
        warn(f"{found} If any shares one with a row of the fit, the thresholds will be too bold. Add the column.")
    named = torch.tensor(seeds.keys_of(named_groups(later.table.cells, later.ids, column)))
    if not model.layout.id_column:
        return named
    earlier = dict(zip(split["keys"].tolist(), split["groups"].tolist(), strict=True))
    return torch.tensor(list(map(earlier.get, later.keys.tolist(), named.tolist())), dtype=torch.long)


def are_copies(model: FittedModel, rows: LearntRows) -> Tensor:
    """(rows,) Where the fit had no ids, its rows are known by their features."""
    held_out = model.require_rows()
    if model.layout.id_column:
        return torch.zeros(len(rows.keys), dtype=torch.bool)
    known = [torch.cat(part.features, 1) for part in (held_out.tuning, held_out.calibration)]
    known += [held_out.learnt.features[~held_out.learnt.is_later]] if held_out.learnt else []
    of_the_fit, of_later = (
        [row.tobytes() for row in features.numpy()] for features in (torch.cat(known), rows.features)
    )
    return torch.tensor(pd.Index(of_later).isin(of_the_fit))


def calibrating(split: SplitRecord, groups: Tensor) -> Tensor:
    """A calibration row that found its own group among the training rows would make the thresholds too bold."""
    return torch.isin(groups, split["groups"][split["split"] == Split.CALIBRATION])


def warn_of_calibrating_groups(later: Later, related: Tensor, is_all_there_is: bool) -> None:
    found = f"The groups of {some(later.ids[related.numpy()])} calibrate this model, so it cannot learn from those."
    remedy = "Add them to your table, and fit again."
    require(not is_all_there_is, f"{found} {remedy}")
    if related.any():
        warn(f"{found} They are left out. {remedy}")


def count_as_training_rows(split: SplitRecord, keys: Tensor, groups: Tensor) -> None:
    """So that `alma test` never takes them, or the rest of their groups, for new cases."""
    parts = split["split"].masked_fill(
        torch.isin(split["groups"], groups) & (split["split"] == Split.TEST), Split.UNUSED
    )
    is_new = ~torch.isin(keys, split["keys"])
    padding = (0, int(is_new.sum()))
    split["split"] = pad(parts.masked_fill(torch.isin(split["keys"], keys), Split.TRAIN), padding, value=Split.TRAIN)
    split["keys"] = torch.cat([split["keys"], keys[is_new]])
    split["groups"] = torch.cat([split["groups"], groups[is_new]])
    split["marks"] = {name: pad(marks, padding) for name, marks in split["marks"].items()}


def recall_fit_rows(model: FittedModel, split: SplitRecord, table: Later, bought: dict[str, Any]) -> None:
    """For a checkpoint that has not kept them. The `table` is the fit's, and the labels `bought` are its ledger."""
    keys = table.keys if model.layout.id_column else torch.tensor(seeds.keys_of(read_ids(table.table, None)))
    places = places_of(keys, split["keys"])
    wanted, parts = split["split"] <= Split.VALIDATION, split["split"][places].where(places >= 0, Split.UNUSED)
    lacking = int(wanted.sum() - (parts <= Split.VALIDATION).sum())
    found = f"{table.table.source} lacks {lacking:,} of the {wanted.sum():,} rows that this model has learnt from."
    require(lacking <= _MOST_LACKING * wanted.sum(), f"{found} Give the table of its fit.")
    labels = classes_with(model, table.table)[2]
    names = table.ids if model.layout.id_column else read_ids(table.table, None)
    paid_for = torch.tensor([bought.get(name, {}).get("label", UNLABELLED) for name in names])
    labels = labels.where((labels != UNLABELLED) & (labels < len(model.classes)), paid_for)
    rows = ((parts <= Split.VALIDATION) & (labels != UNLABELLED)).nonzero()[:, 0]
    learnt = table.take(rows).encoded(labels[rows], split["groups"][places[rows]], torch.full_like(rows, OF_THE_FIT))
    learnt = learnt._replace(keys=keys[rows], validates=parts[rows] == Split.VALIDATION)
    model.held_out = model.require_rows()._replace(learnt=learnt)
