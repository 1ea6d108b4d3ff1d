"""However a prediction is spread or stopped, it gives the decisions of `decide`."""

import errno
import multiprocessing
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from alma_lightning import load, world
from alma_lightning.files.table import Table
from alma_lightning.inference.pieces import Pieces, in_pieces
from tests.scale.trays import SMALL
from tests.simulated_device import simulated
from tests.support import program, refusal, specimens, succeeds

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture
def cases(photos):
    """One photo is damaged, one is missing, and every third case lacks its lab test."""
    shutil.copytree(photos / "photos", "photos")
    shutil.copy(photos / "out" / "alma.ckpt", ".")
    table = pd.read_csv(photos / "specimens.csv", dtype=str, na_filter=False)
    table.loc[::3, ["gene_a", "gene_b"]], table.loc[50, "file"] = "", ""
    Path(table.file[24]).write_bytes(b"no picture")
    table.to_csv("cases.csv", index=False)
    return table


def predict(*options, output="d.parquet"):
    return "predict", "--ckpt_path", "alma.ckpt", "--input", "cases.csv", "--output", output, *options


def decided(*options, output="d.parquet"):
    succeeds(*predict(*options, output=output))
    return pd.read_parquet(output)


def are_alike(decisions, table, **settings):
    pd.testing.assert_frame_equal(decisions, load("alma.ckpt").decide(table, **settings), atol=1e-5)


@pytest.mark.filterwarnings("ignore:This DataLoader")
def test_pieces_workers_and_parts_decide_as_one_call_does(cases):
    assert "Row 26: " in succeeds(*predict("--workers", 2)).err
    are_alike(whole := pd.read_parquet("d.parquet"), cases)
    assert whole.note.str.contains("failed").to_numpy().nonzero()[0].tolist() == [24]
    assert whole.equals(decided("--workers", 0)) and not Path("d.parquet.parts").exists()
    are_alike(
        pd.concat([decided("--part", f"{n}/3", output=f"{n}.parquet") for n in (1, 2, 3)], ignore_index=True), cases
    )
    assert decided("--part", "1/500", output="none.parquet").empty


def test_a_budget_and_drift_are_judged_on_the_whole_input(run, monkeypatch):
    monkeypatch.setattr("alma_lightning.inference.deciding._CHUNK_NUMBERS", 0)
    shutil.copy(run / "alma.ckpt", ".")
    table = specimens(600, 1)[["specimen", "length", "colour"]]
    table.assign(length=table.length + 1.5).to_csv("cases.csv", index=False)
    decisions = decided("--budget", 100)
    are_alike(decisions, pd.read_csv("cases.csv", dtype=str), budget=100)
    assert decisions.note.str.contains("drifted").all() and {"wait", "acquire"} < set(decisions.decision)


def test_a_full_disk_gets_one_line_and_the_run_goes_on_from_there(cases, monkeypatch):
    write, decide, numbers = pq.write_table, Pieces.decide, []

    def until_full(*arguments, **options):
        if len(numbers) == 7:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(*arguments, **options)

    monkeypatch.setattr(pq, "write_table", until_full)
    monkeypatch.setattr(Pieces, "decide", lambda self, piece: numbers.append(piece.number) or decide(self, piece))
    assert "No space left" in refusal(*predict())
    assert len(pd.read_parquet("d.parquet.parts")) == 120
    shutil.copy(cases.file[0], cases.file[24])  # a photo is taken again,
    cases.loc[41, "gene_a"] = "0.5"  # a cell is corrected,
    cases.to_csv("cases.csv", index=False)
    Path("d.parquet.parts/000005.parquet").write_bytes(b"PAR1")  # and a piece is spoilt
    assert "An earlier run had decided 60 of the cases." in succeeds(*predict()).out
    assert numbers[7:] == [1, 2, 4, 6, 7, 8, 9]
    are_alike(pd.read_parquet("d.parquet"), cases)


