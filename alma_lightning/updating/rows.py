"""Later cases as rows to learn from. Some get their label from a modality that `settles`."""

import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED
from alma_lightning.errors import require, some
from alma_lightning.inference.audits import REFERRED, Track, places_of
from alma_lightning.inference.learnt import LearntRows
from alma_lightning.inference.model import FittedModel
from alma_lightning.references.settling import plain_matches
from alma_lightning.updating.later import Later

_FEWEST_ALTERED = 3  # cases, in most of their values. A correction alters few
_ROUNDING = 1e-3  # of a feature, which another file or batch may bring


def rows_of(
    model: FittedModel, later: Later, labels: Tensor, groups: Tensor, track: Track
) -> tuple[LearntRows, list[str]]:
    """The cases that have a label or may get one, and the ids of those that it has failed to name."""
    arrival = track.places(later.keys)
    given = track.outcomes[arrival].masked_fill(track.settled[arrival], UNLABELLED)
    labels = labels.where(labels != UNLABELLED, given)
    settling = [
        name for modality in model.modalities if modality.settles for name in modality.columns if name in later.table
    ]
    may_settle = torch.tensor(later.table.cells[settling].fillna("").ne("").any(axis=1).to_numpy(bool))
    wanted = (labels != UNLABELLED) | (track.chances[arrival] > 0) | may_settle
    later, arrival = later.take(wanted), arrival[wanted]
    rows = _merged(model, later, later.encoded(labels[wanted], groups[wanted], arrival))
    is_undecided = (track.answers[arrival] == REFERRED) & (track.chances[arrival] == 0) & (later.decisions is None)
    unknown = some(later.ids[(is_undecided & ~rows.present.any(1)).numpy()])
    found = f"{later.table.source} has outcomes of {unknown}, but no measurement or decision."
    require(not unknown, f"{found} Correct the ids, add their measurements, or remove them.")
    named, unnamed = settle(model, rows)
    stands = track.settled[arrival] & (rows.labels == UNLABELLED) & ~unnamed  # what named it has not come again
    rows.labels[stands], track.settled[arrival] = track.outcomes[arrival[stands]], named | stands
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
    earlier = learnt.take(torch.isin(learnt.keys, rows.keys) & learnt.is_later)
    now = rows.take(places := places_of(earlier.keys, rows.keys))
    widths = torch.tensor(model.predictor.widths)
    has, had = (version.present.repeat_interleave(widths, 1) for version in (now, earlier))
    differs = has & ~now.features.isclose(earlier.features, atol=_ROUNDING)
    twice = has & had & ((now.features != 0) | (earlier.features != 0))
    altered, compared = int((2 * (differs & had).sum(1) > twice.sum(1)).sum()), int(twice.any(1).sum())
    found = f"{altered:,} cases of {later.table.source} have the ids of earlier ones, and other values."
    require(altered < max(_FEWEST_ALTERED, compared / 2), f"{found} Give each case an id of its own.")
    rows.features[places] = now.features.where(differs, earlier.features)
    rows.present[places], rows.groups[places] = now.present | earlier.present, earlier.groups
    rows.ordered[places] |= earlier.ordered
    return rows


def lessons_in(rows: LearntRows, earlier: LearntRows) -> LearntRows:
    """The later rows with a label that the `earlier` ones lack, or have otherwise."""
    rows, earlier = (version.take(version.is_later & (version.labels != UNLABELLED)) for version in (rows, earlier))
    is_same = torch.isin(rows.keys, earlier.keys)
    now, then = rows.take(is_same), earlier.take(places_of(rows.keys[is_same], earlier.keys))
    is_same[is_same.clone()] = (now.labels == then.labels) & (now.features == then.features).all(1)
    return rows.take(~is_same)
