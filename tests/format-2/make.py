"""How the folders beside this file were made, from generated data, with release 1.1.0. Never run it again."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from alma_lightning import DeepEnsemble, TableDataModule, load
from tests import own_parts
from tests.modalities.test_own_encoders import NOTE, SIGNAL, signals
from tests.policy.test_adaptive import FORKED, forked
from tests.support import MODALITIES, fit
from tests.test_species import DNA, PLACE, RANKS, insects

HERE = Path(__file__).parent.absolute()


def keep(name, data, cases, **model):
    fit(data, name, **model)
    (HERE / name).mkdir(exist_ok=True)
    shutil.copy(f"{name}/alma.ckpt", HERE / name)
    cases.to_parquet(HERE / name / "cases.parquet")
    load(f"{name}/alma.ckpt").decide(cases).to_parquet(HERE / name / "decisions.parquet")


with TemporaryDirectory() as scratch:
    os.chdir(scratch)
    small = DeepEnsemble(3, hidden=[16])
    data = TableDataModule(forked(600), "kind", FORKED, strata="side")
    terms = {"guarantee": "classwise", "alpha": {"0": 0.06, "1": 0.1}}
    keep("adaptive-strata", data, forked(30, 1), order="adaptive", estimator=small, **terms)

    data = TableDataModule(insects(24, 8, letters=160), "species", [PLACE, DNA], ranks=RANKS)
    keep("species", data, insects(30, 1, seed=1, letters=160), estimator="NearestReference", novelty=0.05)

    modalities = [MODALITIES[0], SIGNAL | {"encoder": own_parts.Convolution, "epochs": 3}, NOTE | {"columns": ["word"]}]
    estimators = [DeepEnsemble(2, network=own_parts.Residual, epochs=20), "EvidentialKNN", small]
    terms = {"guarantee": "none", "error_costs": {"1": 20, "NA": 20, "bee": 90}}
    keep("own-parts", TableDataModule(signals(200), "kind", modalities), signals(20, 1), estimator=estimators, **terms)
