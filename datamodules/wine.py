"""The paper's small example, which comes with scikit-learn."""

from typing import Any, Literal

from alma_lightning.files.table import Table
from alma_lightning.modalities import Modality

from .table import TableDataModule

COLUMNS = [
    *("alcohol", "malic_acid", "ash", "alcalinity_of_ash", "magnesium", "total_phenols", "flavanoids"),
    *("nonflavanoid_phenols", "proanthocyanins", "color_intensity", "hue", "od280/od315_of_diluted_wines", "proline"),
]
_GROUPS = {"ignition": [2, 3, 5, 7], "visual": [10, 9], "chemical": [8, 6, 4, 11], "acidity": [12, 1, 0]}


class WineDataModule(TableDataModule):
    """178 wines of three cultivars (Forina et al.), in the paper's four modalities. Each variable costs 1.

    Args:
        validation: Rows that steer training. The paper has none, and trains on all 85.
        calibration: Rows that set the thresholds, or cross. auto is cross where that can run, and else the paper's 39.
        test: Rows that only report.
        initial_labels: Training labels to start from; the rest are hidden for the oracle. Null shows all.
        encoding: Ranks, or the paper's z-scores.
    """

    usual_calibration = 39

    def __init__(
        self,
        validation: float = 15,
        calibration: float | Literal["auto", "cross"] = "auto",
        test: float = 54,
        initial_labels: int | None = None,
        encoding: Literal["rank", "standard"] = "rank",
    ) -> None:
        modalities = [
            Modality(name, len(places), [COLUMNS[place] for place in places], encoding=encoding)
            for name, places in _GROUPS.items()
        ]
        sizes: dict[str, Any] = {"validation": validation, "calibration": calibration, "test": test}
        super().__init__("wine", "cultivar", modalities, initial_labels=initial_labels, **sizes)

    def _read(self) -> Table:
        from sklearn.datasets import load_wine  # slow to import

        wine = load_wine(as_frame=True)
        return Table(wine.data.assign(cultivar=wine.target_names[wine.target]))
