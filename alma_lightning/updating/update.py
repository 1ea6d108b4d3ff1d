"""One update: enter the decisions, keep the rows that can teach, score the audits, learn, and calibrate again.

Labelled later cases never join the calibration rows, since people label the doubtful ones. Only the audits count.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from alma_lightning.cases import UNLABELLED
from alma_lightning.conformal.scores import groups_in_classes
from alma_lightning.errors import quote, require, some, suggest, warn
from alma_lightning.files.labels import require_no_bars
from alma_lightning.inference.audits import Track
from alma_lightning.inference.learnt import LearntRows
from alma_lightning.inference.model import FittedModel
from alma_lightning.planning.calibrating import calibrate, recalibrate
from alma_lightning.planning.new_taxa import recognition_for
from alma_lightning.predictors.reference import ReferencePredictor
from alma_lightning.updating import fit_rows, specimens
from alma_lightning.updating.classes import classes_with
from alma_lightning.updating.fit_rows import SplitRecord
from alma_lightning.updating.later import Later
from alma_lightning.updating.rows import lessons_in, rows_of
from alma_lightning.updating.scoring import entered, score

NO_TRAINING_ROWS = "This checkpoint has not kept its training rows. Give `alma update` the table of its fit as --table."


@dataclass
class Change:
    """What an update has done."""

    cases: int  # that it had not seen
    labels: int  # new or corrected ones
    settled: int  # those of them that are the model's own
    new_classes: list[str]
    unnamed: list[str]  # the ids of cases that a modality which `settles` could not name
    conflicts: list[str] = field(default_factory=list)


def update(model: FittedModel, split: SplitRecord, later: Later, deadline: int | None = None) -> Change:
    """It changes the model and the `split`. Bad input is refused before it does."""
    held_out = model.require_rows()
    require(held_out.learnt or not model.predictor.retrains, NO_TRAINING_ROWS)
    require(deadline is None or deadline >= 0, f"The deadline is a number of cases, and cannot be {deadline}.")
    later = _without_known_cases(model, split, later)
    before = held_out.track or Track.blank(later.keys[:0])
    classes, taxonomy, labels = classes_with(model, later.table)
    require_no_bars(new_classes := classes[len(model.classes) :])
    found = f"Under `guarantee: {model.terms.guarantee}`, the new class {some(new_classes)} would block every answer."
    remedy = "If it is a slip, correct it. If not, fit again, or first run `alma calibrate --guarantee balanced`."
    require(
        not new_classes or model.calibrated.guarantee.takes_new_classes or _are_specimens(model, later),
        f"{found} {remedy}",
    )
    track = entered(before._replace(deadline=before.deadline if deadline is None else deadline), later, labels)
    track.forget(later.withdrawn)
    rows, unnamed = rows_of(model, later, labels, fit_rows.groups_of(model, split, later), track)
    score(track, rows, classes, taxonomy)
    rows, earlier = _teaching(model, split, later, rows), held_out.learnt or rows.take(rows.labels[:0])
    is_withdrawn = torch.isin(earlier.keys, later.withdrawn) & earlier.is_later
    learnt = earlier.take(~(torch.isin(earlier.keys, rows.keys) & earlier.is_later | is_withdrawn)).followed_by(rows)
    news, lost = lessons_in(learnt, earlier), lessons_in(earlier, learnt)
    for name in new_classes:
        if hint := suggest(name, model.classes, 0.92 if model.taxonomy else 0.6):  # species share their genus's name
            warn(f"{quote(name)} is taken for a new class.{hint}")

    model.grow_classes(classes, taxonomy)
    trained = _trained(held_out.trained, earlier, learnt, len(classes))
    model.held_out = held_out._replace(trained=trained, learnt=learnt, track=track)
    if is_taught := len(news.keys) or len(lost.keys) or new_classes:
        _teach(model, news, lost, warm=not new_classes)
    if model.layout.id_column:
        fit_rows.count_as_training_rows(split, news.keys, news.groups)
    if new_classes or (is_taught and (model.predictor.asks_questions or not model.predictor.retrains)):
        recalibrate(model, {}, {})
    else:  # the routes stay, so unfinished cases go on as they began
        model.predictor.recognition = recognition_for(model, model.terms, model.prices)
        calibrate(model, model.calibrated.policy, model.calibrated.guarantee, model.modalities, model.layout.strata)
    is_settled = track.settled[news.arrival]
    change = Change(len(track.keys) - len(before.keys), len(news.keys), int(is_settled.sum()), new_classes, unnamed)
    if _are_specimens(model, later) and len((verified := news.take(~is_settled)).keys):
        change.conflicts = list(specimens.conflicts(model, later.take(torch.isin(later.keys, verified.keys)), verified))
    return change


def _are_specimens(model: FittedModel, later: Later) -> bool:
    return not model.predictor.retrains and later.decisions is None


def _without_known_cases(model: FittedModel, split: SplitRecord, later: Later) -> Later:
    known = fit_rows.used_by_the_fit(model, split, later)
    if _are_specimens(model, later):
        if model.layout.id_column:
            known |= fit_rows.are_references(model, later) & torch.isin(later.keys, split["keys"])
        if known.any():
            specimens.require_same_names(model, later.take(known))
    found = f"The model has every case of {later.table.source} already."
    require(not known.all(), f"{found} Give later cases ids of their own. {specimens.TO_CORRECT}")
    if known.any():
        warn(f"The model has {some(later.ids[known.numpy()])} already, so they are left out.")
    return later.without(known)


def _teaching(model: FittedModel, split: SplitRecord, later: Later, rows: LearntRows) -> LearntRows:
    found = f"{later.table.source} has no label, and there are no decisions to follow."
    require(len(rows.keys) or later.decisions, f"{found} Fill in the labels, or add the decisions.")
    is_measured, related = rows.present.any(1), fit_rows.calibrating(split, rows.groups)
    left_out = related & is_measured & (rows.labels != UNLABELLED)
    fit_rows.warn_of_calibrating_groups(
        later, torch.isin(later.keys, rows.keys[left_out]), not later.decisions and bool(left_out.all())
    )
    if (copies := fit_rows.are_copies(model, rows)).any():
        warn(f"{copies.sum():,} rows of {later.table.source} equal rows of the fit, so they are left out.")
    return rows.take(is_measured & ~related & ~copies)


def _trained(trained: Tensor, earlier: LearntRows, learnt: LearntRows, classes: int) -> Tensor:
    """Each class's groups (classes,)."""

    def later_groups(rows: LearntRows) -> Tensor:
        teaches = rows.is_later & (rows.labels != UNLABELLED)
        return groups_in_classes(rows.labels[teaches], rows.groups[teaches], classes)

    return pad(trained, (0, classes - len(trained))) + later_groups(learnt) - later_groups(earlier)


def _teach(model: FittedModel, news: LearntRows, lost: LearntRows, warm: bool) -> None:
    learnt, track = model.require_rows()[-2:]
    assert learnt and track
    if model.predictor.retrains:
        from alma_lightning.updating.retraining import retrain  # it imports Lightning, which takes seconds

        retrain(model, learnt.take(learnt.labels != UNLABELLED), len(track.keys), warm)
        return
    assert isinstance(model.predictor, ReferencePredictor)
    for modality, has in enumerate(news.present.T):
        references = news.take(has)
        points = references.features.split(model.predictor.widths, 1)[modality]
        model.predictor.replace(modality, set(lost.ids), (points, references.labels, references.groups), references.ids)
