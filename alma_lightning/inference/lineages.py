"""Each answer's lineage: as a column of the decisions, and as QIIME 2 and SINTAX write it."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from alma_lightning.files.lineages import RANKS
from alma_lightning.files.taxa import without_prefix
from alma_lightning.inference.output import NamedOutcome
from alma_lightning.inference.spelling import text_column
from alma_lightning.taxonomy import NO_TAXON, Taxonomy


class _Taxon(NamedTuple):
    rank: str
    name: str
    spelled: str  # as in the reference
    probability: float
    is_answered: bool  # is it the answer, or above it?

    @property
    def letter(self) -> str | None:
        return RANKS.get(self.rank.casefold())


class Format(NamedTuple):
    columns: Callable[[Taxonomy, NamedOutcome], dict[str, Any]]
    written: dict[str, str]  # the decisions' columns that it takes, each with its heading
    has_header: bool


def lineage_column(taxonomy: Taxonomy, end: NamedOutcome) -> Any:
    lines = _lineages(taxonomy, end)
    return text_column(["; ".join(f"{t.name} ({t.probability:.2f})" for t in own if t.is_answered) for own in lines])


def _qiime2(taxonomy: Taxonomy, end: NamedOutcome) -> dict[str, Any]:
    """An empty rank above the answer keeps its place, since QIIME 2 collapses tables by position."""
    ranks, taxa, confidence = taxonomy.ranks[::-1], [], []
    for lineage in _lineages(taxonomy, end):
        answered = [taxon for taxon in lineage if taxon.is_answered]
        names = {taxon.rank: taxon.spelled.replace(";", "_") for taxon in answered}
        reached = ranks[: ranks.index(answered[-1].rank) + 1] if answered else []
        levels = (f"{RANKS.get(rank.casefold(), rank)}__{names.get(rank, '')}" for rank in reached)
        taxa.append("; ".join(levels) or "Unassigned")
        confidence.append(round(answered[-1].probability, 6) if answered else 0.0)
    return {"taxon": text_column(taxa), "confidence": confidence}


def _sintax(taxonomy: Taxonomy, end: NamedOutcome) -> dict[str, Any]:
    """The whole best guess, and the part of it that is the answer. SINTAX knows only the usual ranks."""
    guesses, answers = [], []
    for lineage in _lineages(taxonomy, end):
        named = {f"{t.letter}:{re.sub('[,;]', '_', t.spelled)}": t for t in lineage if t.letter}
        guesses.append(",".join(f"{name}({taxon.probability:.2f})" for name, taxon in named.items()))
        answers.append(",".join(name for name, taxon in named.items() if taxon.is_answered))
    return {"guess": text_column(guesses), "answer": text_column(answers)}


FORMATS = {
    "qiime2": Format(_qiime2, {"id": "Feature ID", "taxon": "Taxon", "confidence": "Confidence"}, True),
    "sintax": Format(_sintax, {name: name for name in ("id", "guess", "strand", "answer")}, False),
}


def _lineages(taxonomy: Taxonomy, end: NamedOutcome) -> Iterator[list[_Taxon]]:
    """Each case's likeliest taxa, from the top down."""
    from_the_top = range(len(taxonomy.ranks))[::-1]
    for taxa, support, answered in zip(end.lineage.tolist(), end.support.tolist(), end.rank.tolist(), strict=True):
        yield [
            _Taxon(
                taxonomy.ranks[rank],
                taxonomy.names[rank][taxa[rank]],
                without_prefix(taxonomy.spelled[rank][taxa[rank]]),
                support[rank],
                0 <= answered <= rank,
            )
            for rank in from_the_top
            if taxa[rank] != NO_TAXON
        ]
