"""Check a GPU in under ten minutes, on generated data: python -m benchmarks.gpu

The GPU tests, then each job in float32 and bfloat16, beside a bare loop and beside the CPU. Each is a process with a
time limit, so one failure stops no other. With `cpu` as its argument, it rehearses without a GPU and records nothing.
"""

import json
import os
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import pandas as pd
import timm
import torch
from lightning.pytorch import Trainer, seed_everything
from sklearn.datasets import make_classification

from alma_lightning import BioscanDataModule, Cascade, TableDataModule, load
from alma_lightning.cases import Split
from alma_lightning.cli import main
from benchmarks import bare_loop, bioscan_layout, scale
from benchmarks.common import TRAINER, without_verdict
from benchmarks.recording import ROOT, record, result_of

GPU_TESTS = ["tests/test_devices.py", "tests/datamodules/test_images.py", "tests/estimators/test_conformance.py"]
GPU_TESTS += ["tests/references/test_search.py"]
TINY = "test_resnet", 32, 600  # a backbone, with the side and the specimens
TUNED = {"gpu": ("resnet18", 64, 2000), "cpu": TINY}
FROZEN = {"gpu": ("vit_small_patch14_dinov2.lvd142m", 224, 40_000), "cpu": TINY}
ROWS = Path("rows.jsonl")  # that the jobs leave in their folder
TEST_SECONDS, EPOCHS, WORKERS = 150, 2, min(torch.get_num_threads() - 1, 6)


def timed(work, *arguments, **settings):
    start = time.perf_counter()
    work(*arguments, **settings)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def fitted(source, accelerator, precision, folder, **settings):
    """The trainer, the seconds, and how the test rows fared there and when a CPU decides on them anew."""
    seed_everything(0, verbose=False)
    source.prepare_data()
    cascade = Cascade(alpha=0.1, **settings)
    trainer = Trainer(**TRAINER | {"accelerator": accelerator}, devices=1, precision=precision, default_root_dir=folder)
    with without_verdict():
        seconds = timed(trainer.fit, cascade, source)
    test, cases = cascade.metrics["test"], source.cases.written.take(source.cases.rows(Split.TEST).numpy())
    again = load(f"{folder}/alma.ckpt").decide(cases, read_all=False).cost.mean()
    return trainer, seconds, f"coverage {test['coverage']:.1%}, cost {test['mean_cost']:.3f}, on a CPU {again:.3f}"


def table(backbone, accelerator, precision, folder):
    cells, labels = make_classification(5000, 30, n_informative=10, n_classes=4, random_state=0)
    cases = pd.DataFrame(cells).add_prefix("x").assign(label=labels)
    modalities = [{"name": f"m{n}", "cost": n + 1, "columns": list(cases.columns[n:30:3])} for n in range(3)]
    trainer, seconds, found = fitted(TableDataModule(cases, "label", modalities), accelerator, precision, folder)
    return seconds, timed(bare_loop.steps, trainer.global_step, trainer.strategy.root_device, precision), found


def fine_tuning(backbone, accelerator, precision, folder, **settings):
    name, size, _ = backbone
    photo = {"name": "photo", "cost": 1, "kind": "image", "columns": ["file"], "backbone": name, "size": size}
    photo |= {"weights": "weights.pth", "training": "finetune", "epochs": EPOCHS}
    modalities = [photo, {"name": "barcode", "cost": 40, "kind": "dna", "columns": ["dna_barcode"]}]
    source = BioscanDataModule("bioscan5m", modalities, orders=4, cache="cache", workers=WORKERS)
    trainer, seconds, found = fitted(source, accelerator, precision, folder, **settings)
    files = source.cases.table.file.iloc[source.cases.rows(Split.TRAIN).numpy()].tolist() * EPOCHS
    return seconds, timed(bare_loop.train, name, size, files, trainer.strategy.root_device, WORKERS, precision), found


def joint(*run):
    return fine_tuning(*run, joint=True)


def predict(backbone, accelerator, precision, folder):
    """With the model that was fine-tuned in that precision. It decides in float32 either way."""
    model, decisions = f"fine-tuning-{folder.partition('-')[2]}/alma.ckpt", {}
    for device in dict.fromkeys([accelerator, "cpu"]):
        files = ["--ckpt_path", model, "--input", "bioscan5m", "--output", f"{device}.parquet"]
        with redirect_stdout(None):
            seconds = timed(main, ["predict", *files, "--trainer.accelerator", device, "--workers", str(WORKERS)])
        decisions[device] = seconds, pd.read_parquet(f"{device}.parquet")[["decision", "label", "cost"]]
    (seconds, there), (_, here) = decisions[accelerator], decisions["cpu"]
    found = f"a CPU decides {len(there.compare(here))} of {len(here):,} otherwise"
    return seconds, bare_embedding(backbone, "bioscan5m", accelerator, WORKERS, precision), found


