"""The batch scripts, on a real single-node SLURM. Its GPUs are only names, so the jobs are told to use the CPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml

from alma_lightning import load
from tests.datamodules.test_images import bioscan_folder
from tests.scale.trays import FROZEN, SMALL, photo_job
from tests.support import ROOT, succeeds

pytestmark = pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid(), reason="needs slurm-wlm, munge and root")

# Holds each job's first attempt in the middle of its work, so that the signal is sure to find it there.
HOLD = f"""
import itertools, os, pathlib, pkgutil, time
from unittest.mock import patch
for each in {SMALL}.items():
    patch(*each).start()
patch("alma_lightning.training.job.SAVE_EVERY", 0).start()
name, after = os.environ["HOLD"].split()
work, calls = pkgutil.resolve_name(name := "alma_lightning." + name), itertools.count()
def held(*arguments):
    if next(calls) == int(after) and "SLURM_RESTART_COUNT" not in os.environ:
        pathlib.Path("holding", os.environ["SLURM_JOB_ID"]).touch()
        time.sleep(300)
    return work(*arguments)
patch(name, held).start()
"""
SESSION = """
set -e
mkdir holding
slurm=$0 two="--nodes=1 --ntasks-per-node=2 --gpus-per-node=2" step=training.module.JobModule.training_step
submit() { HOLD=$1 sbatch --parsable -c 1 --output="$2-%a.out" $3 "$slurm/$2.sbatch" "${@:4}" --import hold; }
small() { echo --config "$1" --config "$1.small.yaml" --data.path bioscan5m --data.cache "cache/$1"; }
ready=$(submit "files.shards.Shards._write 2" prepare "" $(small bioscan-5m))
embedding="modalities.kinds.image.ImageEncoder._features 2"
fitted=$(submit "$embedding" multi-node "$two --dependency=afterok:$ready" $(small bioscan-5m))
submit "inference.pieces.Pieces.decide 2" predict "--array=1-2 --dependency=afterok:$fitted" decisions \
    --ckpt_path runs/bioscan-5m/alma.ckpt --input bioscan5m --workers 1 --trainer.accelerator cpu
submit "$embedding" bioscan-species "" $(small bioscan-species)
submit "$step 9" bioscan-joint "$two" $(small bioscan-joint)
submit "$step 105" one-gpu "" --config job.yaml
submit "study.run.run_cell 1" study --array=0 --config study.yaml
while [ -n "$(squeue -h)" ]; do
    for job in $(ls holding); do
        [ ! -e "signalled-$job" ] && touch "signalled-$job" || continue
        scancel --signal=USR1 $(squeue -h -r -o "%A %i" | grep "^$job " | cut -d' ' -f2)
    done
    sleep 0.5
done
"""


def on_slurm(script):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": "."}
    session = [ROOT / "slurm" / "local", "timeout", "600", "bash", "-c", script, ROOT / "slurm"]
    done = subprocess.run(session, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + "".join(file.read_text() for file in Path().glob("*.out"))
    return done.stdout


def write_small(name, photo, **model):
    modalities = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())["data"]["init_args"]["modalities"]
    modalities[0] |= photo
    data = {"workers": 1, "validation": 40, "calibration": 60, "test": 40, "modalities": modalities}
    small = {"trainer": {"accelerator": "cpu", "precision": "32-true"}, "data": {"init_args": data}}
    Path(f"{name}.small.yaml").write_text(yaml.safe_dump(small | {"model": {"alpha": 0.2} | model}))


@pytest.mark.slow
def test_every_script_is_requeued_once_with_its_workers_and_goes_on():
    bioscan_folder()
    job = photo_job(controller={"rounds": 2, "labels_per_round": 20}, initial_labels=40, workers=1)
    grid = {"methods": [{"name": "K-NN", "estimator": "EvidentialKNN"}], "sizes": [20, 40]}
    source = yaml.safe_load(Path(job).read_text())["data"]
    source["init_args"]["cache"] = "cache/study"
    Path("study.yaml").write_text(yaml.safe_dump({"data": source, "study": grid}))
    quick = {"class_path": "DeepEnsemble", "init_args": {"epochs": 10}}
    write_small("bioscan-5m", FROZEN, estimator=quick)
    write_small("bioscan-species", FROZEN, novelty=0.1)
    scratch = {"backbone": "test_resnet", "training": "scratch", "size": 32, "epochs": 3, "options": {"batch_size": 16}}
    write_small("bioscan-joint", scratch, estimator=quick)
    Path("hold.py").write_text(HOLD)
    on_slurm(SESSION)
    endings = {"prepare": "330 cases are ready", "predict": "The decisions are in", "study": "2 of 2 cells"}
    for script in (ROOT / "slurm").glob("*.sbatch"):
        logs = [file.read_text() for file in Path().glob(f"{script.stem}-*.out")]
        assert logs and "#SBATCH --mem=" in script.read_text()
        for log in logs:
            assert endings.get(script.stem, "The report is") in log, log
            assert len(set(log.split("*** JOB ")[1:])) == 1 and "REQUEUE" in log and "Traceback" not in log, log
    for part, cases in ((1, 40), (2, 35)):  # the second part begins within a piece
        assert f"An earlier run had decided {cases} of" in Path(f"predict-{part}.out").read_text()
    assert pd.read_parquet("decisions").id.tolist() == [f"BIO{number}-22" for number in range(330)]
    succeeds("fit", "--config", job, "--trainer.default_root_dir", "unbroken")
    table = pd.read_csv("specimens.csv")
    assert load("out/alma.ckpt").decide(table).iloc[:, :7].equals(load("unbroken/alma.ckpt").decide(table).iloc[:, :7])


@pytest.mark.slow
def test_all_of_bioscan_is_submitted_as_a_chain():
    listing = 'scontrol update partition=local state=down; "$0/bioscan-5m" data work; squeue -h -o "%j %m %E" -S i'
    assert on_slurm(listing).splitlines()[1:] == [
        "alma-prepare 16G (null)",
        "alma 64G afterok:1(unfulfilled)",
        "alma-predict 16G afterok:2(unfulfilled)",
    ]
