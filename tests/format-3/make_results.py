"""How the folder `results` was made with release 1.2.0, from generated data. Never run it again."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from alma_lightning import DeepEnsemble, TableDataModule
from tests.support import fit

HERE = Path(__file__).parent.absolute() / "results"

if __name__ == "__main__":
    random, sick = np.random.default_rng(0), np.arange(200) % 2
    visits = pd.DataFrame({"visit": [f"V{n}" for n in range(200)], "seen": "2025-01-03 08:00", "sick": sick})
    lab = visits[["visit"]].assign(test="TSH", value=random.normal(9 + 6 * sick).round(2), time="2025-01-03 10:00")
    with TemporaryDirectory() as scratch:
        visits.to_csv(f"{scratch}/visits.csv", index=False)
        lab.to_csv(f"{scratch}/lab.csv", index=False)
        results = {"path": f"{scratch}/lab.csv", "id": "visit", "hours": [-24, 24]}
        results |= {role: role for role in ("test", "value", "time")}
        modalities = [{"name": "TSH", "cost": 12, "columns": ["TSH"]}]
        data = TableDataModule(f"{scratch}/visits.csv", "sick", modalities, id="visit", date="seen", results=results)
        fit(data, scratch, estimator=DeepEnsemble(2, hidden=[8], epochs=20, learning_rate=0.02))
        HERE.mkdir()
        shutil.copy(f"{scratch}/alma.ckpt", HERE)
