"""The summary that `predict` prints of its decisions."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from alma_lightning.errors import plain
from alma_lightning.files.orders import ADDED, ORDERED
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.output import UNFINISHED, WAIT
from alma_lightning.inference.priorities import Bill
from alma_lightning.modality import fasta_columns
from alma_lightning.report.words import money

_TALLIED = ["decision", "next_modality", "promised", "reason", "rank", "note", "stage"]
_MOST_NOTES = 5
_FEWEST_FLAGS, _MANY_FLAGS = 5, 0.25  # cases, and a share of them
_POOR_READS = (
    "So many flags point to the reads' quality, unless the reference lacks most of these taxa. Denoise the reads, and "
    "check their primers and their region."
)
_OTHER_MEASUREMENTS = "So many flags point to a change in how the cases were measured. Check the source and the units."


class Tally:
    """Counts the decisions chunk by chunk, so that none has to be kept."""

    def __init__(self, model: FittedModel, bill: Bill) -> None:
        self.model, self.bill = model, bill
        self._kinds: Counter[tuple[str, ...]] = Counter()  # by their cells in the tallied columns
        self._audits = 0

    def add(self, decisions: pd.DataFrame) -> None:
        self._audits += int((decisions.get("audit", decisions.id[:0]) == "yes").sum())
        self._kinds.update(decisions.value_counts(_TALLIED).to_dict())

    def lines(self) -> Iterator[str]:
        answered, waiting, abstained = (self._count(decision=decision) for decision in ("answer", "acquire", "abstain"))
        decided = f"{answered:,} answered, {waiting:,} to measure further, {abstained:,} abstained"
        yield f"{self._kinds.total():,} cases: {decided}."
        if put_off := self._count(decision=WAIT):
            yield f"{put_off:,} more wait, since the budget does not cover them. No guarantee is about those."
        if taxonomy := self.model.taxonomy:
            by_rank = ", ".join(f"{plain(rank)} {self._count(rank=rank):,}" for rank in taxonomy.ranks)
            yield f"Answers by rank: {by_rank}."
        if self.model.expects_new_classes:
            yield from self._on_novelty()
        yield from self._on_the_guarantee()
        if self.model.terms.audit:
            found = f"Answers drawn for an audit: {self._audits:,}."
            yield f"{found} Find their true class, and that of the abstentions, for `alma update`."
        yield from self._on_what_to_measure()

    def _on_novelty(self) -> Iterator[str]:
        novel, recognition = self._count(reason="novel"), self.model.predictor.recognition
        false_alarms, stages = self.model.terms.novelty or 0, set(self._with(reason="novel", next_modality="").stage)
        if recognition:  # by the weakest modality that any has ended with
            recognised = {self.model.names[witness.modality]: witness.known for witness in recognition.witnesses}
            least = min((recognised.get(stage, 0) for stage in stages), default=recognition.witnesses[-1].known)
            false_alarms = max(false_alarms, 1 - least)
        usual = f"{'up to about' if recognition else 'at most'} {false_alarms:.1%}"
        yield f"{novel:,} are unlike any case seen." + f" Of ordinary cases, {usual} would be." * bool(
            novel and false_alarms
        )
        if novel >= _FEWEST_FLAGS and novel > max(_MANY_FLAGS, 3 * false_alarms) * self._kinds.total():
            yield _POOR_READS if fasta_columns(self.model.modalities) else _OTHER_MEASUREMENTS

    def _on_the_guarantee(self) -> Iterator[str]:
        answered = self._count(promised="no", decision="answer")
        finished = answered + self._count(promised="no", decision="abstain")
        if not self.model.calibrated.guarantee.promises:
            yield f"The {self.model.terms.guarantee} guarantee does not cover these decisions."
        elif finished:
            found = f"The guarantee does not cover {finished:,} of the finished cases"
            yield f"{found}, {answered:,} of them answered. Their `promised` is no."
        unpromised = self._with(promised="no")
        by_note = unpromised.groupby(unpromised.note.str.removesuffix(UNFINISHED).str.strip()).cases.sum()
        for note, count in by_note.drop("", errors="ignore").nlargest(_MOST_NOTES).items():
            yield f"{count:>8,}  {plain(note)}"

    def _on_what_to_measure(self) -> Iterator[str]:
        counts, costs = self.bill.counts.tolist(), self.bill.costs.tolist()
        for name, count, cost in zip(self.model.names, counts, costs, strict=True):
            if count:
                yield f"Measure {plain(name)} for {count:,} of them, at a cost of {money(cost)}."
        if further := self._count(decision="abstain") - self._count(decision="abstain", next_modality=""):
            found = f"For {further:,} of the abstentions, `next_modality` names a test that was not ordered"
            remedy = f"If you add it, write it in `{ORDERED}` with {ADDED} in front. No guarantee covers that."
            yield f"{found} and might help. {remedy}"
        if self._count(decision="acquire"):
            total = f"That is {money(sum(costs))} in all. " if any(counts) else ""
            yield f"{total}Fill in those cells (`failed` if one cannot be had) and run this again."

    def _with(self, **cells: str) -> pd.DataFrame:
        """The kinds of decision that have these cells, each with its number of `cases`."""
        kinds = pd.DataFrame([(*kind, count) for kind, count in self._kinds.items()], columns=[*_TALLIED, "cases"])
        kinds = kinds.astype({"cases": int})  # even if there are none
        return kinds[(kinds[list(cells)] == list(cells.values())).all(axis=1)]

    def _count(self, **cells: str) -> int:
        return int(self._with(**cells).cases.sum())
