"""Whole jobs on a GPU in float32 and bfloat16, beside the same machine's CPU. Real data."""

import os
import sys
import time
from unittest.mock import patch

import numpy as np
import torch

from alma_lightning.cases import Split
from benchmarks import data, signals
from benchmarks.common import TRAINER, fit, on_test, spread, table, without_verdict
from benchmarks.deep import accuracy_with_everything

TUNED = {"training": "finetune"}
JOBS = {
    "fine-tuning": (lambda: data.fashion(["photo"], photo=TUNED), {}),
    "joint": (lambda: data.fashion(photo=TUNED), {"joint": True, "order": "adaptive"}),
    "adaptive": (data.thyroid, {"order": "adaptive", "alpha": 0.015}),
}
DEVICES = [("gpu", "32-true"), ("gpu", "bf16-mixed"), ("cpu", "32-true")]


def decided_otherwise(model, store):
    """The test cases whose answer or bill changes when a CPU reads and encodes them anew."""
    end, _ = on_test(model, store)
    again = model.cpu().decide(store.cases.table.iloc[store.held_out(Split.TEST).numpy()], read_all=False)
    labels = np.array(model.fitted.classes)[end.sets.byte().argmax(1)]
    answered = end.answered.numpy()
    differs = (again.decision == "answer") != answered
    differs |= answered & (again.label != labels)
    return (differs | ~np.isclose(again.cost, end.cost)).to_numpy()


def one_job(name, seed):
    (cases, settings), start = JOBS[name], time.perf_counter()
    with without_verdict():
        model, store = fit(cases(), seed, **settings)
    seconds, differs = time.perf_counter() - start, decided_otherwise(model, store)
    return seconds, accuracy_with_everything(model, store), differs.sum(), len(differs)


def compare(name, splits=range(3)):
    rows = []
    for accelerator, precision in DEVICES:
        with patch.dict(TRAINER, accelerator=accelerator, precision=precision):
            seconds, right, differing, cases = np.transpose([one_job(name, seed) for seed in splits])
        # The median, since the first job also writes the shards and starts CUDA.
        rows.append([accelerator, precision, f"{np.median(seconds):.1f}", spread(right, 1)])
        rows[-1].append(f"{differing.sum():.0f} of {cases.sum():.0f}")
    table(name, ["device", "precision", "seconds", "% right with everything", "decided otherwise on a CPU"], rows)


def interrupted(way, count=9):
    os.chdir(data.SCRATCH)
    sent = signals.survives(way, 1, count, ["--trainer.accelerator", "gpu", "--trainer.deterministic", "true"])
    print(f"{way}, on generated cases: the decisions were the unbroken job's through {sent} signals.", flush=True)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {torch.get_num_threads()} CPU threads")
    for part in sys.argv[1:] or [*JOBS, *(f"signals:{way}" for way in signals.WAYS)]:
        compare(part) if part in JOBS else interrupted(part.removeprefix("signals:"))
