import os
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from alma_lightning import Cascade, InputError
from tests.support import config, refusal, specimens, succeeds


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def test_a_newer_format_is_refused(run):
    checkpoint = torch.load(run / "alma.ckpt", weights_only=True)
    checkpoint["alma"]["format"] += 1
    torch.save(checkpoint, "new.ckpt")
    with pytest.raises(InputError, match="Upgrade ALMA"):
        Cascade.load_from_checkpoint("new.ckpt")


@pytest.mark.parametrize("fault", ["cut", "flipped", "text", "foreign", "hollow", "pickle"])
def test_a_bad_checkpoint_gets_one_line_and_runs_nothing(run, fault):
    whole = (run / "alma.ckpt").read_bytes()
    contents = {"cut": whole[:-999], "flipped": whole[:3000] + bytes(8) + whole[3008:], "text": b"hello"}
    if fault in contents:
        Path("bad.ckpt").write_bytes(contents[fault])
    else:
        torch.save(
            {"foreign": {"state_dict": {}}, "hollow": {"alma": {"format": 1}}, "pickle": {"alma": Bomb()}}[fault],
            "bad.ckpt",
        )
    job = config()
    for command in (
        ["predict", "--input", "specimens.csv", "--output", "d.csv"],
        ["test", "--config", job],
        ["fit", "--config", job],
    ):
        assert "not an ALMA checkpoint" in refusal(*command, "--ckpt_path", "bad.ckpt")
    assert not Path("exploded").exists() and not Path("d.csv").exists()


def test_a_class_path_in_a_checkpoint_imports_nothing(run, monkeypatch):
    Path("trap.py").write_text("class Trap: pass")
    monkeypatch.syspath_prepend(".")
    checkpoint = torch.load(run / "alma.ckpt", weights_only=True)
    checkpoint["hyper_parameters"] = {"estimator": {"class_path": "trap.Trap"}, "_instantiator": "trap.Trap"}
    torch.save(checkpoint, "settings.ckpt")
    succeeds("test", "--config", config(), "--ckpt_path", "settings.ckpt")
    checkpoint["alma"]["stages"]["estimators"][0]["name"] = "trap.Trap"
    torch.save(checkpoint, "name.ckpt")
    assert "--import" in refusal("test", "--config", "job.yaml", "--ckpt_path", "name.ckpt")
    assert "trap" not in sys.modules


def test_alma_test_repeats_the_fits_figures_and_takes_new_cases():
    fitted = succeeds("fit", "--config", config()).out
    command = ["test", "--config", "out/config.yaml", "--ckpt_path", "out/alma.ckpt"]
    assert succeeds(*command, "--seed_everything", 5).out == fitted
    pd.concat([specimens(123, 1), specimens().head(0)]).to_csv("later.csv", index=False)
    assert "of 123 test cases" in succeeds(*command, "--data.path", "later.csv").out
