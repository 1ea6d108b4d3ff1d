"""The monitor over simulated years of use, each of twelve monthly tests. Generated data."""

import numpy as np
import pandas as pd
import torch

from alma_lightning import DeepEnsemble, TableDataModule
from alma_lightning.cases import Split
from alma_lightning.judging.monitor import monitor as check
from alma_lightning.policy import Cohort, Reading
from benchmarks.common import fit

POPULATION, YEAR = 20_000, 2000
GUARANTEES = {
    "cascade": {},
    "classwise": {"guarantee": "classwise"},
    "answers": {"guarantee": "answers"},
    "none": {"guarantee": "none", "error_costs": {"well": 100, "sick": 200}},
}


def clinic(seed):
    random = np.random.default_rng(seed)
    sick = random.random(POPULATION + 2500) < 0.3
    cases = pd.DataFrame({"screen": random.normal(1.5 * sick), "assay": random.normal(3 * sick)})
    modalities = [{"name": name, "cost": cost, "columns": [name]} for name, cost in (("screen", 1), ("assay", 20))]
    sizes = {"test": POPULATION, "calibration": 1000, "validation": 500}
    return TableDataModule(cases.assign(status=np.where(sick, "sick", "well")), "status", modalities, **sizes)


class Years:
    """A model in use on cases that are drawn from its population."""

    def __init__(self, model, population, seed):
        self.model, self.population, self.random = model, population, torch.Generator().manual_seed(seed)
        self.routes, self.end = model.decider().walk(population, lambda rows, _: torch.full_like(rows, Reading.PRESENT))

    def watch(self, rows, unfinished=None):
        """An unfinished case is still waiting for the last measurement that it asked for."""
        routes = self.routes.take(rows)
        routes.groups = torch.arange(len(rows))
        if unfinished is not None:
            routes.awaiting = self.end.stage[rows].where(unfinished, routes.awaiting)
        return check(self.model, routes, self.end.take(rows), [block[rows] for block in self.population.features])

    def draw(self, times_the_error=1):
        missed = ~self.end.covered
        share = missed.double().mean()
        odds = times_the_error * (1 - share) / (1 - times_the_error * share)
        return torch.multinomial(torch.where(missed, odds, 1), YEAR, replacement=True, generator=self.random)

    def one_of_each(self):
        sound, doubled = self.draw(), self.draw(2)
        months = range(YEAR // 12, YEAR + 1, YEAR // 12)
        return [
            (~self.end.covered).double().mean().item(),
            any(self.watch(sound[:seen]).alarm for seen in months),
            self.watch(doubled).alarm,
            self.watch(doubled, ~self.end.covered[doubled]).status == "holds",
            self.watch(sound, torch.rand(YEAR, generator=self.random) < 0.01).status == "holds",
        ]


def monitor(seeds, years=4):
    """The level of the test for `unknown` was chosen on seeds below 1,000."""
    found = {name: [] for name in GUARANTEES}
    for seed in (1000 + seed for seed in seeds):
        cascade, store = fit(clinic(seed), seed, estimator=DeepEnsemble(members=2, hidden=[16], learning_rate=0.02))
        for name, terms in GUARANTEES.items():
            model = cascade.recalibrate(**terms).fitted
            use = Years(model, Cohort.of(model.predictor, store.complete_rows(Split.TEST)), seed)
            found[name] += [use.one_of_each() for _ in range(years)]
    titles = [
        "error",
        "false alarm",
        "alarm at a doubled error",
        "`holds` though it doubled, with the missed cases unfinished",
        "`holds` when sound, with 1% unfinished",
    ]
    shares = {name: [f"{share:.1%}" for share in np.mean(years, 0)] for name, years in found.items()}
    return [{"guarantee": f"`{name}`"} | dict(zip(titles, row, strict=True)) for name, row in shares.items()]
