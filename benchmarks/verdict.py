"""Is the verdict true? On generated data against each fit's true saving."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from alma_lightning import TableDataModule
from alma_lightning.cases import Split
from alma_lightning.judging.baselines import baselines_of
from alma_lightning.judging.savings import savings
from alma_lightning.planning.calibrating import HeldOutCohorts
from alma_lightning.policy import Cohort
from benchmarks.common import fit

POPULATION = 20_000
PRICED = {"guarantee": "none", "error_costs": {"well": 200, "sick": 2000}}
# How far apart the classes lie in a screen at 5 and an assay at 20, the share of the sick, and the terms.
WORLDS = {
    "a useful screen": ((1.8, 4), 0.3, {"abstention_cost": 50}),
    "a useful screen, errors priced": ((2.5, 4), 0.1, PRICED),
    "a useless screen": ((0, 4), 0.3, {"abstention_cost": 50}),
    "a weak screen, errors priced": ((0.8, 3), 0.3, PRICED),
    "a useless screen, listed first": ((0, 4), 0.3, {"abstention_cost": 50, "order": "listed"}),
}


def world(name, seed, rows=800):
    (screen, assay), prevalence, terms = WORLDS[name]
    random = np.random.default_rng(seed)
    sick = random.random(rows + POPULATION) < prevalence
    cases = pd.DataFrame({"screen": random.normal(screen * sick), "assay": random.normal(assay * sick)})
    modalities = [{"name": test, "cost": cost, "columns": [test]} for test, cost in (("screen", 5), ("assay", 20))]
    sizes = {"test": POPULATION, "calibration": rows // 4, "validation": rows // 6}
    return TableDataModule(cases.assign(status=np.where(sick, "sick", "well")), "status", modalities, **sizes), terms


def verdicts(name, seed, samples=40, rows=150):
    """One fit's true saving, from its whole population, and its verdicts on test sets of a usual size."""
    cases, terms = world(name, seed)
    cascade, store = fit(cases, seed, **{"order": "adaptive"} | terms)
    model, population = cascade.fitted, Cohort.of(cascade.fitted.predictor, store.complete_rows(Split.TEST))
    baselines = list(baselines_of(model, HeldOutCohorts.of(model, None), store.training_data()))
    rows += 0 if model.calibrated.guarantee.calibrates else len(model.held_out.calibration.labels)  # as a fit has it
    with patch("alma_lightning.judging.savings.baselines_of", return_value=baselines):
        stated = [
            savings(model, store.training_data(), population.take(sample))
            for sample in torch.arange(samples * rows).view(-1, rows)
        ]
    return cascade.results.savings.against_the_best().saved, stated


def verdict(seeds):
    rows = []
    for name in WORLDS:
        trials = [(truth, saving) for seed in seeds for truth, stated in [verdicts(name, seed)] for saving in stated]
        truths, claims = np.array([truth for truth, _ in trials]), np.array([saving.claimed for _, saving in trials])
        low, high = np.array([saving.against_the_best().interval for _, saving in trials]).T
        held, none = (low - 1e-9 <= truths) & (truths <= high + 1e-9), truths <= 1e-9
        false = f"{claims[none].mean():.1%} of {none.sum()}" if none.any() else ""
        rows.append(
            {"world": name, "true saving": f"{truths.mean():.2f}", "the interval holds it": f"{held.mean():.1%}"}
        )
        rows[-1] |= {"claims a saving": f"{claims.mean():.1%}", "where there is none": false}
    return rows
