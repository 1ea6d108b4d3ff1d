"""Try to get a patient back from each file that a default fit leaves. alma.rows is the control: there it works."""

import html
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from alma_lightning import load
from alma_lightning.seeds import keys_of
from tests.defaults.clinic import default_job, patients
from tests.support import PLAIN, refusal, succeeds

TABLE = patients(4000)


def leaves(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else None
    return [value] if parts is None else [leaf for part in parts for leaf in leaves(part)]


def numbers_in(file):
    """Every number, in the order in which the file has it; and its whole numbers of 64 bits, which may be hashes."""
    if file.suffix in (".ckpt", ".rows"):
        found = [
            own for own in leaves(torch.load(file, weights_only=True)) if isinstance(own, torch.Tensor | float | int)
        ]
        arrays = [np.ravel(own) for own in found]
        return np.concatenate(arrays).astype(float), np.concatenate([own for own in arrays if own.dtype == np.int64])
    words = re.sub(r'data:[^"]*', "", html.unescape(file.read_text()))
    return np.array(re.findall(r"-?\d+\.?\d*(?:e-?\d+)?", words), float), []


def recovered(file, model):
    """The patients whose id is there, as text or as its hash, and those whose screen is: two values side by side."""
    numbers, hashes = numbers_in(file)
    by_id = TABLE.record.isin(re.findall(r"MRN\d+", file.read_bytes().decode("latin-1")))
    by_id |= np.isin(keys_of(TABLE.record), hashes)
    pairs, screen = pd.MultiIndex.from_arrays([numbers[:-1], numbers[1:]]), TABLE[["marker", "pulse"]]
    as_typed, as_encoded = (
        pd.MultiIndex.from_arrays(own.T) for own in (screen.to_numpy(), model.encoders[1](screen).double().numpy())
    )
    return int(by_id.sum()), int((as_typed.isin(pairs) | as_encoded.isin(pairs)).sum())


def test_only_the_file_of_rows_gives_a_patient_back_and_it_is_as_private_as_the_table(clinic):
    model, files = load(clinic / "out/alma.ckpt"), sorted((clinic / "out").glob("[!.]*"))
    found = {file.name: recovered(file, model) for file in files}
    assert found.pop("alma.rows") == (4000, 3400)
    assert found == dict.fromkeys(["alma.ckpt", "config.yaml", "metrics.json", "protocol.html", "report.html"], (0, 0))
    assert [file.name for file in files if not file.stat().st_mode & 0o077] == ["alma.rows"]


def test_nothing_in_the_checkpoint_has_a_place_for_each_row_and_no_histogram_is_of_a_few(clinic):
    saved, rows = (torch.load(clinic / "out" / name) for name in ("alma.ckpt", "alma.rows"))
    counts = {len(own["labels"]) for own in rows["model"]["held_out"]} | {4000, 600}
    assert not counts & {size for own in leaves(saved) if isinstance(own, torch.Tensor) for size in own.shape}
    assert min(own["counts"][:, 0].sum(1).min() for own in saved["alma"]["model"]["calibrated"]["profiles"]) >= 10


def test_the_model_decides_without_its_rows_and_says_what_needs_them(clinic):
    shutil.copy(clinic / "out/alma.ckpt", "sent.ckpt")
    assert load("sent.ckpt").decide(TABLE[:50]).equals(load(clinic / "out/alma.ckpt").decide(TABLE[:50]))
    calibrating = ("calibrate", "--ckpt_path", "sent.ckpt", "--alpha", 0.1, "--output", "looser.ckpt")
    job = ("--config", clinic / "out/config.yaml", "--ckpt_path", "sent.ckpt")
    for command in (calibrating, ("test", *job), ("fit", *job)):
        assert "alma.rows" in refusal(*command)
    Path("sent.rows").write_bytes((clinic / "out/alma.rows").read_bytes()[:-1])  # not the one that belongs to it
    assert "alma.rows" in refusal(*calibrating)
    shutil.copy(clinic / "out/alma.rows", ".")
    succeeds(*calibrating)
    assert recovered(Path("looser.ckpt"), load("sent.ckpt")) == (0, 0)
    assert Path("looser.rows").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_what_holds_cases_is_as_readable_as_its_source(mode):
    table = patients(500, prevalence=0.4)
    job = default_job(
        table.assign(status=table.status.where(table.index < 400)), PLAIN | {"estimator": "EvidentialKNN"}
    )
    Path("specimens.csv").chmod(mode)
    succeeds("fit", "--config", job, "--controller.rounds", 1)
    waiting = [file.stat().st_mode for file in (Path("out/last.ckpt"), *Path("out/labels").iterdir())]
    said = succeeds("fit", "--config", job).out
    assert '"EvidentialKNN" decides by the training rows' in said and "as private as the table" in said
    assert json.loads(Path("out/metrics.json").read_text())["kept_rows"]
    succeeds("predict", "--ckpt_path", "out/alma.ckpt", "--input", "specimens.csv", "--output", "decisions.xlsx")
    finished = [Path(name).stat().st_mode for name in ("out/alma.ckpt", "out/alma.rows", "decisions.xlsx")]
    assert len(waiting) == 2 and {own & 0o777 for own in waiting + finished} == {mode}
