"""The batch scripts, on a real single-node SLURM."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from alma_lightning import Cascade, load
from tests.datamodules.test_images import bioscan_folder
from tests.support import ROOT, config, specimens, succeeds

pytestmark = pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid(), reason="needs slurm-wlm, munge and root")

# Holds the first attempt in the middle of round 1, so that the signal is sure to find it there.
HOLD = """
import os, pathlib, time
import lightning.pytorch as pl
import alma_lightning.training.job
alma_lightning.training.job.SAVE_EVERY = 0
class Hold(pl.Callback):
    def on_before_optimizer_step(self, trainer, model, optimizer):
        if trainer.global_step == 105 and "SLURM_RESTART_COUNT" not in os.environ:
            pathlib.Path("holding").touch()
            time.sleep(300)
"""
SESSION = """
set -e
submit() { sbatch --parsable --cpus-per-task=1 "$@"; }
submit "$0/prepare.sbatch" --config job.yaml
job=$(submit "$0/one-gpu.sbatch" --config job.yaml --trainer.callbacks hold.Hold)
submit --nodes=1 --ntasks-per-node=2 --gpus-per-node=2 "$0/multi-node.sbatch" \
    --config job.yaml --trainer.default_root_dir ddp
submit --array=0-1 "$0/study.sbatch" --config study.yaml
until [ -e holding ] || [ -z "$(squeue -h -j "$job")" ]; do sleep 0.5; done
scancel --signal=USR1 "$job"
while [ -n "$(squeue -h)" ]; do sleep 0.5; done
"""


def on_slurm(script):
    """The logs of the jobs that it submits."""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": "."}
    session = [ROOT / "slurm" / "local", "timeout", "280", "bash", "-c", script, ROOT / "slurm"]
    done = subprocess.run(session, env=environment, capture_output=True, text=True)
    logs = "".join(file.read_text() for file in Path().glob("slurm-*.out"))
    assert done.returncode == 0, done.stderr + logs
    return logs


@pytest.mark.slow
def test_a_job_signalled_mid_round_is_requeued_and_ends_as_the_unbroken_one():
    job = config(controller={"rounds": 2, "labels_per_round": 20}, initial_labels=40)
    grid = {"methods": [{"name": "K-NN", "estimator": "EvidentialKNN"}], "sizes": [20, 40]}
    Path("study.yaml").write_text(
        yaml.safe_dump({"data": yaml.safe_load(Path(job).read_text())["data"], "study": grid})
    )
    Path("hold.py").write_text(HOLD)
    logs = on_slurm(SESSION)
    assert all(words in logs for words in ("400 cases are ready", "JOB REQUEUE", "Going on from", "2 of 2 cells")), logs
    succeeds("fit", "--config", job, "--trainer.default_root_dir", "unbroken")
    unbroken, *others = (
        Cascade.load_from_checkpoint(f"{name}/alma.ckpt").decide(specimens(200, 1))
        for name in ("unbroken", "out", "ddp")
    )
    assert all(other.equals(unbroken) for other in others)


JOINT_SESSION = """
set -e
own="--config small.yaml --data.path bioscan5m"
sbatch --wait --cpus-per-task=1 "$0/prepare.sbatch" --config bioscan-joint $own
job=$(sbatch --parsable --cpus-per-task=1 --ntasks-per-node=2 --gpus-per-node=2 "$0/bioscan-joint.sbatch" $own \
    --trainer.callbacks hold.Hold)
until [ -e holding ] || [ -z "$(squeue -h -j "$job")" ]; do sleep 0.5; done
scancel --signal=USR1 "$job"
while [ -n "$(squeue -h)" ]; do sleep 0.5; done
"""


@pytest.mark.slow
def test_the_joint_bioscan_job_is_requeued_on_two_ranks():
    """On a generated folder, with a small backbone and no GPU."""
    bioscan_folder()
    modalities = yaml.safe_load((ROOT / "configs" / "bioscan-joint.yaml").read_text())["data"]["init_args"][
        "modalities"
    ]
    modalities[0] |= {
        "backbone": "resnet10t",
        "training": "scratch",
        "size": 32,
        "epochs": 4,
        "options": {"batch_size": 16},
    }
    data = {"orders": 3, "cache": "cache", "workers": 0, "validation": 40, "calibration": 40, "test": 40}
    small = {
        "trainer": {"accelerator": "cpu", "precision": "32-true"},
        "data": {"init_args": data | {"modalities": modalities}},
    }
    Path("small.yaml").write_text(yaml.safe_dump(small))
    Path("hold.py").write_text(HOLD.replace("105", "9"))
    logs = on_slurm(JOINT_SESSION)
    assert all(words in logs for words in ("JOB REQUEUE", "Going on from", "Promise")), logs
    assert load("runs/bioscan-joint/alma.ckpt").names == ["photo", "place", "barcode"]
