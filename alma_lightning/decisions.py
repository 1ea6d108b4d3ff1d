"""A table of cases in, a table of decisions out."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.acquisition.policy import Journey, Policy, Supply, outcome, walk
from alma_lightning.errors import InputError, quote
from alma_lightning.estimators import Belief
from alma_lightning.files.cells import naming_cases, source_of, text
from alma_lightning.files.tables import align, expand, select_columns
from alma_lightning.stages import Stages

Acquire = Mapping[str, Callable[[pd.DataFrame], Any]]
_CHUNK_NUMBERS = 4_000_000


class Desk:
    """Decides on one table after another, and keeps a sample of their first modality to check for drift."""

    def __init__(self, stages: Stages, policy: Policy, id_column: str | None, acquire: Acquire | None = None) -> None:
        self.stages, self.policy, self.id_column, self.acquire = stages, policy, id_column, acquire or {}
        self.wanted = [name for modality in stages.modalities for name in modality.columns] + [id_column or "id"]
        self.decided = 0
        self.seen: list[Tensor] = []
        stages.require_known(self.acquire)

    def decide(self, cases: pd.DataFrame) -> pd.DataFrame:
        numbers = sum(encoder.width for encoder in self.stages.encoders) + self.policy.following.numel()
        step = max(_CHUNK_NUMBERS // numbers, 100)
        return pd.concat([self._decide(cases.iloc[first : first + step]) for first in range(0, len(cases) or 1, step)])

    def _decide(self, cases: pd.DataFrame) -> pd.DataFrame:
        table = select_columns(cases, self.wanted)
        features = [torch.zeros(len(table), encoder.width) for encoder in self.stages.encoders]

        def obtain(stage: int, rows: Tensor) -> Tensor:
            supply = self._read(stage, table.iloc[rows.numpy()], features[stage], rows)
            absent = supply == Supply.ABSENT
            if absent.any() and self.stages.names[stage] in self.acquire:
                bought = self._buy(stage, cases.iloc[rows[absent].numpy()])
                supply[absent] = (self._read(stage, bought, features[stage], rows[absent]) > 0) * Supply.FAILED
            return supply

        def believe(stage: int, rows: Tensor, bought: int) -> Belief:
            return self.stages.believe(stage, self.stages.inputs(stage, features, rows, bought))

        with naming_cases(table, self.id_column):
            journey = walk(self.policy, len(table), believe, obtain)
        if len(self.seen) < 100:
            self.seen.append(features[0][journey.visited[0]][:: len(table) // 1000 + 1].clone())
        ids = table.get(self.wanted[-1], pd.RangeIndex(self.decided + 1, self.decided + len(table) + 1))
        self.decided += len(table)
        return pd.DataFrame({"id": ids.array, **self._columns(journey)}, index=cases.index)

    def _read(self, stage: int, table: pd.DataFrame, features: Tensor, rows: Tensor) -> Tensor:
        """Encode these rows' cells into `features`, and return each row's Supply."""
        encoder = self.stages.encoders[stage]
        modality = encoder.modality
        cells = table[[name for name in modality.columns if name in table]]
        empty, failed = map(torch.from_numpy, encoder.gaps(cells))
        supply = torch.where(failed, Supply.FAILED, empty * Supply.ABSENT)
        present = supply == Supply.PRESENT
        if present.any():
            for name in modality.columns:
                expand(table, name, f"modality {quote(modality.name)}")
            encoded = encoder(cells[present.numpy()])
            features[rows[present]] = encoded
            supply[present] = encoded[:, 0].isnan() * Supply.FAILED
        return supply

    def _buy(self, stage: int, cases: pd.DataFrame) -> pd.DataFrame:
        modality = self.stages.modalities[stage]
        values = self.acquire[modality.name](cases)
        if isinstance(values, pd.Series):
            values = values.to_frame(modality.columns[0])
        try:
            if not isinstance(values, pd.DataFrame):
                values = pd.DataFrame(values, columns=modality.columns)
            bought = align(values, cases, self.id_column)
        except (ValueError, TypeError) as error:
            shape = f"a row for each of its {len(cases)} cases, with {len(modality.columns)} columns"
            raise InputError(f"The function for {quote(modality.name)} must return {shape}.") from error
        bought.attrs = {"source": source_of(cases)}
        bought = select_columns(bought, modality.columns)
        expand(bought, modality.columns[0], f"from the function for {quote(modality.name)}")
        return bought

    def _columns(self, journey: Journey) -> dict[str, Any]:
        rows = torch.arange(journey.visited.shape[1])
        end = outcome(journey.routes(torch.zeros_like(rows)), self.policy.thresholds, self.policy.costs)
        begun, waiting = journey.visited.any(0), journey.awaiting >= 0
        answered = end.answered & begun
        ranked = journey.probabilities[end.stage, rows].argsort(dim=1, descending=True, stable=True)
        members = ranked.where(end.sets.gather(1, ranked) & begun[:, None], -1).numpy()
        aleatoric, epistemic = (
            u[end.stage, rows].where(begun, torch.nan) for u in (journey.aleatoric, journey.epistemic)
        )
        reason = torch.where(~begun | journey.deprived & ~waiting, 2, (epistemic >= aleatoric).long())
        return {
            "decision": _spell(["abstain", "acquire", "answer"], waiting + 2 * answered),
            "label": _spell(self.stages.classes, ranked[:, 0].where(answered, -1)),
            "set": self._sets(members),
            "stage": _spell(self.stages.names, end.stage.where(begun, -1)),
            "next_modality": _spell(self.stages.names, journey.awaiting),
            "cost": end.cost.numpy().round(9),
            "aleatoric": aleatoric.numpy().round(6),
            "epistemic": epistemic.numpy().round(6),
            "reason": _spell(["aleatoric", "epistemic", "missing"], reason.where(~answered, -1)),
        }

    def _sets(self, members: np.ndarray) -> Any:
        """Each distinct set is spelled once. `members` is (cases, classes), with -1 for a class left out."""
        codes, distinct = pd.factorize(np.array([row.tobytes() for row in members], dtype=object))
        names = ["|".join(self.stages.classes[k] for k in np.frombuffer(row, np.int64) if k >= 0) for row in distinct]
        return _spell(names, torch.from_numpy(codes))


def _spell(names: list[str], codes: Tensor) -> Any:
    """Names by position; -1 is empty."""
    return text(pd.Series([*names, ""])).array.take(codes.numpy() % (len(names) + 1))
