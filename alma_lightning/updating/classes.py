"""The classes of later cases, among which some may be new."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.files.cells import NO_VALUE, PENDING, positions, spellings, text
from alma_lightning.files.lineages import LINEAGE
from alma_lightning.files.table import Table
from alma_lightning.files.taxa import read_taxa
from alma_lightning.inference.model import FittedModel
from alma_lightning.taxonomy import Taxonomy

_NOT_KNOWN = ["", *NO_VALUE, PENDING, "unknown"]  # unless it is a class already


def classes_with(model: FittedModel, specimens: Table) -> tuple[list[str], Taxonomy | None, Tensor]:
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
    known, later = list(names.iloc[: len(old)]), names.iloc[len(old) :]
    spaced = {name.replace("_", " "): name for name in known}  # SINTAX has Aus_alba for Aus alba
    later = later.where(later.isin(known), later.str.replace("_", " ").map(spaced).fillna(later))
    classes, labels = _extended(old, known, later.astype("str"))
    places = np.concatenate([np.arange(len(old)), labels])
    return classes, Taxonomy.of(classes, taxa, places), torch.from_numpy(labels)


def _extended(classes: list[str], as_read_now: list[str], names: pd.Series) -> tuple[list[str], np.ndarray]:
    """A new homonym changes how a known class is read, but not what it is called."""
    is_a_mark = names.str.lower().isin(_NOT_KNOWN).to_numpy()
    is_named = (names != "").to_numpy() & ((positions(names, as_read_now) >= 0) | ~is_a_mark)
    new = sorted(set(spellings(names[is_named & (positions(names, as_read_now) < 0)]).values()))
    return [*classes, *new], np.where(is_named, positions(names, [*as_read_now, *new]), -1)
