"""How the files beside this one were made, from generated data. Never run it again."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from alma_lightning import load
from tests.defaults.clinic import default_job, patients
from tests.support import succeeds

HERE = Path(__file__).parent.absolute()

if __name__ == "__main__":
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        table, cases = patients(400, prevalence=0.2), patients(60, 2, prevalence=0.2).drop(columns="status")
        table.loc[:7, "status"], table.loc[8:15, "status"] = "rare", "rarer"
        table.loc[:15, "marker"] -= 6
        succeeds("fit", "--config", default_job(table))
        for name in ("alma.ckpt", "alma.rows"):
            shutil.copyfile(f"out/{name}", HERE / name)
        cases.loc[:2, "age"] = -999
        cases.to_parquet(HERE / "cases.parquet")
        load("out/alma.ckpt").decide(cases).to_parquet(HERE / "decisions.parquet")
