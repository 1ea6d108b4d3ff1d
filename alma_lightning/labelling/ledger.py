"""What was asked of an oracle and what came back, and the receipts by which no label is paid for twice."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from alma_lightning.cases import UNLABELLED, Cases
from alma_lightning.errors import InputError, some, warn
from alma_lightning.files.atomic import write_text
from alma_lightning.files.cells import positions, text
from alma_lightning.seeds import digest

# id -> its `price`, its `label` once answered, and any `cells` that were measured for it. It is plain data and goes by
# id, so it outlives a checkpoint and a table that grows.
Ledger = dict[str, dict[str, Any]]


def spent(ledger: Ledger) -> float:
    """A case is paid for once it is answered, even with "can't tell"."""
    return float(sum(entry["price"] for entry in ledger.values() if "label" in entry))


def committed(ledger: Ledger) -> float:
    """With the cases that still wait for their answer."""
    return float(sum(entry["price"] for entry in ledger.values()))


class Receipts:
    """One JSON file for each call. Classes are stored by name, since a later job may number them otherwise."""

    def __init__(self, folder: Path, cases: Cases) -> None:
        self.folder, self.cases = folder, cases

    def count(self) -> int:
        return max((int(file.stem.removeprefix("oracle-")) for file in self._files()), default=0)

    def write(self, entries: Ledger) -> None:
        rows, names = pd.Index(self.cases.ids).get_indexer(list(entries)), [*self.cases.classes, None]
        kept = {
            case: entry | {"label": names[entry["label"]], "row": self._stand_in_for_an_id(row)}
            for (case, entry), row in zip(entries.items(), rows, strict=True)
        }
        receipt = json.dumps(kept, indent=1, ensure_ascii=False)
        write_text(self.folder / f"oracle-{self.count() + 1:03}.json", receipt, self.cases.mode)

    def read(self) -> Ledger:
        """The entries of those cases that the table still has."""
        kept: dict[str, Any] = {}
        for file in self._files():
            try:
                kept |= json.loads(file.read_text("utf-8"))
            except ValueError as error:
                remedy = "Restore it, or move it away to ask for its labels again."
                raise InputError(f"{file} is damaged. {remedy}") from error
        rows = pd.Index(self.cases.ids).get_indexer(list(kept))
        labels = positions(pd.Series([entry["label"] for entry in kept.values()], dtype="str"), self.cases.classes)
        ledger, unusable = {}, []
        for (case, entry), row, label in zip(kept.items(), rows, labels.tolist(), strict=True):
            same_case = row >= 0 and entry.pop("row") == self._stand_in_for_an_id(row)
            if same_case and (label != UNLABELLED or entry["label"] is None):
                ledger[case] = entry | {"label": label}
            else:
                unusable.append(case)
        if unusable:
            warn(f"{self.folder} has labels of cases or classes that the table now lacks. Not used: {some(unusable)}.")
        return ledger

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob("oracle-[0-9][0-9][0-9].json"))

    def _stand_in_for_an_id(self, row: int) -> str | None:
        """Without ids a case is a row number or an index, which must still lead to the same cells."""
        if self.cases.checksums is not None:
            return f"{self.cases.checksums[row]:.6g}"
        if self.cases.id_column:
            return None
        return digest(text(self.cases.table[self.cases.modalities[0].columns].iloc[row]).tolist(), 6)
