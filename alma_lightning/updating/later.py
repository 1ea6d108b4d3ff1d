"""Later cases, and the decisions that they were first given."""

from typing import NamedTuple, Self
from warnings import catch_warnings

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.batches import LABEL, Batch, cells_in
from alma_lightning.errors import AlmaWarning, quote, require, some, warn
from alma_lightning.files.cells import fold, text
from alma_lightning.files.columns import read_values
from alma_lightning.files.ids import read_ids
from alma_lightning.files.orders import ORDERED
from alma_lightning.files.readers import read_frame
from alma_lightning.files.table import Table
from alma_lightning.inference.audits import REFERRED, are_drawn
from alma_lightning.inference.deciding import Decider
from alma_lightning.inference.learnt import LearntRows
from alma_lightning.inference.model import FittedModel
from alma_lightning.policy import Reading

_NO_KEYS = torch.zeros(0, dtype=torch.long)
DECISION_COLUMNS = ["id", "decision", "label", "model", "audit", "audit_chance"]


class FirstDecisions(NamedTuple):
    """Each tensor is (cases,), and as in a Track."""

    keys: Tensor
    answers: Tensor
    chances: Tensor
    are_answers: Tensor

    @classmethod
    def of(cls, model: FittedModel, tables: list[Table]) -> Self:
        """A case may stand in several rows. Its first answer counts, or else its referral."""
        cells = pd.concat(map(_typed, tables), ignore_index=True)
        sources = " and ".join(table.source for table in tables[:3])
        cells.loc[_drawn_for_another(model, cells, sources), ["audit", "drawn"]] = "", False
        rank = cells.decision.map({"answer": 0, "abstain": 1}).fillna(2)
        firsts = cells.loc[rank.groupby(cells.id, sort=False).idxmin()]
        are_answers, are_referrals = firsts.decision == "answer", (firsts.decision == "abstain") & (firsts.audit != "")
        chances = firsts.chance.where(firsts.drawn & are_answers, are_referrals.astype(float))
        answers = keys_of_names(firsts.label).where(torch.tensor(are_answers.to_numpy()), REFERRED)
        keys = torch.tensor(seeds.keys_of(firsts.id))
        return cls(keys, answers, torch.tensor(chances.to_numpy(float)), torch.tensor(are_answers.to_numpy()))


def keys_of_names(names: pd.Series | list[str]) -> Tensor:
    return torch.tensor(seeds.keys_of(pd.Series(list(map(fold, names)), dtype="str")))


def _typed(table: Table) -> pd.DataFrame:
    """Those of a model that drew no audits lack the last two columns."""
    for name in DECISION_COLUMNS[: None if "audit" in table or "audit_chance" in table else -2]:
        table.expand(name, "one of the decisions that `predict` writes")
    cells = pd.DataFrame({name: text(table[name]) if name in table else "" for name in DECISION_COLUMNS})
    with table.naming_cases("id"):
        chance = read_values(table, "audit_chance", {"kind": "number"}).checked() if "audit" in table else 0.0
    drawn = cells.audit.str.lower() == "yes"
    return cells.assign(decision=cells.decision.str.lower(), drawn=drawn, chance=np.nan_to_num(chance))


def _drawn_for_another(model: FittedModel, cells: pd.DataFrame, source: str) -> pd.Series:
    """Mark the decisions of any model whose audits this one would not have drawn."""
    drawn = are_drawn(model.calibrated.secret, cells.id, torch.tensor(cells.chance.to_numpy())).numpy()
    others = cells.model[(cells.audit != "") & (cells.drawn != drawn)].unique()
    foreign = cells.model.isin(others)
    if foreign.any():
        found = f"The audits of model {some(others)} in {source} were not drawn for this checkpoint, or were edited"
        has_audits = ((cells.audit != "") & ~foreign).any()
        require(
            has_audits, f"{found}. Update the checkpoint that decided those cases, with its decisions as it wrote them."
        )
        warn(f"{found}. Those cases only train.")
    return foreign


class Later(NamedTuple):
    table: Table  # with the label, and whatever was measured
    ids: pd.Series
    keys: Tensor  # (cases,) by which a case is known again
    decider: Decider  # that can encode the table
    decisions: FirstDecisions | None
    withdrawn: Tensor = _NO_KEYS  # of the cases whose outcome was taken back

    @classmethod
    def of(cls, model: FittedModel, table: Table, decisions: list[Table], decider: Decider | None = None) -> Self:
        """Without ids, a case is known by its cells."""
        decider, table = decider or model.decider(), model.layout.blanked(table)
        table.expand(model.layout.label, "the label")
        if model.layout.id_column or decisions or decider.columns[-1] in table:
            ids = names = read_ids(table, table.expand(decider.columns[-1], "the id")[0])
        else:
            ids = f"{table.source.rpartition('/')[2]}:" + read_ids(table, None)
            content = pd.util.hash_pandas_object(table.only(decider.columns).cells.apply(text), index=False).astype(
                "str"
            )
            names = content + " " + content.groupby(content).cumcount().astype("str")
        first = FirstDecisions.of(model, decisions) if decisions else None
        return cls(table, ids, torch.tensor(seeds.keys_of(names)), decider, first)

    @classmethod
    def in_memory(cls, model: FittedModel, cases: pd.DataFrame | Batch, decisions: pd.DataFrame | None) -> Self:
        decider, given = model.decider(), [] if decisions is None else [read_frame(decisions, DECISION_COLUMNS)]
        if isinstance(cases, pd.DataFrame):
            return cls.of(model, read_frame(cases, columns_of(model)), given)
        table = model.as_table(cases, decider)
        require(LABEL in cases and decider.columns[-1] in table, f'The batch needs the keys {quote(LABEL)} and "id".')
        known = dict(enumerate(model.classes)) | {-1: ""}
        labels = [known.get(label, str(label)) for label in cells_in(cases, LABEL)]
        return cls.of(model, table.holding(table.cells.assign(**{model.layout.label: labels})), given, decider)

    def take(self, rows: Tensor) -> Self:
        chosen = rows.numpy()
        return self._replace(table=self.table.take(chosen), ids=self.ids.iloc[chosen], keys=self.keys[rows])

    def without(self, rows: Tensor) -> Self:
        """And without their decisions, whose audits could never come back."""
        if not (first := self.decisions):
            return self.take(~rows)
        kept = ~torch.isin(first.keys, self.keys[rows])
        return self.take(~rows)._replace(decisions=FirstDecisions(*(part[kept] for part in first)))

    def encoded(self, labels: Tensor, groups: Tensor, arrival: Tensor) -> LearntRows:
        """The range checks warn of nothing here: a case that failed them was referred, and has much to teach."""
        with catch_warnings(action="ignore", category=AlmaWarning):
            measured = self.decider.measure_all(self.table)
        present = ordered = measured.readings == Reading.PRESENT
        if self.decider.layout.within_orders and ORDERED in self.table:
            with measured.table.naming_cases(self.decider.layout.id_column):
                ordered = measured.orders()
        features = [values.where(has[:, None], 0) for values, has in zip(measured.features, present.T, strict=True)]
        ids = self.ids.tolist() if self.decider.predictor.searches_references else [""] * len(labels)
        parts = torch.cat(features, 1), present, ordered.clone(), labels, groups, self.keys
        return LearntRows(*parts, torch.zeros_like(labels, dtype=torch.bool), arrival, ids)


def columns_of(model: FittedModel) -> list[str]:
    """All that an update reads of a table."""
    return [*model.decider().columns, *(model.taxonomy.ranks if model.taxonomy else [model.layout.label])]
