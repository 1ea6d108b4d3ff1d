"""Encoders and the estimator, end to end. Generated pictures."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from PIL import Image

from alma_lightning import DeepEnsemble, TableDataModule, load
from alma_lightning.cases import Split
from tests import own_parts
from tests.datamodules.test_images import SCRATCH, bioscan_folder, frozen, table  # noqa: F401
from tests.modalities.test_own_encoders import SIGNAL, data, signals
from tests.support import MODALITIES, ROOT, config, fit, program, refusal, succeeds
from tests.training.test_resume import AtStep, Killed, die


def striped(rows, seed):
    """Two pictures of stripes. The class is whether they run alike, so neither says anything alone."""
    random, cases = np.random.default_rng(seed), []
    for number in range(rows):
        upright, case = random.random(2) < 0.5, {}
        for side, is_upright in zip(("left", "right"), upright, strict=True):
            stripes = np.tile(40 * np.sin(np.arange(16) * random.uniform(1, 2) + random.uniform(0, 7)), (16, 1))
            picture = random.uniform(80, 170, 3) + (stripes if is_upright else stripes.T)[..., None]
            case[side] = f"{side}-{seed}-{number}.png"
            Image.fromarray((picture + random.normal(0, 10, (16, 16, 3))).clip(0, 255).astype(np.uint8)).save(
                case[side]
            )
        cases.append(case | {"kind": "alike" if upright[0] == upright[1] else "crossed"})
    return pd.DataFrame(cases)


@pytest.mark.slow
def test_a_class_that_needs_two_encoders_is_learnt_only_jointly():
    own = {"cost": 1, "kind": "image", "size": 16, "encoder": own_parts.Narrow, "epochs": 25}
    modalities = [{"name": side, "columns": [side]} | own for side in ("left", "right")]
    source, new = TableDataModule(striped(800, 0), "kind", modalities, cache="cache"), striped(200, 1)

    def accuracy(folder, **settings):
        beliefs = fit(source, folder, estimator=DeepEnsemble(), **settings).beliefs(new)
        return (beliefs[["alike", "crossed"]].idxmax(axis=1) == new.kind).mean()

    assert accuracy("joint", joint=True) >= 0.95 > accuracy("separate")


@pytest.mark.slow
def test_it_resumes_exactly_with_gaps_in_the_records(table, monkeypatch):  # noqa: F811
    monkeypatch.setattr("alma_lightning.training.job.SAVE_EVERY", 0)
    cases = signals(200).assign(file=table.file.mask(table.index % 7 == 0))
    source = data(
        cases, SCRATCH | {"epochs": 3}, SIGNAL | {"encoder": own_parts.Convolution, "epochs": 3}, MODALITIES[2]
    )
    unbroken, resume = fit(source, "unbroken", joint=True), None
    for step in (5, 9, 14):
        with pytest.raises(Killed):
            fit(source, joint=True, callbacks=[AtStep(step, die)], resume=resume)
        resume = "out/last.ckpt"
    assert fit(source, joint=True, resume=resume).decide(cases).equals(unbroken.decide(cases))
    assert load("out/alma.ckpt").decide(cases).equals(unbroken.decide(cases))
    tuning = unbroken.fitted.held_out.tuning.positions
    assert set(source.cases.split[tuning].tolist()) == {Split.VALIDATION}


@pytest.mark.slow
def test_two_ranks_end_with_the_same_weights(table):  # noqa: F811
    Path("spy.py").write_text(
        "import torch, lightning.pytorch as pl\n"
        "class Spy(pl.Callback):\n"
        "    def on_train_end(self, trainer, model):\n"
        "        torch.save(model.state_dict(), f'rank{trainer.global_rank}.pt')\n"
    )
    job = config(table, {"joint": True, "order": "adaptive"}, modalities=[SCRATCH, MODALITIES[2]])
    ranks = ["--trainer.devices", 2, "--trainer.strategy", "ddp", "--trainer.callbacks", "spy.Spy"]
    done = program("fit", "--config", job, *ranks)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"))
    beliefs = load("out/alma.ckpt").beliefs(table, "photo")
    assert (beliefs.iloc[:, :3].idxmax(axis=1) == table.kind).mean() > 0.8


@pytest.mark.slow
def test_the_bioscan_config_runs_on_its_layout(frozen):  # noqa: F811
    bioscan_folder()
    job = yaml.safe_load((ROOT / "configs" / "bioscan-joint.yaml").read_text())
    job["data"]["init_args"]["modalities"][0] |= {name: frozen[name] for name in ("backbone", "size", "weights")}
    job["data"]["init_args"] |= {"orders": 3, "cache": "cache", "workers": 0}
    job["data"]["init_args"] |= dict.fromkeys(["validation", "calibration", "test"], 40)
    job["data"]["init_args"]["modalities"][0]["epochs"], job["trainer"]["precision"] = 2, 32
    Path("job.yaml").write_text(yaml.safe_dump(job))
    assert "Guarantee" in succeeds("fit", "--config", "job.yaml", "--trainer.accelerator", "cpu").out


@pytest.mark.parametrize(
    ("modality", "model", "words"),
    [
        (MODALITIES[0], {}, "needs an encoder that learns"),
        (MODALITIES[0] | {"encoder": "tests.own_parts.Residual"}, {"estimator": "RandomForest"}, "one DeepEnsemble"),
        (MODALITIES[0] | {"encoder": "tests.own_parts.Residual"}, {"order": "flowchart"}, "flowchart"),
    ],
)
def test_what_cannot_be_trained_jointly_gets_one_line(modality, model, words):
    assert words in refusal("fit", "--config", config(model=model | {"joint": True}, modalities=[modality]))
