"""Calibrating `alpha_new`, on tuning rows whose whole class is left out.

Each class counts once. Each modality keeps its own part of the share by conformal risk control, and the parts add up,
so the bound holds whichever of them a case buys.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from alma_lightning.conformal.scores import group_weights, rows_needed
from alma_lightning.errors import require
from alma_lightning.guarantees import guarantee_for
from alma_lightning.inference.model import FittedModel
from alma_lightning.policy import AUTO, Prices, Terms
from alma_lightning.predictors.recognition import (
    FOLDS,
    Centres,
    Ranges,
    Recognition,
    Specimens,
    Witness,
    evidence_of,
)
from alma_lightning.references.index import Index

USUAL_ALPHA_NEW = 0.1
_FEWEST_CLASSES = 3  # one to leave out, and two to tell apart
_CLASS_FOLDS = 10
_MOST_AXES = 64
_MOST_ROWS = 3000
_STEPS = 40  # in which the share is dealt out
_ROUNDING = 1e-6  # a score that ties with a limit is not above it, whatever batch it was computed in


class _Trial(NamedTuple):
    """One modality's scores of the tuning rows, without their places and with them."""

    modality: int
    centres: list[Centres]
    weights: Tensor  # (2, 3)
    known: Tensor  # (2, rows)
    left_out: Tensor  # (2, rows)
    labels: Tensor  # (rows,)

    def witness(self, share: float, in_full: bool) -> Witness:
        """It vouches for at most this share of the left-out classes. Unless `in_full`, for no more than it needs to."""
        scores, order = self.left_out.sort(1, descending=True)
        passed = group_weights(self.labels)[order].cumsum(1) <= share * len(self.labels.unique()) + 1e-9
        limits = scores.gather(1, passed.sum(1, keepdim=True).clamp_max(scores.shape[1] - 1))[:, 0] + _ROUNDING
        if not in_full:
            least_known = self.known.where(self.known > limits[:, None], math.inf).amin(1)
            limits = ((limits + least_known) / 2).where(least_known.isfinite(), limits)
        known = (self.known[1] > limits[1]).double().mean().item()
        return Witness(self.modality, self.centres, self.weights, limits, known)


def recognition_for(model: FittedModel, terms: Terms, prices: Prices) -> Recognition | None:
    """None where `alpha_new` is lifted, or is left to its default and does not apply."""
    asked, predictor, guarantee = terms.alpha_new, model.predictor, guarantee_for(terms)
    has_taxa = bool(model.taxonomy or predictor.searches_references) and not predictor.asks_questions
    if asked is None or (asked == AUTO and not (has_taxa and guarantee.promises)):
        return None
    tuning, of_specimen = model.require_rows().tuning, (~predictor.circumstances).nonzero()[:, 0].tolist()
    kin = torch.arange(len(model.classes) + 1) if terms.kin is None else terms.kin
    specimens = Specimens(predictor.encoders, predictor.indexes, tuning.features, tuning.groups, tuning.ordered, kin)
    is_named = torch.tensor([not terms.is_unnamed(name) for name in model.classes])[tuning.labels]
    rows = is_named.nonzero()[:_MOST_ROWS, 0]
    rows_of = {modality: rows[specimens.within_reach(rows)[:, modality]] for modality in of_specimen}
    counts = {modality: len(kin[tuning.labels[reached]].unique()) for modality, reached in rows_of.items()}
    classes = max(counts.values(), default=0)
    needed = _FEWEST_CLASSES if asked == AUTO else max(rows_needed(float(asked)), _FEWEST_CLASSES)
    if classes < needed and asked == AUTO:
        return None
    require(of_specimen, "`alpha_new` needs a modality that describes the specimen, and all are places. Remove it.")
    found = f"`alpha_new: {asked}` needs {needed} classes to leave out, and the tuning rows have {classes}."
    require(classes >= needed, f"{found} Raise it, or add classes.")
    counts = {modality: count for modality, count in counts.items() if count >= max(needed, classes / 2)}
    classes = min(counts.values())
    share = max(USUAL_ALPHA_NEW, 1 / (classes + 1)) if asked == AUTO else float(asked)
    is_at_hand = prices.given | (prices.marginal(torch.zeros(1, len(prices), dtype=torch.bool))[0] == 0)
    if model.order == "listed":  # a witness would wait for what is listed after it
        is_at_hand[min(counts) :] = False
    ranges = [_ranges(model, modality) for modality in (predictor.circumstances & is_at_hand).nonzero()[:, 0].tolist()]
    trials = [_trial(model, specimens, ranges, modality, rows_of[modality]) for modality in counts]
    witnesses = _dealt_out(trials, share, classes, in_full=bool(terms.depth))
    return Recognition(share, classes, witnesses, ranges, kin)


