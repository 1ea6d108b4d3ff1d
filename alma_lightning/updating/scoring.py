"""Entering first decisions in the track, and holding outcomes against them."""

import torch
from torch import Tensor

from alma_lightning.cases import UNLABELLED
from alma_lightning.errors import require, some
from alma_lightning.inference.audits import REFERRED, Track
from alma_lightning.inference.learnt import LearntRows
from alma_lightning.taxonomy import NO_TAXON, Taxonomy
from alma_lightning.updating.later import Later, keys_of_names


def entered(track: Track, later: Later, labels: Tensor) -> Track:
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


def score(track: Track, rows: LearntRows, classes: list[str], taxonomy: Taxonomy | None) -> None:
    """All cases, since a decision may come after its outcome."""
    track.outcomes[rows.arrival] = rows.labels
    judged = (track.outcomes != UNLABELLED) & (track.answers != REFERRED)
    track.wrong.fill_(False)[judged] = are_wrong(track.answers[judged], track.outcomes[judged], classes, taxonomy)


def are_wrong(answers: Tensor, labels: Tensor, classes: list[str], taxonomy: Taxonomy | None) -> Tensor:
    """`answers` (cases,) are keys of names. With ranks, either the answer or the outcome may lie within the other."""
    if not taxonomy:
        return keys_of_names(classes)[labels] != answers
    of_ranks = zip(taxonomy.names, taxonomy.lineage.T, strict=True)
    names = torch.column_stack([keys_of_names([*of_rank, ""])[taxa] for of_rank, taxa in of_ranks])  # (classes, ranks)
    finest = names.gather(1, (taxonomy.lineage != NO_TAXON).byte().argmax(1, keepdim=True))
    member = dict(
        zip(names.flatten().tolist(), torch.arange(len(names)).repeat_interleave(names.shape[1]).tolist(), strict=True)
    )
    answered = names[[member.get(key, 0) for key in answers.tolist()]]
    return (names[labels] != answers[:, None]).all(1) & (answered != finest[labels]).all(1)
