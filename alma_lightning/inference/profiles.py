"""What each modality looked like in the calibration rows, and whether an input has drifted from that."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import pandas as pd
import torch
from torch import Tensor

from alma_lightning import drift
from alma_lightning.conformal.routes import Outcome, Routes
from alma_lightning.errors import quote, some, warn
from alma_lightning.modalities import Encoder

_MOST_CELLS = 64  # of one class each
_BY_AUDITS = "The guarantee rests on the audits now, so find their classes and run `alma update`."
_DEEPEST = 3  # purchases after a modality. Longer routes count alike
_OTHER = -1  # the classes that have too few rows for a cell of their own


class Profile(NamedTuple):
    """A cell has ten rows at least, and so has the difference of two, so it gives away no case."""

    features: Tensor  # (features,) the places of those that are watched
    counts: Tensor  # (cells, features, bins)
    groups: Tensor  # (cells,)
    classes: Tensor  # (classes,) which have a cell of their own. A batch of another class would look like no mixture


def profiles_of(
    encoders: Sequence[Encoder], features: Sequence[Tensor], routes: Routes, end: Outcome, classes: int
) -> list[Profile | None]:
    """From rows that have walked until they stopped. A cell has those of one stratum and class that went on so far."""
    profiles: list[Profile | None] = []
    for modality, encoder in enumerate(encoders):
        rows, watched = routes.bought[:, modality].nonzero()[:, 0], encoder.watched_features()
        later = (routes.bought.sum(1) - routes.bought_up_to(modality).sum(1)).clamp_max(_DEEPEST)
        kinds = torch.stack([routes.labels, later.where(end.answered, _DEEPEST + 1), routes.strata], 1)[rows]
        cells = _cells(kinds) if len(rows) and len(watched) else []
        if not (named := [int(kinds[cell[0], 0]) for cell in cells if kinds[cell[0], 0] != _OTHER]):
            profiles.append(None)
            continue
        cells = _with_those_that_went_further(cells, kinds)
        counts = torch.stack([drift.histogram(features[modality][rows[cell]][:, watched]) for cell in cells]).int()
        groups = torch.tensor([len(routes.groups[rows[cell]].unique()) for cell in cells])
        profiles.append(Profile(watched, counts, groups, torch.isin(torch.arange(classes), torch.tensor(named))))
    return profiles


def _cells(kinds: Tensor) -> list[Tensor]:
    """Each cell's rows. The classes in `kinds` (rows, 3) that get no cell become `_OTHER`, in place."""
    _, cell, sizes = kinds.unique(dim=0, return_inverse=True, return_counts=True)
    place = sizes.argsort(descending=True, stable=True).argsort()
    kinds[((sizes < drift.FEWEST_ROWS) | (place >= _MOST_CELLS))[cell], 0] = _OTHER
    _, cell, sizes = kinds.unique(dim=0, return_inverse=True, return_counts=True)
    return [(cell == number).nonzero()[:, 0] for number in (sizes >= drift.FEWEST_ROWS).nonzero()[:, 0]]


def _with_those_that_went_further(cells: list[Tensor], kinds: Tensor) -> list[Tensor]:
    """Hard cases may come alone. Easy ones may not, or a column that shifted towards easy values would pass."""
    label, later, stratum = torch.stack([kinds[cell[0]] for cell in cells]).T
    follows = (label == label[:, None]) & (stratum == stratum[:, None]) & (later >= later[:, None])
    return [torch.cat(list(compress(cells, included))) for included in follows.tolist()]


class DriftWatch:
    """Counts an input chunk by chunk, to judge the whole of it once."""

    def __init__(self, encoders: Sequence[Encoder], profiles: Sequence[Profile | None], is_audited: bool) -> None:
        self._encoders, self._is_audited = encoders, is_audited
        self._profiles = {modality: profile for modality, profile in enumerate(profiles) if profile}
        self._counts = {
            modality: torch.zeros(profile.counts.shape[1:]).long() for modality, profile in self._profiles.items()
        }
        self._groups = dict.fromkeys(self._profiles, 0)

    def add(self, features: Sequence[Tensor], routes: Routes, end: Outcome) -> None:
        likeliest = routes.beliefs_at(end).likeliest
        for modality, profile in self._profiles.items():
            rows = routes.bought[:, modality] & profile.classes[likeliest]
            self._counts[modality] += drift.histogram(features[modality][rows][:, profile.features])
            self._groups[modality] += len(routes.groups[rows].unique())

    def anew(self) -> "DriftWatch":
        profiles = [self._profiles.get(modality) for modality in range(len(self._encoders))]
        return DriftWatch(self._encoders, profiles, self._is_audited)

    def counts(self) -> tuple[dict[int, Tensor], dict[int, int]]:
        return self._counts, self._groups

    def add_counts(self, counts: dict[int, Tensor], groups: dict[int, int]) -> None:
        for modality in self._profiles:
            self._counts[modality] += counts[modality]
            self._groups[modality] += groups[modality]

    def finding(self) -> str:
        """A sentence that names the columns that have drifted, if any has."""
        found = []
        for modality, profile in self._profiles.items():
            unlike = drift.unlike_features(self._counts[modality], self._groups[modality], *profile[1:3])
            encoder = self._encoders[modality]
            if columns := dict.fromkeys(map(encoder.column_of, profile.features[unlike].tolist())):
                found.append(f"{quote(encoder.modality.name)} (column {some(columns, 3)})")
        return f"These cases have drifted from the calibration rows in {' and '.join(found[:3])}." if found else ""

    def finding_with_warning(self) -> str:
        if finding := self.finding():
            consequence = _BY_AUDITS if self._is_audited else "None has the guarantee."
            warn(f"{finding} {consequence} Check the units and the source.")
        return finding


def without_guarantee(decisions: pd.DataFrame, finding: str) -> pd.DataFrame:
    """The decisions of an input that has drifted, if there is such a `finding`. Those under audit keep theirs."""
    if not finding:
        return decisions
    promised = decisions.promised.where(decisions.audit != "", "no") if "audit" in decisions else "no"
    return decisions.assign(promised=promised, note=(f"{finding} " + decisions.note).str.rstrip())
