"""A table of cases in, a table of decisions out."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning import drift
from alma_lightning.cases import Layout
from alma_lightning.conformal.guarantees import NOTHING, final_sets
from alma_lightning.errors import quote, warn
from alma_lightning.files.headers import probably_renamed, select_columns
from alma_lightning.files.problems import naming_cases, source_of
from alma_lightning.inference.calibrated import Calibrated
from alma_lightning.inference.measurements import Acquire, Measurements
from alma_lightning.modalities import Encoder
from alma_lightning.policy.walk import Steps, walk
from alma_lightning.predictors.base import Predictor

_CHUNK_NUMBERS = 4_000_000
_DRIFT_CHUNKS, _DRIFT_ROWS_A_CHUNK = 100, 1000
_BLANK = -1  # the code of an empty cell in the output


class Decision(IntEnum):
    ABSTAIN = 0
    ACQUIRE = 1
    ANSWER = 2


class Reason(IntEnum):
    """Why a case has no answer."""

    ALEATORIC = 0
    EPISTEMIC = 1
    MISSING = 2


class Decider:
    """Decides on one table after another, and keeps a sample of their first modality to check for drift."""

    def __init__(
        self,
        encoders: Sequence[Encoder],
        predictor: Predictor,
        calibrated: Calibrated,
        classes: list[str],
        layout: Layout,
        acquire: Acquire | None,
    ) -> None:
        self.encoders, self.predictor, self.calibrated = encoders, predictor, calibrated
        self.classes, self.layout, self.acquire = classes, layout, acquire or {}
        self.names = [encoder.modality.name for encoder in encoders]
        self.columns = [name for encoder in encoders for name in encoder.modality.columns] + [layout.id_column or "id"]
        self._decided = 0
        self._hinted: set[int] = set()
        self._sampled: list[Tensor] = []

    def decide(self, cases: pd.DataFrame) -> pd.DataFrame:
        numbers_a_row = sum(encoder.width + len(self.classes) for encoder in self.encoders)
        size = max(_CHUNK_NUMBERS // numbers_a_row, 100)
        if len(cases) <= size:
            return self._decide(cases)
        return pd.concat([self._decide(cases.iloc[first : first + size]) for first in range(0, len(cases), size)])

    def warn_of_drift(self) -> None:
        if sum(map(len, self._sampled)) < drift.FEWEST_ROWS:
            return
        if drift.look_unlike(drift.profile(torch.cat(self._sampled)), self.calibrated.profile):
            name = quote(self.names[self.calibrated.first_modality])
            warn(f"These cases look unlike the calibration rows in {name}, so the promise may not hold for them.")

    def _decide(self, cases: pd.DataFrame) -> pd.DataFrame:
        table, calibrated = self.layout.blanked(select_columns(cases, self.columns)), self.calibrated
        measured = Measurements(self.encoders, cases, table, self.layout, self.acquire)
        believe = self.predictor.believer(measured.features)
        with naming_cases(table, self.layout.id_column), measured.problems:
            policy, thresholds, margins = calibrated.policy, calibrated.thresholds, calibrated.margins
            steps = walk(policy, len(table), len(self.classes), believe, thresholds, measured.read, margins)
        self._hint_at_renamed_columns(table, steps.awaiting)
        if len(self._sampled) < _DRIFT_CHUNKS:
            first = measured.features[calibrated.first_modality][steps.modality[0] == calibrated.first_modality]
            self._sampled.append(first[:: len(table) // _DRIFT_ROWS_A_CHUNK + 1].clone())
        ids = table.get(self.columns[-1], pd.RangeIndex(self._decided + 1, self._decided + len(table) + 1))
        self._decided += len(table)
        return pd.DataFrame({"id": ids.array, **self._output(steps)}, index=cases.index)

    def _hint_at_renamed_columns(self, table: pd.DataFrame, awaiting: Tensor) -> None:
        """Rather than have a measurement bought twice."""
        for modality in set(awaiting.unique().tolist()) - {NOTHING} - self._hinted:
            self._hinted.add(modality)
            for name in self.encoders[modality].modality.columns:
                if name not in table and (other := probably_renamed(table, name)):
                    lacking = f"{source_of(table)} has no column {quote(name)}"
                    warn(f"{lacking}, but has {quote(other)}. If that is it, rename it.")
                    break

    def _output(self, steps: Steps) -> dict[str, Any]:
        final = steps.final
        stage, waiting = steps.modality[final], steps.awaiting != NOTHING
        begun = stage != NOTHING
        widening = torch.where(waiting, 0, steps.widening)[:, None]
        sets = final_sets(steps.scores[final], steps.offsets[final], self.calibrated.thresholds[stage], widening)
        answered = begun & (sets.sum(1) == 1)
        decision = torch.where(answered, Decision.ANSWER, torch.where(waiting, Decision.ACQUIRE, Decision.ABSTAIN))

        ranked = steps.probabilities[final].argsort(dim=1, descending=True, stable=True)
        members = ranked.where(sets.gather(1, ranked) & begun[:, None], _BLANK)
        lowest_score = steps.scores[final].argmin(1)
        label = torch.where(answered, lowest_score, ranked[:, 0])
        probability = steps.probabilities[(*final, label)].where(begun, torch.nan)
        aleatoric = steps.aleatoric[final].where(begun, torch.nan)
        epistemic = steps.epistemic[final].where(begun, torch.nan)

        missing = ~begun | (steps.failed.any(1) & ~waiting)
        reason = torch.where(epistemic >= aleatoric, Reason.EPISTEMIC, Reason.ALEATORIC)
        reason = reason.masked_fill(missing, Reason.MISSING).masked_fill(answered, _BLANK)
        promised = ~steps.failed.any(1) & (self.calibrated.policy.guarantee != "stage")
        return {
            "decision": _spell([each.name.lower() for each in Decision], decision),
            "label": _spell(self.classes, label.where(answered, _BLANK)),
            "set": _spell_lists(self.classes, members),
            "stage": _spell(self.names, stage),
            "next_modality": _spell(self.names, steps.awaiting),
            "cost": steps.spent[final].numpy().round(9),
            "aleatoric": aleatoric.numpy().round(6),
            "epistemic": epistemic.numpy().round(6),
            "reason": _spell([each.name.lower() for each in Reason], reason),
            "probability": probability.numpy().round(6),
            "bought": _spell_lists(self.names, steps.modality.T),
            "promised": _spell(["no", "yes"], promised.long()),
        }


def _spell(names: list[str], codes: Tensor) -> Any:
    """Names by their position (rows,)."""
    return pd.array(np.array([*names, ""], dtype=object)[codes.numpy()], dtype="str")


def _spell_lists(names: list[str], codes: Tensor) -> Any:
    """Each row's names (rows, places), joined by bars. Each distinct list is spelled once."""
    which, distinct = pd.factorize(np.array([row.tobytes() for row in codes.numpy()], dtype=object))
    lists = ["|".join(names[code] for code in np.frombuffer(row, np.int64) if code != _BLANK) for row in distinct]
    return _spell(lists, torch.from_numpy(which))
