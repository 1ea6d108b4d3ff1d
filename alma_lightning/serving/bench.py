"""What the page for the bench asks of the service: a whole case, and a save that is taken whole or not at all."""

import re
from contextlib import closing
from itertools import compress
from typing import Any

import torch

from alma_lightning.errors import InputError, quote, require
from alma_lightning.files import pictures
from alma_lightning.files.cells import FAILED, PENDING, as_text
from alma_lightning.files.log import CANCELLED, CASE, STARTED, Case, Cells, ListName, Log, files_of
from alma_lightning.files.numbers import unambiguous
from alma_lightning.inference.explaining import Step
from alma_lightning.report.words import money, moves
from alma_lightning.serving import changes
from alma_lightning.serving.changes import Change
from alma_lightning.serving.requests import Save, under_known_names
from alma_lightning.serving.service import ALARM, Service, Verdicts, withhold_guarantee

MOST_LISTED = 20
_PREVIEW_PIXELS = 640
_STORED_PHOTO = re.compile(r"[0-9a-f]{2}/[0-9a-f]{32}\.[a-z]+")


class Refused(InputError):
    """A refusal with more than its sentence: the `fields` at fault, or the `case` as it now stands."""

    def __init__(self, sentence: str, status: int = 400, **more: Any) -> None:
        super().__init__(sentence)
        self.status, self.more = status, more


def listed(service: Service, which: ListName, search: str, before: int) -> dict[str, Any]:
    with closing(Log(service.log.path)) as log:
        cases = log.listed(which, search, before, MOST_LISTED + 1)
    return {"cases": cases[:MOST_LISTED], "has_more": len(cases) > MOST_LISTED}


def photo(service: Service, cell: str) -> bytes:
    if not (_STORED_PHOTO.fullmatch(cell) and (file := files_of(service.log.path) / cell).is_file()):
        raise Refused("The log has no such photo.", 404)
    return pictures.preview(file, _PREVIEW_PIXELS)


def open_case(service: Service, name: str) -> dict[str, Any]:
    with service.lock:
        decision = _known(service.log.case(name)).decision
        if decision["decision"] == "acquire" and decision["model"] in service.replaced - {service.model.fingerprint}:
            with service.writing():
                service.keep(service.judge([changes.typed(service.log.case(name), {})]))
        return _view(service, service.log.case(name))


def save(service: Service, given: Save) -> dict[str, Any]:
    cells, label = _read(service, given), service.columns.label
    with service.writing():
        case = service.log.case(given.id)
        change = _change(case if given.action == "start" else _known(case), given, cells)
        if change.cells and given.version != case.version:
            stale = "This case has changed since you opened it, so nothing was saved. Check it, and save again."
            raise Refused(stale, 409, case=_view(service, case))
        if list(cells) != [label] or CASE in change.cells:
            verdicts = service.judge([change])
            _refuse(verdicts.faults[0] or _incomplete(service, verdicts, given.cells))
            service.keep(verdicts)
        elif change.cells:  # an outcome is held against the decision that was given, whichever model gave it
            service.log.keep_outcome(case.id, cells[label], change.source)
    if change.cells and label in case.values | change.cells:
        service.monitor.keep_up()
    return open_case(service, given.id)


def _read(service: Service, given: Save) -> Cells:
    label, outcome = service.columns.label, {}
    if label in given.cells:
        may_be_new = given.is_new_class and service.takes_new_classes
        try:
            outcome[label] = service.classes_named([given.cells[label]], may_be_new)[0]
        except InputError as error:
            _refuse({label: str(error)})
    inputs = {name: cell for name, cell in given.cells.items() if name != label}
    cells, faults = service.reception.read(under_known_names(inputs, service.columns.inputs))
    _refuse(faults)
    return cells | outcome


def _change(case: Case, given: Save, cells: Cells) -> Change:
    if given.action in ("cancel", "restore"):
        require(not cells, f"To {given.action} a case, send no cells.")
        return changes.cancelled(case) if given.action == "cancel" else changes.restored(case)
    return changes.typed(case, {CASE: STARTED} | cells if given.action == "start" else cells)


def _incomplete(service: Service, verdicts: Verdicts, typed: Cells) -> dict[str, str]:
    """What was typed, and yet makes no result: n/a alone, or a latitude without its longitude."""
    values, on_hand = verdicts.changes[0].values, verdicts.decided.measured.on_hand(torch.arange(1))[0].tolist()
    for modality in compress(service.model.modalities, [not has_it for has_it in on_hand]):
        is_marked = any(values.get(name) in (FAILED, PENDING) for name in modality.columns)
        if not is_marked and any(as_text(typed.get(name)) for name in modality.columns):
            lacking = next((name for name in modality.columns if name not in values), modality.columns[0])
            return {lacking: f"It needs a value. Fill it in, or say that {quote(modality.name)} failed."}
    return {}


def _refuse(faults: dict[str, str]) -> None:
    if faults:
        name, fault = next(iter(faults.items()))
        raise Refused(f"Nothing was saved. In the field {quote(name)}: {fault}", fields=faults)


def _known(case: Case) -> Case:
    if not case.history:
        raise Refused(f"The log has no case {quote(case.id)}.", 404)
    return case


def _view(service: Service, case: Case) -> dict[str, Any]:
    """Another model's decision has no reasons, since only this one can be asked."""
    values, decision, alarm = case.values, dict(case.decision), service.alarm()
    is_current = decision["model"] == service.model.fingerprint
    steps = service.decider().explain(service.table_of({case.id: values})) if is_current else []
    withhold_guarantee(decision, ALARM * alarm)
    made = [
        any(values.get(name, PENDING) != PENDING for name in modality.columns) for modality in service.model.modalities
    ]
    awaited = [step.modality for step in steps if step.status == "awaited"]
    paid, asked = torch.tensor([made]), torch.tensor([[name in awaited for name in service.model.names]])
    prices = dict(zip(service.model.names, service.model.prices.itemised(paid, asked)[0].tolist(), strict=True))
    return {
        "id": case.id,
        "version": case.version,
        "decision": decision,
        "time": case.time,
        "alarm": alarm,
        "is_current": is_current,
        "is_cancelled": values[CASE] == CANCELLED,
        "history": [entry._asdict() | {"value": _shown(entry.value)} for entry in case.history],
        "spent": money(service.model.prices.total(paid).item()),
        "steps": [_step(step) for step in steps if step.status != "awaited"],
        "prices": [(name, money(prices[name])) for name in awaited],
    }


def _shown(value: Any) -> str | None:
    """So that a field which holds it is read as the same value."""
    return None if value is None else unambiguous(as_text(value)) if isinstance(value, float) else as_text(value)


def _step(step: Step) -> dict[str, Any]:
    change = moves(vars(step)) if step.status == "bought" else "It failed."
    return {"modality": step.modality, "status": step.status, "change": change}
