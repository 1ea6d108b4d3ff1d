"""A request's cells as the values that a case keeps. Each is read by itself, by the types that the fit stored."""

import hashlib
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import pandas as pd

from alma_lightning.errors import InputError, quote
from alma_lightning.files.atomic import OWNER_ONLY, replacing
from alma_lightning.files.cells import FAILED, NO_VALUE, PENDING, as_text, fold
from alma_lightning.files.log import Cells, files_of
from alma_lightning.files.orders import ORDERED, read_orders, spell_order
from alma_lightning.files.problems import CellError
from alma_lightning.inference.model import FittedModel

BLANK = ""  # a cell that says nothing, such as n/a


class Received(NamedTuple):
    cells: Cells  # None withdraws
    faults: dict[str, str]  # what is wrong with each of the others, as a sentence


class Reception:
    def __init__(self, model: FittedModel, log: Path) -> None:
        self._model, self._files, self._storing = model, files_of(log), Lock()
        self.encoder_of = {name: encoder for encoder in model.encoders for name in encoder.modality.columns}
        layout = model.layout
        self._blanks = {
            name: {*map(fold, [*layout.empty, *(layout.empty_in or {}).get(name, [])])} for name in self.encoder_of
        }

    def read(self, cells: Cells) -> Received:
        received = Received({}, {})
        for name, cell in cells.items():
            try:
                received.cells[name] = None if cell is None else self._value(name, cell)
            except InputError as error:
                problem = error.found[0].problem if isinstance(error, CellError) else str(error)
                received.faults[name] = self.fault(name, cell, problem)
        return self.without_spoilt(received)

    def fault(self, name: str, cell: Any, problem: str) -> str:
        is_photo = name in self.encoder_of and self.encoder_of[name].modality.encoder_class.takes_uploads
        return f"{'The file' if is_photo else quote(as_text(cell))} {problem}"

    def without_spoilt(self, received: Received) -> Received:
        """A modality is refused as a whole, or the rest of its cells would be decided on."""
        for name in received.faults:
            for spoilt in self.encoder_of[name].modality.columns if name in self.encoder_of else [name]:
                received.cells.pop(spoilt, None)
        return received

    def _value(self, name: str, cell: Any) -> Any:
        if name == ORDERED and name not in self.encoder_of:
            orders = read_orders(pd.Series([as_text(cell)], name=name), self._model.names)
            return as_text(cell) and spell_order(orders.named[0], orders.added[0], self._model.names)
        if not (encoder := self.encoder_of.get(name)):
            return as_text(cell)
        word = as_text(cell).lower()
        if self._blanks[name] and fold(word) in self._blanks[name]:
            return BLANK
        if word in (*NO_VALUE, FAILED, PENDING) and word not in encoder.fitted["results"].get(name, ()):
            return word if word in (FAILED, PENDING) else BLANK
        return encoder.received(name, cell, self._store)

    def _store(self, content: bytes, suffix: str) -> str:
        """Beside the log, under a name that its content gives."""
        digest = hashlib.blake2b(content, digest_size=16).hexdigest()
        file = self._files / digest[:2] / f"{digest}{suffix}"
        try:
            with self._storing:
                self._files.mkdir(0o700, exist_ok=True)
                if not file.exists():
                    with replacing(file, OWNER_ONLY) as draft:
                        draft.write_bytes(content)
        except InputError as error:  # it is no fault of the cell
            raise OSError(str(error)) from error
        return file.relative_to(self._files).as_posix()
