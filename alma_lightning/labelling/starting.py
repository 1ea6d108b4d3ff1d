"""A job with too few labels to calibrate. Its first cases are drawn at random, so that they may be held out."""

import math
from collections.abc import Callable
from itertools import compress
from pathlib import Path
from typing import Any

import torch

from alma_lightning import seeds
from alma_lightning.cases import UNLABELLED, Source
from alma_lightning.conformal.scores import rows_needed
from alma_lightning.errors import InputError, require
from alma_lightning.files.cells import text
from alma_lightning.guarantees import guarantee_for
from alma_lightning.inference.strata import strata_of, stratum_names
from alma_lightning.labelling.oracles import Request, ask_function
from alma_lightning.labelling.sheets import START, Sheets, Waiting
from alma_lightning.policy import Prices
from alma_lightning.training.plan import Plan

_FEWEST_OTHERS = 20  # rows to train on, beside those that are held out by number
_CROSS_SHARE = 0.5  # of the first labels, at least, calibrate out of fold
_COMMON = 0.05  # a rarer class would take thousands of random labels


def draw_first_labels(
    data: Source,
    plan: Plan,
    folder: Path,
    at_least: int,
    price: float,
    budget: float,
    oracle: Callable[..., Any] | None,
) -> Waiting | bool:
    """Returns whether the oracle has given new labels, or that people have a sheet."""
    cases, terms = data.read_cases(), plan.terms
    sheets, present = Sheets(folder, cases), torch.stack(list(cases.present.values()), 1)
    labelled, complete = cases.labels != UNLABELLED, present.any(1) if plan.within_orders else present.all(1)
    needed = max(guarantee_for(terms).rows_needed(terms.alpha), rows_needed(terms.novelty or 0.5))
    share = _CROSS_SHARE if data.cross else data.sizes.calibration
    by_number = sum(size for size in data.sizes if size >= 1)
    for_the_share = math.ceil((needed + 1) / share) if 0 < share < 1 else 0
    wanted = max(for_the_share, int(by_number) + _FEWEST_OTHERS if by_number else 0)
    usable = labelled & complete
    lacking = wanted - (len(cases.groups[usable].unique()) if share < 1 else int(usable.sum()))
    drawn, unfinished = sheets.drawn()
    pool = ~labelled & ~torch.isin(torch.arange(len(labelled)), drawn) & ~torch.isin(cases.groups, cases.groups[drawn])
    if _can_calibrate(data, plan, needed, begun=bool(len(drawn))):
        return False
    if unfinished:
        return sheets.waiting(unfinished)
    if (labelled & ~complete)[drawn].sum() >= max(lacking, 1) or not pool.any():
        return False  # the split will say what is missing
    require(cases.id_column, "Labels from people need ids that stay put. Name a column under `id`.")
    count = max(lacking, at_least, len(drawn) // 2)
    # One row of each group. Rows that are measured in full need only a label.
    rows = (pool & complete if (pool & complete).sum() >= count else pool).nonzero()[:, 0]
    rows = rows[torch.randperm(len(rows), generator=seeds.generator(seeds.global_seed(), "start", len(drawn)))]
    firsts = list({group: row for row, group in zip(rows.tolist(), cases.groups[rows].tolist(), strict=True)}.values())
    rows = torch.tensor(firsts[:count])
    lacks = (~present & ~complete[:, None])[rows]
    measuring = sum(sheets.price_of_measuring().values()) + Prices(cases.modalities).total(lacks).sum()
    covered = (len(drawn) + count) * price + measuring <= budget
    require(covered, f"The budget does not cover the {count:,} random labels that calibration needs.")
    measure = [", ".join(compress(cases.present, row)) for row in lacks.tolist()]
    request = Request(rows, measure, ["Drawn at random, for the calibration"] * len(rows))
    if oracle is None:
        return sheets.waiting(sheets.write(request, START, {}))
    reply = ask_function(oracle, cases, request).apply(text)
    measured = {
        column: reply[column].where(is_lacking.numpy(), "").to_numpy()
        for modality, is_lacking in zip(cases.modalities, lacks.T, strict=True)
        for column in modality.columns
        if column in reply and is_lacking.any()
    }
    sheets.write(request, START, measured | {"label": reply["label"].replace("", "can't tell").to_numpy()})
    return True


def _can_calibrate(data: Source, plan: Plan, needed: int, begun: bool) -> bool:
    """Once random sheets have `begun`, they go on until each stratum and each common class has its rows too."""
    try:
        plan.draw_split(data, torch.zeros(0, dtype=torch.long))
    except InputError:
        return False
    cases, rows = data.cases, data.cases.calibrating()
    is_enough = len(cases.groups[rows].unique()) >= needed
    if not (is_enough and begun):
        return is_enough
    parts = torch.zeros_like(cases.labels)
    if column := cases.layout.strata:
        parts = strata_of(cases.table[column], stratum_names(cases.table[column]))
    parts = parts * len(cases.classes) + guarantee_for(plan.terms).parts(cases.labels)
    shares = parts[cases.labels != UNLABELLED].bincount() / (cases.labels != UNLABELLED).sum()
    return bool((parts[rows].bincount(minlength=len(shares)) >= needed)[shares >= _COMMON].all())
