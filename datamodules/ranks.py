"""A table's columns of coarser labels, as a taxonomy."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED
from alma_lightning.files.cells import positions, text
from alma_lightning.files.taxa import read_taxa
from alma_lightning.taxonomy import Taxonomy


class Ranks:
    def __init__(self, cells: pd.DataFrame, counted: np.ndarray, added_classes: list[str]) -> None:
        """`cells` are the label's and the ranks'. Only the `counted` rows (rows,) are read."""
        own = pd.DataFrame({rank: text(column).where(counted) for rank, column in cells.items()})
        added = pd.DataFrame({own.columns[0]: added_classes}, range(-len(added_classes), 0), dtype="str")
        both = pd.concat([own, added])
        both.attrs = cells.attrs
        self._taxa, self._rows = read_taxa(both), len(cells)
        self.labels = self._taxa.names.iloc[: self._rows, 0]
        self.labels.attrs = cells.attrs

    def taxonomy(self, classes: list[str]) -> tuple[Taxonomy, Tensor]:
        """With an unnamed class for each taxon that some row stops at. Also returns each such row's class (rows,)."""
        of_rows, is_unnamed = self._taxa.classes(), self._taxa.names.iloc[:, 0].isna()
        classes = [*classes, *of_rows[is_unnamed].dropna().unique()]
        places = positions(of_rows, classes)
        coarse = np.where(is_unnamed, places, UNLABELLED)[: self._rows]
        return Taxonomy.of(classes, self._taxa, places), torch.from_numpy(coarse)
