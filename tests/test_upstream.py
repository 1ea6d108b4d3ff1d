"""Each of these fails when Lightning or torch changes something that `upstream.py` leans on."""

import inspect

import torch
from lightning.pytorch import Callback, LightningDataModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from alma_lightning import upstream
from tests.support import trainer


class Probe(upstream.LeanModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), {}

    def setup(self, stage):
        self.seen["data"] = upstream.datamodule_of(self.trainer)
        self.seen["early"] = list(upstream.early_train_dataloader(self.trainer))
        self.seen["limit"] = upstream.lift_epoch_limit(self.trainer)
        upstream.drop_callbacks(self.trainer, lambda callback: isinstance(callback, Unwanted))

    def training_step(self, batch, index):
        self.seen["hook"] = vars(self)["_current_fx_name"]
        self.trainer.should_stop = self.current_epoch == 3
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight])


class Unwanted(Callback):
    def on_train_start(self, trainer, module):
        module.seen["unwanted"] = True


class Data(LightningDataModule):
    def train_dataloader(self):
        return DataLoader([7], batch_size=None)


def test_what_a_job_takes_from_the_trainer():
    probe, data = Probe(), Data()
    fitter = trainer(callbacks=[Unwanted()], max_epochs=1, enable_checkpointing=False)
    fitter.fit(probe, data)
    assert probe.seen == {"data": data, "early": [7], "limit": 1, "hook": "training_step"}
    assert fitter.global_step == 4


def test_late_options_reach_distributed_data_parallel(monkeypatch):
    strategy, given = DDPStrategy(), {}
    Trainer(strategy=strategy, accelerator="cpu", devices=2, logger=False)
    upstream.set_ddp_options(strategy, find_unused_parameters=True)
    monkeypatch.setattr(
        inspect.getmodule(DDPStrategy), "DistributedDataParallel", lambda **options: given.update(options)
    )
    strategy._setup_model(torch.nn.Identity())
    assert given["find_unused_parameters"]


def test_the_optimisers_check_that_is_skipped_still_exists():
    (skipped,) = (name for name in vars(upstream.LeanAdamW) if name.endswith("_check"))
    assert skipped in inspect.getsource(torch.optim.AdamW.step)


def test_a_fit_can_be_left_before_it_begins():
    class Leaving(Callback):
        def setup(self, trainer, module, stage):
            upstream.leave_quietly()

    probe = Probe()
    trainer(callbacks=[Leaving()]).fit(probe, Data())
    assert probe.seen == {}
