"""Dict batches: from a user's own loaders into a Cascade, and from a table's loaders into any model."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, LightningModule, seed_everything
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler

from alma_lightning import ALMAController, Cascade, DeepEnsemble, InputError, load
from alma_lightning.cases import Split
from alma_lightning.own_classes import named
from tests.support import MODALITIES, QUICK, ROOT, fit, source, specimens, trainer
from tests.training.loaders import Cases, Mapped, Signals, Streamed, case, collate, loader, modalities

NEW = collate([case(number) for number in range(5000, 5600)])


def cascade(**settings):
    seed_everything(0, verbose=False)
    return Cascade(**{"modalities": modalities(), "estimator": DeepEnsemble(**QUICK), "alpha": 0.1} | settings)


def coverage(decided, labels):
    return sum(
        Mapped.classes[label] in found.split("|") for label, found in zip(labels, decided["set"], strict=True)
    ) / len(labels)


class Seen(Callback):
    def __init__(self):
        self.signals, self.steps, self.checks = [], 0, []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.steps += 1
        if isinstance(batch, dict):
            self.signals += batch["signal"]["values"][:, 0, 0].tolist()

    def on_validation_start(self, trainer, module):
        self.checks.append(0)

    def on_validation_batch_end(self, trainer, module, *_):
        self.checks[-1] += 1


@pytest.mark.parametrize(("kind", "joint"), [(Mapped, False), (Streamed, True)])
@pytest.mark.slow
def test_a_users_data_module_fits_validates_tests_and_predicts(kind, joint):
    model, data, seen = cascade(joint=joint), kind(), Seen()
    (fitter := trainer(callbacks=[seen])).fit(model, data)
    assert len(set(seen.signals)) > 0.95 * len(seen.signals) > 900  # augmented afresh in each epoch
    assert model.record.split["split"].bincount().tolist() == [300, 200, 200]
    assert fitter.validate(model, data)[0]["val_accuracy"] > 0.9
    tested = fitter.test(model, data)[0]
    assert tested["test/rows"] == 300 and tested["test/coverage"] > 0.85 and tested["test/mean_cost"] < 12
    predicted = fitter.predict(model, data)
    assert list(map(len, predicted)) == [32] * 9 + [12]
    decided = model.decide(NEW, read_all=False)
    assert coverage(decided, NEW["label"]) > 0.85 and (model(NEW).argmax(1) == NEW["label"]).double().mean() > 0.9
    assert model.decide({"chart": NEW["chart"]}).next_modality.isin(["note", "signal"]).any()
    with pytest.raises(InputError, match='encoder of "note", but cannot make it again'):
        load("out/alma.ckpt")
    for opened in (load, Cascade.load_from_checkpoint):
        assert opened("out/alma.ckpt", modalities=modalities()).decide(NEW, read_all=False).equals(decided)
    assert trainer("again").test(cascade(), data, ckpt_path="out/alma.ckpt")[0] == tested


@pytest.mark.slow
def test_a_loader_is_never_ignored_and_a_table_of_tensors_decides_as_its_batch():
    model, fitter = cascade(), trainer()
    fitter.fit(model, loader(range(300), shuffle=True), loader(range(1000, 1400)))
    junk = loader(range(3000, 3300), lambda sample: sample | {"label": (sample["label"] + 1) % 3})
    assert fitter.validate(model, junk)[0]["val_accuracy"] < 0.1 and fitter.test(model, junk)[0]["test/coverage"] < 0.2
    assert trainer(limit_test_batches=2).test(model, junk)[0]["test/rows"] == 64
    cases = [case(number) for number in range(5000, 5008)]
    signals = [{"values": one["signal"].tolist(), "length": len(one["signal"])} for one in cases]
    table = pd.DataFrame({key: [one[key].tolist() for one in cases] for key in ("chart", "note")} | {"signal": signals})
    pd.testing.assert_frame_equal(model.decide(table), model.decide(collate(cases)), atol=1e-4)


@pytest.mark.slow
def test_rounds_buy_labels_for_a_map_style_data_set():
    def unlabelled(sample):
        return sample | {"label": sample["label"] if sample["chart"][0] % 1 < 0.1 else -1}

    asked = []
    oracle = lambda rows: asked.extend(rows.id) or [Mapped.classes[int(index) % 3] for index in rows.id]  # noqa: E731
    model, controller = cascade(), ALMAController(rounds=1, labels_per_round=40, oracle=oracle, label_cost=0)
    trainer(callbacks=[controller]).fit(model, Mapped(unlabelled))
    first, second = (each["labels"] for each in model.metrics["rounds"])
    assert second - first == len(set(asked)) == 40 and all(unlabelled(case(int(n)))["label"] < 0 for n in asked)
    with pytest.raises(InputError, match="map-style"):
        trainer("streamed", [controller]).fit(cascade(), Streamed())


@pytest.mark.slow
def test_a_users_sampler_absent_modalities_and_a_loader_for_calibration():
    def gapped(sample):
        lacks = sample["chart"][1] % 1 < 0.3
        return sample | {
            "present": torch.tensor([True, True, not lacks]),
            "signal": sample["signal"] * (torch.nan if lacks else 1),
        }

    class Own(Mapped):
        def train_dataloader(self):
            return DataLoader(
                Cases(range(900), gapped), 32, sampler=SubsetRandomSampler(range(100, 400)), collate_fn=collate
            )

        def calibration_dataloader(self):
            return loader(range(4000, 4250))

    trainer().fit(model := cascade(joint=True), Own())
    assert model.record.split["split"].bincount().tolist() == [300, 400, 250]
    assert coverage(model.decide(NEW), NEW["label"]) > 0.85


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda batch: {key: batch[key] for key in batch if key != "note"}, 'no key "note"'),
        (lambda batch: batch | {"chart": batch["chart"].T}, 'cases in "chart"'),
        (lambda batch: batch | {"chart": batch["chart"][:, :1]}, '"chart" must have the shape (cases, 2)'),
        (lambda batch: batch | {"note": batch["note"].float()}, 'modality "note" fails on inputs'),
        (lambda batch: batch | {"label": batch["label"][:, None]}, '"label" must have the shape (cases,)'),
        (lambda batch: batch | {"present": torch.ones(3)}, '"present" must have the shape'),
        (lambda batch: tuple(batch.values()), "must be a dict"),
    ],
)
def test_a_bad_batch_gets_one_line_before_training(change, words):
    bad, seen = DataLoader(Cases(range(1000, 1200)), 32, collate_fn=lambda part: change(collate(part))), Seen()
    with pytest.raises(InputError, match=re.escape(words)):
        trainer(callbacks=[seen]).fit(cascade(), loader(range(100)), bad)
    assert not seen.steps and not list(Path().rglob("*.ckpt"))


@pytest.mark.parametrize(("key", "words"), [("group", "in several loaders"), ("id", "Several cases have the id")])
def test_a_case_or_a_group_in_two_loaders_is_refused(key, words):
    named = lambda sample: sample | {key: str(sample["chart"][0].item())}  # noqa: E731
    with pytest.raises(InputError, match=words):
        trainer().fit(cascade(), loader(range(100), named), loader(range(99, 300), named))


@pytest.mark.slow
def test_the_validation_loop_runs_as_the_trainer_is_set():
    seen, settings = Seen(), {"val_check_interval": 0.5, "limit_val_batches": 2, "num_sanity_val_steps": 0}
    trainer(callbacks=[seen], max_epochs=2, limit_train_batches=0.8, **settings).fit(cascade(joint=True), Mapped())
    assert seen.steps == 2 * 8 + 2 * 40 and seen.checks == [2] * 4 + [1] * 4  # the joint training, then the estimator


class Dying(Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise RuntimeError("stopped")


class Average(Callback):
    """Of the estimator's first weights, worked out by hand."""

    def on_train_batch_end(self, trainer, module, *_):
        now = next(module.fitted.predictor.estimators[0].net.parameters()).detach().clone()
        self.last, self.weights = now, 0.9 * self.weights + 0.1 * now if hasattr(self, "weights") else now


