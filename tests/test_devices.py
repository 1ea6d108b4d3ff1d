"""Jobs on a GPU where there is one, and always on a simulated one."""

from contextlib import nullcontext
from unittest.mock import Mock

import numpy as np
import pytest
import timm
import torch
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import cross_entropy

from alma_lightning import (
    DUQ,
    ALMAController,
    AlmaWarning,
    Cascade,
    DeepEnsemble,
    LaplaceNetwork,
    RandomForest,
    TableDataModule,
    load,
)
from alma_lightning.training.distributed import BackboneSync
from tests import own_parts
from tests.datamodules.test_images import SCRATCH, paint
from tests.modalities.test_own_encoders import NOTE, SIGNAL, signals
from tests.simulated_device import Strategy, simulated
from tests.support import CLASSES, MODALITIES, fit, needs_a_gpu, source, specimens, succeeds, trainer

TINY = {"hidden": [8], "epochs": 10, "learning_rate": 0.03}
JOBS = {
    "estimators": (MODALITIES, {"estimator": [DUQ(**TINY), LaplaceNetwork(samples=5, **TINY), RandomForest(5)]}),
    "others": (
        MODALITIES,
        {"estimator": ["EvidentialKNN", LogisticRegression(), DeepEnsemble(2, network=own_parts.Residual, **TINY)]},
    ),
    "adaptive": ([MODALITIES[2]], {"estimator": DeepEnsemble(2, **TINY), "order": "adaptive"}),
    "joint": (
        [SCRATCH | {"epochs": 1}, SIGNAL | {"encoder": own_parts.Convolution, "epochs": 1}],
        {"estimator": DeepEnsemble(2, **TINY), "joint": True},
    ),
    "fine-tuning": ([SCRATCH | {"training": "finetune", "epochs": 1, "weights": "weights.pth"}], {}),
    "encoders": (
        [
            SCRATCH | {"epochs": 1},
            SIGNAL | {"encoder": own_parts.Convolution, "epochs": 1},
            NOTE | {"columns": ["word"]},
        ],
        {"estimator": "NearestReference", "novelty": 0.1},
    ),
}


@pytest.mark.parametrize(
    "device",
    ["simulated cuda", "simulated mps", pytest.param("gpu", marks=needs_a_gpu)],
)
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.slow
def test_a_job_on_another_device_decides_alike_on_the_cpu(job, device):
    (modalities, settings), table = JOBS[job], signals(130).assign(file=lambda table: table.kind + ".png")
    for number, name in enumerate(CLASSES):
        paint(f"{name}.png", number, np.random.default_rng(0))
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")
    data = TableDataModule(table, "kind", modalities, cache="cache", initial_labels=50)
    kind = device.split()[-1].replace("gpu", "cuda")
    flags = {"accelerator": "gpu", "devices": 1} if device == "gpu" else {"strategy": Strategy(kind)}
    with nullcontext() if device == "gpu" else simulated(kind):
        model = Cascade(**{"order": "listed"} | settings if kind == "mps" else settings)  # a search is slow to simulate
        trainer(callbacks=[ALMAController(1, 5)], **{"accelerator": "auto"} | flags).fit(model, data)
        decided = load("out/alma.ckpt").to(f"{kind}:0").decide(table)
    assert "CPU" not in model.metrics["device"] and model.metrics["stages"][-1]["accuracy"] > 0.7
    assert load("out/alma.ckpt").decide(table).label.equals(decided.label)


def test_the_simulation_refuses_what_a_device_would():
    with simulated("mps"):
        there = torch.ones(3).to("mps")
        for fault in (lambda: there + torch.ones(3), there.numpy, there.double):
            with pytest.raises((RuntimeError, TypeError)):
                fault()
    with simulated("cuda"):
        logits, labels = torch.ones(2, 3, 4).to("cuda"), torch.zeros(2, 4).long().to("cuda")
        cross_entropy(logits, labels, reduction="none")
        with pytest.raises(RuntimeError, match="no deterministic kernel"):
            cross_entropy(logits, labels)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["simulated", pytest.param("gpu", marks=needs_a_gpu)])
@pytest.mark.parametrize("estimator", [DeepEnsemble(2, **TINY), "NearestReference"], ids=["network", "references"])
def test_an_update_on_another_device_learns_a_new_class(estimator, device):
    fit(source(specimens()), estimator=estimator, order="adaptive")
    later = specimens(60, 1).assign(kind="wasp", length=12, weight=4)
    later.to_csv("later.csv", index=False)
    with nullcontext() if device == "gpu" else simulated("cuda"):
        succeeds(
            "update", "--ckpt_path", "out/alma.ckpt", "--input", "later.csv", "--output", "b.ckpt", "--device", "cuda:0"
        )
    assert load("b.ckpt").beliefs(later).wasp.mean() > 0.5


@pytest.mark.slow
def test_a_granted_gpu_that_torch_cannot_use_is_named(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_GPUS", "0")
    monkeypatch.setattr(torch.cuda, "is_available", Mock(return_value=False))
    monkeypatch.setattr(torch.cuda, "device_count", Mock(return_value=0))
    model = Cascade(estimator="EvidentialKNN")
    with pytest.warns(AlmaWarning, match="grants a GPU"):
        trainer(accelerator="auto").fit(model, source(specimens()))
    assert model.metrics["device"] == "the CPU, 32-true"


@pytest.mark.slow
def test_testing_under_mixed_precision_gives_the_fits_figures():
    model, data = Cascade(estimator="EvidentialKNN", order="listed"), source(specimens(2000))
    trainer().fit(model, data)
    fitted = model.metrics["stages"]
    trainer("again", precision="bf16-mixed").test(model, data)
    assert model.metrics["stages"] == fitted


def test_synchronised_batch_norm_keeps_timms_activations():
    owner, images = torch.nn.Module(), torch.randn(2, 3, 32, 32)
    owner.backbone = timm.create_model("test_efficientnet").eval()
    before, plugin = owner.backbone(images), BackboneSync()
    assert any(isinstance(each, torch.nn.SyncBatchNorm) for each in plugin.apply(owner).modules())
    torch.testing.assert_close(plugin.revert(owner).backbone.eval()(images), before)
