"""A program written against release 1.0.0: every name, with every argument, by position and by keyword."""

import inspect
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningModule

import alma_lightning as alma
from tests.support import MODALITIES, config, specimens, succeeds, trainer

NETWORK = {"hidden": [4], "epochs": 2, "batch_size": 64, "learning_rate": 0.01, "weight_decay": 0, "patience": 2}
SPLIT = {"validation": 0.1, "calibration": 0.2, "test": 0.1, "initial_labels": 50}
CACHE = {"cache": "cache", "workers": 0}
# Each name's arguments, in their released order.
ARGUMENTS = {
    "Cascade": {"alpha": 0.1, "guarantee": "cascade", "estimator": "EvidentialKNN", "measure": "entropy"}
    | {"delta": 0.1, "max_cost": 20, "abstention_cost": 30, "economise": True, "reorder": False},
    "ALMAController": {"rounds": 1, "labels_per_round": 5, "label_cost": 1, "budget": 9, "future_cases": 10}
    | {"routing": "payoff", "query": "random", "oracle": None, "warm_start": True},
    "Modality": {"name": "m", "cost": 1, "columns": ["a"], "kind": "table", "alone": True, "categorical": ["a"]}
    | {"encoding": "standard", "k": 3, "backbone": "resnet18", "training": "scratch", "weights": "w.pth"}
    | {"size": 64, "epochs": 2},
    "TableDataModule": {"path": "specimens.csv", "label": "kind", "modalities": MODALITIES, "id": "specimen"}
    | {"group": None, "fasta": None}
    | SPLIT
    | CACHE,
    "WineDataModule": SPLIT | {"encoding": "standard"},
    "BioscanDataModule": {"path": ".", "modalities": None, "orders": 3, "per_order": 9, "images": "cropped"}
    | {"split": "random"},
    "MimicDataModule": {"path": ".", "hours": 24, "diagnoses": None, "laboratory": {"sodium": 50983}, "tests": []}
    | {"organisms": [], "antibiotics": [], "costs": [1, 2, 3], "encoding": "rank"},
    "DeepEnsemble": {"members": 2},
    "LaplaceNetwork": {"weights": "all", "samples": 5, "prior_precision": 1},
    "DUQ": {"centroid_size": 4, "gradient_penalty": 0, "length_scale": 1, "paper": True},
    "RandomForest": {"trees": 3, "max_depth": 4, "min_leaf": 2},
    "EvidentialKNN": {"neighbours": 3, "discount": 0.5},
    "Estimator": {},
    "Rows": {"features": torch.zeros(1, 1), "labels": torch.zeros(1)},
}
BY_KEYWORD_ONLY = dict.fromkeys(["DeepEnsemble", "LaplaceNetwork", "DUQ"], NETWORK)
BY_KEYWORD_ONLY |= dict.fromkeys(["BioscanDataModule", "MimicDataModule"], SPLIT | CACHE)


def create(name):
    return getattr(alma, name)(*ARGUMENTS[name].values(), **BY_KEYWORD_ONLY.get(name, {}))


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_class_takes_its_arguments_in_their_order(name):
    kind, arguments = getattr(alma, name), ARGUMENTS[name]
    assert type(create(name)) is type(kind(**arguments, **BY_KEYWORD_ONLY.get(name, {}))) is kind
    parameters = list(inspect.signature(kind.__new__ if name == "Rows" else kind.__init__).parameters)[1:]
    assert parameters[: len(arguments)] == list(arguments)


@pytest.mark.parametrize("name", ["DeepEnsemble", "LaplaceNetwork", "DUQ", "RandomForest", "EvidentialKNN"])
def test_an_estimator_is_a_lightning_module_that_begins_and_predicts(name):
    estimator, rows = create(name), alma.Rows(torch.randn(30, 2), torch.arange(30) % 2)
    assert isinstance(estimator, LightningModule) and isinstance(estimator, alma.Estimator)
    estimator.begin(rows, rows, 1, False)
    trainer(enable_checkpointing=False).fit(estimator)
    probabilities, aleatoric, epistemic = estimator.predict(rows.features)
    assert probabilities.shape == (30, 2) and aleatoric.shape == epistemic.shape == (30,)


def test_a_cascades_methods():
    specimens().to_csv("specimens.csv", index=False)
    model, data, new = create("Cascade"), create("TableDataModule"), specimens(9, 1)
    model.plan.order, data.cross = "listed", False  # `stage` needs the order that was the default
    trainer(callbacks=[create("ALMAController")]).fit(model, datamodule=data)
    assert {"test", "stages", "classes", "rounds", "stopped", "terms", "frontier"} <= set(model.metrics)
    assert len(data.cases.table) == 400
    loaded = alma.Cascade.load_from_checkpoint(checkpoint_path="out/alma.ckpt", map_location="cpu")
    assert loaded.decide(new, {}).equals(model.decide(cases=new, acquire=None))
    terms = {"alpha": 0.2, "guarantee": "stage", "delta": 0.2, "max_cost": 9, "abstention_cost": 5, "economise": False}
    assert alma.Cascade.load_from_checkpoint("out/alma.ckpt", "cpu").recalibrate({"lab": 2}, **terms).metrics == {}
    by_keyword = {"case": new[:1], "oracle": None, "labels_per_step": 2, "max_labels": 4}
    trace = alma.trace_case(model, data, *by_keyword.values())
    assert list(trace) == ["stage", "labels", "set", "aleatoric", "epistemic", "action"]
    assert trace.equals(alma.trace_case(model=model, datamodule=data, **by_keyword))
    assert issubclass(alma.InputError, ValueError) and issubclass(alma.AlmaWarning, UserWarning)


def test_the_commands_flags_and_columns():
    succeeds("prepare", "--config", config())
    succeeds("fit", "-c", "job.yaml", "--restart", "--import", "json", "--seed_everything", 1)
    terms = ["--alpha", 0.2, "--guarantee", "cascade", "--delta", 0.1, "--max_cost", 20, "--abstention_cost", 9]
    more = ["--economise", "false", "--costs.lab", 2, "--import", "json"]
    succeeds("calibrate", "--ckpt_path", "out/alma.ckpt", "--output", "new.ckpt", *terms, *more)
    succeeds("test", "--config", "out/config.yaml", "--ckpt_path", "new.ckpt")
    succeeds("predict", "--ckpt_path", "new.ckpt", "--input", "specimens.csv", "--output", "d.csv", "--import", "json")
    released = "id,decision,label,set,stage,next_modality,cost,aleatoric,epistemic,reason"
    assert Path("d.csv").read_text().startswith(released) and len(pd.read_csv("d.csv")) == 400
