"""Verified specimens become references. They never calibrate, since a lab verifies the doubtful ones."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.errors import InputError, quote, require, some
from alma_lightning.files.cells import positions, spellings, text
from alma_lightning.files.labels import require_no_bars
from alma_lightning.files.lineages import LINEAGE
from alma_lightning.files.table import Table
from alma_lightning.files.taxa import read_taxa
from alma_lightning.inference.model import FittedModel
from alma_lightning.planning.calibrating import recalibrate
from alma_lightning.predictors.reference import ReferencePredictor
from alma_lightning.taxonomy import Taxonomy


class Update:
    """Making one changes nothing yet. `specimens` has the model's own columns, and may lack coarser ranks."""

    def __init__(self, model: FittedModel, specimens: Table, ids: pd.Series, groups: Tensor) -> None:
        self.model, self.predictor = model, references_of(model)
        self.specimens, self.ids, self.groups = specimens, ids, groups
        self.classes, self.taxonomy, self.labels = _classes_with(model, specimens)
        self.new_classes, source = self.classes[len(model.classes) :], specimens.source
        require_no_bars(self.new_classes)
        nameless = ids[(self.labels < 0).numpy()]
        require(not len(nameless), f"{source} has no {quote(model.layout.label)} for {some(nameless)}. Name them.")
        encoded, self.present = model.decider().encode(specimens)
        self.features = list(encoded.features)
        unmeasured = ids[~self.present.any(1).numpy()]
        require(not len(unmeasured), f"{source} has no measurement for {some(unmeasured)}. Add one, or remove them.")

    def apply(self) -> None:
        self.model.grow_classes(self.classes, self.taxonomy)
        for modality, (features, has) in enumerate(zip(self.features, self.present.T, strict=True)):
            ids = list(self.ids[has.numpy()])
            self.predictor.add(modality, features[has], self.labels[has], self.groups[has], ids)
        held_out = self.model.require_rows()
        added = torch.stack([self.labels, self.groups]).unique(dim=1)[0].bincount(minlength=len(self.classes))
        added[: len(held_out.trained)] += held_out.trained
        self.model.held_out = held_out._replace(trained=added)
        recalibrate(self.model, {}, {})

    def conflicts(self) -> Iterator[str]:
        """Say of each specimen that does not come back under its own name what stands in its way."""
        decided = self.model.decider().decide(self.specimens)
        names = np.array(self.classes, object)[self.labels.numpy()]
        is_named = ~np.vectorize(self.model.terms.is_unnamed)(names)
        rows = torch.from_numpy(np.flatnonzero(is_named & (decided.label != names)))
        rivals = self.predictor.closest([own[rows] for own in self.features], self.present[rows], self.labels[rows])
        for place, row in enumerate(rows.tolist()):
            own = decided.iloc[row]
            answer = f"comes back as {quote(own.label)}" if own.label else f"gets no answer ({own.reason})"
            said = f"{quote(self.ids.iloc[row])} is {quote(names[row])}, but {answer}."
            if (label := rivals.labels[place]) >= 0:
                rival = f"{quote(self.classes[label])} ({rivals.ids[place] or 'a reference'})"
                said += f" The nearest with another name is {rival}, at a similarity of {rivals.similarity[place]:g}."
            yield said


def references_of(model: FittedModel) -> ReferencePredictor:
    """Refuse a model that cannot take more."""
    if not isinstance(model.predictor, ReferencePredictor):
        raise InputError("Only NearestReference takes new rows. Add them to your table, and fit again.")
    model.require_rows()
    return model.predictor


def relabelled(model: FittedModel, specimens: Table, ids: pd.Series) -> list[str]:
    """Those of these specimens that are references already, under another class."""
    predictor = references_of(model)
    known: dict[str, int] = {}
    for modality, search in enumerate(predictor.searches):
        known |= zip(predictor.ids_of(modality), search.labels.tolist(), strict=True)
    classes, _, labels = _classes_with(model, specimens)
    given = zip(ids, labels.tolist(), strict=True)
    return [name for name, own in given if known.get(name, own) != own and not model.terms.is_unnamed(classes[own])]


def _classes_with(model: FittedModel, specimens: Table) -> tuple[list[str], Taxonomy | None, Tensor]:
    """The model's classes and then the new ones, their taxonomy, and each specimen's class (rows,) or -1."""
    old = model.classes
    if not model.taxonomy:
        names = text(specimens[model.layout.label])
        classes, labels = _extended(old, old, names)
        return classes, None, torch.from_numpy(labels)
    cells = pd.concat([model.taxonomy.as_cells(), specimens.cells.reindex(columns=model.taxonomy.ranks).astype("str")])
    written = specimens[LINEAGE] if model.taxonomy.written and LINEAGE in specimens else [""] * len(specimens)
    taxa = read_taxa(specimens.holding(cells), pd.Series([*model.taxonomy.lineages(), *written]))
    names = taxa.classes().fillna("")
    classes, labels = _extended(old, list(names.iloc[: len(old)]), names.iloc[len(old) :])
    places = np.concatenate([np.arange(len(old)), labels])
    return classes, Taxonomy.of(classes, taxa, places), torch.from_numpy(labels)


def _extended(classes: list[str], as_read_now: list[str], names: pd.Series) -> tuple[list[str], np.ndarray]:
    """A new homonym changes how a known class is read, but not what it is called."""
    is_named = (names != "").to_numpy()
    new = sorted(set(spellings(names[is_named & (positions(names, as_read_now) < 0)]).values()))
    return [*classes, *new], np.where(is_named, positions(names, [*as_read_now, *new]), -1)