@pytest.mark.slow
def test_averaged_weights_are_the_ones_that_are_calibrated_and_saved():
    model, average, saver = cascade(modalities=None), Average(), ModelCheckpoint("kept", monitor="val_loss")
    trainer(callbacks=[EMAWeightAveraging(decay=0.9), average, saver]).fit(model, source(specimens()))
    for saved in map(Cascade.load_from_checkpoint, ("out/alma.ckpt", saver.best_model_path)):
        weights = next(saved.fitted.predictor.estimators[0].net.parameters())
        assert torch.allclose(weights, average.weights, atol=1e-6) and not torch.allclose(weights, average.last)
        assert saved.decide(specimens(50, 1)).equals(model.decide(specimens(50, 1)))
        assert torch.equal(saved.recalibrate().fitted.calibrated.thresholds, model.fitted.calibrated.thresholds)


@pytest.mark.parametrize("step", [25, 100])
@pytest.mark.slow
def test_a_job_on_loaders_resumes_to_the_same_decisions_with_averaging_and_early_stopping(step, monkeypatch):
    monkeypatch.setattr("alma_lightning.training.job.SAVE_EVERY", 0)

    def run(folder, *others, **settings):
        callbacks = [EMAWeightAveraging(decay=0.8), EarlyStopping("val_loss", min_delta=10, patience=2), *others]
        trainer(folder, callbacks).fit(model := cascade(), Mapped(), **settings)
        return model.decide(NEW)

    with pytest.raises(RuntimeError, match="stopped"):
        run("out", Dying(step))
    assert run("out", ckpt_path="out/last.ckpt").equals(run("whole"))


