"""What the routes do. No decision leaves it before it is in the log."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from threading import RLock
from typing import Any

import numpy as np
import pandas as pd

from alma_lightning import drift
from alma_lightning.errors import InputError, quote, require, some, suggest
from alma_lightning.files.atomic import OWNER_ONLY, replacing
from alma_lightning.files.cells import NO_RESULT, positions
from alma_lightning.files.log import Cells, Columns, Entry, Log
from alma_lightning.files.numbers import Notation
from alma_lightning.files.orders import ORDERED
from alma_lightning.files.table import Table
from alma_lightning.inference.deciding import Decider
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.profiles import without_promise
from alma_lightning.judging.forecast import untested_metrics
from alma_lightning.report.words import promise
from alma_lightning.serving.monitoring import LogMonitor, encoded
from alma_lightning.serving.requests import MOST_BYTES, MOST_CASES, as_text


class Service:
    def __init__(self, model: FittedModel, log: Path) -> None:
        self.model, layout = model, model.layout
        id_column, label = layout.id_column or "id", layout.label or "label"
        inputs = dict.fromkeys(filter(None, [*model.decider().columns, layout.group, layout.date]))
        files = [name for each in model.modalities if each.encoder_class.takes_uploads for name in each.columns]
        self.columns = Columns(id_column, label, [name for name in inputs if name != id_column], files)
        self.log, self.monitor = Log(log, self.columns), LogMonitor(model, log)
        self.lock = RLock()  # over the log's connection, and so over deciding
        self.description = self._describe()

    def decide(self, cases: list[tuple[str, Cells]]) -> list[dict[str, Any]]:
        received = [self.received(cells) for _, cells in cases]
        return self.decide_received([name for name, _ in cases], received) if cases else []

    def decide_received(
        self, ids: list[str], received: list[tuple[Cells, dict[str, str]]], may_forget: bool = False
    ) -> list[dict[str, Any]]:
        with self.lock:
            decider = self.decider()
            decider.watch = self.model.drift_watch() if len(ids) >= drift.FEWEST_ROWS else None
            decided = decider.decide_at_once(self.table_of(ids, [cells for cells, _ in received]))
            decisions = _records(without_promise(decided.table, decider.watch.finding() if decider.watch else ""))
            entries = []
            for row, (decision, packed) in enumerate(zip(decisions, encoded(decided), strict=True)):
                cells, faults = received[row]
                decision["note"] = " ".join(filter(None, [*faults.values(), decision["note"]]))
                bad = [name for name, rows in decided.measured.unreadable.items() if rows[row]]
                group = as_text(cells.get(self.model.layout.group or ""))
                owner = f"group {group.casefold()}" if group else f"case {ids[row]}"
                entries.append(Entry(ids[row], cells, self._without(cells, bad), decision, owner, packed))
            self.log.add_decisions(entries, may_forget)
        return decisions

    def received(self, cells: Cells) -> tuple[Cells, dict[str, str]]:
        """Store the photos. Returns the cells that the model may be shown, and what is wrong with the others."""
        cells, faults = dict(cells), {}
        for modality in self.model.modalities:
            for name in modality.columns:
                if name in cells and str(cells[name]).lower() not in NO_RESULT:
                    try:
                        cells[name] = modality.encoder_class.received(cells[name], self._store)
                    except InputError as error:
                        faults[name] = f"The cell in column {quote(name)} {error}"
        return self._without(cells, list(faults)), faults

    def add_outcomes(self, outcomes: dict[str, str]) -> None:
        """An empty label takes an outcome back. Only a model that knows of novelty takes a class that it lacks."""
        classes, given = self.model.classes, list(outcomes.values())
        places = positions(pd.Series(given, dtype="str"), classes).tolist()
        for label, place in zip(given, places, strict=True):
            if label and place < 0 and not self.model.terms.novelty:
                hint = suggest(label[:200], classes) or f" They are {some(classes, 10)}."
                raise InputError(f"{quote(label)} is none of the model's classes.{hint}")
        spelled = [classes[place] if place >= 0 else label for label, place in zip(given, places, strict=True)]
        with self.lock:
            unknown = some(name for name in outcomes if not self.log.case(name))
            require(not unknown, f"The log has no case {unknown}, so no outcome was added.")
            self.log.add_outcomes(dict(zip(outcomes, spelled, strict=True)))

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

    def table_of(self, ids: list[str], cases: list[Cells]) -> Table:
        columns: dict[str, Any] = {self.columns.id: pd.array(ids, "str")}
        for name in self.columns.inputs:
            cells = [case.get(name) for case in cases]
            columns[name] = np.array(cells, object if any(isinstance(cell, str) for cell in cells) else float)
        rows = pd.DataFrame(columns, range(1, len(ids) + 1))
        return Table(rows, folder=self.log.path.parent, notation=Notation(independent=True))

    def _without(self, cells: Cells, bad: list[str]) -> Cells:
        """A modality goes as a whole, or the rest of its cells would be decided on."""
        spoilt = [name for each in self.model.modalities if set(each.columns) & set(bad) for name in each.columns]
        return {name: cell for name, cell in cells.items() if name not in bad and name not in spoilt}

    def _store(self, content: bytes, suffix: str) -> str:
        """Beside the log, under a name that its content gives."""
        digest = hashlib.blake2b(content, digest_size=16).hexdigest()
        name = f"{self.log.path.name}.files/{digest[:2]}/{digest}{suffix}"
        file = self.log.path.parent / name
        try:
            with self.lock:
                file.parent.parent.mkdir(0o700, exist_ok=True)
                if not file.exists():
                    with replacing(file, OWNER_ONLY) as draft:
                        draft.write_bytes(content)
        except InputError as error:  # it is no fault of the cell
            raise OSError(str(error)) from error
        return name

    def _describe(self) -> dict[str, Any]:
        model, layout, modalities = self.model, self.model.layout, []
        for encoder in model.encoders:
            own = {
                name: getattr(encoder.modality, name) for name in ("name", "kind", "cost", "fees", "given", "columns")
            }
            modalities.append(own | {"holds": encoder.describe_columns(), "usual": encoder.usual_values()})
        roles = {"id": self.columns.id, "label": self.columns.label, "group": layout.group, "date": layout.date}
        roles |= {"strata": layout.strata, "ordered": ORDERED if layout.within_orders else None}
        return {
            "model": model.fingerprint,
            "promise": promise(untested_metrics(model)),
            "guarantee": model.terms.guarantee,
            "alpha": model.terms.class_alphas or model.terms.alpha,
            "order": model.order,
            "classes": model.classes,
            "takes_new_classes": bool(model.terms.novelty),
            "modalities": modalities,
            "columns": roles,
            "strata": model.calibrated.strata,
            "limits": {"bytes": MOST_BYTES, "cases": MOST_CASES},
        }


def _records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """JSON has no NaN."""
    rows = table.to_numpy(object).tolist()
    return [{name: cell if cell == cell else None for name, cell in zip(table, row, strict=True)} for row in rows]
