"""Verified specimens for a search of references: a reference is never renamed in silence, and each is tried."""

from collections.abc import Iterator

import numpy as np
import torch

from alma_lightning.errors import quote, require, some
from alma_lightning.inference.learnt import LearntRows
from alma_lightning.inference.model import FittedModel
from alma_lightning.predictors.reference import ReferencePredictor
from alma_lightning.updating.classes import classes_with
from alma_lightning.updating.later import Later

TO_CORRECT = "To correct one, change it in the table and fit again."


def require_same_names(model: FittedModel, specimens: Later) -> None:
    """Of those that are references already."""
    assert isinstance(model.predictor, ReferencePredictor)
    known: dict[str, int] = {}
    for modality, search in enumerate(model.predictor.searches):
        known |= zip(model.predictor.ids_of(modality), search.labels.tolist(), strict=True)
    classes, _, labels = classes_with(model, specimens.table)
    given = zip(specimens.ids, labels.tolist(), strict=True)
    renamed = some(
        name
        for name, label in given
        if label >= 0 and known.get(name, label) != label and not model.terms.is_unnamed(classes[label])
    )
    require(not renamed, f"{specimens.table.source} gives {renamed} another name than the model has. {TO_CORRECT}")


def conflicts(model: FittedModel, specimens: Later, rows: LearntRows) -> Iterator[str]:
    """Say of each specimen that does not come back under its own name what stands in its way."""
    assert isinstance(model.predictor, ReferencePredictor)
    decided, names = model.decider().decide(specimens.table), np.array(model.classes, object)[rows.labels.numpy()]
    is_named = ~np.vectorize(model.terms.is_unnamed)(names)
    answers = names
    if model.taxonomy and (depth := model.terms.depth):
        answers = np.array([*model.taxonomy.names[depth], ""], object)[
            model.taxonomy.lineage[rows.labels, depth].numpy()
        ]
    places = torch.from_numpy(np.flatnonzero(is_named & (decided.label != answers)))
    odd = rows.take(places)
    rivals = model.predictor.closest(odd.features.split(model.predictor.widths, 1), odd.present, odd.labels)
    for place, row in enumerate(places.tolist()):
        decision = decided.iloc[row]
        answer = f"comes back as {quote(decision.label)}" if decision.label else f"gets no answer ({decision.reason})"
        said = f"{quote(rows.ids[row])} is {quote(names[row])}, but {answer}."
        if (label := rivals.labels[place]) >= 0:
            rival = f"{quote(model.classes[label])} ({rivals.ids[place] or 'a reference'})"
            said += f" The nearest with another name is {rival}, at a similarity of {rivals.similarity[place]:g}."
        yield said
