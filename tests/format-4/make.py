"""How the files beside this one were made by release 2.0.0, from generated data. Never run it again."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from alma_lightning import load
from tests.defaults.clinic import default_job, patients
from tests.references.test_trays import catch, fitted
from tests.support import succeeds
from tests.updating.use import drifted, followed_up, predicted, update, visits

HERE = Path(__file__).parent.absolute()


def pooled():
    table, cases = patients(400, prevalence=0.2), patients(60, 2, prevalence=0.2).drop(columns="status")
    table.loc[:7, "status"], table.loc[8:15, "status"] = "rare", "rarer"
    table.loc[:15, "marker"] -= 6
    succeeds("fit", "--config", default_job(table))
    cases.loc[:2, "age"] = -999
    return cases


def updated():
    """Some of its audits are still out."""
    succeeds("fit", "--config", default_job(visits(400), {"audit": 0.2}))
    later = drifted(200)
    followed_up(later, predicted("out/alma.ckpt", later))[:150].to_csv("later.csv", index=False)
    succeeds(*update("out/alma.ckpt", "out/alma.ckpt", "--decisions", "decisions.csv"))
    return drifted(60, 2).drop(columns="status")


def new_taxa():
    fitted(catch(36, 6)[:144], guarantee="balanced")  # it lacks the last 12 species
    return catch(36, 2, seed=1).drop(columns=["species", "genus", "family"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    for make in (pooled, updated, new_taxa):
        with TemporaryDirectory() as scratch:
            os.chdir(scratch)
            cases, home = make(), HERE / make.__name__.replace("_", "-")
            home.mkdir()
            for name in ("alma.ckpt", "alma.rows"):
                shutil.copyfile(f"out/{name}", home / name)
            cases.to_parquet(home / "cases.parquet")
            load("out/alma.ckpt").decide(cases).to_parquet(home / "decisions.parquet")
