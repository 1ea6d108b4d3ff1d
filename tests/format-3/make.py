"""How the folders beside this file were made, from generated data. Never run it again."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from alma_lightning import DeepEnsemble, load
from alma_lightning import TableDataModule as Table
from tests import own_parts
from tests.modalities.test_own_encoders import SIGNAL, signals
from tests.references.test_naming import write
from tests.references.test_reading import LEFT, RIGHT, V4
from tests.references.test_species import insects
from tests.support import MODALITIES, fit, specimens, succeeds

HERE = Path(__file__).parent.absolute()
SMALL = {"hidden": [8], "epochs": 20, "learning_rate": 0.02}


def store(name, checkpoint, cases):
    (HERE / name).mkdir()
    shutil.copy(checkpoint, HERE / name / "alma.ckpt")
    cases.to_parquet(HERE / name / "cases.parquet")
    load(checkpoint).decide(cases).to_parquet(HERE / name / "decisions.parquet")


def keep(name, data, cases, **model):
    fit(data, name, **model)
    store(name, f"{name}/alma.ckpt", cases)


def new_cases():
    cases = specimens(60, 1).astype("str")
    cases.loc[30:34, "length"] = "-999"
    cases.loc[35:39, "weight"] = "pending"
    cases.loc[40:49, ["gene_a", "gene_b"]] = ""
    cases.loc[50:, "weight"] = "failed"
    return cases


def tables():
    complete = Table(specimens(), "kind", MODALITIES)
    keep("flowchart", complete, new_cases(), order="flowchart", max_questions=6, alpha=0.1)
    terms = {"order": "adaptive", "max_requests": 2, "min_probability": 0.8, "current": ["look", "lab"]}
    keep("requests", complete, new_cases(), estimator=DeepEnsemble(2, **SMALL), **terms)
    records = specimens()
    records.loc[::3, "weight"] = records.loc[::4, ["gene_a", "gene_b"]] = float("nan")
    cases = new_cases().assign(ordered=["look|scale|lab", "look|lab", "look|scale"] * 20)
    data, terms = Table(records, "kind", MODALITIES, calibration="cross"), {"order": "adaptive", "within_orders": True}
    keep("orders-cross", data, cases, estimator=DeepEnsemble(2, **SMALL), **terms)


def joint():
    modalities = [MODALITIES[0], SIGNAL | {"encoder": own_parts.Convolution, "epochs": 3}]
    keep(
        "joint", Table(signals(200), "kind", modalities), signals(20, 1), estimator=DeepEnsemble(2, **SMALL), joint=True
    )


def grown_references():
    known, new = insects(24, 8, letters=160), insects(30, 1, seed=1, letters=160)
    succeeds("init", write("references.fa", known, reads=LEFT + known.read + RIGHT), "--primers", *V4)
    succeeds("fit", "--config", "references.yaml")
    files = (
        "--ckpt_path",
        "runs/references/alma.ckpt",
        "--input",
        write("new.fa", new.tail(2)),
        "--output",
        "grown.ckpt",
    )
    succeeds("update", *files)
    store("grown-references", "grown.ckpt", new.assign(id=new.specimen, sequence=new.read)[["id", "sequence"]])


if __name__ == "__main__":
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for make in (tables, joint, grown_references):
            make()