ON_TWO_RANKS = """
import sys, torch
from lightning.pytorch.callbacks import EMAWeightAveraging
from tests.training.test_loaders import *
model, data = cascade(joint=True), {"map": Mapped, "stream": Streamed}[sys.argv[1]]()
fitter = trainer(callbacks=[EMAWeightAveraging(decay=0.8)], devices=2, strategy="ddp")
fitter.fit(model, data)
rows = fitter.test(model, data, verbose=False)[0]["test/rows"]
torch.save([rows, model.record.split["split"].bincount().tolist(), model(NEW)], f"{fitter.global_rank}.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["map", "stream"])
def test_two_ranks_count_each_case_once_and_end_with_one_model(kind, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    Path("job.py").write_text(ON_TWO_RANKS)
    subprocess.run([sys.executable, "job.py", kind], check=True, timeout=300)
    (rows, splits, first), (*_, second) = (torch.load(f"{rank}.pt") for rank in range(2))
    assert (rows, splits) == (300, [300, 200, 200]) and torch.equal(first, second)
    assert (first.argmax(1) == NEW["label"]).double().mean() > 0.85


class AnyModel(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(7, 3)

    def forward(self, batch):
        return self.layer(torch.cat([batch[modality["name"]] for modality in MODALITIES], 1))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch), batch["label"])

    def validation_step(self, batch):
        self.log("right", (self(batch).argmax(1) == batch["label"]).float().mean(), batch_size=len(batch["id"]))

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def test_a_tables_loaders_serve_any_model():
    model, data, fitter = AnyModel(), source(specimens()), trainer(max_epochs=10)
    fitter.fit(model, data)
    assert fitter.callback_metrics["right"] > 0.85 and fitter.test(model, data)[0]["right"] > 0.85
    assert len(torch.cat(fitter.predict(model, data))) == 400
    loaders = (data.train_dataloader, data.val_dataloader, data.calibration_dataloader, data.test_dataloader)
    ids = [[name for batch in made() for name in batch["id"]] for made in loaders]
    assert list(map(len, ids)) == [200, 60, 80, 60] and set().union(*ids) == set(specimens().specimen)


def test_a_cascade_of_a_table_follows_that_tables_loaders_and_refuses_anothers():
    model, fitter = fit(data := source(specimens())), trainer("later")
    assert model.hparams["alpha"] == 0.05 and model.hparams["estimator"][0]["name"] == "DeepEnsemble"
    predicted, tested = fitter.predict(model, data.test_dataloader()), fitter.test(model, data.test_dataloader())[0]
    expected = model.decide(data.cases.table.iloc[data.cases.rows(Split.TEST).numpy()])
    assert len(predicted) == 1 and predicted[0][["id", "set", "cost"]].equals(
        expected[["id", "set", "cost"]].reset_index(drop=True)
    )
    assert tested["test/coverage"] == pytest.approx(fitter.test(model, data)[0]["test/coverage"])
    junk = DataLoader([batch | {"label": batch["label"].flip(0)} for batch in data.val_dataloader()], None)
    assert fitter.validate(model, junk)[0]["val_accuracy"] < 0.6 < fitter.validate(model, data)[0]["val_accuracy"]
    with pytest.raises(InputError, match="the fit has used"):
        fitter.test(model, data.val_dataloader())
    with pytest.raises(InputError, match="scaled its table otherwise"):
        fitter.predict(model, source(specimens(400, 1)).test_dataloader())


CHART = [{"name": "chart", "cost": 1}]


def test_a_data_modules_transfer_hooks_apply_to_each_of_its_batches_once():
    class Shifted(Mapped):
        def on_after_batch_transfer(self, batch, loader):
            self.stages.add(self.trainer.state.stage.value)
            return batch | {"chart": batch["chart"] + 100}

    def decided(data):
        model, runner = cascade(modalities=CHART, order="listed"), trainer()
        runner.fit(model, data)
        return runner.test(model, data, verbose=False), pd.concat(runner.predict(model, data))

    (shifted := Shifted()).stages = set()
    (tested, decisions), (plainly_tested, plain_decisions) = decided(shifted), decided(Mapped())
    assert tested[0]["test/coverage"] == pytest.approx(plainly_tested[0]["test/coverage"], abs=0.02)
    assert (decisions.set == plain_decisions.set).mean() > 0.95 and shifted.stages == {
        "train",
        "validate",
        "test",
        "predict",
    }
    assert decisions.id.tolist() == list(map(str, range(1, 301)))


def test_a_test_module_may_number_its_classes_otherwise_and_the_best_stays_the_best():
    class Reversed(Mapped):
        classes = Mapped.classes[::-1]

        def test_dataloader(self):
            return loader(range(2000, 2300), lambda sample: sample | {"label": 2 - sample["label"]})

    model, runner = cascade(modalities=CHART, order="listed"), trainer()
    runner.fit(model, Mapped())
    assert pickle.loads(pickle.dumps(model)).decide(NEW).equals(model.decide(NEW))
    usual, turned = (runner.test(model, data, ckpt_path="best", verbose=False) for data in (Mapped(), Reversed()))
    assert usual == turned
    trainer(fast_dev_run=True).fit(cascade(modalities=CHART), Mapped())
    assert Path("out/alma.ckpt").exists() and not Path("out/last.ckpt").exists()


def test_an_oracle_speaks_as_a_batch_does_and_its_labels_stay_with_their_cases():
    class Pool(Mapped):
        classes = ("2", "0", "1")

        def train_dataloader(self):
            cases = [case(self.training + n) | ({"label": -1} if n >= 60 else {}) for n in range(200)]
            return DataLoader(cases, batch_size=32, collate_fn=collate)

    for first in (0, 301):
        oracle = lambda rows, first=first: torch.tensor(rows.index + first) % 3  # noqa: E731
        controller = ALMAController(rounds=1, labels_per_round=20, label_cost=0, oracle=oracle)
        trainer(callbacks=[controller]).fit(cascade(modalities=CHART, order="listed"), Pool(first))
        labels = controller.job.store.labels[:200]
        assert torch.equal(labels[labels >= 0], (torch.arange(200) + first)[labels >= 0] % 3)
        assert first or (labels >= 0).sum() == 80


def test_training_cases_cannot_be_held_out_too():
    whole = Cases(range(300))
    parts = (DataLoader(Subset(whole, range(first, first + 160)), 32, collate_fn=collate) for first in (0, 140))
    with pytest.raises(InputError, match="A held-out loader gives training cases"):
        trainer().fit(cascade(), *parts)


@pytest.mark.parametrize("change", ["attribute", "hook"])
def test_an_encoder_that_was_changed_after_it_was_made_is_used_as_it_is(change):
    encoder = Signals()
    assert not named(encoder).get("passed")
    if change == "attribute":
        encoder.centre = torch.ones(2)
    else:
        encoder.register_forward_hook(lambda *_: None)
    assert named(encoder).instance is encoder


def test_frozen_layers_stay_frozen_and_the_checkpoint_still_opens_by_itself():
    (encoder := Signals()).layers[0].requires_grad_(False)
    signal = {"name": "signal", "cost": 9, "encoder": encoder, "epochs": 2}
    trainer().fit(cascade(modalities=[signal], order="listed"), Mapped())
    layers = load("out/alma.ckpt").encoders[0].network.layers
    assert layers[0].weight.equal(encoder.layers[0].weight) and not layers[1].weight.equal(encoder.layers[1].weight)