def rate(backbone, accelerator, precision, folder):
    """`predict` with a frozen backbone and its default workers, on photos of BIOSCAN's size."""
    network, specimens = backbone[:2], backbone[2]
    download = scale.download(specimens, 256)
    config = scale.job(network, download, **scale.SAMPLE, workers=WORKERS)
    with redirect_stdout(None):
        main(["fit", *config, "--trainer.accelerator", accelerator, "--trainer.precision", precision])
        seconds = timed(main, list(map(str, scale.predicting(network, download, download, f"{folder}.parquet"))))
    bare = bare_embedding(backbone, download, accelerator, torch.get_num_threads() - 1, precision)
    return seconds, bare, f"{specimens:,} photos, {specimens / seconds:,.0f} a second"


def bare_embedding(backbone, download, accelerator, workers, precision):
    return timed(bare_loop.embed, *backbone[:2], download, accelerator.replace("gpu", "cuda"), workers, precision)


class Job(NamedTuple):
    measure: Callable
    seconds: int  # at most, for all its runs
    backbones: dict = TUNED
    runs: tuple = ("gpu", "32-true"), ("gpu", "bf16-mixed"), ("cpu", "32-true")


JOBS = {
    "table": Job(table, 60),
    "fine-tuning": Job(fine_tuning, 80),
    "joint": Job(joint, 80),
    "predict": Job(predict, 80),
    "rate": Job(rate, 140, FROZEN, (("gpu", "32-true"),)),
}


def one_job(name, accelerator):
    """Returns whether every run worked. The first also starts CUDA."""
    job, is_sound = JOBS[name], True
    for device, precision in dict.fromkeys((on.replace("gpu", accelerator), chosen) for on, chosen in job.runs):
        try:
            folder = f"{name}-{device}-{precision}"
            seconds, bare, found = job.measure(job.backbones[accelerator], device, precision, folder)
            row = {"job": name, "device": device, "precision": precision, "seconds": f"{seconds:.1f}"}
            print(line := json.dumps(row | {"bare loop": f"{bare:.1f}", "result": found}), flush=True)
            with ROWS.open("a") as file:
                print(line, file=file)
        except (Exception, SystemExit):
            traceback.print_exc()
            is_sound = False
    return is_sound


def passes(name, command, folder, seconds):
    """Its workers end with it."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}
    environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command does; spinning threads crawl on a busy node
    process = subprocess.Popen([sys.executable, "-m", *command], cwd=folder, env=environment, start_new_session=True)
    try:
        return process.wait(seconds) == 0
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        print(f"{name} was stopped after {seconds} s.", flush=True)
        return False


def rows_of_all_jobs(accelerator):
    tests = ["pytest", "-q", "-n", str(min(torch.get_num_threads(), 8)), "-m", "", "-k", "gpu and not granted"]
    results = {"tests": passes("tests", [*tests, *GPU_TESTS], ROOT, TEST_SECONDS)}
    with TemporaryDirectory() as folder, chdir(folder):
        backbone, size, specimens = TUNED[accelerator]
        bioscan_layout.write("bioscan5m", specimens, size)
        torch.save(timm.create_model(backbone).state_dict(), "weights.pth")
        patience = 1 if accelerator == "gpu" else 6  # many CPUs only emulate bfloat16
        for name, job in JOBS.items():
            results[name] = passes(name, ["benchmarks.gpu", accelerator, name], folder, patience * job.seconds)
        if failed := [name for name, passed in results.items() if not passed]:
            sys.exit(f"These failed: {', '.join(failed)}")
        return list(map(json.loads, ROWS.read_text().splitlines()))


def check(accelerator):
    if accelerator == "gpu" and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU that it can use. To rehearse without one, add: cpu")
    result = result_of(lambda: rows_of_all_jobs(accelerator))
    if accelerator == "gpu":
        hardware = f"{torch.cuda.get_device_name()}, {result['hardware']}"
        record("gpu", result | {"hardware": hardware, "command": "python -m benchmarks.gpu"})


if __name__ == "__main__":
    if sys.argv[2:]:
        sys.exit(not one_job(sys.argv[2], sys.argv[1]))
    check(*sys.argv[1:] or ["gpu"])
