"""What a fit tells its user about its own rows and training."""

from collections.abc import Iterator

import torch
from scipy.stats import chi2_contingency
from torch import Tensor

from alma_lightning import drift
from alma_lightning.cases import UNLABELLED
from alma_lightning.errors import quote, some
from alma_lightning.training.features import FeatureStore

_BY_CHANCE = 0.001
_SMALLEST_GAP = 0.05  # between two mixes of classes, as a share of the rows
_FEWEST_ROWS_A_CLASS = 10


def discarded_tuning(store: FeatureStore) -> Iterator[str]:
    for encoder in store.encoders:
        if encoder.fitted.get("tuned") is False:
            found = f"Training did not improve {quote(encoder.modality.name)} on the validation rows"
            yield f"{found}, so it keeps its first weights. Try a lower `learning_rate`, or set `training: frozen`."


def biased_calibration(store: FeatureStore) -> Iterator[str]:
    """Do the rows that calibrate stand for all cases? Where a lab tests only some in full, those are the sickest."""
    present, labels = store.present, store.cases.labels.maximum(store.cases.hidden)
    complete = store.cases.walkable()
    columns = []
    for encoder, has in zip(store.encoders, present.T, strict=True):
        if (has & ~complete).any() and not encoder.trainable:
            features = store.features_of(encoder)
            columns += encoder.drifted_columns(features[complete], drift.profile(features[has & ~complete]))
    differences = [f"column {some(columns)}"] if columns else []
    if _mixes_differ(labels[labels != UNLABELLED], complete[labels != UNLABELLED]):
        differences.append(f"the label {quote(store.cases.layout.label)}")
    if differences:
        having = "every modality" if store.ordered is None else "any result"
        found = f"The rows with {having} look unlike the rest, in {' and in '.join(differences)}."
        remedy = " To calibrate on every record, set `within_orders`." * (store.ordered is None)
        yield f"{found} The promise covers only cases like those rows.{remedy}"


def _mixes_differ(labels: Tensor, complete: Tensor) -> bool:
    if min(complete.sum(), (~complete).sum()) < drift.FEWEST_ROWS:
        return False
    rare = labels.bincount()[labels] < _FEWEST_ROWS_A_CLASS
    classes, pooled = labels.masked_fill(rare, UNLABELLED).unique(return_inverse=True)
    counts = torch.stack([pooled[rows].bincount(minlength=len(classes)) for rows in (complete, ~complete)])
    shares = counts / counts.sum(1, keepdim=True)
    gap = (shares[0] - shares[1]).abs().sum() / 2
    return bool(gap > _SMALLEST_GAP and chi2_contingency(counts.numpy()).pvalue < _BY_CHANCE)
