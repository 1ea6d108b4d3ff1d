"""Generated streams of cases that change, decided through the public `decide` and `update`."""

import numpy as np
import pandas as pd

from alma_lightning import DeepEnsemble, TableDataModule
from benchmarks.common import fit_as_given, without_verdict

TESTS = [{"name": "screen", "cost": 1, "columns": ["screen"]}, {"name": "assay", "cost": 10, "columns": ["assay"]}]
WORLDS = ("a sudden shift", "a new class", "late outcomes", "missing outcomes")
_LATE = 3  # updates


def cases(count, name, random, world=""):
    """After a shift, a third of the screens show another patient's. A new class looks well to the screen."""
    status = random.choice(
        ["well", "sick", "new"], count, p=[0.5, 0.3, 0.2] if world == "a new class" else [0.6, 0.4, 0]
    )
    screen = random.normal(3 * (status == "sick"))
    if world and world != "a new class":
        screen = np.where(random.random(count) < 1 / 3, random.permutation(screen), screen)
    assay = random.normal(4.0 * (status == "sick") - 4 * (status == "new"))
    ids = [f"{name}-{number}" for number in range(count)]
    return pd.DataFrame({"id": ids, "status": status, "screen": screen, "assay": assay})


def first_model(seed, guarantee="cascade", audit=0.05):
    source = TableDataModule(cases(800, "fit", np.random.default_rng(seed)), "status", TESTS, id="id", test=0)
    estimator = DeepEnsemble(members=3, hidden=[16], epochs=30, learning_rate=0.02)
    with without_verdict():
        return fit_as_given(source, seed, guarantee=guarantee, audit=audit, estimator=estimator, order="listed")[0]


def stream(model, world, seed, updates=40, every=250, way="audits"):
    """The shares of the cases that are wrong and answered. Only with audits do thresholds move."""
    random, waiting, figures = np.random.default_rng([seed, 1]), [], []
    for turn in range(updates):
        later = cases(every, turn, random, world)
        decisions = model.decide(later, read_all=False)
        answered = decisions.decision == "answer"
        wrong = answered & (decisions.label != later.status)
        comes_back = ((decisions.audit == "yes") | ~answered) & ~(wrong & (world == "missing outcomes"))
        waiting.append(later[comes_back])
        back = waiting.pop(0) if len(waiting) > _LATE * (world == "late outcomes") else later[:0]
        given = pd.concat([later[~later.id.isin(back.id)].assign(status=""), back])
        if way == "audits" or (way == "retrained" and len(back)):
            model.update(given, decisions if way == "audits" else None)
        figures.append([wrong.mean(), answered.mean()])
    return np.mean(figures, 0)