def test_bad_options_get_one_line(cases):
    Path("d.parquet").touch()
    for words, options in {
        "I from 1 to N": ["--part", "0/2"],
        "cannot go with --part": ["--part", "1/2", "--budget", 5],
        "a new file of its own": ["--part", "1/2"],
        "do not work here": ["--trainer.accelerator", "tpu"],
    }.items():
        assert words in refusal(*predict(*options))
    for command in (["serve"], ["update", "--input", "cases.csv", "--output", "new.ckpt"]):
        assert 'device "cuda:99"' in refusal(*command, "--ckpt_path", "alma.ckpt", "--device", "cuda:99")


def test_it_runs_on_the_trainers_device(cases):
    with simulated("cuda") as rules:
        decisions = decided("--trainer.strategy", "{class_path: tests.simulated_device.Strategy}", "--part", "1/5")
    assert {"convolution", "baddbmm"} <= rules.operations
    are_alike(decisions, cases[:40])


def until_killed():
    decide = Pieces.decide
    Pieces.decide = lambda *arguments: decide(*arguments) or time.sleep(0.1)
    succeeds(*predict())


@pytest.mark.slow
def test_two_ranks_and_five_kills_change_no_decision(cases, monkeypatch):
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda **_: None)  # a forked process cannot use a GPU
    whole = decided(output="whole.parquet")
    for kill in range(5):
        (process := multiprocessing.get_context("fork").Process(target=until_killed)).start()
        while process.is_alive() and len(list(Path().glob("d.parquet.parts/0*"))) <= kill:
            time.sleep(0.01)
        time.sleep(0.02 * kill)
        process.kill()
        process.join()
        assert process.exitcode == -9 and not Path("d.parquet").exists()
    Path("small.py").write_text(f"from unittest.mock import patch\nfor each in {SMALL}.items(): patch(*each).start()")
    done = program(
        *predict("--trainer.accelerator", "cpu", "--trainer.devices", 2, "--workers", 1, "--import", "small")
    )
    assert done.returncode == 0 and done.stdout.count("An earlier run had decided") == 1, done.stderr
    assert pd.read_parquet("d.parquet").equals(whole)


SIGNALLED = """
import multiprocessing, os, signal, sys, time
from alma_lightning import requeue
def work(ready):
    ready.set()
    time.sleep(0.3)
if __name__ == "__main__":
    multiprocessing.set_start_method(sys.argv[1])
    requeue.on_signal()
    (worker := multiprocessing.Process(target=work, args=[ready := multiprocessing.Event()])).start()
    ready.wait()
    os.killpg(0, signal.SIGUSR1)
    worker.join()
    sys.exit(worker.exitcode)
"""


@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_workers_outlive_slurms_signal_and_do_not_requeue(start_method):
    Path("job.py").write_text(SIGNALLED)
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    Path("scontrol").chmod(0o755)
    settings = {"env": os.environ | {"SLURM_JOB_ID": "7", "PATH": str(Path.cwd())}, "start_new_session": True}
    subprocess.run([sys.executable, "job.py", start_method], check=True, timeout=60, **settings)
    assert Path("asked").read_text() == "requeue 7\n"


def test_ranks_get_even_shares_of_uneven_pieces(run, monkeypatch):
    model, shares = load(run / "alma.ckpt"), []
    chunks = [Table(specimens(size)) for size in (11, 11, 11, 11)]  # taking turns would give 40 and 4
    monkeypatch.setattr(world, "size", lambda: 2)
    for rank in (0, 1):
        monkeypatch.setattr(world, "rank", lambda rank=rank: rank)
        pieces = Pieces(Path("d.csv"), model, model.decider(), 0o600, None)
        shares.append(sum(len(piece.cases) for piece in pieces.undecided(in_pieces(chunks, 10, range(44)), 44, 0)))
    assert shares == [22, 22]


def test_a_strategy_that_forks_leaves_earlier_decisions_as_they_are(cases, monkeypatch):
    earlier = decided()
    monkeypatch.setattr("lightning.pytorch.Trainer.predict", lambda *_, **__: None)  # as its parent sees it
    assert "--trainer.strategy ddp" in refusal(*predict("--trainer.accelerator", "cpu"))
    assert pd.read_parquet("d.parquet").equals(earlier)
