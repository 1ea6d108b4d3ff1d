import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from alma_lightning import DUQ, ALMAController, Cascade, InputError, RandomForest, load
from tests.support import MODALITIES, ROOT, config, fit, refusal, source, specimens, succeeds, trainer


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def test_a_newer_format_is_refused(run):
    checkpoint = torch.load(run / "alma.ckpt", weights_only=True)
    checkpoint["alma"]["format"] += 1
    torch.save(checkpoint, "new.ckpt")
    for opening in (load, Cascade.load_from_checkpoint):
        with pytest.raises(InputError, match="Upgrade ALMA"):
            opening("new.ckpt")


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
    assert "not an ALMA checkpoint" in refusal("export", "--ckpt_path", "bad.ckpt", "--output", "d.csv")
    with pytest.raises(InputError, match=r"^bad.ckpt is damaged or is not an ALMA checkpoint"):
        load("bad.ckpt")
    assert not Path("exploded").exists() and not Path("d.csv").exists()


def test_a_class_path_in_a_checkpoint_imports_nothing(run, monkeypatch):
    Path("trap.py").write_text("class Trap: pass")
    monkeypatch.syspath_prepend(".")
    checkpoint = torch.load(run / "alma.ckpt", weights_only=True)
    checkpoint["hyper_parameters"] = {"estimator": {"class_path": "trap.Trap"}, "_instantiator": "trap.Trap"}
    torch.save(checkpoint, "settings.ckpt")
    shutil.copy(run / "alma.rows", "settings.rows")
    succeeds("test", "--config", config(), "--ckpt_path", "settings.ckpt")
    checkpoint["alma"]["model"]["estimators"][0]["name"] = "trap.Trap"
    torch.save(checkpoint, "name.ckpt")
    assert "--import" in refusal("test", "--config", "job.yaml", "--ckpt_path", "name.ckpt")
    assert "trap" not in sys.modules


def test_alma_test_repeats_the_fits_figures_and_takes_new_cases():
    fitted = succeeds("fit", "--config", config()).out
    command = ["test", "--config", "out/config.yaml", "--ckpt_path", "out/alma.ckpt"]
    assert succeeds(*command, "--seed_everything", 5).out == fitted
    pd.concat([specimens(123, 1), specimens().head(0)]).to_csv("later.csv", index=False)
    assert "of 123 test cases" in succeeds(*command, "--data.path", "later.csv").out


@pytest.mark.slow
def test_load_and_predict_import_no_lightning():
    script = """
import sys
import alma_lightning, pandas
from alma_lightning.cli import main
assert alma_lightning.load and "scipy" not in sys.modules
assert len(alma_lightning.load("alma.ckpt").decide(pandas.read_csv("cases.csv"))) == 40
main(["predict", "--ckpt_path", "alma.ckpt", "--input", "cases.csv", "--output", sys.argv[1]])
assert not {"lightning", "pytorch_lightning", "torchmetrics"} & set(sys.modules)
"""
    folder = ROOT / "tests" / "format-1" / "every-estimator"
    done = subprocess.run([sys.executable, "-c", script, Path("d.csv").absolute()], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_load_decides_as_the_cascade_does(run, model):
    assert load(run / "alma.ckpt").decide(specimens(99, 1)).equals(model.decide(specimens(99, 1)))


def tensors_in(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
    return [value] if isinstance(value, torch.Tensor) else [tensor for part in parts for tensor in tensors_in(part)]


def test_an_export_decides_alike_and_holds_no_rows_or_ids():
    table = specimens().assign(specimen=lambda table: "patient" + table.specimen)
    job = config(table, controller={"rounds": 1}, initial_labels=40, validation=61, calibration=83)
    succeeds("fit", "--config", job)
    assert not succeeds("export", "--ckpt_path", "out/alma.ckpt", "--output", "shared.ckpt").err
    for name, private in {"out/alma.rows": True, "out/alma.ckpt": False, "shared.ckpt": False}.items():
        sizes = {size for tensor in tensors_in(torch.load(name)) for size in tensor.shape}
        assert (b"patient0" in Path(name).read_bytes(), bool(sizes & {61, 83, 400})) == (private, private)
    new = specimens(200, 1)
    assert load("shared.ckpt").decide(new).equals(load("out/alma.ckpt").decide(new))
    assert Cascade.load_from_checkpoint("shared.ckpt").decide(new).equals(load("shared.ckpt").decide(new))
    with pytest.warns(UserWarning, match="have drifted"):
        load("shared.ckpt").decide(new.assign(length=new.length + 2))
    new.to_csv("later.csv", index=False)
    assert (
        "of 200 test cases"
        in succeeds("test", "--config", job, "--ckpt_path", "shared.ckpt", "--data.path", "later.csv").out
    )
    assert "exported" in refusal("calibrate", "--ckpt_path", "shared.ckpt", "--alpha", 0.1, "--output", "x.ckpt")
    assert "exported" in refusal("fit", "--config", job, "--ckpt_path", "shared.ckpt")
    assert "exists already" in refusal("export", "--ckpt_path", "out/alma.ckpt", "--output", "shared.ckpt")


def test_an_export_says_when_an_estimator_needs_its_training_rows():
    old = ROOT / "tests" / "format-1" / "every-estimator"
    assert (
        '"EvidentialKNN" decides by' in succeeds("export", "--ckpt_path", old / "alma.ckpt", "--output", "e.ckpt").err
    )
    cases = pd.read_csv(old / "cases.csv")
    assert load("e.ckpt").decide(cases).equals(load(old / "alma.ckpt").decide(cases))


def test_a_cascade_that_is_loaded_and_fitted_again_keeps_its_estimators():
    estimators = [DUQ(hidden=[5], epochs=9), RandomForest(7), "EvidentialKNN"]
    first = fit(source(specimens(), modalities=MODALITIES[::-1]), estimator=estimators, alpha=0.1, reorder=True)
    assert first.fitted.names[0] != "lab"
    again = Cascade.load_from_checkpoint("out/alma.ckpt")
    trainer("again", [ALMAController()]).fit(again, source(specimens(), modalities=MODALITIES[::-1]))
    assert again.decide(specimens(99, 1)).equals(first.decide(specimens(99, 1)))
