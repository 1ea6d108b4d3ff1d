"""A calibrated model on a table's test rows, on its later cases, and on its rows of classes that it has not seen."""

from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Split
from alma_lightning.conformal.routes import NOTHING, Routes
from alma_lightning.files.cells import fold, text
from alma_lightning.files.orders import ORDERED
from alma_lightning.files.table import Table
from alma_lightning.files.units import require_same_fluids, require_same_units
from alma_lightning.inference.model import FittedModel
from alma_lightning.inference.output import NamedOutcome
from alma_lightning.inference.strata import strata_in
from alma_lightning.judging.evaluation import evaluate
from alma_lightning.judging.metrics import Metrics
from alma_lightning.judging.monitor import monitor
from alma_lightning.judging.savings import savings
from alma_lightning.judging.subgroups import shortfalls
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy import Cohort, Reading, walk
from alma_lightning.training.features import FeatureStore

_MOST_CALIBRATION_ROWS = 10_000
_FEW_ROWS = 500
_MOST_TEST_ROWS = 50_000  # of a fit. `test` takes them all


def metrics_on_test(model: FittedModel, store: FeatureStore, is_the_fit: bool) -> Metrics:
    cases, rows, monitored = store.cases, store.held_out(Split.TEST)[: _MOST_TEST_ROWS if is_the_fit else None], None
    require_same_units(cases.layout.units, model.layout.units)
    require_same_fluids(cases.layout.fluids, model.layout.fluids)
    later = (cases.later & ~cases.unseen).nonzero()[:, 0]
    rows = torch.cat([later, rows[~cases.later[rows]]]) if len(later) else rows
    cohort, routes, end = _walk(model, store, rows)
    first_bought, planned = _purchases(model, routes)
    if len(later):
        first = slice(len(later))
        monitored = monitor(
            model, routes.take(first), end.take(first), [features[first] for features in cohort.features]
        )
        done = (routes.awaiting == NOTHING) & (end.stage != NOTHING) & (routes.labels != UNLABELLED)
        places = (done | ~cases.later[rows]).nonzero()[:, 0]
        places = places[rows[places].argsort()][torch.randperm(len(places), generator=seeds.generator("later"))]
        rows, cohort, routes, end = rows[places], cohort.take(places), routes.take(places), end.take(places)

    metrics = evaluate(model, cohort, routes, end, store.present[rows])
    metrics.first_bought, metrics.planned = first_bought, planned
    judged = [(rows, cohort.labels, end.covered), *([_calibration_misses(model)] if is_the_fit else [])]
    metrics.subgroups = shortfalls(cases, metrics.guarantee, *map(torch.cat, zip(*judged, strict=True)))
    lacking = ~store.present if store.ordered is None else ~store.present & store.ordered
    if not lacking[rows].any():
        # Calibration rows that have set no threshold can judge too, unless the question is about later cases.
        are_spare = len(rows) and not (monitored or model.calibrated.guarantee.calibrates)
        compared = torch.cat([rows, store.held_out(Split.CALIBRATION)]) if are_spare else rows
        metrics.savings = savings(model, store.training_data(), cohort_of(model, store, compared))
    metrics.monitor, metrics.notes, metrics.data = monitored, cases.notes, _data(store)
    metrics.columns = {name: words for encoder in model.encoders for name, words in encoder.describe_columns().items()}
    if cases.unseen.any():
        metrics.unseen = _unseen(model, store, cases.unseen.nonzero()[:, 0])
    return metrics


