"""One round's purchase of labels: which cases, at what price, from whom."""

from collections.abc import Callable
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Split
from alma_lightning.errors import require
from alma_lightning.files.cells import text
from alma_lightning.inference.model import FittedModel
from alma_lightning.labelling import oracles
from alma_lightning.labelling.ledger import Ledger, Receipts
from alma_lightning.labelling.novel_cases import novel_clusters
from alma_lightning.labelling.oracles import Reply, Request
from alma_lightning.labelling.queries import REASONS, STRATEGIES, Pool
from alma_lightning.labelling.routing import apportion
from alma_lightning.labelling.sheets import ROUND, Sheets
from alma_lightning.training.features import FeatureStore

_SUGGESTED = 3  # classes, on a sheet


class Labeller:
    def __init__(
        self, model: FittedModel, store: FeatureStore, oracle: Callable[..., Any] | None, folder: Path | None
    ) -> None:
        self.model, self.store, self.oracle, self.cases = model, store, oracle, store.cases
        self.simulated = oracle is None and bool((self.cases.hidden != UNLABELLED).any())
        self.sheets = Sheets(folder, self.cases) if folder and oracle is None and not self.simulated else None
        self.receipts = Receipts(folder, self.cases) if folder and not self.simulated else None
        self._asked = torch.zeros(len(store.labels), dtype=torch.bool)

    def apply(self, ledger: Ledger) -> None:
        """Bring the cases up to date with the ledger. A label in the user's table comes first."""
        cases = self.cases
        measured: dict[str, dict[int, str]] = {}
        for row, entry in zip(pd.Index(cases.ids).get_indexer(list(ledger)).tolist(), ledger.values(), strict=True):
            if row >= 0:
                self._asked[row] = True
                if cases.labels[row] == UNLABELLED and cases.split[row] == Split.TRAIN:
                    self.store.labels[row] = entry.get("label", UNLABELLED)
                    if self.store.settled_by is not None:  # or its label would be taken for the model's own
                        self.store.settled_by[row] = False
                for column, cell in entry.get("cells", {}).items():
                    measured.setdefault(column, {})[row] = cell
        for encoder in self.model.encoders:
            name, columns = encoder.modality.name, encoder.modality.columns
            for column in measured.keys() & set(columns):
                cells = text(cases.table[column]).copy()
                cells.iloc[list(measured[column])] = list(measured[column].values())
                cases.table[column] = cells
            if measured.keys() & set(columns):
                cases.parsed[name] = encoder.read(cases.written)
                cases.present[name] = torch.from_numpy(cases.parsed[name].gaps.present)
                self.store.forget(name)

    def pool(self) -> Tensor:
        """(cases,) those that can still be asked about."""
        pool = (self.cases.split == Split.TRAIN) & (self.store.labels == UNLABELLED) & ~self._asked
        answerable = (self.cases.hidden != UNLABELLED) | (not self.simulated)
        present = self.store.present
        return pool & answerable & (present.any(1) if self.model.predictor.serves_any_subset else present[:, 0])

    def _repeats(self, pool: Tensor) -> Tensor:
        """(cases,) those whose barcode is that of a case with a label, of one that was asked about, or of an earlier
        one in the `pool`.
        """
        repeats, known = torch.zeros_like(pool), self._asked | (self.store.labels != UNLABELLED)
        for modality in self.model.modalities:
            if modality.encoder_class.takes_fasta:
                rows = torch.cat([(mask & self.cases.present[modality.name]).nonzero()[:, 0] for mask in (known, pool)])
                reads = text(self.cases.cells(modality, rows).iloc[:, 0]).str.upper()
                repeats[rows[torch.tensor(reads.duplicated().to_numpy())]] = True
        return repeats

    def pool_for(self, subset: Tensor, rows: Tensor, unresolved: Tensor, generator: torch.Generator) -> Pool:
        """These rows of the pool as seen with this subset, beside the inputs of the cases that it left open."""
        predictor, features, present = self.model.predictor, self.store.features, self.store.present

        def inputs(positions: Tensor) -> Tensor:
            chosen = rows[positions]
            return predictor.inputs_for(subset, [tensor[chosen] for tensor in features], present[chosen])

        believe = partial(predictor.believe_roughly, subset)
        return Pool(len(rows), inputs, believe, unresolved, generator, predictor.classes, predictor.spread_by)

    def choose(
        self, query: str, count: int, wants: list[float], subsets: Tensor, unresolved: Tensor, seed: int
    ) -> tuple[Request, Tensor]:
        """The cases to label, and the price of the modalities that each lacks for the stage that asks."""
        predictor, pool, present = self.model.predictor, self.pool(), self.store.present
        data = self.store.training_data()
        tuning = predictor.tuning_rows(data)
        pool &= ~self._repeats(pool)
        chosen, lacks, why = [torch.zeros(0, dtype=torch.long)], [present[:0]], []
        if self.model.terms.novelty:
            rows, sizes = (part[:count] for part in novel_clusters(self.model, data, pool, seed))
            pool[rows] = False
            chosen, lacks = [rows], [torch.zeros_like(present[rows])]
            why = [f"Unlike any labelled case{f', and like {size - 1:,} more' * (size > 1)}" for size in sizes.tolist()]
        for stage, share in enumerate(apportion(count - len(why), wants)):
            subset = subsets[stage]
            needed = predictor.needs(subset)
            # A simulation cannot measure anything.
            rows = (pool & present[:, needed].all(1) if self.simulated else pool).nonzero()[:, 0]
            if share := min(share, len(rows)):
                open_features = [features[unresolved[stage]] for features in tuning.features]
                open_cases = predictor.inputs_for(subset, open_features, needed.expand(len(open_features[0]), -1))
                candidates = self.pool_for(subset, rows, open_cases, seeds.generator(seed, stage))
                picks = rows[STRATEGIES[query](candidates, share)]
                pool[picks] = False
                chosen.append(picks)
                lacks.append(~present[picks] & needed)
                why += [REASONS[query].format(self.model.names[stage])] * len(picks)
        lacking = torch.cat(lacks)  # (cases, modalities)
        measure = [", ".join(compress(self.model.names, row)) for row in lacking.tolist()]
        return Request(torch.cat(chosen), measure, why), self.model.prices.total(lacking)

    def ask(self, request: Request, prices: Tensor, ledger: Ledger) -> None:
        """Raises Waiting when the oracle is a person."""
        entries = {case: {"price": price} for case, price in zip(self._ids(request.rows), prices.tolist(), strict=True)}
        if self.sheets:
            require(self.cases.id_column, "Labels from people need ids that stay put. Name a column under `id`.")
            sheet = self.sheets.write(request, ROUND, {"likeliest": self._likeliest(request.rows)})
            ledger.update(entries)
            raise self.sheets.waiting(sheet)
        hidden = Reply(request.rows, self.cases.hidden[request.rows])
        self._enter(oracles.call(self.oracle, self.cases, request) if self.oracle else hidden, entries)
        if self.receipts:
            self.receipts.write(entries)
        ledger.update(entries)

    def collect(self, ledger: Ledger, price: float) -> tuple[bool, Path | None]:
        """Take the labels in the job's folder. Returns whether any is new, and the sheet that nobody has begun."""
        paid_for = self.receipts.read() if self.receipts else {}
        news = bool(paid_for.keys() - ledger.keys())
        ledger.update({case: entry for case, entry in paid_for.items() if case not in ledger})
        if not self.sheets:
            if self.receipts:
                first = Sheets(self.receipts.folder, self.cases)
                measuring = first.price_of_measuring()
                for case in self._ids(first.drawn()[0]):  # the table has taken its label
                    ledger.setdefault(case, {"price": price + measuring.get(case, 0), "label": UNLABELLED})
            return news, None
        reply, listed, untouched = self.sheets.read()
        measuring = self.sheets.price_of_measuring()
        for case in self._ids(listed):
            ledger.setdefault(case, {"price": price + measuring.get(case, 0)})
        return self._enter(reply, ledger) or news, untouched

    def rounds_in_folder(self) -> int:
        return sum(kept.count() for kept in (self.sheets, self.receipts) if kept)

    def _enter(self, reply: Reply, ledger: Ledger) -> bool:
        entries = [ledger[case] for case in self._ids(reply.rows)]
        news = any(entry.get("label") != label for entry, label in zip(entries, reply.labels.tolist(), strict=True))
        for entry, label in zip(entries, reply.labels.tolist(), strict=True):
            entry["label"] = label
        if reply.cells is None:
            return news
        for modality in self.model.modalities:
            if modality.name in self.cases.streams:  # its files were prepared before the job began
                continue
            lacking = ~self.cases.present[modality.name][reply.rows]
            for column in set(reply.cells) & set(modality.columns):
                for entry, cell in compress(zip(entries, text(reply.cells[column]), strict=True), lacking):
                    entry.setdefault("cells", {})[column] = cell
        return news

    def _likeliest(self, rows: Tensor) -> list[str]:
        """From all that each case has."""
        believe = self.model.predictor.believer(self.store.features, None, self.store.ordered)
        belief = believe(rows, self.store.present[rows])
        chances, places = belief.probabilities.topk(min(_SUGGESTED, len(self.cases.classes)))
        ranked = zip(belief.classes_at(places).tolist(), chances.tolist(), strict=True)
        return [
            ", ".join(f"{self.cases.classes[k]} {chance:.0%}" for k, chance in zip(*top, strict=True) if k >= 0)
            for top in ranked
        ]

    def _ids(self, rows: Tensor) -> list[str]:
        return self.cases.ids.iloc[rows.numpy()].tolist()
