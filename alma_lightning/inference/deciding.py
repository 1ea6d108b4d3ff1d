"""A table of cases in, a table of decisions out."""

from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch import Tensor

from alma_lightning import drift
from alma_lightning.conformal.guarantees import NOTHING
from alma_lightning.errors import quote, some, warn
from alma_lightning.files.headers import probably_renamed, select_columns
from alma_lightning.files.problems import naming_cases, rows_named, source_of
from alma_lightning.inference.measurements import Acquire, Measurements
from alma_lightning.inference.naming import Names, name_cases
from alma_lightning.inference.strata import strata_in
from alma_lightning.policy.walk import Steps, walk
from alma_lightning.predictors.opinions import classes_at, places_for, set_sizes

if TYPE_CHECKING:
    from alma_lightning.inference.model import FittedModel

MOST_NAMED_IN_A_SET = 20  # with ranks, or beyond 1,000 classes
_CHUNK_NUMBERS = 4_000_000
_DRIFT_CHUNKS, _DRIFT_ROWS_A_CHUNK = 100, 1000
_TEXT = pd.api.types.pandas_dtype("str")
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
    NOVEL = 3


class Decider:
    """Decides on one table after another, and keeps a sample of their first modality to check for drift."""

    def __init__(self, model: "FittedModel", acquire: Acquire | None) -> None:
        self.model, self.encoders, self.calibrated = model, list(model.encoders), model.calibrated
        self.classes, self.layout, self.names, self.acquire = model.classes, model.layout, model.names, acquire or {}
        columns = [name for modality in model.modalities for name in modality.columns]
        strata = [model.layout.strata] if model.layout.strata and model.layout.strata not in columns else []
        self.columns = [*columns, *strata, model.layout.id_column or "id"]
        self._decided = 0
        self._hinted: set[int] = set()
        self._sampled: list[Tensor] = []

    @torch.no_grad()
    def decide(self, cases: pd.DataFrame) -> pd.DataFrame:
        numbers_a_row = sum(encoder.width + places_for(len(self.classes)) for encoder in self.encoders)
        size = max(_CHUNK_NUMBERS // numbers_a_row, 100)
        if len(cases) <= size:
            return self._decide(cases)
        return pd.concat([self._decide(cases.iloc[first : first + size]) for first in range(0, len(cases), size)])

    def warn_of_drift(self) -> None:
        if sum(map(len, self._sampled)) < drift.FEWEST_ROWS:
            return
        if features := drift.unlike_features(drift.profile(torch.cat(self._sampled)), self.calibrated.profile):
            encoder = self.encoders[self.calibrated.first_modality]
            where = f"{quote(encoder.modality.name)} (column {some(dict.fromkeys(map(encoder.column_of, features)))})"
            warn(f"These cases look unlike the calibration rows in {where}, so the promise may not hold for them.")

    def _decide(self, cases: pd.DataFrame) -> pd.DataFrame:
        table, calibrated = self.layout.blanked(select_columns(cases, self.columns)), self.calibrated
        measured = Measurements(self.encoders, cases, table, self.layout, self.acquire)
        believe, strata = self.model.predictor.believer(measured.features), self._strata(table)
        with naming_cases(table, self.layout.id_column), measured.problems:
            policy, thresholds, margins = calibrated.policy, calibrated.thresholds, calibrated.margins
            steps = walk(policy, len(table), len(self.classes), believe, thresholds, measured.read, margins, strata)
        self._hint_at_renamed_columns(table, steps.awaiting)
        if len(self._sampled) < _DRIFT_CHUNKS:
            first = measured.features[calibrated.first_modality][steps.modality[0] == calibrated.first_modality]
            self._sampled.append(first[:: len(table) // _DRIFT_ROWS_A_CHUNK + 1].clone())
        ids = table.get(self.columns[-1], pd.RangeIndex(self._decided + 1, self._decided + len(table) + 1))
        self._decided += len(table)
        output = self._output(steps, name_cases(self.model, steps, measured.features, strata), strata)
        return pd.DataFrame({"id": ids.array, **output}, index=cases.index, copy=False)

    def _strata(self, table: pd.DataFrame) -> Tensor | None:
        strata = strata_in(table, self.layout.strata, self.calibrated.strata)
        if strata is not None and self.calibrated.strata and (others := strata == len(self.calibrated.strata)).any():
            where = f"{source_of(table)}, {rows_named(table.index[others.numpy()])}"
            known = f"{quote(self.layout.strata)} is none of {some(self.calibrated.strata, 10)}"
            warn(f"{where}: {known}. Such a case gets the strictest thresholds, and no promise.")
        return strata

    def _hint_at_renamed_columns(self, table: pd.DataFrame, awaiting: Tensor) -> None:
        """Rather than have a measurement bought twice."""
        for modality in set(awaiting.unique().tolist()) - {NOTHING} - self._hinted:
            self._hinted.add(modality)
            for name in self.encoders[modality].modality.columns:
                if name not in table and (other := probably_renamed(table, name)):
                    lacking = f"{source_of(table)} has no column {quote(name)}"
                    warn(f"{lacking}, but has {quote(other)}. If that is it, rename it.")
                    break

    def _output(self, steps: Steps, names: Names, strata: Tensor | None) -> dict[str, Any]:
        final, guarantee, taxonomy = steps.final, self.calibrated.policy.guarantee, self.model.taxonomy
        stage, waiting, answered = steps.modality[final], steps.awaiting != NOTHING, names.rank >= 0
        begun, probabilities, failed = stage != NOTHING, steps.probabilities[final], steps.failed.any(1)
        decision = torch.where(answered, Decision.ANSWER, torch.where(waiting, Decision.ACQUIRE, Decision.ABSTAIN))

        ranked = probabilities.argsort(dim=1, descending=True, stable=True)
        probability = probabilities.gather(1, ranked[:, :1])[:, 0]
        within = probabilities.where(names.sets, 0).sum(1)
        probability = within.where(answered & ~names.novel, probability).where(begun, torch.nan)
        aleatoric, epistemic = (part[final].where(begun, torch.nan) for part in (steps.aleatoric, steps.epistemic))

        reason = torch.where(epistemic >= aleatoric, Reason.EPISTEMIC, Reason.ALEATORIC)
        reason = reason.masked_fill(~begun | (failed & ~waiting), Reason.MISSING).masked_fill(answered, _BLANK)
        promised = ~failed & (guarantee not in ("stage", "none"))
        if guarantee == "answers":  # only answers of one class were certified
            promised &= ~answered | ((names.sets.sum(1) == 1) & ~names.novel)
        if strata is not None:
            promised &= strata < len(self.calibrated.strata or ())
        taxa = taxonomy.names if taxonomy else [self.classes]
        labels = [
            taxa[rank][taxon] if rank >= 0 else ""
            for rank, taxon in zip(names.rank.tolist(), names.taxon.tolist(), strict=True)
        ]
        return {
            "decision": _spell([each.name.lower() for each in Decision], decision),
            "label": _column(labels),
            "set": self._spell_sets(names, ranked),
            "stage": _spell(self.names, stage),
            "next_modality": _spell(self.names, steps.awaiting),
            "cost": steps.spent[final].numpy().round(9),
            "aleatoric": aleatoric.numpy().round(6),
            "epistemic": epistemic.numpy().round(6),
            "reason": _spell([each.name.lower() for each in Reason], reason.masked_fill(names.novel, Reason.NOVEL)),
            "probability": probability.numpy().round(6),
            "bought": _spell_lists(self.names, steps.modality.T),
            "promised": _spell(["no", "yes"], promised.long()),
            "rank": _spell(taxonomy.ranks if taxonomy else [""], names.rank),
        }

    def _spell_sets(self, names: Names, ranked: Tensor) -> Any:
        members = classes_at(ranked, names.shortlist).where(names.sets.gather(1, ranked), _BLANK)
        if names.shortlist is None and not self.model.taxonomy:
            return _spell_lists(self.classes, members)
        members = members[:, :MOST_NAMED_IN_A_SET]
        more = set_sizes(names.sets, len(self.classes)) - (members != _BLANK).sum(1)
        return _spell_lists(self.classes, members, more)


def _spell(names: list[str], codes: Tensor) -> Any:
    """Names by their position (rows,)."""
    return _column(np.array([*names, ""], object)[codes.numpy()])


def _column(cells: Any) -> Any:
    return pd.arrays.ArrowStringArray(pa.array(cells, pa.large_string()), dtype=_TEXT)


def _spell_lists(names: list[str], codes: Tensor, more: Tensor | None = None) -> Any:
    """Each row's names (rows, places), joined by bars, and how many `more` there are. Each list is spelled once."""
    rows = torch.cat([codes, (torch.zeros(len(codes)).long() if more is None else more)[:, None]], 1).int().numpy()
    keys = pa.FixedSizeBinaryArray.from_buffers(pa.binary(4 * rows.shape[1]), len(rows), [None, pa.py_buffer(rows)])
    coded, lists = keys.dictionary_encode(), []
    for key in coded.dictionary.to_pylist():
        *own, rest = np.frombuffer(key, np.int32).tolist()
        lists.append("|".join([names[code] for code in own if code != _BLANK] + [f"+{rest} more"] * (rest > 0)))
    return _spell(lists, torch.from_numpy(coded.indices.to_numpy().astype(np.int64)))
