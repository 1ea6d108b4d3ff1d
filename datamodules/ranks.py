"""A table's columns of coarser labels, as a taxonomy."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED
from alma_lightning.files.cells import positions, text
from alma_lightning.files.table import Table
from alma_lightning.files.taxa import read_taxa
from alma_lightning.taxonomy import Taxonomy


class Ranks:
    def __init__(
        self, table: Table, lineages: pd.Series | None, counted: np.ndarray, added: dict[str, dict[str, str]]
    ) -> None:
        """`table` has the label and the ranks. Only the `counted` rows (rows,) are read."""
        of_rows = pd.DataFrame({rank: text(column).where(counted) for rank, column in table.cells.items()})
        lines = [{of_rows.columns[0]: name} | taxa for name, taxa in added.items()]
        both = pd.concat([of_rows, pd.DataFrame(lines, range(-len(added), 0), of_rows.columns, dtype="str")])
        self._taxa = read_taxa(table.holding(both), None if lineages is None else lineages.reindex(both.index))
        self._rows = len(table)
        self.labels = self._taxa.names.iloc[: self._rows, 0]

    def taxonomy(self, classes: list[str]) -> tuple[Taxonomy, Tensor]:
        """With an unnamed class for each taxon that some row stops at. Also returns each such row's class (rows,)."""
        of_rows, is_unnamed = self._taxa.classes(), self._taxa.names.iloc[:, 0].isna()
        classes = [*classes, *of_rows[is_unnamed].dropna().unique()]
        places = positions(of_rows, classes)
        coarse = np.where(is_unnamed, places, UNLABELLED)[: self._rows]
        return Taxonomy.of(classes, self._taxa, places), torch.from_numpy(coarse)
