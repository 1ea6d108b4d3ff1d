"""SIGKILL at 10 random moments of each command. Given again, the command ends as an unbroken one does."""

import multiprocessing
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import yaml

from alma_lightning import Cascade
from alma_lightning.files import shards
from alma_lightning.training import job as jobs
from tests.datamodules.test_images import PHOTO, paint
from tests.support import QUICK, config, specimens, succeeds

KILLS = 10


def child(folder, arguments):
    os.chdir(folder)
    jobs.SAVE_EVERY, shards.SHARD_IMAGES = 0, 40
    succeeds(*arguments)


def fit():
    job = config(controller={"rounds": 1, "labels_per_round": 20}, initial_labels=40)
    return job, lambda: Cascade.load_from_checkpoint("out/alma.ckpt").decide(specimens(100, 1)).to_csv()


def prepare():
    table = specimens().assign(file=[f"{number}.png" for number in range(400)])
    for number, file in enumerate(table.file):
        paint(file, number, np.random.default_rng(number))
    job = config(table, modalities=[PHOTO | {"training": "scratch"}], cache="out")
    return job, lambda: {file.name: file.read_bytes() for file in Path("out/shards").glob("[!.]*")}


def study():
    job = yaml.safe_load(Path(config()).read_text())
    job["data"]["init_args"]["modalities"][1:] = []
    grid = {"methods": [{"name": "a", "estimator": "DeepEnsemble", "settings": QUICK}], "sizes": [20, 40], "repeats": 2}
    Path("job.yaml").write_text(yaml.safe_dump({"trainer": job["trainer"], "data": job["data"], "study": grid}))
    return "job.yaml", Path("out/stages.csv").read_text


@pytest.mark.parametrize("command", [fit, prepare, study])
@pytest.mark.slow
def test_killed_at_random_moments(command):
    (job, result), moments = command(), random.Random(0)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__, "alma_lightning.cli.training", "alma_lightning.cli.studying"])

    def finishes(within):
        process = processes.Process(target=child, args=(Path.cwd(), [command.__name__, "--config", job]))
        process.start()
        process.join(within)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return process.exitcode == 0

    assert finishes(120)
    unbroken, start, kills = result(), time.perf_counter(), 0
    shutil.rmtree("out")
    assert finishes(120) and result() == unbroken
    duration = time.perf_counter() - start
    while kills < KILLS:
        shutil.rmtree("out")
        for _ in range(6):
            if finishes(moments.uniform(0.1, 0.8) * duration):
                break
            kills += 1
        else:
            assert finishes(120)
        assert result() == unbroken