def _ranges(model: FittedModel, modality: int) -> Ranges:
    features, labels, groups = model.labelled_rows(modality)
    places, which = model.encoders[modality].places(features).unique(dim=0, return_inverse=True)
    found = torch.zeros(len(places), len(model.classes), dtype=torch.uint8)
    for fold in range(FOLDS):
        in_fold = groups % FOLDS == fold
        found[which[in_fold], labels[in_fold]] |= 1 << fold
    return Ranges(modality, places, found)


def _trial(model: FittedModel, specimens: Specimens, ranges: list[Ranges], modality: int, rows: Tensor) -> _Trial:
    labels, centres = specimens.kin[model.require_rows().tuning.labels[rows]], list[Centres]()
    if model.encoders[modality].index_class is Index:
        centres, left_out = _by_centres(model, specimens, ranges, modality, rows)
    else:
        index = specimens.indexes()[modality]
        nearest = index.nearest_outside(specimens.features[modality][rows], labels, specimens.kin[index.labels])
        left_out = evidence_of(nearest, specimens.kin).expand(2, -1, -1)
    known = torch.stack([specimens.evidence(modality, centres, places, rows) for places in ([], ranges)])
    weights = torch.stack([_weights(*pair, labels) for pair in zip(known, left_out, strict=True)])
    known, left_out = ((evidence * weights[:, None]).sum(2) for evidence in (known, left_out))
    return _Trial(modality, centres, weights, known, left_out, labels)


def _by_centres(
    model: FittedModel, specimens: Specimens, ranges: list[Ranges], modality: int, rows: Tensor
) -> tuple[list[Centres], Tensor]:
    """The witness's centres, and the evidence (2, rows, 3) by centres whose axes never saw each row's class."""
    features, labels, groups = model.labelled_rows(modality)
    classes, taxa = len(labels.unique()), specimens.kin[labels].unique()
    asked = model.require_rows().tuning.labels[rows]
    axes = min(max(classes - math.ceil(classes / _CLASS_FOLDS) - 1, 1), _MOST_AXES)

    def without(left_out: Tensor) -> Centres:
        kept = ~left_out | left_out.all()
        return Centres.fit(features[kept], labels[kept], len(model.classes), axes)

    fold_of = torch.searchsorted(taxa, specimens.kin) % _CLASS_FOLDS
    evidence = torch.empty(2, len(rows), 3, dtype=torch.float64)
    for fold in fold_of[asked].unique().tolist():
        in_fold, centres = fold_of[asked] == fold, without(fold_of[labels] == fold)
        for placed in (0, 1):
            evidence[placed, in_fold] = specimens.evidence_by(modality, centres, ranges * placed, rows[in_fold], None)
    return [without(groups % FOLDS == fold) for fold in range(FOLDS + 1)], evidence


def _weights(known: Tensor, left_out: Tensor, labels: Tensor) -> Tensor:
    """(3,) that tell the evidence (rows, 3) of a known class from that of one that is left out."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    by_class = group_weights(labels)
    counted = torch.cat([torch.ones_like(by_class), by_class / by_class.mean()])
    is_known = torch.arange(len(counted)) < len(known)
    fitted = LogisticRegression().fit(torch.cat([known, left_out])[:, :2].numpy(), is_known.numpy(), counted.numpy())
    distance, lead = fitted.coef_[0]
    return torch.tensor([min(distance, -0.1), max(lead, 0), *fitted.intercept_])  # to be far is never reassuring


def _dealt_out(trials: list[_Trial], share: float, classes: int, in_full: bool) -> list[Witness]:
    """Each part of the share goes where it gets most known specimens recognised. What gains none is not spent, unless
    `in_full`: a known genus has new species too, which no tuning row stands for.
    """
    steps = torch.arange(_STEPS + 1)
    # Each witness pays for one class more than it lets through, since the next may lie nearer than any so far.
    allowed = (share * (classes + 1) * steps.double() / _STEPS - 1 + 1e-9) / classes
    options = [[trial.witness(max(part, 0), in_full) for part in allowed.tolist()] for trial in trials]
    known = torch.tensor([[witness.known for witness in witnesses] for witnesses in options]) * (allowed >= 0)
    best, taken = int(known[:, -1].argmax()), torch.zeros(len(trials), 1, dtype=torch.long)
    known[best] *= 2  # a specimen that it fails is referred, and one that another fails only goes on
    taken[best] = (allowed < 0).sum().clamp_max(_STEPS)
    while True:
        more = steps - taken
        gains = ((known - known.gather(1, taken)) / more).where((more > 0) & (more <= _STEPS - taken.sum()), 0)
        if gains.max() <= 0:
            break
        number, step = divmod(int(gains.argmax()), _STEPS + 1)
        taken[number] = step
    taken[best] += in_full * (_STEPS - taken.sum())
    chosen = [witnesses[step] for witnesses, step in zip(options, taken[:, 0], strict=True) if step]
    return sorted(chosen, key=lambda witness: (witness.modality == trials[best].modality, witness.known))
