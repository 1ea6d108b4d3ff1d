"""Shards, backbones and BIOSCAN's layout, on generated pictures."""

import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from lightning.pytorch import Callback
from PIL import Image

from alma_lightning import ALMAController, BioscanDataModule, Cascade, InputError, Modality, world
from alma_lightning.cases import Split
from alma_lightning.files.bioscan import METADATA
from alma_lightning.files.shards import Shards
from alma_lightning.modalities.kinds.image import ImageEncoder
from alma_lightning.modalities.stored import StoredFeatures
from alma_lightning.training.feeds import dealt
from tests.checkpoint.test_storage import Bomb
from tests.support import (
    CLASSES,
    MODALITIES,
    config,
    encoded,
    encoder_of,
    fit,
    needs_a_gpu,
    program,
    refusal,
    source,
    specimens,
    succeeds,
    trainer,
)
from tests.training.test_resume import AtStep, Killed, die

PHOTO = {"name": "photo", "cost": 1, "kind": "image", "columns": ["file"], "backbone": "test_resnet", "size": 32}
SCRATCH = PHOTO | {"training": "scratch", "epochs": 4}


def paint(path, shade, random):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    colour = 60 + 90 * np.eye(3)[shade % 3] + random.normal(0, 25, 3)
    Image.fromarray((colour + random.normal(0, 10, (24, 30, 3))).clip(0, 255).astype(np.uint8)).save(path)


@pytest.fixture
def table(monkeypatch):
    monkeypatch.setattr("alma_lightning.files.shards.SHARD_IMAGES", 64)
    table, random = specimens(200).assign(file=[f"photos/a.{n}.png" for n in range(200)]), np.random.default_rng(0)
    for file, kind in zip(table.file, table.kind, strict=True):
        paint(file, CLASSES.index(kind), random)
    return table


@pytest.fixture
def frozen():
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pth")
    return PHOTO | {"weights": "weights.pth"}


def stream(table, **settings):
    return source(table, modalities=[PHOTO], **settings).read_cases().streams["photo"]


@pytest.mark.filterwarnings("ignore:This DataLoader")
@pytest.mark.parametrize("workers", [0, 2])
def test_any_rows_stream_in_their_order(table, workers):
    rows = torch.randperm(200)[:100]
    images = torch.cat(list(stream(table, workers=workers).in_batches(rows.split(8))))
    means = [np.asarray(Image.open(file)).mean((0, 1)) for file in table.file[rows.numpy()]]
    np.testing.assert_allclose(images.float().mean((2, 3)), means, atol=3)


@pytest.mark.parametrize("ranks", [3, 7])
def test_every_case_is_embedded_once_and_ranks_train_in_step(table, monkeypatch, ranks):
    cases, encoder = source(table, modalities=[SCRATCH]).read_cases(), encoder_of(table, Modality(**SCRATCH))
    monkeypatch.setattr("alma_lightning.modalities.stored._SHARD_ROWS", 40)
    counts, steps, embed = [], set(), ImageEncoder.embed
    monkeypatch.setattr(ImageEncoder, "embed", lambda self, images: counts.append(len(images)) or embed(self, images))
    monkeypatch.setattr(world, "size", lambda: ranks)
    for rank in range(ranks):  # each starts as if at the same moment, with nothing written
        monkeypatch.setattr(world, "rank", lambda rank=rank: rank)
        stored = StoredFeatures(encoder, cases, Path(f"rank{rank}"), is_shared=True)
        steps.add(len(dealt(torch.arange(200))))
    assert sum(counts) == 200 and len(steps) == 1
    stored.files = [next(Path().glob(f"rank*/{file.name}")) for file in stored.files]
    torch.testing.assert_close(stored[torch.arange(200)], encoded(encoder, table))


def test_a_tables_loader_streams_its_photos_and_the_cascade_takes_them(table, frozen):
    model = fit(data := source(table, modalities=[frozen, MODALITIES[2]]))
    batch = next(iter(data.test_dataloader()))
    cases = table.set_index("specimen", drop=False).loc[batch["id"]]
    means = np.array([np.asarray(Image.open(file)).mean((0, 1)) for file in cases.file])
    assert (
        batch["photo"].shape[:2] == (30, 3) and np.corrcoef(batch["photo"].mean((2, 3))[:, 0], means[:, 0])[0, 1] > 0.99
    )
    np.testing.assert_allclose(model(batch), model.beliefs(cases)[model.fitted.classes], atol=1e-4)


def test_prepare_resumes_and_mends_a_cut_shard(table):
    first, second, *_ = stream(table).shards
    written, whole = first.stat().st_mtime_ns, second.read_bytes()
    images = next((shards := stream(table)).in_batches([torch.arange(200)]))
    second.write_bytes(whole[: tarfile.open(second).getmembers()[9].offset])  # noqa: SIM115
    with pytest.warns(UserWarning, match=f"{second.name} is damaged, so the original photos are read"):
        assert next(shards.in_batches([torch.arange(200)])).equal(images)
    with pytest.warns(UserWarning, match="a.64.png, was cut short"):
        stream(table)
    assert second.read_bytes() == whole and first.stat().st_mtime_ns == written


