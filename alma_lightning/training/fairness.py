"""Do the rows that calibrate stand for new cases? Where they plainly do not, there is no guarantee, and `fit` stops."""

import torch
from scipy.stats import chi2_contingency
from torch import Tensor

from alma_lightning import drift
from alma_lightning.cases import UNLABELLED, Cases
from alma_lightning.errors import quote, require, some
from alma_lightning.predictors.base import thinned
from alma_lightning.training.features import FeatureStore

_BY_CHANCE = 1e-4
# Between the complete rows and all, as a share of the rows. A few odd rows that lack a test bias nothing.
_HARMLESS_IN_A_COLUMN, _HARMLESS_IN_THE_MIX = 0.05, 0.02
_FEWEST_ROWS_A_CLASS = 10


def require_named_groups(cases: Cases) -> None:
    found = f"Rows of {cases.written.source} share values of {some(cases.likely_groups)}, as one patient's rows would."
    name = next(iter(cases.likely_groups), "")
    remedy = (
        f"Set `group: {name}`, or the guarantee fails for new patients. If the rows are unrelated, set `group: false`."
    )
    require(not cases.likely_groups, f"{found} {remedy}")


def check_complete_rows(store: FeatureStore, is_binding: bool) -> list[str]:
    """Where a lab tests only some cases in full, those are the sickest. Returns a note, unless it `is_binding`."""
    if store.ordered is not None or not (differences := _differences(store)):
        return []
    found = f"The rows with every modality look unlike the rest, in {' and in '.join(differences)}"
    choices = (
        "Set `within_orders: true`, so that every record calibrates. Or measure a random sample in full, and mark it "
        "as calibration in a `split_column`. If only cases like those rows will come, remove the others."
    )
    require(not is_binding, f"{found}, so a guarantee from them would fail. {choices}")
    return [f"{found}. The figures hold only for cases like the calibration rows."]


def _differences(store: FeatureStore) -> list[str]:
    cases, labels = store.cases, store.cases.labels.maximum(store.cases.hidden)
    unqueried = store.labels == cases.labels  # a query's cases are measured in full because they are hard
    if cases.queried is not None:
        unqueried &= ~cases.queried
    complete, lacking = cases.walkable() & unqueried, ~cases.walkable() & unqueried & store.present.any(1)
    if min(complete.sum(), lacking.sum()) < drift.FEWEST_ROWS:
        return []
    known = (labels != UNLABELLED) & (complete | lacking)
    pooled = labels[known].masked_fill(labels[known].bincount()[labels[known]] < _FEWEST_ROWS_A_CLASS, UNLABELLED)
    classes, pooled = pooled.unique(return_inverse=True)
    counts = torch.stack([pooled[rows[known]].bincount(minlength=len(classes)) for rows in (complete, lacking)])
    # The share of rows that do not calibrate, in all or in the class that loses most.
    lost = max([float(lacking.sum() / (lacking | complete).sum()), *(counts[1] / (counts.sum(0) + 10)).tolist()])
    columns: list[str] = []
    for encoder, has in zip(store.encoders, store.present.T, strict=True):
        if (has & lacking).any() and not encoder.trainable and len(watched := encoder.watched_features()):
            samples = [thinned(rows.nonzero()[:, 0]) for rows in (has & lacking, complete)]
            observed, usual = (drift.histogram(store.features_of(encoder)[rows][:, watched]) for rows in samples)
            groups = [len(cases.groups[rows].unique()) for rows in samples]
            gap = max(drift.SMALLEST_GAP, _HARMLESS_IN_A_COLUMN / lost)
            unlike = drift.unlike_features(observed, groups[0], usual[None], torch.tensor(groups[1:]), gap, _BY_CHANCE)
            columns += dict.fromkeys(map(encoder.column_of, watched[unlike].tolist()))
    mixes = [f"the label {quote(cases.layout.label)}"] * _mixes_differ(counts)
    return [f"column {some(columns)}"] * bool(columns) + mixes


def _mixes_differ(counts: Tensor) -> bool:
    """`counts` (2, classes) has the complete rows, and the others."""
    if counts.sum(1).min() < drift.FEWEST_ROWS:
        return False
    gap = (counts[0] / counts[0].sum() - counts.sum(0) / counts.sum()).abs().sum() / 2
    return bool(gap > _HARMLESS_IN_THE_MIX and chi2_contingency(counts.numpy()).pvalue < _BY_CHANCE)
