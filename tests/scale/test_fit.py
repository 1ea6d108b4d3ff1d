"""A fit whose text and features lie on disk."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from alma_lightning import ALMAController, InputError, load
from alma_lightning.cases import Split
from alma_lightning.files import mapped
from alma_lightning.files.locks import Lock
from alma_lightning.modalities.kinds import dna
from alma_lightning.modalities.kinds.image import ImageEncoder
from alma_lightning.modalities.stored import StoredFeatures
from tests.datamodules.test_images import SCRATCH
from tests.scale.trays import FROZEN, photo_job
from tests.support import CLASSES, DEFAULTS, MODALITIES, alma, fit, refusal, source, specimens, succeeds
from tests.training.test_resume import Killed

READ = {"name": "read", "cost": 20, "kind": "dna", "columns": ["read"]}
AS_IF_LARGE = {
    "files.delimited": {"CHUNK_CELLS": 1, "_FEWEST_ROWS": 70},
    "files.mapped": {"_MOST_BYTES_IN_MEMORY": 1500, "_SLICE_ROWS": 50},
    "modalities.stored": {"_SHARD_ROWS": 60, "_SHARD_NUMBERS": 0},
    "predictors.folds": {"MOST_ROWS_AT_ONCE": 0, "_MOST_NUMBERS_KEPT": 0},
    "training.features": {"MOST_ROWS_AT_ONCE": 0, "_MOST_NUMBERS_IN_MEMORY": 0},
}


def with_reads(rows=400, seed=0):
    """Each class has forty reads, so most are repeated."""
    table, random = specimens(rows, seed), np.random.default_rng(0)
    reads = {
        name: ["".join(random.choice(list("ACGT" + "ACG"[n] * 2), 90)) for _ in range(40)]
        for n, name in enumerate(CLASSES)
    }
    return table.assign(read=[random.choice(reads[kind]) for kind in table.kind])


@pytest.mark.parametrize(
    "settings",
    [
        DEFAULTS,
        {"estimator": "EvidentialKNN", "reorder": True, "novelty": 0.1},
        {"estimator": "NearestReference"},
    ],
)
@pytest.mark.slow
def test_a_table_on_disk_gives_the_model_of_one_in_memory(settings, monkeypatch):
    table = with_reads()
    table.loc[::9, ["kind", "weight"]] = None

    def job(folder):
        data = source(table, modalities=[*MODALITIES[:2], READ], group="read", initial_labels=120)
        controller = ALMAController(rounds=1, labels_per_round=20)
        return fit(data, folder, controller, **settings).decide(with_reads(100, 1)), controller.job.store

    in_memory, _ = job("memory")
    for module, values in AS_IF_LARGE.items():
        for name, value in values.items():
            monkeypatch.setattr(f"alma_lightning.{module}.{name}", value)
    on_disk, store = job("disk")
    assert all(isinstance(features, StoredFeatures) for features in store.features) and len(mapped._MAPS)
    assert store.complete_rows(Split.TEST).features[2].any()  # a study reads them after the job has ended
    pd.testing.assert_frame_equal(on_disk, in_memory)
    assert not Path("disk/.features").exists()


def test_a_mapped_table_equals_its_chunks(monkeypatch):
    monkeypatch.setattr(mapped, "_MOST_BYTES_IN_MEMORY", 60)
    table = pd.DataFrame({"a": ["é", None, "", "long " * 9] * 5, "n": range(20), "b": ["x"] * 20}, range(2, 22))
    chunks = [table[:3].drop(columns="b"), table[3:3], table[3:11], table[11:]]
    monkeypatch.setattr(mapped, "_MAPS", set())
    pd.testing.assert_frame_equal(mapped.gathered(chunks, Path("cache")), pd.concat(chunks))
    assert len(mapped._MAPS) and not list(Path("cache").iterdir())


def test_equal_reads_are_encoded_once(monkeypatch):
    model = fit(data := source(table := with_reads(), modalities=[READ], group="read"), estimator="EvidentialKNN")
    encoder, encoded = model.fitted.encoders[0], Mock(wraps=dna._oriented)
    rows, places = encoder.distinct_rows(data.cases)
    assert len(rows) == table.read.nunique() < 130 and list(table.read[rows[places].numpy()]) == list(table.read)
    monkeypatch.setattr(dna, "_oriented", encoded)
    model.decide(table)
    assert [len(call.args[0]) for call in encoded.call_args_list] == [len(rows)]


@pytest.mark.parametrize("photo", [FROZEN, pytest.param(SCRATCH | {"epochs": 1}, marks=pytest.mark.slow)])
def test_a_job_that_is_stopped_while_it_embeds_embeds_nothing_twice(photo, small_shards, monkeypatch):
    monkeypatch.setattr("alma_lightning.training.job.SAVE_EVERY", 0)
    job, counts, embed, limit = photo_job(photo), [], ImageEncoder._features, [3]

    def counted(self, images, seen):
        if len(counts) in limit:
            raise Killed(limit.clear())
        counts.append(len(images))
        return embed(self, images, seen)

    monkeypatch.setattr(ImageEncoder, "_features", counted)
    with pytest.raises(Killed):
        alma("fit", "--config", job)
    next(Path().rglob("*.float32")).write_bytes(b"cut short")
    succeeds("fit", "--config", job)
    assert sum(counts) == 200 + 30
    assert (
        load("out/alma.ckpt").decide(table := pd.read_csv("specimens.csv", dtype=str, na_filter=False)).label
        == table.kind
    ).mean() > 0.8


def test_prepare_says_what_disk_it_needs_and_refuses_without_it(monkeypatch):
    job, usage = photo_job(), shutil.disk_usage(".")
    with monkeypatch.context() as full:
        full.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
        assert "0.1 MB are free" in refusal("prepare", "--config", job) and "are free" in refusal(
            "fit", "--config", job
        )
    assert not Path("cache/shards").exists()
    said = succeeds("prepare", "--config", job).out
    succeeds("fit", "--config", job)
    written = sum(file.stat().st_size for file in Path("cache").rglob("*") if file.is_file())
    assert float(said.split("about ")[1].split(" MB in cache")[0]) == pytest.approx(written / 1e6, abs=0.06)


def test_without_flock_a_requeued_job_takes_its_own_lock_back(monkeypatch):
    """There, a lock is a file that names its process and node, and outlives both."""
    from filelock import SoftFileLock

    monkeypatch.setattr("alma_lightning.files.locks.FileLock", lambda file, **_: SoftFileLock(file, blocking=False))
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    (killed := Lock(Path("out/.lock"), "It is in use.")).acquire()
    marker = {file: file.read_bytes() for file in Path("out").iterdir()} | {Path("out/.lock"): b"1\nanother-node\n"}
    killed.release()
    for file, content in marker.items():
        file.write_bytes(content)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    with pytest.raises(InputError, match=r"It is in use\. If none is running, delete out/\.lock"):
        Lock(Path("out/.lock"), "It is in use.").acquire()
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    with Lock(Path("out/.lock"), "It is in use.") as lock:
        assert lock.is_held
