import os
import signal
from pathlib import Path
from unittest.mock import Mock

import pandas as pd
import pytest
import torch
from filelock import FileLock
from lightning.pytorch import Callback
from lightning.pytorch.plugins.environments import SLURMEnvironment

from alma_lightning import DUQ, ALMAController, Cascade, DeepEnsemble, InputError, LaplaceNetwork
from tests.support import PLAIN, QUICK, config, fit, program, refusal, source, specimens, succeeds, trainer

NEW = specimens(200, 1)
SMALL = {"hidden": [8], "epochs": 30}


class Killed(BaseException):
    pass


class AtStep(Callback):
    def __init__(self, step, act):
        self.step, self.act = step, act

    def on_before_optimizer_step(self, trainer, model, optimizer):
        if trainer.global_step == self.step:
            self.act()


def die():
    raise Killed


def job(folder, **settings):
    estimators = [DeepEnsemble(**QUICK), DUQ(**SMALL), LaplaceNetwork(prior_precision=1, **SMALL)]
    controller = ALMAController(rounds=2, labels_per_round=20, label_cost=0)
    return fit(source(specimens(), initial_labels=40), folder, controller, estimator=estimators, **settings)


@pytest.fixture(autouse=True)
def save_often(monkeypatch):
    monkeypatch.setattr("alma_lightning.training.job.SAVE_EVERY", 0)


def test_killed_again_and_again_it_ends_with_the_unbroken_runs_decisions():
    unbroken, resume = job("unbroken"), None
    for step in (3, 14, 37, 33, 51, 68):
        with pytest.raises(Killed):
            job("broken", resume=resume, callbacks=[AtStep(step, die)])
        resume = "broken/last.ckpt"
    resumed = job("broken", resume=resume, seed=99)
    assert resumed.decide(NEW).equals(unbroken.decide(NEW)) and resumed.metrics == unbroken.metrics
    assert sorted(file.name for file in Path("broken").glob("[!.]*")) == [
        "alma.ckpt",
        "alma.rows",
        "metrics.json",
        "protocol.html",
        "report.html",
    ]


