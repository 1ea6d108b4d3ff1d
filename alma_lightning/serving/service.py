"""What the routes do. A case is read, changed, decided and logged in one transaction, before any reply."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from alma_lightning import drift
from alma_lightning.errors import InputError, quote, require, some, suggest
from alma_lightning.files.cells import FAILED, PENDING, as_text, positions
from alma_lightning.files.log import CANCELLED, CASE, Cells, Columns, Log, files_of
from alma_lightning.files.numbers import Notation
from alma_lightning.files.orders import NOTHING_ORDERED, ORDERED, spell_order
from alma_lightning.files.table import Table
from alma_lightning.inference.audits import are_drawn
from alma_lightning.inference.deciding import Decided, Decider
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.tensors import reading_of
from alma_lightning.serving import changes
from alma_lightning.serving.changes import Change, Source
from alma_lightning.serving.monitoring import LogMonitor, encoded
from alma_lightning.serving.receiving import BLANK, Received, Reception

ALARM = "The monitor has raised an alarm."
_IS_CANCELLED = "The case was cancelled."
_NO_ORDER = f'Its order is not known. Send {quote(ORDERED)}, as "{NOTHING_ORDERED}" if no test was ordered.'
_REPEATED = "It repeats an earlier post, and the case has changed since. To set it again, post with ?force=true."
Decision = dict[str, Any]


class Replies(NamedTuple):
    decisions: list[Decision]
    ignored: list[dict[str, str]]  # each cell that was not taken: its case's `id`, its `column`, and `why`


class Verdicts(NamedTuple):
    """On some changes that are not yet in the log."""

    changes: list[Change]
    decided: Decided
    drift: str
    faults: list[dict[str, str]]  # of the cells that each would change


class Service:
    def __init__(self, model: FittedModel, log: Path) -> None:
        self.model, layout = model, model.layout
        id_column, label = layout.id_column or "id", layout.label or "label"
        inputs = dict.fromkeys(filter(None, [*model.decider().columns, layout.group, layout.date]))
        files = [
            name for modality in model.modalities if modality.encoder_class.takes_uploads for name in modality.columns
        ]
        self.columns = Columns(id_column, label, [name for name in inputs if name != id_column], files)
        self.log, self.reception = Log(log, self.columns), Reception(model, log)
        self.lock = RLock()  # over the log's connection, and so over deciding
        self.monitor = LogMonitor(model, log)
        self.replaced: set[str] = set()  # the fingerprints of the models before its updates
        if self.log.size:
            self.monitor.check()

    def take_up(self, model: FittedModel) -> None:
        """Go on with an update of its model."""
        is_update = self.model.calibrated.secret in (0, model.calibrated.secret) and model.layout == self.model.layout
        is_update &= reading_of(model.encoders, ()) == reading_of(self.model.encoders, ())
        require(is_update, "It is another model, and no update of this one. Start the service again to use it.")
        with self.lock:
            self.replaced.add(self.model.fingerprint)
            self.model = self.monitor.model = model
            self.reception = Reception(model, self.log.path)

    def close(self) -> None:
        self.monitor.close()
        with self.lock:
            self.log.flush()
            self.log.close()

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self.lock, self.log.transaction():
            yield

    def post(self, cases: dict[str, Cells], force: bool = False) -> Replies:
        """Add to each case what can be read of its cells, and decide on it as it then stands."""
        if not cases:
            return Replies([], [])
        received = {name: self.reception.read(cells) for name, cells in cases.items()}
        with self.writing():
            verdicts = self._judge_posts(received, force)
            decisions = self.keep(verdicts)
        self.follow_up(verdicts.changes)
        ignored = []
        for decision, change, (_, faults) in zip(decisions, verdicts.changes, received.values(), strict=True):
            refused = [f"The cell in column {quote(name)} was refused: {fault}" for name, fault in faults.items()]
            decision["note"] = " ".join(filter(None, [*refused, decision["note"]]))
            whys = faults | dict.fromkeys(change.repeated, _REPEATED)
            ignored += [{"id": decision["id"], "column": name, "why": why} for name, why in whys.items()]
        return Replies(decisions, ignored)

    def _judge_posts(self, received: dict[str, Received], force: bool) -> Verdicts:
        """Some bad cells show only to their encoder. Those join the `received` faults, and the rest is judged anew."""
        known = [(self.log.case(name), cells, self.log.posts(name)) for name, (cells, _) in received.items()]
        while any((verdicts := self.judge([changes.posted(*case, force) for case in known])).faults):
            for post, faults in zip(received.values(), verdicts.faults, strict=True):
                post.faults.update(faults)
                self.reception.without_spoilt(post)
        return verdicts

    def judge(self, proposed: list[Change]) -> Verdicts:
        proposed, decider = list(map(self._with_sound_order, proposed)), self.decider()
        decider.watch = self.model.drift_watch() if len(proposed) >= drift.FEWEST_ROWS else None
        decided = decider.decide_at_once(self.table_of({change.case.id: change.values for change in proposed}))
        touched = [
            [any(change.cells.get(name) is not None for name in modality.columns) for modality in self.model.modalities]
            for change in proposed
        ]
        decided.measured.check(torch.tensor(touched))
        faults = [
            {
                name: self.reception.fault(name, change.cells[name], problem)
                for name, problem in decided.measured.unreadable.get(row, {}).items()
                if change.cells.get(name) is not None and name != ORDERED
            }
            for row, change in enumerate(proposed)
        ]
        return Verdicts(proposed, decided, decider.watch.finding() if decider.watch else "", faults)

    def keep(self, verdicts: Verdicts) -> list[Decision]:
        """Within `writing`."""
        decisions, alarm = _records(verdicts.decided.table), ALARM * self.alarm()
        for decision, change, packed in zip(decisions, verdicts.changes, encoded(verdicts.decided), strict=True):
            case, values = change.case, change.values
            lacks_order = self.model.layout.within_orders and ORDERED not in values
            unusual = _IS_CANCELLED if values[CASE] == CANCELLED else _NO_ORDER * lacks_order
            if is_audited := self.model.calibrated.guarantee.follows_audits:
                decision["note"] = f"{verdicts.drift} {decision['note']}".strip()
            withhold_guarantee(decision, unusual, alarm, "" if is_audited else verdicts.drift)
            if "audit" in decision and (chance := case.decision.get("audit_chance")):  # that of its first answer
                is_drawn = are_drawn(
                    self.model.calibrated.secret, pd.Series([case.id]), torch.tensor([chance], dtype=torch.float64)
                )
                decision |= {"audit": "yes" if is_drawn else "no", "audit_chance": chance}
            number = self.log.add_decision(decision, values, change.post)
            self.log.add_history(case.id, change.cells, change.source)
            if change.cells or any(decision[key] != case.decision[key] for key in ("model", "promised")):
                group = self.model.layout.group and as_text(values.get(self.model.layout.group))
                owner = f"group {group.casefold()}" if group else f"case {case.id}"
                self.log.keep_case(number, decision, values, owner, packed)
        return decisions

    def follow_up(self, made: Sequence[Change]) -> None:
        """A change to a case with an outcome may raise an alarm, or end one."""
        if any(change.cells and self.columns.label in change.case.values | change.cells for change in made):
            self.monitor.check()

    def alarm(self) -> bool:
        """Did the monitor's last check raise one?"""
        with self.lock:
            check = self.log.last_check(self.model.fingerprint)
        return check is not None and check["status"] == "alarm"

    def add_outcomes(self, outcomes: dict[str, Any], new_classes: Sequence[Any] = ()) -> None:
        """An empty label takes an outcome back. Where new classes are not expected, a typing error must not add one."""
        if not self.model.expects_new_classes:
            self.classes_named([label for label in outcomes.values() if label not in new_classes], may_be_new=False)
        labels, column = self.classes_named(list(outcomes.values()), self.takes_new_classes), self.columns.label
        with self.writing():
            cases = list(map(self.log.case, outcomes))
            unknown = some(case.id for case in cases if case.values.get(CASE, CANCELLED) == CANCELLED)
            require(not unknown, f"The log has no case {unknown}, or it was cancelled, so no outcome was added.")
            for case, label in zip(cases, labels, strict=True):
                said = [entry.value for entry in case.history if (entry.name, entry.source) == (column, Source.POST)]
                is_restated = said[-1:] == [label] and case.latest[column].source == Source.PAGE
                if label != case.values.get(column) and not is_restated:
                    self.log.keep_outcome(case.id, label, Source.POST)
        self.monitor.keep_up()

    @property
    def takes_new_classes(self) -> bool:
        """As outcomes. An audit that finds one must be able to say so."""
        return self.model.expects_new_classes or bool(self.model.terms.audit)

    def classes_named(self, labels: list[Any], may_be_new: bool) -> list[str | None]:
        """In the model's spelling."""
        classes, given = self.model.classes, list(map(as_text, labels))
        places = positions(pd.Series(given, dtype="str"), classes).tolist()
        for label, place in zip(given, places, strict=True):
            if label and place < 0 and not may_be_new:
                hint = suggest(label[:200], classes) or f" They are {some(classes, 10)}."
                raise InputError(f"{quote(label)} is none of the model's classes.{hint}")
        return [classes[place] if place >= 0 else label or None for label, place in zip(given, places, strict=True)]

    def export(self, every_decision: bool) -> Iterator[pd.DataFrame]:
        taxonomy = self.model.taxonomy
        with closing(Log(self.log.path)) as log:
            for table in log.decisions() if every_decision else log.cases():
                if taxonomy and not every_decision:
                    coarser = taxonomy.as_cells().iloc[:, 1:].set_axis(self.model.classes)
                    table[list(coarser)] = coarser.reindex(table[self.columns.label]).set_axis(table.index)
                yield table

    def decider(self) -> Decider:
        decider = self.model.decider()
        decider.keep_going = True
        return decider

    def table_of(self, cases: dict[str, Cells]) -> Table:
        columns: dict[str, Any] = {self.columns.id: pd.array(list(cases), "str")}
        for name in self.columns.inputs:
            cells = [case.get(name) for case in cases.values()]
            columns[name] = np.array(cells, object if any(isinstance(cell, str) for cell in cells) else float)
        rows = pd.DataFrame(columns, range(1, len(cases) + 1))
        return Table(rows, folder=files_of(self.log.path), notation=Notation(independent=True))

    def _with_sound_order(self, change: Change) -> Change:
        """Results beside an order of nothing are of tests that were added."""
        if not self.model.layout.within_orders or change.values.get(ORDERED, BLANK) not in (BLANK, NOTHING_ORDERED):
            return change
        results = {name for name, value in change.values.items() if value not in (FAILED, PENDING)}
        added = np.array(
            [not modality.given and not results.isdisjoint(modality.columns) for modality in self.model.modalities]
        )
        if not added.any():
            return change
        cells = change.cells | {ORDERED: spell_order(added, added, self.model.names)}
        return change._replace(cells=changes.differing(change.case.values, cells))


def withhold_guarantee(decision: Decision, *reasons: str) -> None:
    if new := [reason for reason in reasons if reason not in decision["note"]]:
        decision.update(promised="no", note=" ".join([*new, decision["note"]]).strip())


def _records(table: pd.DataFrame) -> list[Decision]:
    """JSON has no NaN."""
    rows = table.to_numpy(object).tolist()
    return [{name: cell if cell == cell else None for name, cell in zip(table, row, strict=True)} for row in rows]
