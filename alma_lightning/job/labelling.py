"""One round's purchase of labels: which cases, at what price, from whom."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.acquisition import oracles
from alma_lightning.acquisition.oracles import Reply, Request, Sheets
from alma_lightning.acquisition.queries import STRATEGIES, Pool
from alma_lightning.acquisition.routing import apportion
from alma_lightning.cases import UNLABELLED, Split
from alma_lightning.encoded import Encoded
from alma_lightning.errors import require
from alma_lightning.files.cells import text
from alma_lightning.stages import Stages

Ledger = dict[str, dict[str, Any]]  # id -> what was asked and what came back: price, label, cells


class Labeller:
    """The ledger is plain data, keyed by id, so it outlives a checkpoint and a table that grows."""

    def __init__(
        self, stages: Stages, encoded: Encoded, oracle: Callable[..., Any] | None, folder: Path | None
    ) -> None:
        self.stages, self.encoded, self.oracle, self.cases = stages, encoded, oracle, encoded.cases
        self.simulated = oracle is None and bool((self.cases.hidden != UNLABELLED).any())
        self.sheets = Sheets(folder, self.cases) if folder and oracle is None and not self.simulated else None
        self.asked = torch.zeros(len(encoded.labels), dtype=torch.bool)

    def apply(self, ledger: Ledger) -> None:
        """Bring the cases up to date with the ledger. A label in the user's table comes first."""
        cases = self.cases
        measured: dict[str, dict[int, str]] = {}
        for row, entry in zip(pd.Index(cases.ids).get_indexer(list(ledger)).tolist(), ledger.values(), strict=True):
            if row >= 0:
                self.asked[row] = True
                if cases.labels[row] == UNLABELLED and cases.split[row] == Split.TRAIN:
                    self.encoded.labels[row] = entry.get("label", UNLABELLED)
                for column, cell in entry.get("cells", {}).items():
                    measured.setdefault(column, {})[row] = cell
        for modality in self.stages.modalities:
            for column in measured.keys() & set(modality.columns):
                cells = text(cases.table[column]).copy()
                cells.iloc[list(measured[column])] = list(measured[column].values())
                cases.table[column] = cells
            if measured.keys() & set(modality.columns):
                cases.present[modality.name] = modality.present_in(cases.table)
                self.encoded.forget(modality.name)

    def pool(self) -> Tensor:
        """(cases,) those that can still be asked about."""
        pool = (self.cases.split == Split.TRAIN) & (self.encoded.labels == UNLABELLED) & ~self.asked
        return pool & self.encoded.present[0] & ((self.cases.hidden != UNLABELLED) | (not self.simulated))

    def choose(
        self, query: str, count: int, wants: list[float], unresolved: Tensor, seed: int
    ) -> tuple[Request, Tensor]:
        """The cases to label, and the price of the modalities that each lacks for the stage that asks."""
        stages, pool, present = self.stages, self.pool(), self.encoded.present
        validation, chosen, lacks = self.encoded.held_out(Split.VALIDATION), [], []
        for stage, share in enumerate(apportion(count, wants)):
            needed = torch.tensor([modality in stages.seen_by(stage) for modality in range(len(wants))])
            # A simulation cannot measure anything.
            rows = (pool & present[needed].all(0) if self.simulated else pool).nonzero()[:, 0]
            if share := min(share, len(rows)):
                open_cases = stages.inputs(stage, self.encoded.features, validation[unresolved[stage]])
                view = self.view(stage, rows), partial(stages.screen, stage)
                picks = rows[STRATEGIES[query](Pool(len(rows), *view, open_cases, seeds.generator(seed, stage)), share)]
                pool[picks] = False
                chosen.append(picks)
                lacks.append(~present[:, picks].T & needed)
        lacking = torch.cat([*lacks, torch.zeros(0, len(wants), dtype=torch.bool)])  # (cases, modalities)
        measure = [
            ", ".join(name for name, gap in zip(stages.names, row, strict=True) if gap) for row in lacking.tolist()
        ]
        return Request(torch.cat([*chosen, torch.zeros(0, dtype=torch.long)]), measure), lacking.double() @ stages.costs

    def ask(self, request: Request, prices: Tensor, ledger: Ledger) -> None:
        """Raises Waiting when the oracle is a person."""
        if self.sheets:
            require(self.cases.id_column, "Labels from people need ids that stay put. Name a column under `id`.")
            sheet = self.sheets.write(request)
        else:
            reply = (
                oracles.call(self.oracle, self.cases, request) if self.oracle else oracles.hidden(self.cases, request)
            )
        for case, price in zip(self._ids(request.rows), prices.tolist(), strict=True):
            ledger[case] = {"price": price}
        if self.sheets:
            raise self.sheets.waiting(sheet)
        self._enter(reply, ledger)

    def collect(self, ledger: Ledger, price: float) -> tuple[bool, Path | None]:
        """Take what people have written. Returns whether anything is new, and the sheet that nobody has begun."""
        if not self.sheets:
            return False, None
        reply, listed, untouched = self.sheets.read()
        for case in self._ids(listed):
            ledger.setdefault(case, {"price": price})
        return self._enter(reply, ledger), untouched

    def _enter(self, reply: Reply, ledger: Ledger) -> bool:
        entries = [ledger[case] for case in self._ids(reply.rows)]
        news = any(entry.get("label") != label for entry, label in zip(entries, reply.labels.tolist(), strict=True))
        for entry, label in zip(entries, reply.labels.tolist(), strict=True):
            entry["label"] = label
        for modality in self.stages.modalities if reply.cells is not None else []:
            assert reply.cells is not None
            lacking = ~self.cases.present[modality.name][reply.rows]
            for column in set(reply.cells) & set(modality.columns) if modality.kind != "image" else []:
                for entry, cell, lacks in zip(entries, text(reply.cells[column]), lacking, strict=True):
                    if lacks:
                        entry.setdefault("cells", {})[column] = cell
        return news

    def view(self, stage: int, pool: Tensor) -> Callable[[Tensor], Tensor]:
        return partial(self._inputs, stage, pool)

    def _ids(self, rows: Tensor) -> list[str]:
        return self.cases.ids.iloc[rows.numpy()].tolist()

    def _inputs(self, stage: int, pool: Tensor, positions: Tensor) -> Tensor:
        """What a case lacks is imputed, so that it can be ranked before anything is bought for it."""
        rows = pool[positions]
        bought = sum(
            self.cases.present[name][rows].long() << m for m, name in enumerate(self.stages.names[: stage + 1])
        )
        inputs = torch.empty(len(rows), self.stages.estimators[stage].width)
        for pattern in torch.unique(bought).tolist():
            inputs[bought == pattern] = self.stages.inputs(
                stage, self.encoded.features, rows[bought == pattern], pattern
            )
        return inputs


def spent(ledger: Ledger) -> float:
    """A case is paid for once it is answered, even with "can't tell"."""
    return float(sum(entry["price"] for entry in ledger.values() if "label" in entry))
