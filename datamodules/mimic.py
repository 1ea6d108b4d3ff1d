"""MIMIC-IV (Johnson et al., 2023): from the hospital's tables to one row for each stay."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal

import yaml

from alma_lightning.cases import Cases
from alma_lightning.errors import InputError, require, require_positive, some
from alma_lightning.files.atomic import mode_like, replacing
from alma_lightning.files.readers import read_table
from alma_lightning.files.table import Table
from alma_lightning.modalities import Modality
from alma_lightning.seeds import digest

from .mimic_stays import CHART, TABLES, Diagnosis, Recipe, build
from .table import TableDataModule

_RECIPE_VERSION = 2  # raise it when the same sources and settings would give another table
_FEWEST_STAYS = 2000


class MimicDataModule(TableDataModule):
    """Chart, laboratory and microbiology for each stay, split by patient. Research software, not a medical device.

    A list left null is taken from the bundled `mimic-variables.yaml`.

    Args:
        path: The download's folder `hosp`, or the folder that holds it.
        hours: The decision time, in hours after admission. Results known later are not used. Null means discharge.
        diagnoses: The classes, most severe first: a stay with several gets the first.
        laboratory: A name and the `itemid` of each laboratory variable.
        tests: Microbiology tests, by `test_name`.
        organisms: Organisms, by words that `org_name` has.
        antibiotics: Susceptibility tests, by `ab_name`.
        costs: The prices of the chart, the laboratory and microbiology.
        encoding: Ranks with flags for missing results, or the paper's z-scores with mean imputation.
    """

    def __init__(
        self,
        path: str | Path,
        hours: float | None = 72,
        diagnoses: list[Diagnosis] | None = None,
        laboratory: dict[str, int] | None = None,
        tests: list[str] | None = None,
        organisms: list[str] | None = None,
        antibiotics: list[str] | None = None,
        costs: Sequence[float] = (1, 10, 30),
        encoding: Literal["rank", "standard"] = "rank",
        **settings: Any,
    ) -> None:
        require_positive(hours=hours)
        require(len(costs) == 3, "`costs` takes three prices: chart, laboratory and microbiology.")
        given: dict[str, Any] = {"diagnoses": diagnoses, "laboratory": laboratory}
        given |= {"tests": tests, "organisms": organisms, "antibiotics": antibiotics}
        chosen = yaml.safe_load((files("alma_lightning.configs") / "mimic-variables.yaml").read_text("utf-8"))
        chosen |= {name: value for name, value in given.items() if value is not None}
        listed = chosen["diagnoses"]
        chosen["diagnoses"] = [entry if isinstance(entry, Diagnosis) else Diagnosis(**entry) for entry in listed]
        self.recipe = Recipe(hours, **chosen)
        columns = {"chart": CHART, "laboratory": ["lab *"], "microbiology": ["micro *"]}
        modalities = [Modality(n, cost, columns[n], encoding=encoding) for n, cost in zip(columns, costs, strict=True)]
        super().__init__(path, label="diagnosis", modalities=modalities, id="hadm_id", group="subject_id", **settings)

    def _read(self) -> Table:
        sources = self._sources()
        stamps = [(str(file.absolute()), file.stat().st_size, file.stat().st_mtime_ns) for file in sources.values()]
        key = digest((_RECIPE_VERSION, self.recipe, stamps))
        prepared = self.cache / "mimic" / f"{key}.parquet"
        if not prepared.exists():
            table = build(sources, self.recipe, self.cache)
            with replacing(prepared, mode_like(*sources.values())) as draft:
                table.to_parquet(draft, index=False)
        return read_table(prepared, ["*"])

    def _sources(self) -> dict[str, Path]:
        folder = self.path / "hosp" if (self.path / "hosp").is_dir() else self.path
        found = {n: file for n in TABLES for end in (".csv.gz", ".csv") if (file := folder / f"{n}{end}").is_file()}
        if missing := some(name for name in TABLES if name not in found):
            raise InputError(f"{folder} has no .csv or .csv.gz for {missing}. Give the path of MIMIC-IV's `hosp`.")
        return found

    def _notes(self, cases: Cases) -> list[str]:
        small = f"With {len(cases.ids):,} stays, this run shows that the job works."
        small += " It is too small to measure accuracy."
        return [small] if len(cases.ids) < _FEWEST_STAYS else []
