"""Lightning as its users know it."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from alma_lightning import AlmaWarning, Cascade, DeepEnsemble, InputError, TableDataModule, load
from alma_lightning.cases import Split
from alma_lightning.training import job as jobs
from tests import own_parts
from tests.support import DEFAULTS, MODALITIES, QUICK, config, fit, refusal, source, specimens, succeeds, trainer


def frame(**settings):
    return TableDataModule(specimens().set_index("specimen"), "kind", MODALITIES, id="specimen", **settings)


def quick(**settings):
    return Cascade(estimator=DeepEnsemble(**QUICK), **settings)


class Rates(Callback):
    def __init__(self, stop_at=None):
        self.seen, self.stop_at = [], stop_at

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 0 and len(self.seen) == self.stop_at:
            raise RuntimeError("stopped")
        if index == 0:
            self.seen.append((type(trainer.optimizers[0]), trainer.optimizers[0].param_groups[0]["lr"]))


@pytest.mark.slow
def test_a_plain_trainer_fits_a_dataframe_as_its_file_and_validates_tests_and_predicts():
    model, data, plain = quick(), frame(), Trainer(accelerator="cpu")
    plain.fit(model, datamodule=data)
    decided = model.decide(specimens())
    assert decided.equals(fit(source(specimens(), calibration="auto"), **DEFAULTS).decide(specimens()))
    assert plain.validate(model, datamodule=data)[0]["val_accuracy"] == pytest.approx(
        model.metrics["rounds"][0]["accuracy"][-1]
    )
    assert plain.test(datamodule=data, ckpt_path="best")[0]["test/coverage"] == pytest.approx(
        model.metrics["test"]["coverage"]
    )
    assert plain.predict(model, datamodule=data)[0].label.tolist() == decided.label.tolist()
    assert plain.predict(model, DataLoader([specimens()], batch_size=None))[0].equals(decided)


@pytest.mark.parametrize(
    "settings", [{}, {"order": "listed"}, {"estimator": "RandomForest", "order": "listed"}], ids=str
)
def test_losses_and_rates_reach_the_logger_and_the_best_checkpoint_decides(settings):
    saver = ModelCheckpoint("kept", monitor="val_loss", save_last=True)
    model = Cascade(**{"estimator": DeepEnsemble(**QUICK)} | settings)
    trainer(callbacks=[saver, LearningRateMonitor("epoch")], logger=CSVLogger("logs")).fit(model, frame())
    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")
    if "estimator" not in settings:  # a forest takes no steps
        assert logged.train_loss.notna().any() and logged.filter(like="lr-").notna().any(axis=None)
    assert 0 < logged.val_loss.dropna().iloc[-1] < logged.val_loss.dropna().iloc[0] < np.log(3)
    for path in (saver.best_model_path, saver.last_model_path):
        assert Path(path).parent.name == "kept" and load(path).decide(specimens(20, 1)).equals(
            model.decide(specimens(20, 1))
        )


def test_early_stopping_ends_each_training_and_the_job_is_still_calibrated():
    rates, model = Rates(), Cascade(estimator=[DeepEnsemble(**QUICK | {"epochs": 500, "patience": None})] * 3)
    fitter = trainer(callbacks=[EarlyStopping("val_loss", min_delta=10, patience=2), rates])
    fitter.fit(model, frame())
    assert len(rates.seen) == 3 * 3 and model.metrics["test"]["rows"] and fitter.early_stopping_callback


def test_the_optimiser_and_the_scheduler_from_yaml():
    own = {
        "economise": False,
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.5, "momentum": 0.5}},
        "lr_scheduler": {"class_path": "torch.optim.lr_scheduler.ExponentialLR", "init_args": {"gamma": 0.5}},
    }
    flags = [
        "--trainer.logger",
        "CSVLogger",
        "--trainer.logger.save_dir",
        "logs",
        "--trainer.callbacks",
        "LearningRateMonitor",
    ]
    succeeds("fit", "--config", config(model=own), *flags, "--trainer.callbacks.logging_interval", "epoch")
    rates = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")["lr-SGD"].dropna()
    assert rates.tolist()[:3] == [0.5, 0.25, 0.125] and (rates == 0.5).sum() == 3


def test_a_scheduler_and_early_stopping_resume_where_they_were(monkeypatch):
    monkeypatch.setattr(jobs, "SAVE_EVERY", 0)
    own = {"lr_scheduler": partial(torch.optim.lr_scheduler.CosineAnnealingLR, T_max=9)}
    own["estimator"] = [DeepEnsemble(**QUICK | {"epochs": 500, "patience": None})] * 3

    def run(folder, rates, **settings):
        return fit(
            frame(), folder, callbacks=[EarlyStopping("val_loss", min_delta=10, patience=4), rates], **own | settings
        )

    whole, first, rest = Rates(), Rates(stop_at=7), Rates()
    unbroken = run("whole", whole)
    with pytest.raises(RuntimeError, match="stopped"):
        run("out", first)
    assert run("out", rest, resume="out/last.ckpt").decide(specimens()).equals(unbroken.decide(specimens()))
    assert first.seen + rest.seen == whole.seen


@pytest.mark.parametrize("flag", [{"min_epochs": 500}, {"min_steps": 500}], ids=str)
def test_a_flag_that_cannot_be_honoured_gets_a_warning(flag):
    model = quick()
    with pytest.warns(AlmaWarning, match=next(iter(flag))):
        trainer(**flag).fit(model, frame())
    assert model.metrics["test"]["rows"]


@pytest.mark.slow
def test_gradients_are_clipped_under_mixed_precision():
    model = quick()
    trainer(precision="bf16-mixed", gradient_clip_val=0.5).fit(model, frame())
    assert model.metrics["stages"][-1]["accuracy"] > 0.8


class Mine(LightningDataModule):
    def __init__(self, rows: int = 400):
        super().__init__()
        self.rows = rows

    def setup(self, stage):
        self.table = specimens(self.rows).assign(fold=np.resize(["Train", "train", "val", "test"], self.rows))

    def train_dataloader(self):
        raise AssertionError("it serves other models")

    val_dataloader = test_dataloader = train_dataloader

    def table_data(self):
        return TableDataModule(self.table, "kind", MODALITIES, id="specimen", split_column="fold")


@pytest.mark.slow
def test_a_users_own_data_module_with_its_own_splits():
    model, data = quick(), Mine()
    trainer().fit(model, datamodule=data)
    split = model.record.split["split"]
    assert split.bincount().tolist() == [200, 50, 50, 100] and (split[3::4] == Split.TEST).all()
    assert trainer("again").test(model, datamodule=data)[0]["test/rows"] == 100
    assert (
        "of 50 test" in succeeds("fit", "--data", f"{__name__}.Mine", "--data.rows", 200, "--trainer.max_epochs", 1).out
    )


@pytest.mark.slow
def test_settings_that_name_no_class_are_a_tables():
    config()
    Path("bare.yaml").write_text(f"data: {{init_args: {{path: specimens.csv, label: kind, modalities: {MODALITIES}}}}}")
    assert "Guarantee" in succeeds("fit", "--config", "bare.yaml", "--trainer.max_epochs", 1).out


@pytest.mark.parametrize(("fold", "words"), [("holdout", "is no split"), ("test", "differs within")])
def test_a_bad_split_names_its_row(fold, words):
    table = specimens().assign(fold=["train", fold] * 200, tray=np.arange(400) // 2)
    with pytest.raises(InputError, match=words):
        fit(TableDataModule(table, "kind", MODALITIES, group="tray", split_column="fold"))


def test_each_learners_losses_have_a_name_of_their_own():
    modalities = [MODALITIES[0] | {"encoder": own_parts.Residual, "epochs": 2}, MODALITIES[2]]
    trainer(logger=CSVLogger("logs")).fit(quick(), TableDataModule(specimens(), "kind", modalities))
    logged = pd.read_csv("logs/lightning_logs/version_0/metrics.csv")
    for loss in ("train_loss", "val_loss"):
        encoder, estimator = logged[f"encoder/look/{loss}"].dropna(), logged[f"estimator/1/{loss}"].dropna()
        assert len(encoder) == 2 and [*encoder, *estimator] == logged[loss].dropna().tolist()


@pytest.mark.parametrize("name", ["LearningRateFinder", "BatchSizeFinder"])
def test_a_callback_that_cannot_be_honoured_is_refused_before_training(name):
    assert f"cannot honour {name}" in refusal("fit", "--config", config(), "--trainer.callbacks", name)
    assert not list(Path().rglob("*.ckpt"))