def test_a_shard_runs_no_code(table):
    shards, bomb = stream(table), pickle.dumps(Bomb())
    with tarfile.open(shards.shards[0], "w") as tar:
        for name in ("0.jpg", "0.pkl", "0.pth"):
            member = tarfile.TarInfo(name)
            member.size = len(bomb)
            tar.addfile(member, io.BytesIO(bomb))
    with pytest.warns(UserWarning, match="damaged"):
        list(shards.in_batches([torch.arange(1)]))
    assert not Path("exploded").exists()


def test_frozen_features_are_computed_once_and_bad_files_are_named(table, frozen, monkeypatch):
    Path(table.file[3]).unlink()
    Path(table.file[4]).write_bytes(b"no picture")
    counts, embed = [], ImageEncoder.embed
    monkeypatch.setattr(ImageEncoder, "embed", lambda self, images: counts.append(len(images)) or embed(self, images))
    job = config(table, controller={"rounds": 1}, modalities=[frozen, MODALITIES[2]], initial_labels=40)
    warned = succeeds("prepare", "--config", job).err
    assert '"00003"' in warned and "does not exist" in warned and '"00004"' in warned
    assert "2 images could not be read" in succeeds("fit", "--config", job).out
    succeeds("fit", "--config", job, "--model.estimator", "RandomForest")
    assert sum(counts) == 198 + 2 * 3  # and two blank images tell each fit the width
    Path("weights.pth").unlink()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    result = succeeds("predict", "--ckpt_path", "../out/alma.ckpt", "--input", "../specimens.csv", "--output", "d.csv")
    assert "Row 5: " in result.err and pd.read_csv("d.csv").cost[3:5].tolist() == [11, 11]


@pytest.mark.slow
def test_a_backbone_learns_from_scratch_and_resumes_mid_training(table, monkeypatch):
    monkeypatch.setattr("alma_lightning.training.job.SAVE_EVERY", 0)

    def job(folder, **settings):
        data = source(table, modalities=[SCRATCH, MODALITIES[2]], initial_labels=60)
        return fit(data, folder, ALMAController(rounds=1, labels_per_round=20), **settings)

    unbroken = job("unbroken")
    assert unbroken.metrics["stages"][0]["accuracy"] > 0.75
    with pytest.raises(Killed):
        job("out", callbacks=[AtStep(2, die)])
    assert job("out", resume="out/last.ckpt").decide(table).equals(unbroken.decide(table))


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("gpu", marks=needs_a_gpu)])
def test_fine_tuning_in_mixed_precision(table, frozen, accelerator):
    model, tuned = Cascade(estimator="EvidentialKNN"), frozen | {"training": "finetune", "epochs": 2}
    mixed = trainer(callbacks=[ALMAController()], accelerator=accelerator, devices=1, precision="bf16-mixed")
    mixed.fit(model, source(table, modalities=[tuned], validation=0))
    loaded = Cascade.load_from_checkpoint("out/alma.ckpt")
    before, after = torch.load("weights.pth")["conv1.0.weight"], loaded.fitted.encoders[0].backbone.conv1[0].weight
    assert 0 < (after - before).norm() < 0.5 * before.norm()
    assert loaded.decide(table).label.equals(model.decide(table).label)
    fitted = model.metrics["test"]
    mixed.test(model, source(table, modalities=[tuned], validation=0), verbose=False)
    assert model.metrics["test"] == fitted


def test_a_backbone_that_tuning_made_worse_is_not_kept(table, frozen):
    wrecking = frozen | {"training": "finetune", "epochs": 2, "options": {"learning_rate": 30, "augment": False}}
    assert "keeps its first weights" in succeeds("fit", "--config", config(table, modalities=[wrecking])).out
    kept = Cascade.load_from_checkpoint("out/alma.ckpt").fitted.encoders[0].backbone.state_dict()
    assert all(weights.equal(torch.load("weights.pth")[name]) for name, weights in kept.items())


