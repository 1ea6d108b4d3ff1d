"""Each answer's lineage: as a column of the decisions, and as QIIME 2 and SINTAX write it."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from alma_lightning.files.lineages import RANKS, rank_of
from alma_lightning.files.taxa import without_prefix
from alma_lightning.inference.output import NamedOutcome
from alma_lightning.inference.spelling import text_column
from alma_lightning.taxonomy import NO_TAXON, Taxonomy


class _Taxon(NamedTuple):
    rank: str
    name: str
    spelled: str  # as in the reference
    written: str  # the lineage down to it, if the reference writes one
    probability: float
    is_answered: bool  # is it the answer, or above it?

    @property
    def letter(self) -> str | None:
        return RANKS.get(rank_of(self.rank))


class Format(NamedTuple):
    columns: Callable[[Taxonomy, NamedOutcome], dict[str, Any]]
    written: dict[str, str]  # the decisions' columns that it takes, each with its heading
    has_header: bool


def lineage_column(taxonomy: Taxonomy, end: NamedOutcome) -> Any:
    lines = _lineages(taxonomy, end)
    return text_column(["; ".join(f"{t.name} ({t.probability:.2f})" for t in taxa if t.is_answered) for taxa in lines])


def _qiime2(taxonomy: Taxonomy, end: NamedOutcome) -> dict[str, Any]:
    """As the reference writes it. Failing that, an empty rank keeps its place, as QIIME 2 collapses by position."""
    ranks, taxa, confidence = taxonomy.ranks[::-1], [], []
    for lineage in _lineages(taxonomy, end):
        answered = [taxon for taxon in lineage if taxon.is_answered]
        names = {taxon.rank: taxon.spelled.replace(";", "_") for taxon in answered}
        reached = ranks[: ranks.index(answered[-1].rank) + 1] if answered else []
        levels = (f"{RANKS.get(rank_of(rank), rank)}__{names.get(rank, '')}" for rank in reached)
        taxa.append((answered and answered[-1].written) or "; ".join(levels) or "Unassigned")
        confidence.append(round(answered[-1].probability, 6) if answered else 0.0)
    return {"taxon": text_column(taxa), "confidence": confidence}


def _sintax(taxonomy: Taxonomy, end: NamedOutcome) -> dict[str, Any]:
    """The whole best guess, and the part of it that is the answer."""
    guesses, answers = [], []
    for lineage in map(_by_letter, _lineages(taxonomy, end)):
        answered = {letter: [taxon for taxon in taxa if taxon.is_answered] for letter, taxa in lineage.items()}
        guesses.append(
            ",".join(f"{_level(letter, taxa)}({taxa[-1].probability:.2f})" for letter, taxa in lineage.items())
        )
        answers.append(",".join(_level(letter, taxa) for letter, taxa in answered.items() if taxa))
    return {"guess": text_column(guesses), "answer": text_column(answers)}


def _by_letter(lineage: list[_Taxon]) -> dict[str, list[_Taxon]]:
    """SINTAX knows only the usual ranks. Another takes a letter that is free at its place, or shares one so taken."""
    letters, found = list(RANKS.values()), dict[str, list[_Taxon]]()
    for place, taxon in enumerate(lineage):
        above = next(reversed(found), None)
        below = next((letters.index(lower.letter) for lower in lineage[place:] if lower.letter), len(letters))
        free = letters[letters.index(above) + 1 if above else 0 : below]
        if letter := taxon.letter or next(iter(free), None):
            found[letter] = [taxon]
        elif above and not found[above][0].letter:
            found[above].append(taxon)
    return found


def _level(letter: str, taxa: list[_Taxon]) -> str:
    return f"{letter}:{re.sub('[,;]', '_', '-'.join(taxon.spelled for taxon in taxa))}"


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
                taxonomy.written[rank][taxa[rank]] if taxonomy.written else "",
                support[rank],
                0 <= answered <= rank,
            )
            for rank in from_the_top
            if taxa[rank] != NO_TAXON
        ]