def test_slurms_signal_in_the_middle_of_a_step(monkeypatch):
    unbroken, requeued = fit(source(specimens()), "unbroken"), []
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("subprocess.run", lambda command, check: requeued.append(command) or Mock(returncode=0))
    for name, value in {"JOB_ID": "7", "NTASKS": "1", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert SLURMEnvironment.detect()
    with pytest.raises(Killed):
        fit(source(specimens()), callbacks=[AtStep(45, lambda: os.kill(os.getpid(), signal.SIGUSR1)), AtStep(47, die)])
    assert requeued == [["scontrol", "requeue", "7"]] and Path("out/hpc_ckpt_1.ckpt").exists()
    controller = ALMAController()
    resumed = fit(source(specimens()), controller=controller)
    assert controller.job.resumed and resumed.decide(NEW).equals(unbroken.decide(NEW))


def test_a_trainers_own_limit_leaves_a_job_that_resumes():
    model = Cascade(estimator=DeepEnsemble(**QUICK), **PLAIN)
    with pytest.warns(UserWarning, match="stopped the job early"):
        trainer(callbacks=[ALMAController()], max_steps=45).fit(model, source(specimens()))
    with pytest.raises(InputError, match="not calibrated"):
        Cascade.load_from_checkpoint("out/last.ckpt").decide(NEW)
    assert (
        fit(source(specimens()), resume="out/last.ckpt")
        .decide(NEW)
        .equals(fit(source(specimens()), "whole").decide(NEW))
    )


@pytest.mark.slow
def test_the_sanity_check_of_a_resumed_job_changes_no_weight(monkeypatch):
    def run(folder, *callbacks, **settings):
        model = Cascade(estimator=DeepEnsemble(**QUICK | {"epochs": 50}))
        trainer(folder, list(callbacks), num_sanity_val_steps=2).fit(model, source(specimens()), **settings)
        return model.fitted.fingerprint

    monkeypatch.setattr("alma_lightning.training.job.SAVE_EVERY", 0)
    with pytest.raises(Killed):
        run("out", AtStep(70, die))
    assert run("out", ckpt_path="out/last.ckpt") == run("whole")


def test_a_second_fit_keeps_the_first():
    succeeds("fit", "--config", config())
    first = {
        name: Path("out", name).read_bytes() for name in ("alma.ckpt", "config.yaml", "metrics.json", "report.html")
    }
    assert "earlier/1" in succeeds("fit", "--config", "job.yaml", "--model.alpha", 0.1).err
    assert first == {name: Path("out/earlier/1", name).read_bytes() for name in first}


def test_two_runs_cannot_share_a_folder():
    with FileLock("out/.lock"):
        assert "Another run is using out" in refusal("fit", "--config", config())


def test_a_full_disk_and_an_unwritable_folder_lose_nothing(monkeypatch):
    succeeds("fit", "--config", config())
    weights = torch.load("out/alma.ckpt")["state_dict"]
    assert "Cannot write" in refusal("fit", "--config", "job.yaml", "--trainer.default_root_dir", "job.yaml/out")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert "No space left" in refusal("fit", "--config", "job.yaml")
    (kept,) = Path("out").rglob("alma.ckpt")
    torch.testing.assert_close(torch.load(kept)["state_dict"], weights)
    assert not list(Path("out").rglob("*.draft.*"))


def test_resuming_takes_new_terms_and_refuses_a_new_estimator():
    succeeds("fit", "--config", config())
    again = ["fit", "--config", "job.yaml", "--ckpt_path", "out/alma.ckpt"]
    assert "at least 80%" in succeeds(*again, "--model.alpha", 0.2).out
    assert "other modalities or estimators" in refusal(*again, "--model.estimator", "RandomForest")


def test_a_users_own_config_in_the_folder_is_kept():
    own = "# mine\n" + Path(config()).read_text()
    Path("config.yaml").write_text(own)
    succeeds("fit", "--config", "config.yaml", "--trainer.default_root_dir", ".")
    assert Path("earlier/1/config.yaml").read_text() == own


def killed_job(table):
    with pytest.raises(Killed):
        fit(source(table), callbacks=[AtStep(45, die)])


@pytest.mark.parametrize(
    ("column", "change"),
    [
        ("weight", lambda cells: cells * 1000),
        ("gene_b", lambda cells: cells.mask(cells.index == 7, 0.123)),
        ("length", lambda cells: cells.mask(cells.index == 7)),
        ("colour", lambda cells: cells.replace("red", "crimson")),
        ("kind", lambda cells: cells.iloc[::-1].to_numpy()),
    ],
)
def test_a_changed_cell_is_refused_with_its_columns_name(column, change):
    killed_job(table := specimens())
    with pytest.raises(InputError, match=f'other values in "{column}" than'):
        fit(source(table.assign(**{column: change(table[column])})[2:]), resume="out/last.ckpt")
    assert Path("out/last.ckpt").exists()


def test_new_rows_filled_cells_and_other_spellings_are_no_change():
    table = specimens()
    killed_job(table.assign(weight=table.weight.mask(table.index < 30), kind=table.kind.mask(table.index > 380)))
    later = pd.concat([specimens(9, 1), table[::-1]]).assign(colour=lambda table: table.colour.str.upper())
    data = source(later)
    later.to_csv(data.path, sep=";", decimal=",", float_format="%.4f", index=False)
    assert fit(data, resume="out/last.ckpt").metrics["test"]["rows"]


@pytest.mark.parametrize("id_column", ["specimen", None])
@pytest.mark.parametrize("resume", ["out/last.ckpt", None])
def test_a_label_that_was_paid_for_is_never_asked_for_again(monkeypatch, id_column, resume):
    truth, asked = specimens(), []
    data = lambda: source(truth.assign(kind=truth.kind.where(truth.index < 200)), id=id_column)  # noqa: E731

    def run(folder, resume=None):
        oracle = lambda cases: asked.extend(cases.index) or truth.kind[cases.index - 2].tolist()  # noqa: E731
        return fit(data(), folder, ALMAController(2, 20, oracle=oracle), resume=resume)

    with monkeypatch.context() as patched, pytest.raises(Killed):
        patched.setattr("alma_lightning.training.job.Job.next_round", lambda job: die())
        run("out")
    assert len(asked) == 20
    last = run("out", resume).metrics["rounds"][-1]
    assert len(asked) == len(set(asked)) == 40 and (last["labels"], last["spent"]) == (140, 40 * 14)


@pytest.mark.slow
def test_after_sigterm_the_command_does_not_exit_with_0():
    Path("terminate.py").write_text(
        "import os, signal, lightning.pytorch as pl\n"
        "class Soon(pl.Callback):\n"
        "    def on_train_batch_start(self, trainer, *_):\n"
        "        if trainer.global_step == 15: os.kill(os.getpid(), signal.SIGTERM)\n"
    )
    assert program("fit", "--config", config(), "--trainer.callbacks", "terminate.Soon").returncode == 143
    assert not Path("out/alma.ckpt").exists() and Path("out/last.ckpt").exists()