def test_batch_size_and_learning_rate_are_settings(table, frozen):
    class Seen(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seen.append((trainer.optimizers[0].param_groups[0]["lr"], batch))

    seen, tuned = (
        [],
        frozen | {"training": "finetune", "epochs": 1, "options": {"learning_rate": 2e-4, "batch_size": 9}},
    )
    fit(source(table, modalities=[tuned]), callbacks=[Seen()])
    assert seen[0][0] == 2e-4 and len(seen[0][1]["label"]) == 9
    job = Path(config(table, modalities=[tuned]))
    job.write_text(job.read_text().replace("0.0002", "2e-4"))  # to YAML 1.1, that is text
    succeeds("prepare", "--config", job)
    assert "augment" in refusal(
        "fit", "--config", config(table, modalities=[tuned | {"options": {"augment": ["spin"]}}])
    )


@pytest.mark.slow
def test_two_processes_agree_and_one_writes(table):
    Path("spy.py").write_text(
        "import torch, lightning.pytorch as pl\n"
        "class Spy(pl.Callback):\n"
        "    def on_train_end(self, trainer, model):\n"
        "        seen = model.state_dict(), model.fitted.calibrated.thresholds, sorted(model.record.ledger)\n"
        "        torch.save(seen, f'rank{trainer.global_rank}.pt')\n"
    )
    job = config(
        table, controller={"rounds": 1, "labels_per_round": 20}, modalities=[SCRATCH, MODALITIES[2]], initial_labels=60
    )
    extra = ["--trainer.devices", 2, "--trainer.strategy", "ddp", "--trainer.callbacks", "spy.Spy"]
    done = program("fit", "--config", job, *extra, "--model.estimator", "[DeepEnsemble, RandomForest]")
    assert done.returncode == 0 and done.stdout.count("Guarantee") == 1, done.stderr
    first, second = torch.load("rank0.pt"), torch.load("rank1.pt")
    torch.testing.assert_close(first[:2], second[:2])
    assert first[2] == second[2] and len(first[2]) == 20


def bioscan_folder():
    """The official layout, with generated content."""
    random, rows = np.random.default_rng(0), []
    for number in range(330):
        order, split = number % 4, ["train", "train", "pretrain", "val", "test"][number % 5]
        chunk = {"train": "0", "pretrain": "0f"}.get(split, "")
        barcode = "".join(np.random.default_rng(number % 160).choice(list("ACGT" + "ACGT"[order] * 2), 700))
        name = (
            ["Diptera", "Hymenoptera", "Coleoptera", "Araneae"][order] if number < 320 else ["Mantodea", ""][number % 2]
        )
        place = {
            "country": "Peru",
            "province_state": "",
            "coord-lat": random.normal(order),
            "coord-lon": random.normal(),
        }
        taxon = {"class": "Arachnida" if name == "Araneae" else "Insecta", "order": name}
        taxon |= {"family": name and f"{name}idae", "genus": name and f"{name}us", "species": name and f"{name}us a"}
        rows.append(
            {"processid": f"BIO{number}-22", **taxon, "dna_barcode": barcode, **place, "split": split, "chunk": chunk}
        )
        paint(Path("bioscan5m/images/cropped_256", split, chunk, f"BIO{number}-22.jpg"), order, random)
    Path("bioscan5m", METADATA).parent.mkdir(parents=True)
    pd.DataFrame(rows).to_csv(Path("bioscan5m", METADATA), index=False)


@pytest.mark.slow
def test_bioscans_layout():
    bioscan_folder()

    def cases(**settings):
        data = BioscanDataModule(".", orders=3, per_order=70, cache="cache", **settings)
        data.setup("fit")
        return data.cases

    apart, mixed, official = (cases(split=split) for split in ("barcode", "random", "official"))
    assert apart.classes == ["Coleoptera", "Diptera", "Hymenoptera"] and apart.labels.bincount().tolist() == [70] * 3
    assert apart.present["photo"].all() and apart.table.dna_barcode.str.len().max() == 660
    assert apart.notes[0].startswith("0.0% of") and not mixed.notes[0].startswith("0.0%")
    assert (
        set(official.table.split[official.split.numpy() == Split.TEST]) == {"test"}
        and "guarantees nothing" in official.notes[1]
    )
    whole = BioscanDataModule(".", orders=None, per_order=None, cache="cache").read_cases()
    assert len(whole.ids) == 330 and "Araneae" in whole.classes and (whole.labels < 0).sum() == 5
    small = ["--data.orders", 3, "--data.cache", "cache", "--data.workers", 0, "--data.initial_labels", 60]
    small += [part for name in ("validation", "calibration", "test") for part in (f"--data.{name}", 40)]
    assert "guarantees nothing" in succeeds("fit", "--config", "bioscan-paper", "--data.path", "bioscan5m", *small).out
    assert "There is no file" in refusal("prepare", "--config", "bioscan", "--data.path", "nowhere")


def test_a_photo_that_could_not_be_opened_is_tried_again(table, monkeypatch):
    def faults():
        files = table.file[:3].map(Path).to_numpy()
        return Shards(lambda rows: list(files[rows]), np.ones(3, bool), 32, Path("cache"), 0).write()

    def forbidden(path):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as locked:
        locked.setattr("alma_lightning.files.archives.opened", forbidden)
        assert faults()[0] == "photos/a.0.png cannot be read (Permission denied)"
    assert faults() == {}


def test_a_table_that_was_moved_from_its_photos_buys_nothing(table, frozen):
    encoder = encoder_of(table, Modality(**PHOTO, weights="weights.pth"))
    with pytest.raises(InputError, match="does not exist, nor does any photo near it"):
        encoded(encoder, table[:20].assign(file="elsewhere/" + table.file))
