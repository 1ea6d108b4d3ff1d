"""One update: enter the decisions, keep the rows that can teach, score the audits, learn, and calibrate again.

Labelled later cases never join the calibration rows, since people label the doubtful ones. Only the audits count.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from alma_lightning.cases import UNLABELLED
from alma_lightning.errors import quote, require, some, suggest, warn
from alma_lightning.files.labels import require_no_bars
from alma_lightning.inference.audits import REFERRED, Track
from alma_lightning.inference.learnt import OF_THE_FIT, LearntRows
from alma_lightning.inference.model import FittedModel
from alma_lightning.planning.calibrating import calibrate, recalibrate
from alma_lightning.predictors.reference import ReferencePredictor
from alma_lightning.references.settling import plain_matches
from alma_lightning.taxonomy import Taxonomy
from alma_lightning.updating import fit_rows, specimens
from alma_lightning.updating.classes import classes_with
from alma_lightning.updating.fit_rows import SplitRecord
from alma_lightning.updating.later import Later, keys_of_names

NO_TRAINING_ROWS = "This checkpoint has not kept its training rows. Give `alma update` the table of its fit as --table."
_FEWEST_ALTERED = 10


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
    track = _entered(before._replace(deadline=before.deadline if deadline is None else deadline), later, labels)
    groups = fit_rows.groups_of(model, split, later)
    rows, unnamed = _rows_of(model, later, labels, groups, track)
    _score(track, rows, classes, taxonomy)

    earlier = held_out.learnt or rows.take(rows.labels[:0])
    teaching = rows.present.any(1) & ~fit_rows.calibrating(split, rows.groups)
    _check_left_out(later, rows, teaching)
    rows, was_taught = rows.take(teaching), _are_among(rows.take(teaching), earlier)
    news = rows.take(~was_taught & (rows.labels != UNLABELLED))
    is_replaced = torch.isin(earlier.keys, rows.keys) & (earlier.arrival != OF_THE_FIT)
    learnt = earlier.take(~is_replaced).followed_by(rows)
    for name in new_classes if model.predictor.retrains else ():
        if hint := suggest(name, model.classes):
            warn(f"{quote(name)} is taken for a new class.{hint}")

    model.grow_classes(classes, taxonomy)
    model.held_out = held_out._replace(
        trained=_trained(held_out.trained, earlier, learnt, len(classes)), learnt=learnt, track=track
    )
    if len(news.keys):
        _teach(model, news, warm=not new_classes)
        if model.layout.id_column:
            fit_rows.count_as_training_rows(split, news.keys, news.groups)
    if new_classes or (len(news.keys) and (model.predictor.asks_questions or not model.predictor.retrains)):
        recalibrate(model, {}, {})
    else:  # the routes stay, so open cases go on as they began
        calibrate(model, model.calibrated.policy, model.calibrated.guarantee, model.modalities, model.layout.strata)
    settled = int(track.settled[news.arrival].sum())
    change = Change(len(track.keys) - len(before.keys), len(news.keys), settled, new_classes, unnamed)
    if _are_specimens(model, later) and len(verified := news.take(~track.settled[news.arrival]).keys):
        tried = later.take(torch.isin(later.keys, verified))
        change.conflicts = list(specimens.conflicts(model, tried, news.take(torch.isin(news.keys, verified))))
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
    return later.take(~known)


def _entered(track: Track, later: Later, labels: Tensor) -> Track:
    """With these cases. An answer that was entered once stays as it is."""
    if (first := later.decisions) is None:
        return track.with_cases(later.keys)
    track = track.with_cases(first.keys)
    unknown = some(later.ids[((labels != UNLABELLED) & ~torch.isin(later.keys, track.keys)).numpy()])
    found = f"{later.table.source} has outcomes of {unknown}, and the decisions have no such case."
    require(not unknown, f"{found} Correct the ids, or give those cases without decisions, so that they only train.")
    places = track.places(first.keys)
    is_news = (track.answers[places] == REFERRED) & (first.are_answers | (first.chances > 0))
    track.answers[places[is_news]], track.chances[places[is_news]] = first.answers[is_news], first.chances[is_news]
    return track.with_cases(later.keys)


def _rows_of(
    model: FittedModel, later: Later, labels: Tensor, groups: Tensor, track: Track
) -> tuple[LearntRows, list[str]]:
    """The cases that have a label or may get one, each with all that is known of it; and the ids that are unnamed."""
    arrival = track.places(later.keys)
    given = track.outcomes[arrival].masked_fill(track.settled[arrival], UNLABELLED)
    labels = labels.where(labels != UNLABELLED, given)
    settling = [name for each in model.modalities if each.settles for name in each.columns if name in later.table]
    may_settle = torch.tensor(later.table.cells[settling].fillna("").ne("").any(axis=1).to_numpy(bool))
    wanted = (labels != UNLABELLED) | (track.chances[arrival] > 0) | may_settle
    later, is_new = later.take(wanted), track.answers[arrival[wanted]] == REFERRED
    rows = _merged(model, later, later.encoded(labels[wanted], groups[wanted], arrival[wanted]))
    is_new &= (track.chances[rows.arrival] == 0) & ~rows.present.any(1) & (later.decisions is None)
    found = f"{later.table.source} has outcomes of {some(later.ids[is_new.numpy()])}, but no measurement or decision."
    require(not is_new.any(), f"{found} Correct the ids, add their measurements, or remove them.")
    track.settled[rows.arrival], unnamed = settle(model, rows)
    return rows, later.ids[unnamed.numpy()].tolist()


def settle(model: FittedModel, rows: LearntRows) -> tuple[Tensor, Tensor]:
    """Label in place what a modality that `settles` plainly names. Marks those rows, and those that it could not."""
    unlabelled, tried = rows.labels == UNLABELLED, torch.zeros(len(rows.labels), dtype=torch.bool)
    for number, encoder in enumerate(model.encoders):
        if encoder.modality.settles:
            features = rows.features.split(model.predictor.widths, 1)[number]
            tried |= (waiting := rows.present[:, number] & (rows.labels == UNLABELLED))
            rows.labels[waiting] = plain_matches(encoder.index_class, model.labelled_rows(number), features[waiting])
            named = waiting & (rows.labels != UNLABELLED)
            features[named], rows.present[named, number] = 0, False  # it must not learn from its own answers
    return unlabelled & (rows.labels != UNLABELLED), tried & (rows.labels == UNLABELLED)


def _merged(model: FittedModel, later: Later, rows: LearntRows) -> LearntRows:
    """An outcome may come by itself, long after the measurements."""
    if not (learnt := model.require_rows().learnt):
        return rows
    earlier = learnt.take(torch.isin(learnt.keys, rows.keys) & (learnt.arrival != OF_THE_FIT))
    places = Track.blank(rows.keys).places(earlier.keys)
    widths = torch.tensor(model.predictor.widths)
    now, twice = rows.take(places), (rows.present[places] & earlier.present).repeat_interleave(widths, 1)
    altered, compared = (
        int((twice & ~now.features.isclose(earlier.features, atol=1e-3)).any(1).sum()),
        twice.any(1).sum(),
    )
    found = f"{altered:,} cases of {later.table.source} have the ids of earlier ones, and other values."
    require(altered < max(_FEWEST_ALTERED, int(compared) / 2), f"{found} Give each case an id of its own.")
    is_same = now.features.isclose(earlier.features, atol=1e-3) | ~now.present.repeat_interleave(widths, 1)
    rows.features[places] = earlier.features.where(is_same, now.features)
    rows.present[places], rows.groups[places] = now.present | earlier.present, earlier.groups
    return rows._replace(ordered=rows.present.clone())


def _score(track: Track, rows: LearntRows, classes: list[str], taxonomy: Taxonomy | None) -> None:
    answers, track.outcomes[rows.arrival] = track.answers[rows.arrival], rows.labels
    is_judged = (rows.labels != UNLABELLED) & (answers != REFERRED)
    track.wrong[rows.arrival] = is_judged & are_wrong(answers, rows.labels, classes, taxonomy)


def are_wrong(answers: Tensor, labels: Tensor, classes: list[str], taxonomy: Taxonomy | None) -> Tensor:
    """`answers` (cases,) are keys of names. One at a coarser rank is right if the class lies within it."""
    names = keys_of_names(classes)[:, None]
    if taxonomy:
        of_ranks = zip(taxonomy.names, taxonomy.lineage.T, strict=True)
        names = torch.column_stack([names, *(keys_of_names([*own, ""])[taxa] for own, taxa in of_ranks)])
    return (names[labels] != answers[:, None]).all(1)


def _check_left_out(later: Later, rows: LearntRows, teaching: Tensor) -> None:
    related = (rows.labels != UNLABELLED) & rows.present.any(1) & ~teaching
    is_all_there_is = later.decisions is None and bool(related.any() and related.all())
    fit_rows.warn_of_calibrating_groups(later, torch.isin(later.keys, rows.keys[related]), is_all_there_is)
    found = f"{later.table.source} has no label, and there are no decisions to follow."
    require(len(rows.keys) or later.decisions is not None, f"{found} Fill in the labels, or add the decisions.")


def _are_among(rows: LearntRows, earlier: LearntRows) -> Tensor:
    """(rows,) with the same label and features."""
    earlier = earlier.take(earlier.arrival != OF_THE_FIT)
    places = Track.blank(earlier.keys).places(rows.keys)
    known, is_same = earlier.take(places[places >= 0]), places >= 0
    is_same[places >= 0] = (known.labels == rows.labels[places >= 0]) & (
        known.features == rows.features[places >= 0]
    ).all(1)
    return is_same


def _trained(trained: Tensor, earlier: LearntRows, learnt: LearntRows, classes: int) -> Tensor:
    """Each class's groups (classes,)."""

    def later_groups(rows: LearntRows) -> Tensor:
        own = (rows.arrival != OF_THE_FIT) & (rows.labels != UNLABELLED)
        pairs = torch.stack([rows.labels, rows.groups])[:, own]
        return (pairs.unique(dim=1)[0] if own.any() else pairs[0]).bincount(minlength=classes)

    return pad(trained, (0, classes - len(trained))) + later_groups(learnt) - later_groups(earlier)


def _teach(model: FittedModel, news: LearntRows, warm: bool) -> None:
    _, _, _, _, learnt, track = model.require_rows()
    assert learnt and track
    if model.predictor.retrains:
        from alma_lightning.updating.retraining import retrain  # it imports Lightning, which takes seconds

        retrain(model, learnt.take(learnt.labels != UNLABELLED), len(track.keys), warm)
        return
    assert isinstance(model.predictor, ReferencePredictor)
    for modality, has in enumerate(news.present.T):
        own = news.take(has)
        points = own.features.split(model.predictor.widths, 1)[modality]
        model.predictor.replace(modality, set(news.ids), (points, own.labels, own.groups), own.ids)
