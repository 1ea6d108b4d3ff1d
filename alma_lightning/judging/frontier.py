"""The whole curve of cost against error, from one fit. Each point is what calibrating again at its alpha gives."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from alma_lightning.errors import InputError, quote, require, some
from alma_lightning.files.cells import positions, text
from alma_lightning.files.table import Table
from alma_lightning.guarantees import Guarantee
from alma_lightning.inference.model import FittedModel
from alma_lightning.planning.calibrating import HeldOutCohorts, retuned, thresholds_in_use
from alma_lightning.policy import Cohort, walk

_ALPHAS = (0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3)
_FEWEST_ROWS_A_CLASS = 10


def frontier(model: FittedModel, cases: pd.DataFrame | None) -> pd.DataFrame:
    remedy = "Calibrate it with another guarantee first."
    require(model.calibrated.guarantee.calibrates, f"`guarantee: none` has no alpha, and so no frontier. {remedy}")
    held_out = HeldOutCohorts.of(model, model.layout.strata).replaying()
    rows = held_out.tuning if cases is None else _labelled(model, Table.of(cases)).replaying()
    require(len(rows), "The frontier needs cases with labels, and the fit kept no validation rows. Pass some.")
    found = pd.DataFrame(
        points(model, held_out, rows, _ALPHAS), columns=["alpha", "mean_cost", "error", "worst_class", "answered"]
    )
    return found.sort_values(["mean_cost", "error"], ignore_index=True)


def points(
    model: FittedModel, held_out: HeldOutCohorts, rows: Cohort, alphas: Iterable[float]
) -> Iterator[dict[str, float]]:
    """At those of the alphas that `calibrate` would take."""
    for alpha in alphas:
        with suppress(InputError):
            guarantee = retuned(model, held_out, model.terms.changed(alpha=alpha))
            yield point(model, rows, guarantee, thresholds_in_use(model, held_out, guarantee))


def point(model: FittedModel, rows: Cohort, guarantee: Guarantee, thresholds: Tensor) -> dict[str, float]:
    labels, terms = rows.labels, guarantee.terms
    end = guarantee.outcome(walk(rows, model.calibrated.policy, guarantee), thresholds)
    figures = {"error": ~end.covered, "answered": end.answered, "mean_cost": end.cost}
    if terms.error_costs:
        figures["error_cost"] = terms.error_prices[labels] * end.wrong
    counts = labels.bincount()
    missed = (labels.bincount((~end.covered).double()) / counts)[counts >= min(_FEWEST_ROWS_A_CLASS, int(counts.max()))]
    found = {"alpha": float(terms.alpha), "worst_class": missed.max().item()}
    return found | {name: values.double().mean().item() for name, values in figures.items()}


def _labelled(model: FittedModel, cases: Table) -> Cohort:
    column = model.layout.label
    require(column in cases, f"The frontier needs the cases' true classes, in the column {quote(column)}.")
    labels = torch.as_tensor(np.array(positions(text(cases[column]), model.classes)))
    unknown = some(text(cases[column])[(labels < 0).numpy()].unique())
    require(not unknown, f"Column {quote(column)} has {unknown}, which is no class of the model. Leave those rows out.")
    rows, present = model.decider().encode(cases)
    lacking = (rows.within_reach(torch.ones(len(model.names), dtype=torch.bool)) & ~present).any(0)
    absent = some(name for name, is_lacking in zip(model.names, lacking, strict=True) if is_lacking)
    require(not absent, f"Some cases lack {absent}, and any plan may ask for it. Pass complete cases.")
    rows.labels = labels
    return rows