def _purchases(model: FittedModel, tested: Routes) -> tuple[list[str], list[str]]:
    """What every case buys first, and what any asks for. Later cases may be few or unfinished, so tuning rows join."""
    walks, calibrated = [tested], model.calibrated
    if model.held_out:
        tuning = HeldOutCohorts.of(model, model.layout.strata).tuning.first(_FEW_ROWS)
        walks.append(walk(tuning, calibrated.policy, calibrated.guarantee, calibrated.thresholds))
    whole = torch.cat([routes.purchases[(routes.awaiting == NOTHING) & ~routes.failed.any(1)] for routes in walks])
    is_common = ((whole == whole[:1]) & (whole != NOTHING)).all(0).cumprod(0).bool()
    asked = torch.cat([routes.bought | routes.awaited | routes.failed for routes in walks]).any(0)
    return [model.names[first] for first in whole[:1, is_common].flatten()], list(compress(model.names, asked))


def _calibration_misses(model: FittedModel) -> tuple[Tensor, Tensor, Tensor]:
    """The calibration rows' positions, labels and coverage. The test rows alone have few of any subgroup."""
    calibrated, positions = model.calibrated, model.require_rows().calibration.positions
    rows = HeldOutCohorts.of(model, model.layout.strata).calibration.first(_MOST_CALIBRATION_ROWS)
    assert positions is not None
    routes = walk(rows, calibrated.policy, calibrated.guarantee, calibrated.thresholds)
    end = calibrated.guarantee.outcome(routes, calibrated.thresholds)
    return positions[: len(rows)], rows.labels, end.covered


def cohort_of(model: FittedModel, store: FeatureStore, rows: Tensor) -> Cohort:
    cohort = Cohort.of(model.predictor, store.encoded(rows))
    strata = strata_in(store.cases.written, model.layout.strata, model.calibrated.strata)
    cohort.strata = None if strata is None else strata[rows]
    return cohort


def _readings(store: FeatureStore, rows: Tensor) -> Tensor:
    """What each row would find (rows, modalities), if it asked."""
    present = store.present[rows]
    if present.all():
        return torch.full(present.shape, Reading.PRESENT)
    empty = [torch.from_numpy(store.cases.parsed[encoder.modality.name].gaps.empty)[rows] for encoder in store.encoders]
    return torch.where(present, Reading.PRESENT, torch.where(torch.stack(empty, 1), Reading.ABSENT, Reading.FAILED))


def _walk(model: FittedModel, store: FeatureStore, rows: Tensor) -> tuple[Cohort, Routes, NamedOutcome]:
    cohort, readings = cohort_of(model, store, rows), _readings(store, rows)
    return cohort, *model.decider().walk(cohort, lambda cases, asked: readings[cases, asked])


def _unseen(model: FittedModel, store: FeatureStore, rows: Tensor) -> dict[str, int]:
    _, _, end = _walk(model, store, rows)
    table, taxonomy, wrong = store.cases.table.iloc[rows.numpy()], model.taxonomy, 0
    for rank, column in enumerate(taxonomy.ranks if taxonomy else []):
        if rank and taxonomy and column in table:
            given = [taxonomy.spelled[rank][taxon] for taxon in end.taxon[end.rank == rank]]
            truths = text(table[column])[(end.rank == rank).numpy()]
            wrong += sum(fold(truth) not in ("", fold(name)) for name, truth in zip(given, truths, strict=True))
    counts = {"novel": end.novel, "misnamed": end.rank == 0, "coarser": end.rank > 0}
    return {"rows": len(rows), "coarser_wrong": wrong} | {name: int(mask.sum()) for name, mask in counts.items()}


def _data(store: FeatureStore) -> dict[str, Any]:
    """Describe the table, for the protocol."""
    cases, layout, priced = store.cases, store.cases.layout, ("name", "cost", "columns", "fees", "given", "after")
    return {
        "source": Path(cases.written.source).name.replace(Table.source, "a table in memory"),
        "results": " ".join(cases.account),
        "label": layout.label,
        "identifying": [name for name in (layout.id_column, layout.strata, layout.within_orders and ORDERED) if name],
        "has_ids": bool(layout.id_column),
        "rows": len(cases.ids),
        "splits": {split.name.lower(): len(cases.rows(split)) for split in Split},
        "modalities": [{name: getattr(encoder.modality, name) for name in priced} for encoder in store.encoders],
    }
