"""What the page for the bench asks of the service. Unlike `/decide`, it adds results to those that a case has."""

from typing import Any

import torch

from alma_lightning.errors import InputError, quote
from alma_lightning.files.log import Case
from alma_lightning.inference.explaining import Step
from alma_lightning.report.words import money, moves
from alma_lightning.serving.requests import as_text, cells_of, checked_id, filled, parse
from alma_lightning.serving.service import Service

MOST_LISTED = 50


def lists(service: Service) -> dict[str, Any]:
    with service.lock:
        return {"open": service.log.waiting(True, MOST_LISTED), "finished": service.log.waiting(False, MOST_LISTED)}


def open_case(service: Service, body: bytes) -> dict[str, Any]:
    """Show a case. With `start`, one that the log lacks begins with these cells."""
    name, cells, given = _request(service, body)
    with service.lock:
        if not service.log.case(name) and given.get("start"):
            service.decide([(name, filled(cells))])
        return _view(service, name)


def add_results(service: Service, body: bytes) -> dict[str, Any]:
    """An empty cell takes a result back."""
    name, cells, _ = _request(service, body)
    received, faults = service.received(filled(cells))
    if faults:
        raise InputError(next(iter(faults.values())))
    with service.lock:
        kept = {column: cell for column, cell in _case(service, name).cells.items() if column not in cells}
        service.decide_received([name], [(kept | received, {})], may_forget=True)
        return _view(service, name)


def _request(service: Service, body: bytes) -> tuple[str, dict[str, Any], dict[str, Any]]:
    given = parse(body)
    if not (isinstance(given, dict) and isinstance(given.get("cells"), dict)):
        raise InputError('The body must have an "id" and "cells".')
    cells = cells_of(given["cells"], [service.columns.id, *service.columns.inputs], "The case")
    cells.pop(service.columns.id, None)
    return checked_id(given.get("id")), cells, given


def _case(service: Service, name: str) -> Case:
    if case := service.log.case(name):
        return case
    raise InputError(f"The log has no case {quote(name)}.")


def _view(service: Service, name: str) -> dict[str, Any]:
    """Another model's decision has no reasons, since only this one can be asked."""
    case = _case(service, name)
    is_current = case.decision["model"] == service.model.fingerprint
    steps = service.decider().explain(service.table_of([name], [case.cells])) if is_current else []
    return {
        "decision": case.decision,
        "time": case.time,
        "outcome": case.outcome,
        "cells": {column: as_text(cell) for column, cell in case.cells.items()},
        "is_current": is_current,
        "cost": money(case.decision["cost"]),
        "steps": [_step(step) for step in steps if step.status != "awaited"],
        "prices": _prices(service, steps),
    }


def _step(step: Step) -> dict[str, Any]:
    change = moves(vars(step)) if step.status == "bought" else "It failed."
    return {"modality": step.modality, "status": step.status, "change": change}


def _prices(service: Service, steps: list[Step]) -> list[tuple[str, str]]:
    """Of each modality that the case waits for."""
    names = service.model.names
    awaited = [step.modality for step in steps if step.status == "awaited"]
    paid = [step.modality for step in steps if step.status != "awaited"]
    masks = (torch.tensor([[name in own for name in names]]) for own in (paid, awaited))
    prices = dict(zip(names, service.model.prices.itemised(*masks)[0].tolist(), strict=True))
    return [(name, money(prices[name])) for name in awaited]
