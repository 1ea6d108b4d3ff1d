"""A calibrated model on a table's test rows, on its later cases, and on its rows of classes that it has not seen."""

from typing import Any

import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Split
from alma_lightning.conformal.guarantees import NOTHING
from alma_lightning.files.cells import fold, text
from alma_lightning.inference.evaluation import Walked, evaluate, walk_rows
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.monitor import monitor
from alma_lightning.inference.strata import strata_in
from alma_lightning.policy.walk import Reading
from alma_lightning.training.features import FeatureStore


def figures_on_test(model: FittedModel, store: FeatureStore) -> dict[str, Any]:
    cases, rows, figures = store.cases, store.held_out(Split.TEST), {}
    nobody = torch.zeros(len(cases.ids), dtype=torch.bool)
    unseen = nobody if cases.unseen is None else cases.unseen
    if len(later := ((nobody if cases.later is None else cases.later) & ~unseen).nonzero()[:, 0]):
        walked = _walk(model, store, later)
        figures["monitor"] = monitor(model, walked, store.encoded(later).features)
        done = (walked.steps.awaiting == NOTHING) & (walked.end.stage != NOTHING) & (walked.rows.labels != UNLABELLED)
        rows = torch.cat([rows, later[done]]).unique()
        rows = rows[torch.randperm(len(rows), generator=seeds.generator("later"))]
    if unseen.any():
        figures["unseen"] = _unseen(model, store, unseen.nonzero()[:, 0])
    tested = evaluate(
        model, store.encoded(rows), cases.ids.iloc[rows.numpy()], _readings(store, rows), _strata(model, store, rows)
    )
    return tested | figures | {"data": _data(store)}


def _walk(model: FittedModel, store: FeatureStore, rows: Tensor) -> Walked:
    return walk_rows(model, store.encoded(rows), _readings(store, rows), _strata(model, store, rows))


def _readings(store: FeatureStore, rows: Tensor) -> Tensor | None:
    if (present := store.present[rows]).all():
        return None
    empty = [torch.from_numpy(each.gaps(store.cases.cells(each.modality, rows))[0]) for each in store.encoders]
    return torch.where(present, Reading.PRESENT, torch.where(torch.stack(empty, 1), Reading.ABSENT, Reading.FAILED))


def _strata(model: FittedModel, store: FeatureStore, rows: Tensor) -> Tensor | None:
    strata = strata_in(store.cases.table, model.layout.strata, model.calibrated.strata)
    return None if strata is None else strata[rows]


def _unseen(model: FittedModel, store: FeatureStore, rows: Tensor) -> dict[str, Any]:
    names, table, wrong = _walk(model, store, rows).names, store.cases.table.iloc[rows.numpy()], 0
    for rank, column in enumerate(model.taxonomy.ranks if model.taxonomy else []):
        if rank and model.taxonomy and column in table:
            own = names.rank == rank
            given = zip(names.taxon[own].tolist(), text(table[column])[own.numpy()], strict=True)
            wrong += sum(
                bool(truth) and fold(model.taxonomy.names[rank][taxon]) != fold(truth) for taxon, truth in given
            )
    counts = {"novel": names.novel, "misnamed": names.rank == 0, "coarser": names.rank > 0}
    return {"rows": len(rows), "coarser_wrong": wrong} | {name: int(own.sum()) for name, own in counts.items()}


def _data(store: FeatureStore) -> dict[str, Any]:
    """For the protocol."""
    cases = store.cases
    counts = {split.name.lower(): int((cases.split == split).sum()) for split in Split}
    modalities = [
        {name: getattr(each.modality, name) for name in ("name", "cost", "columns", "fees", "given", "after")}
        for each in store.encoders
    ]
    source = str(cases.table.attrs.get("source", "a table in memory")).replace("\\", "/").rpartition("/")[2]
    return {
        "source": source,
        "label": cases.layout.label,
        "rows": len(cases.ids),
        "splits": counts,
        "modalities": modalities,
    }
