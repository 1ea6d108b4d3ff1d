"""Random signals for each way of training, on one rank and on two. Each job must end with the unbroken one's decisions.

The ranks are processes as SLURM starts them. Its `scontrol requeue` is stood in for by a script that ends them.
"""

import multiprocessing
import os
import random
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import numpy as np
import timm
import torch

from alma_lightning import load
from alma_lightning.training import job as jobs
from tests.datamodules.test_images import PHOTO, paint
from tests.support import CLASSES, MODALITIES, alma, config, specimens

SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGKILL)
HUNG_AFTER = 120  # seconds


def one_rank(folder, environment, arguments, starting):
    os.chdir(folder)
    os.environ.update(environment)
    jobs.SAVE_EVERY = 0.1
    starting.send(True)
    if error := alma("fit", *arguments).error:
        sys.exit(int(error) if error.isdigit() else error)


def start(job, ranks, flags):
    """The ranks' processes, once each has begun the command."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["alma_lightning.cli.training"])
    Path("scontrol").write_text("#!/bin/sh\ntouch requeued\n")
    Path("scontrol").chmod(0o755)
    Path("requeued").unlink(missing_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    slurm = {"JOB_ID": 1, "NTASKS": ranks, "NTASKS_PER_NODE": ranks, "NODEID": 0, "JOB_NAME": "alma"}
    common = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    flags = ["--config", job, *flags, *(["--trainer.devices", ranks, "--trainer.strategy", "ddp"] if ranks > 1 else [])]
    tasks, (started, starting) = [], processes.Pipe(duplex=False)
    for rank in range(ranks):
        own = {f"SLURM_{name}": str(value) for name, value in (slurm | {"PROCID": rank, "LOCALID": rank}).items()}
        tasks.append(processes.Process(target=one_rank, args=(Path.cwd(), common | own, flags, starting)))
        tasks[-1].start()
    for _ in tasks:  # until then a rank is importing this file, and the command has not begun
        assert started.poll(HUNG_AFTER) and started.recv()
    return tasks


def finishes(tasks, sent=None, after=HUNG_AFTER):
    """Whether the job finished before the signal."""

    def signal_all(number):
        for task in tasks:
            if task.is_alive():
                os.kill(task.pid, number)

    tasks[0].join(after)
    if interrupted := bool(sent) and tasks[0].is_alive():
        signal_all(sent)
        deadline = time.monotonic() + HUNG_AFTER
        while sent == signal.SIGUSR1 and tasks[0].is_alive() and time.monotonic() < deadline:
            time.sleep(0.02)
            if Path("requeued").exists():
                signal_all(signal.SIGTERM)
                break
        assert sent != signal.SIGUSR1 or Path("requeued").exists() or not tasks[0].exitcode, "SIGUSR1 killed the job"
    for task in tasks:
        task.join(HUNG_AFTER)
    hung = any(task.is_alive() for task in tasks)
    signal_all(signal.SIGKILL)
    assert not hung and (interrupted or not any(task.exitcode for task in tasks))
    return not interrupted or (Path("out/alma.ckpt").exists() and not Path("out/last.ckpt").exists())


def with_photos(joint):
    """A job that trains a small backbone, and its cases."""
    cases, colours = specimens(200).assign(file=[f"photos/{n}.png" for n in range(200)]), np.random.default_rng(0)
    for file, kind in zip(cases.file, cases.kind, strict=True):
        paint(file, CLASSES.index(kind), colours)
    torch.manual_seed(0)
    torch.save(timm.create_model(PHOTO["backbone"]).state_dict(), "weights.pth")
    photo = PHOTO | {"weights": "weights.pth", "training": "finetune", "epochs": 8}
    return config(cases, {"joint": joint}, modalities=[photo, MODALITIES[2]]), cases


def survives(way, ranks, count, flags=()):
    """Returns the number of signals sent. Fails if any job hangs or ends with other decisions."""
    if way in ("finetune", "joint"):
        job, cases = with_photos(way == "joint")
    else:
        job = config(model={"order": way}, controller={"rounds": 1, "labels_per_round": 20}, initial_labels=40)
        cases = specimens(100, 1)
    moments, sent = random.Random(ranks), 0

    def decisions():
        found = load("out/alma.ckpt").decide(cases)
        shutil.rmtree("out")
        return found

    finishes(start(job, ranks, flags))
    unbroken, tasks, begun = decisions(), start(job, ranks, flags), time.perf_counter()
    finishes(tasks)
    duration = time.perf_counter() - begun
    assert decisions().equals(unbroken)
    while sent < count:
        for _ in range(5):
            if finishes(start(job, ranks, flags), SIGNALS[sent % 3], moments.uniform(0.1, 0.8) * duration):
                break
            sent += 1
        else:
            finishes(start(job, ranks, flags))
        assert decisions().equals(unbroken)
    return sent
