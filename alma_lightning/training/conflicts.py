"""The list of references to check, which `fit` writes beside its report."""

from pathlib import Path

import numpy as np
import pandas as pd

from alma_lightning.errors import some, warn
from alma_lightning.files.sheets import write_table
from alma_lightning.inference.model import FittedModel
from alma_lightning.predictors.reference import ReferencePredictor
from alma_lightning.references.conflicts import find_conflicts


def write_conflicts(model: FittedModel, file: Path, mode: int) -> None:
    if not isinstance(predictor := model.predictor, ReferencePredictor):
        return
    searched = [place for place, index in enumerate(predictor.indexes()) if index.nearly_equal]
    tables = [table for place in searched if len(table := _conflicts(model, predictor, place))]
    if tables:
        write_table(file, tables, mode)
        ids = pd.concat(tables).id.unique()
        counted = f"{len(ids):,} references are" if len(ids) > 1 else "1 reference is"
        found = f"{counted} closest to one with another name: {some(ids, 3)}."
        warn(f"{found} They may be mislabelled, or the marker may not tell their taxa apart. All are listed in {file}.")


def _conflicts(model: FittedModel, predictor: ReferencePredictor, modality: int) -> pd.DataFrame:
    estimator = predictor.estimators[modality]
    index, labels = estimator.index, estimator.labels.cpu()
    found = find_conflicts(index, estimator.points.cpu(), labels)
    ids, names = np.array(predictor.ids_of(modality), object), np.array(model.classes, object)[labels.numpy()]
    table = pd.DataFrame(
        {
            "id": ids[found.reference],
            "label": names[found.reference],
            "modality": model.names[modality],
            "nearest": ids[found.other],
            "its_label": names[found.other],
            "similarity": index.similarity(found.to_other.to_numpy()),
            "to_its_own": index.similarity(found.to_own.replace(np.inf, np.nan).to_numpy()),
        }
    )
    is_unnamed = table[["label", "its_label"]].map(model.terms.is_unnamed).any(axis=1)
    return table[~is_unnamed]
